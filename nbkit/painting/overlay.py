"""Keeps the prediction for what is in view up to date, within a share of the training's time."""

from __future__ import annotations

import copy
import itertools
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.base import threads
from nbkit.batches.label_set import LabelSet
from nbkit.images import boxes
from nbkit.images.boxes import Box, Window
from nbkit.inference.predictor import new_predictor
from nbkit.painting.background import Failures, Worker
from nbkit.painting.prediction import BoxPredictor
from nbkit.painting.sight import Sight
from nbkit.painting.stacks import SliceStack
from nbkit.run.control.view import RunView

SHARE = 0.25
"""Of the time while a run trains, in which its model may predict."""
MOST_CREDIT = 1.0
"""The seconds of predicting that can be saved up, so that a new slice need not wait."""
OWED_BLOCKS = 4
"""So that a stroke need not wait either, the time for so many may be taken in advance."""
STROKE_SECONDS, STROKE_PAUSE = 2.5, 0.3
"""For so long after a stroke its block comes first, with such pauses for the model to learn."""
KEPT_BYTES = 2**28
RECENT = 0.25
"""A block is stale without this share of what the newest in view has learnt of the last stroke."""


class Predicted(NamedTuple):
    """The likeliest class of each pixel of a block, or -1 where there is none."""

    classes: np.ndarray
    step: int
    time: float


class StackBox(NamedTuple):
    stack: SliceStack
    box: Box

    @property
    def key(self) -> tuple[object, ...]:
        return self.stack.name, *(span.start for span in self.box)


