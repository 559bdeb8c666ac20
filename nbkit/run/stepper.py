"""An engine with its feeder, for work that leaves the run's own course: it logs nothing."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import replace
from functools import partial

from nbkit.base import threads
from nbkit.data.feeder import Feeder
from nbkit.run import edits
from nbkit.run.engine import Engine, Result
from nbkit.run.record import Best, Record
from nbkit.run.snapshots import Snapshot, Snapshots

PATIENCE = 0.02
"""Seconds to wait for a batch before seeing whether something else is wanted."""


class CancelledError(Exception):
    pass


class Stepper:
    def __init__(self, engine: Engine, feeder: Feeder) -> None:
        self.engine = engine
        self.feeder = feeder
        self.cancelled = threading.Event()
        self.progress: tuple[int, int] | None = None
        """Steps done and steps in all, during a long command."""

    def try_step(self, step: int) -> bool:
        """Starts step number `step`, if its batch comes in time."""
        self.feeder.feed()
        if not self.feeder.loader._wait_ready(PATIENCE):
            return False
        self.feeder.loader.async_load_mem(self.engine.batch)
        self.engine.step(step)
        return True

    def step(self, step: int, wait: bool) -> list[Result]:
        while not (self.cancelled.is_set() or threads.ending.is_set()):
            if self.try_step(step):
                return self.engine.results(wait)
        raise CancelledError

    def jump(self, snapshot: Snapshot) -> None:
        self.engine.results(wait=True)
        self.engine.set_state(snapshot.state)
        self.feeder.seek(snapshot.step)

    def reach(self, record: Record) -> Record:
        """Puts the engine in the record's state. Gives the record with what that turned up."""
        if record.best is None and (step := record.history._best_step()) is not None:
            passed = self._recompute(record.at(step))
            metrics = record.history._validation_at(step)
            best = Best(step, metrics, self.engine.get_weights(), record.recipe)
            record = replace(record, best=best, snapshots=_merged(record.snapshots, passed))
        return replace(record, snapshots=_merged(record.snapshots, self._recompute(record)))

    def _recompute(self, record: Record) -> tuple[Snapshot, ...]:
        """Gives snapshots from along the way, the last at the end."""
        usable = [shot for shot in record.snapshots if shot.leads_to(record.edits, record.step)]
        start = max(usable, key=_position, default=Snapshot(0, (), self.engine.initial_state()))
        self.jump(start)
        ahead, passed = deque(record.edits[len(start.edits) :]), Snapshots()

        def snapshot(step: int) -> Snapshot:
            done = record.edits[: len(record.edits) - len(ahead)]
            return Snapshot(step, done, self.engine.get_state())

        for step in range(start.step, record.step + 1):
            self.progress = step - start.step, record.step - start.step
            edit_here = bool(ahead) and ahead[0].step == step
            if edit_here or step == record.step or passed.due():
                _check_finite(self.engine.results(wait=True))
                if step > start.step and (step == record.step or passed.due()):
                    passed.take(partial(snapshot, step))
            while ahead and ahead[0].step == step:
                edits.apply(ahead.popleft(), self.engine)
            if step < record.step:
                _check_finite(self.step(step, wait=False))
        return passed.kept


def _position(snapshot: Snapshot) -> tuple[int, int]:
    return snapshot.step, len(snapshot.edits)


def _merged(*groups: tuple[Snapshot, ...]) -> tuple[Snapshot, ...]:
    return tuple(sorted((shot for group in groups for shot in group), key=_position))


def _check_finite(results: list[Result]) -> None:
    if not all(result.finite for result in results):
        raise RuntimeError(
            "Recomputing diverged where the run itself did not. Its data has changed, or it was "
            "trained on another device and is unstable there."
        )
