"""A run at one moment, as plain data. Rewinding, forking and loading all restore one of these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.nn import Layer
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe
from nbkit.run.scores import attach, caveats
from nbkit.run.state.edits import Edit, LabelEdit
from nbkit.run.state.extension import Extend, stopped_at
from nbkit.run.state.history import History, before, latest_scores_of
from nbkit.run.state.snapshots import Snapshot

SHORTCUT_BYTES = 16 * 2**20
"""The budget for the snapshots of a record that is sent, or of which many are kept."""

Amount = tuple[int | None, int | None]
"""How long to train: steps to add, or else a step to stop at."""


def with_scores(model: Layer, recipe: Recipe, step: int, scores: Mapping[str, float]) -> Layer:
    """Return a run's model with its validation's scores, if they are held out and still hold."""
    if recipe.is_held_out and model.has_native_graph and not code_check.problem(recipe):
        attach(model, step, scores, recipe.validates_on_windows)
    return model


@dataclass(frozen=True, repr=False)
class Best:
    """The validated step with the best score, by default the lowest loss."""

    step: int
    metrics: Mapping[str, float]
    _weights: Mapping[str, np.ndarray]
    _recipe: Recipe

    def __repr__(self) -> str:
        notes = "".join(f", {words}" for words in caveats(self.metrics, brief=True))
        return f"Best(step={self.step}, metrics={dict(self.metrics)}{notes})"

    @property
    def model(self) -> Any:
        """A copy of the model with the best step's weights."""
        model = self._recipe.model_with(self._weights, self.metrics)
        return with_scores(model, self._recipe, self.step, self.metrics).for_user()


@dataclass(frozen=True)
class Record:
    recipe: Recipe
    step: int
    edits: tuple[Edit, ...]
    history: History
    snapshots: tuple[Snapshot, ...]
    """Shortcuts only: the recipe and the edits decide the state."""
    best: Best | None
    goal: int | None
    """The latest target, also once it has been reached."""
    called_at: int
    """The last step at which the callbacks were called."""
    arithmetics: tuple[str, ...]
    """The arithmetic of each device that the run has been trained on."""
    amounts: tuple[Amount, ...] = ()
    """What `start` and `fit` were asked for, in order."""
    keyframes: Mapping[int, Mapping[str, np.ndarray]] = field(default_factory=dict)
    """Weights by step, for looking back. Unlike snapshots they are dense at the start."""

    @property
    def stopped(self) -> bool:
        """Whether a callback ended training at this step."""
        return stopped_at(self.edits, self.step)

    @property
    def present(self) -> Snapshot | None:
        """The snapshot at the record's own step and edits, if it has one."""
        here = self.step, len(self.edits)
        return next((s for s in self.snapshots[-1:] if (s.step, len(s.edits)) == here), None)

    def thinned(self, budget: int = SHORTCUT_BYTES) -> Record:
        """Return the record with its older snapshots, and its keyframes, cut to `budget` bytes."""
        size = max((shot.state.nbytes for shot in self.snapshots), default=1)
        snapshots, keyframes = self.snapshots, list(self.keyframes.items())
        while len(snapshots) > 1 + budget // size:
            snapshots = snapshots[::-2][::-1]
        while len(keyframes) > budget // size:
            keyframes = keyframes[1::2]
        return replace(self, snapshots=snapshots, keyframes=dict(keyframes))

    def at(self, step: int, keep_labels: bool = False) -> Record:
        """Return the record as it was on reaching `step`, before any edit made there.

        With `keep_labels`, all later edits of the labels are made at that step.
        """
        step = checks.integer("step", step, at_least=0)
        if step > self.step:
            raise ValueError(f"step must be at most {self.step}, where the run is, but got {step}.")
        edits = tuple(
            edit if edit.step < step else replace(edit, step=step)
            for edit in self.edits
            if edit.step < step or (keep_labels and isinstance(edit, LabelEdit))
        )
        undone = (e for e in self.edits if e.step >= step and isinstance(e, Extend))
        history = before(self.history, step)
        if best := self.best if self.best and self.best.step <= step else None:
            best = replace(best, metrics=latest_scores_of(history, best.step) or best.metrics)
        return replace(
            self,
            goal=next((extension.earlier_goal for extension in undone), self.goal),
            step=step,
            edits=edits,
            history=history,
            snapshots=tuple(shot for shot in self.snapshots if shot.leads_to(edits, step)),
            best=best,
            keyframes={at: weights for at, weights in self.keyframes.items() if at <= step},
            called_at=min(self.called_at, step - 1),
        )
