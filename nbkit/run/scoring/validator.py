"""Scores the live model on all the held-out data, a few batches at a time."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nbkit.backend import Device
from nbkit.base import random
from nbkit.base.threads import cached_property
from nbkit.batches import Batches, Crops
from nbkit.batches.batches import FIXED_SEED
from nbkit.batches.held_out import WINDOW_BATCHES, HeldOut, HeldOutBatch
from nbkit.inference.predictor import Scored, new_predictor
from nbkit.nn import Layer
from nbkit.nn.losses import NAMES
from nbkit.run.engine.engine import Engine
from nbkit.run.exclusions import without_held_out
from nbkit.run.recipe import VALIDATE_EVERY, Recipe
from nbkit.run.scores import Scores, coverage, of_exclusions
from nbkit.run.scoring import metrics, objects
from nbkit.run.scoring.overlap import Overlap
from nbkit.run.state.edits import Exclude, Include, overrides_after
from nbkit.run.state.history import RESCORED, latest_validation
from nbkit.run.state.journal import Journal
from nbkit.run.state.record import Best

MOST_CORRELATION = 0.4
"""Above this, a denoiser that learns from interpolated targets gains a third of what it could."""

Pending = Iterator[Scores | None]
"""A validation under way: None after each batch, and then the scores."""
Score = Callable[[Sequence[np.ndarray]], Scored]


class _Totals:
    """Adds up batches. An image's PSNR is of all its windows, which may be in several batches."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._task, self._own = recipe, recipe.task, recipe.metric_totals()
        self._sums = defaultdict[str, np.ndarray](lambda: np.zeros(2))
        self._overlap: Overlap | None = None
        self._has_windows = (recipe.validation or recipe.data).image_set is not None
        self._source, self._windows = -1, list[list[np.ndarray]]()
        self._differs = False
        """Whether any input differs from its target, so that doing nothing has a score."""
        self._labelled: list[np.ndarray] | None = None
        """Up to two inputs, and their targets, that have a loss."""

    def _add(self, name: str, total: float, weight: float = 1) -> None:
        self._sums[name] += (total, weight) if weight else 0

    def add(self, batch: HeldOutBatch, scored: Scored) -> None:
        x, y, task = batch.x, batch.y, self._task
        if self._recipe.has_training_step:
            self._add_step(scored, len(batch.sources))
        if not task.has_output:
            return
        self._own.add(scored.output, y)
        outputs, counted = task.predictions(scored.output), ~np.isnan(y)
        if task.head:
            found, true, counted = task.classes_of(outputs, y)
            self._add("accuracy", float(((found == true) & counted).sum()), float(counted.sum()))
        if not self._recipe.has_training_step:
            length = y.shape[1] if task.labels_sequences else 1  # Each batch may have its own.
            self._add_loss(batch, scored, length * counted.reshape(len(y), -1).mean(axis=1))
        if task.is_segmentation:
            counts = Overlap.of(outputs, y, task)
            self._overlap = counts if self._overlap is None else self._overlap.plus(counts)
        elif not task.has_truth:
            self._sums["errors"] += metrics.squared_errors(x, outputs, y)
        elif "psnr" in task.validation_metrics:
            self._add_images(batch, outputs)

    def _add_step(self, scored: Scored, rows: int) -> None:
        self._add("loss", rows * scored.loss, rows)
        for name, value in scored.terms.items():
            self._add(f"loss/{name}", rows * value, rows)

    def _add_loss(self, batch: HeldOutBatch, scored: Scored, shares: np.ndarray) -> None:
        """`shares` has, for each row, how much of its targets counts."""
        weight, loss = float(shares.sum()), scored.loss
        self._add("loss of a row", loss if weight else 0, len(shares))
        if weight and loss and self._labelled is None:
            rows = np.argsort(-shares, kind="stable")[:2]
            fields = zip(self._recipe.data.layout.fields, batch.arrays, strict=True)
            self._labelled = [array[rows] for field, array in fields if field.has_rows]
        if weight and (class_weight := scored.class_weight) is not None:
            self._add("weighted mean", class_weight * (loss - scored.rest), class_weight)
            loss = scored.rest
        self._add("loss", weight * loss, weight)

    def _loss(self, score: Score) -> float:
        """Return the loss of the whole set or, if it is a sum, that of a training batch's rows."""
        mean = self._mean("loss")
        if "weighted mean" in self._sums:
            mean += self._mean("weighted mean")
        summed = self._mean("loss of a row") * self._recipe.data.batch_size
        kinds = {type(part) for part, _ in self._recipe.loss.weighted_parts()}
        is_whole = len(self._labelled or ()) == len(self._recipe.data.layout.fields)
        if (
            self._labelled is None
            or not is_whole
            or kinds <= {*NAMES.values()}
            or math.isclose(mean, summed)
        ):
            return mean
        # A sum is known by being twice as large for the same rows twice.
        twice = score([np.concatenate([side, side]) for side in self._labelled]).loss
        once = score(self._labelled).loss
        return summed if abs(twice - 2 * once) < abs(once) / 4 else mean

    def _add_images(self, batch: HeldOutBatch, outputs: np.ndarray) -> None:
        x, y, sources = batch.x, batch.y, batch.sources
        plain = y
        if self._task.has_baseline and x.shape != y.shape:
            plain, self._differs = metrics.enlarged(x, y), True
        elif self._task.has_baseline:
            plain, self._differs = x, self._differs or bool((abs(x - y) > 0).any())
        if not self._has_windows:
            return self._add_psnr(y, outputs, plain)
        for source, *window in zip(sources, y, outputs, plain, strict=True):
            if source != self._source:
                self._end_image()
            self._source = source
            self._windows.append(window)

    def _end_image(self) -> None:
        if self._windows:
            self._add_psnr(*(np.stack(side)[None] for side in zip(*self._windows, strict=True)))
            self._windows = []

    def _add_psnr(self, targets: np.ndarray, outputs: np.ndarray, plain: np.ndarray) -> None:
        for name, results in ("psnr", outputs), ("baseline_psnr", plain):
            each = metrics.psnr_of_rows(results, targets)
            self._add(name, float(each.sum()), len(each))

    def _mean(self, name: str) -> float:
        total, weight = self._sums[name].tolist()
        return total / weight if weight else math.nan

    def scores(self, score: Score) -> Scores:
        self._end_image()
        names = [name for name in self._sums if name.startswith("loss/")]
        names += [*self._task.validation_metrics, *["baseline_psnr"] * self._differs]
        scores = Scores(loss=self._loss(score))
        scores.update((name, self._mean(name)) for name in names)
        if self._overlap is not None:
            every = self._overlap.scores(self._task)
            kept = "iou", "baseline_iou", "labelled", "absent_classes"
            scores.update((name, every[name]) for name in kept if name in every)
        if "relative_error" in scores and not math.isnan(scores["loss"]):
            after, before = self._sums["errors"].tolist()
            scores["relative_error"] = after / before if before else 1.0
        scores.update(self._own.scores())
        return scores


