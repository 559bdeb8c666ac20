"""Brings an engine to a recorded step, and notices if the losses are not the logged ones."""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from nbkit.base import code
from nbkit.base.arguments import types_in
from nbkit.batches.manifest import why_batches_differ
from nbkit.nn.attributes import own_types
from nbkit.run.engine.state import Group, State, StepResult
from nbkit.run.engine.stepper import Stepper
from nbkit.run.state.edits import apply_all, overrides_after
from nbkit.run.state.history import best_step, latest_scores_of
from nbkit.run.state.record import Best, Record
from nbkit.run.state.snapshots import Snapshot, Snapshots, least_bytes


def compare(record: Record, first: int, losses: np.ndarray, arithmetic: str) -> list[str]:
    """Return a warning if `losses`, recomputed from step `first` on, are not the logged ones."""
    logged = record.history["loss"][first : first + len(losses)]
    (differing,) = np.nonzero(logged != losses[: len(logged)])
    if not len(differing) or set(record.arithmetics) - {arithmetic}:
        return []
    index, recipe = int(differing[0]), record.recipe
    made = (edit for edit in record.edits if edit.step <= first + index)
    data = overrides_after(made, recipe).data(recipe)
    causes = why_batches_differ(data, first + index, recipe.seed)
    parts = [recipe.model, recipe.optimizer, recipe.loss, [edit.arguments for edit in record.edits]]
    kinds = [*types_in(parts), *own_types(recipe.model)]
    if own := sorted({code.name_of(cls) for cls in kinds if not code.is_ours(cls)}):
        causes.append(
            f"{', '.join(own)} is impure: it draws its own random numbers, or reads a value that "
            "has changed"
        )
    causes += ["PyTorch has no deterministic algorithm for an operation"] * (not recipe.has_graph)
    return [
        f"Computed again, this run differs from step {first + index:,} on: the loss there was "
        f"{logged[index]:.9g} and is now {losses[index]:.9g}. The likely cause is that "
        f"{', or that '.join(causes) or 'its data has changed'}."
    ]


class Recomputation:
    """Takes a record's steps again. `warnings` then says where they first differed, if they did."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._engine = stepper, stepper.engine
        self.warnings: list[str] = []

    def reach(self, record: Record) -> Record:
        """Put the engine in the record's state. Return the record with snapshots from the way."""
        step = None if record.best else best_step(record.history, record.recipe.monitor)
        if step is not None:
            passed = self._run(record.at(step))
            metrics = latest_scores_of(record.history, step)
            best = Best(step, metrics, self._engine.get_weights(averaged=True), record.recipe)
            record = replace(record, best=best, snapshots=_merged(record.snapshots, passed))
        return replace(record, snapshots=_merged(record.snapshots, self._run(record)))

    def verify(self, record: Record, seconds: float) -> None:
        """Take as many of the record's first steps as fit in the time."""
        with suppress(_DivergedError):
            self._run(replace(record, snapshots=()), time.monotonic() + seconds)

    def _run(self, record: Record, deadline: float = float("inf")) -> tuple[Snapshot, ...]:
        """Return snapshots from along the way, the last at the end."""
        stepper, engine = self._stepper, self._engine
        usable = [shot for shot in record.snapshots if shot.leads_to(record.edits, record.step)]
        start = max(usable, key=_position) if usable else _initial(record)
        stepper.jump(start.step, start.state)
        ahead, passed, losses = deque(record.edits[len(start.edits) :]), Snapshots(), list[float]()

        def snapshot(step: int) -> Snapshot:
            done = record.edits[: len(record.edits) - len(ahead)]
            return Snapshot(step, done, engine.get_state())

        def differences() -> list[str]:
            return self.warnings or compare(record, start.step, np.array(losses), engine.arithmetic)

        def take(results: list[StepResult]) -> None:
            losses.extend(result.loss for result in results)
            if not all(result.finite for result in results):
                self.warnings = differences()
                why = self.warnings or ["It was trained on another device, and is unstable here."]
                raise _DivergedError(f"Recomputing diverged where the run itself did not. {why[0]}")

        for step in range(start.step, record.step + 1):
            stepper.progress = step - start.step, record.step - start.step
            last = step == record.step or time.monotonic() > deadline
            if (ahead and ahead[0].step == step) or last or passed.due():
                take(engine.results(wait=True))
                if step > start.step and (step == record.step or passed.due()):
                    passed.take(step, least_bytes(record.recipe, engine), partial(snapshot, step))
            due = []
            while ahead and ahead[0].step == step:
                due.append(ahead.popleft())
            apply_all(due, engine, record.recipe)
            if last:
                break
            take(stepper.step(step, wait=False))
        stepper.follow_data(step)
        self.warnings = differences()
        return passed.kept


class _DivergedError(RuntimeError):
    pass


def _initial(record: Record) -> Snapshot:
    groups = {name: Group(optimizer) for name, optimizer in record.recipe.optimizer.mapping.items()}
    return Snapshot(0, (), State(record.recipe.model.state_dict(), {}, groups))


def _position(snapshot: Snapshot) -> tuple[int, int]:
    return snapshot.step, len(snapshot.edits)


def _merged(*groups: tuple[Snapshot, ...]) -> tuple[Snapshot, ...]:
    return tuple(sorted((shot for group in groups for shot in group), key=_position))