class Overlay:
    """Predicts at full resolution, block by block on a thread, from the latest stroke outwards."""

    def __init__(self, view: RunView, label_set: LabelSet) -> None:
        self._view, self._label_set = view, label_set
        self._sights: dict[str, Sight] = {}
        self._sides: dict[str, Shape] = {}
        """Of each stack's blocks."""
        self._kept = OrderedDict[object, Predicted]()
        self._model: BoxPredictor | None = None
        self._branch, self._step = view.status.branch, -1
        """Where in the run the model's weights are from."""
        self._credit, self._credit_at = MOST_CREDIT, time.monotonic()
        self._cost = 0.0
        """The seconds that the last block took."""
        self._edits, self._edited_at = len(view.status.edits), -np.inf
        self._turns = itertools.cycle([True, False, False, False])
        """Every fourth block is the one at the focus."""
        self._lock, self._model_lock = threading.Lock(), threading.Lock()
        self._worker = Worker("overlay", self._predict_next)
        self.failures = Failures()
        """By plane."""

    @property
    def has_learnt(self) -> bool:
        """Whether the model has been trained, in this run or before it."""
        return self._view.status.steps_done > 0 or self._is_pretrained

    @threads.cached_property
    def _is_pretrained(self) -> bool:
        """Whether the last layer has other weights than a new one's, whose prediction is noise."""
        model = (recipe := self._view.recipe).model
        if not recipe.has_graph or recipe.has_training_step:
            return not recipe.has_graph  # Nothing tells of a PyTorch module's past.
        new = copy.deepcopy(model).build(recipe.data.x_shape, recipe.seed)
        return not np.array_equal(*(each.all_trained_params()[-1].value for each in (model, new)))

    def follow(self, client: str, sight: Sight) -> bool:
        """Keep a browser's view up to date for a moment. Return whether some of it is not."""
        status, now = self._view.status, time.monotonic()
        if len(status.edits) != self._edits:
            self._edits, self._edited_at = len(status.edits), now
        sights = self._sights | {client: sight}
        self._sights = {name: s for name, s in sights.items() if s.is_watched and s.predicts}
        if not (sight.predicts and self.has_learnt) or self.failures.is_recent(sight.plane):
            return False
        steps = [kept.step for _, kept in self.known(sight)]
        if steps and steps == [status.steps_done] * len(self._blocks(sight)):
            return False
        self._worker.wake()
        return True

    def known(self, sight: Sight, completes: bool = False) -> list[tuple[StackBox, Predicted]]:
        """Return what is known of the blocks in view. If it `completes`, predict them first."""
        status = self._view.status
        with self._lock:
            if status.branch != self._branch:
                self._kept.clear()
                self._branch, self._step = status.branch, -1
        if not (sight.predicts and self.has_learnt):
            return []
        if completes:
            self._lay_out(sight.stack)
            for block in self._blocks(sight):
                if (kept := self._kept.get(block.key)) is None or kept.step != self._step:
                    self._predict(block, is_latest=False)
        found = [(block, self._kept.get(block.key)) for block in self._blocks(sight)]
        return [(block, kept) for block, kept in found if kept]

    def progress(self, sight: Sight) -> tuple[list[Box], int, int]:
        """Return the stale blocks in view, how many are recent, and how many there are."""
        known, since = self.known(sight), self._view.status.labelled_at or 0
        learnt = max((kept.step for _, kept in known), default=0) - since
        stale = [b.box for b, kept in known if learnt > 0 and kept.step - since < RECENT * learnt]
        return stale, len(known) - len(stale), len(self._blocks(sight))

    def probabilities(self, stack: SliceStack, number: int, window: Window) -> np.ndarray:
        """Return each class's probability in a window of a slice, by the weights last taken."""
        with self._model_lock, self._view.device.active():
            model = self._model or self._take_weights()
            return model.probabilities(stack, (slice(number, number + 1), *window))[0]

    def take_weights(self) -> None:
        with self._model_lock, self._view.device.active():
            self._take_weights()

    def _take_weights(self) -> BoxPredictor:
        view, status = self._view, self._view.status
        if self._model is None or self._step != status.steps_done:
            predictor = new_predictor(view.model(tuned=False), view.device)
            self._model = self._model or BoxPredictor(
                view.recipe, self._label_set.images, predictor
            )
            self._model.predictor = predictor
            self._step = status.steps_done if status.branch == self._branch else -1
        return self._model

    def _blocks(self, sight: Sight) -> list[StackBox]:
        if (sides := self._sides.get(sight.stack.name)) is None:
            return []
        slices = boxes.cell_box([sight.number // sides[0]], sides[:1], [len(sight.stack.planes)])
        return [StackBox(sight.stack, (*slices, *cell)) for cell in sight.cells(sides[1:])]

    def _predict_next(self) -> bool:
        if self._view.driver.busy:
            return False
        for sight in sorted(self._sights.values(), key=lambda sight: -sight.time):
            if not sight.is_watched or self.failures.is_recent(sight.plane):
                continue
            if sight.stack.name not in self._sides:
                self.failures.attempt(sight.plane, lambda: self._lay_out(sight.stack))  # noqa: B023
                return True
            if chosen := self._choose(sight):
                self.failures.attempt(sight.plane, lambda: self._predict(*chosen))
                return True
        return False

    def _lay_out(self, stack: SliceStack) -> None:
        with self._model_lock, self._view.device.active():
            self._sides[stack.name] = self._take_weights().block(stack)

    def _choose(self, sight: Sight) -> tuple[StackBox, bool] | None:
        """Return the block to predict now, if any, and whether it needs the latest weights."""
        status, now, blocks = self._view.status, time.monotonic(), self._blocks(sight)
        self._credit = min(self._credit + SHARE * (now - self._credit_at), MOST_CREDIT)
        self._credit_at = now
        never = Predicted(np.empty(0), -1, -np.inf)
        found = [(block, self._kept.get(block.key, never)) for block in blocks]
        if not (old := [each for each in found if each[1].step != status.steps_done]):
            return None
        (focus, at_focus), labelled_at = old[0], status.labelled_at or -1
        if status.state != "running":
            return focus, True
        is_owed = at_focus.step <= labelled_at
        if is_owed or now - self._edited_at < STROKE_SECONDS:
            has_paused = now - max(at_focus.time, self._edited_at) > STROKE_PAUSE
            least = -self._cost * (OWED_BLOCKS if is_owed else OWED_BLOCKS / 2)
            return (focus, True) if has_paused and self._credit >= least else None
        # The nearest that knows nothing of the last stroke, or else the oldest.
        owed = (each for each in old if each[1].step <= labelled_at)
        block, kept = next(owed, min(old, key=lambda each: each[1].time))
        if self._credit < (0 if kept is never else MOST_CREDIT / 2):
            return None
        return (focus, True) if next(self._turns) else (block, kept.step >= self._step)

    def _predict(self, block: StackBox, is_latest: bool) -> None:
        began, branch = time.monotonic(), self._branch
        with self._model_lock, self._view.device.active():
            model = self._model if self._model and not is_latest else self._take_weights()
            step, found = self._step, model.probabilities(*block)
        classes = np.where(np.isnan(found[..., 0]), -1, found.argmax(axis=-1)).astype(np.int16)
        self._cost = time.monotonic() - began
        self._credit -= self._cost * (self._view.status.state == "running")
        with self._lock:
            if branch == self._branch:
                self._kept[block.key] = Predicted(classes, step, time.monotonic())
                self._kept.move_to_end(block.key)
            size = sum(kept.classes.nbytes for kept in self._kept.values())
            while size > max(KEPT_BYTES, classes.nbytes):
                size -= self._kept.popitem(last=False)[1].classes.nbytes