def shared_noise(source: Batches) -> dict[str, float]:
    """Return what limits a self-supervised run's score, if neighbours share their noise.

    An interpolated target then has the input's noise, so that keeping the noise would score well.
    """
    if not isinstance(source, Crops):
        return {}
    every = list(source.window_cutter.pairs.simulated.sampled_noise().values())
    if not (found := [noise for noise in every if noise]):
        return {}
    if source.simulate_noise:
        return {"simulated": len(found) / len(every)}
    strongest = sorted((noise.correlation if noise else 0 for noise in every), reverse=True)
    correlation = strongest[(len(every) - 1) // 5]
    if correlation <= MOST_CORRELATION or source.preprocessing.noise:  # That is independent.
        return {}
    return {"relative_error": math.nan, "noise_correlation": correlation}


def _seed_of(batch: int) -> int:
    return int(random.bits(FIXED_SEED, random.Purpose.MODEL, batch, 1)[0]) >> 1


def validation_scores(recipe: Recipe, model: Layer, held_out: HeldOut, device: Device) -> Scores:
    """Return the scores that a validation on these batches would give a copy of a run's model."""
    totals = _Totals(recipe)
    with device.active():
        predictor = new_predictor(model, device)
        score = functools.partial(predictor.scored, recipe.loss, recipe.data.layout)
        for number, batch in enumerate(held_out):
            totals.add(batch, score(batch.arrays, seed=_seed_of(number)))
        scores = totals.scores(score)
    if recipe.task.finds_objects:
        scores.update(objects.validation_of(model, held_out, device))
    return scores


class _ScoredSet:
    """A recipe's held-out data, with what is kept of it from one validation to the next."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._source = recipe, recipe.validation or recipe.data

    @cached_property
    def held_out(self) -> HeldOut:
        recipe = self._recipe
        return HeldOut(self._source, recipe.data.batch_size, recipe.validation_samples)

    @cached_property
    def _shared_noise(self) -> dict[str, float]:
        return {} if self._recipe.task.has_truth else shared_noise(self._source)

    def measure(self, engine: Engine) -> Pending:
        totals = _Totals(self._recipe)
        for number, batch in enumerate(self.held_out):
            self._recipe.check_targets(batch.y)
            totals.add(batch, engine.score(batch.arrays, _seed_of(number)))
            yield None
        scores = totals.scores(functools.partial(engine.score, seed=0))
        scores.update(self._shared_noise)
        if self._recipe.task.finds_objects:
            for found in objects.validation(self.held_out, engine.predictor.image):
                scores.update(found or {})
                yield None
        if self.held_out.share < 1:
            scores["subset"] = self.held_out.share
        scores.update(of_exclusions(self._recipe.unscored))
        yield scores


class Validator:
    """Validates a loop's model, and logs the scores."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._whole = recipe, _ScoredSet(recipe)
        self._reduced: tuple[frozenset[str], _ScoredSet] = frozenset(), self._whole
        self._pending: tuple[Journal, int, Pending] | None = None

    def _set_for(self, journal: Journal) -> _ScoredSet:
        """Return what a step is scored on. Edits made there count from the next step on."""
        made = (edit for edit in journal.edits if isinstance(edit, Exclude | Include))
        earlier = (edit for edit in made if edit.step < journal.step)
        if (names := overrides_after(earlier, self._recipe).unscored) != self._reduced[0]:
            self._reduced = names, _ScoredSet(without_held_out(self._recipe, names))
        return self._reduced[1]

    def is_regular(self, step: int) -> bool:
        """Return whether a step is one of every `validate_every`.

        Step 0 is not if the set is large, as training would have to wait for it.
        """
        every = self._recipe.validate_every
        if step or every <= VALIDATE_EVERY or self._recipe.validation is None:
            return step % every == 0
        return self._whole.held_out.batch_count <= WINDOW_BATCHES

    def validate(self, journal: Journal, engine: Engine, seconds: float = math.inf) -> bool:
        """Work on the present step's validation for about so long. Return whether it is logged."""
        if journal.log.last_step("validation/loss") == journal.step:
            return True
        earlier, self._pending = self._pending, None
        is_begun = earlier is not None and earlier[:2] == (journal, journal.step)
        pending = earlier[2] if earlier and is_begun else self._set_for(journal).measure(engine)
        deadline = time.monotonic() + seconds
        with engine.averaged_weights():
            while (scores := next(pending)) is None:
                if time.monotonic() > deadline:
                    self._pending = journal, journal.step, pending
                    return False
        best, before = journal.best, latest_validation(journal.log.until(journal.step))
        if best and not coverage(scores) == coverage(before) == coverage(best.metrics):
            self._score_again(best, journal, engine)
        journal.validated(scores, engine)
        return True

    def _score_again(self, best: Best, journal: Journal, engine: Engine) -> None:
        """Give a best model that was scored on other samples a score that new ones compare with."""
        state = engine.get_state()
        try:
            engine.set_state(replace(state, weights=dict(best._weights), averages={}))
            scores = next(filter(None, self._set_for(journal).measure(engine)))
        finally:
            engine.set_state(state)
        journal.best = replace(best, metrics=scores)
        for name, value in {"step": best.step, **scores}.items():
            journal.log.add(RESCORED + name, journal.step, value)
