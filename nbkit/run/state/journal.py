"""What a run remembers of its past."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nbkit.batches import Crops
from nbkit.run.engine.engine import Engine
from nbkit.run.recipe import Recipe
from nbkit.run.scores import Scores
from nbkit.run.state.edits import Edit
from nbkit.run.state.history import Log
from nbkit.run.state.record import Best, Record
from nbkit.run.state.snapshots import Snapshot, Snapshots, least_bytes

KEYFRAME_BYTES = 64 * 2**20


class Journal:
    """The growing counterpart of a Record. A rewind replaces it with a new one."""

    def __init__(self, record: Record) -> None:
        self.recipe = record.recipe
        self.step = record.step
        self.edits: tuple[Edit, ...] = record.edits
        self.log = Log(record.history)
        data = record.recipe.data
        is_large = isinstance(data, Crops) and data.window_cutter.pairs.is_large
        self.snapshots = Snapshots(record.snapshots, is_large)
        self.best = record.best
        self.goal = record.goal
        self.called_at = record.called_at
        self.arithmetics = record.arithmetics
        self.amounts = record.amounts
        self.keyframes = record.keyframes
        self.next_keyframe = self._after(max(record.keyframes, default=record.step))

    @classmethod
    def blank(cls, recipe: Recipe) -> Journal:
        history = Log.blank(list(recipe.optimizer.mapping), recipe.task.terms)
        return cls(Record(recipe, 0, (), history, (), None, None, 0, ()))

    def snapshot(self, engine: Engine) -> Snapshot:
        return Snapshot(self.step, self.edits, engine.get_state())

    def keep_snapshot(self, engine: Engine) -> None:
        nbytes = least_bytes(self.recipe, engine)
        self.snapshots.take(self.step, nbytes, lambda: self.snapshot(engine))

    def record(self, engine: Engine) -> Record:
        """Return the run as it is now. The record's last snapshot is the present state."""
        return Record(
            self.recipe,
            self.step,
            self.edits,
            self.log.until(self.step),
            (*self.snapshots.kept, self.snapshot(engine)),
            self.best,
            self.goal,
            self.called_at,
            self.arithmetics,
            self.amounts,
            self.keyframes,
        )

    def _after(self, step: int) -> int:
        return max(step + 1, round(1.5 * step))

    def keep_keyframe(self, engine: Engine) -> None:
        self.next_keyframe = self._after(self.step)
        if self.recipe.trained_bytes > KEYFRAME_BYTES:
            return
        weights = engine.get_weights(averaged=True)
        kept = [*self.keyframes.items(), (self.step, weights)]
        nbytes = sum(values.nbytes for values in weights.values())
        while len(kept) * nbytes > KEYFRAME_BYTES:
            kept = kept[1::2]
        self.keyframes = dict(kept)

    def past_weights(self, engine: Engine) -> dict[int, Mapping[str, np.ndarray]]:
        """Return the weights that predict, at every step for which they are kept."""
        usable = (shot for shot in self.snapshots.kept if shot.leads_to(self.edits, self.step))
        past = {0: self.recipe.model.state_dict(), **self.keyframes}
        return (
            past
            | {shot.step: shot.state.get_weights(averaged=True) for shot in usable}
            | {self.step: engine.get_weights(averaged=True)}
        )

    def validated(self, metrics: Mapping[str, float], engine: Engine) -> None:
        for name, value in metrics.items():
            self.log.add(f"validation/{name}", self.step, value)
        if self.recipe.monitor.is_better(metrics, self.best.metrics if self.best else None):
            self.best = Best(
                self.step, Scores(metrics), engine.get_weights(averaged=True), self.recipe
            )
