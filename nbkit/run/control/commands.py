"""All that can be asked of a loop. Commands and their results can be sent to another process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform

import numpy as np

from nbkit.batches import GPULoader
from nbkit.batches.batches import ReadStats
from nbkit.optim.stretching import fitted_schedules
from nbkit.run.control import rate_search
from nbkit.run.control.loop import Loop, LoopState
from nbkit.run.engine.meters import LayerSample, sample_layers
from nbkit.run.engine.profile import Profile
from nbkit.run.own_code import code_check
from nbkit.run.scoring import preview
from nbkit.run.state.branches import Branch, add_branch, unused_name
from nbkit.run.state.edits import Edit
from nbkit.run.state.extension import Extend
from nbkit.run.state.recompute import Recomputation
from nbkit.run.state.record import Best, Record
from nbkit.run.state.status import ENDLESS, UNTIL_LABELLED

R = TypeVar("R")

MOST_AMOUNTS = 1000


@dataclass_transform(frozen_default=True)
class Command(Generic[R]):
    """A request that a driver has the loop carry out between two steps. `R` is its result."""

    read_only: ClassVar[bool] = False
    """It changes no result, so a copy of the run may answer in the run's place."""
    long: ClassVar[bool] = False
    """It may take many steps. It reports progress, and can be cancelled."""
    any_thread: ClassVar[bool] = False
    """The caller's thread applies it, at once."""
    deferred: ClassVar[bool] = False
    """`apply` only starts the work, and returns a function that the caller's thread finishes."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, eq=False)(cls)

    def apply(self, loop: Loop) -> R:
        raise NotImplementedError


# Starting and halting.


class Start(Command[None]):
    """Train `steps` more steps, or `until` a step, or else to the present target.

    Without any of those, train for as long as the schedules last. A run that is given no length
    follows its labels: it goes on until it has learnt them, and rests.
    """

    steps: int | None = None
    until: int | None = None
    repeated: bool = False
    """Whether the run was asked for this before it was restored."""

    def end(self, step: int, target: int | None) -> int | None:
        """Return where training ends, for a run that is at `step` and has a `target`."""
        if self.steps is not None:
            return step + self.steps
        return target if self.until is None else self.until

    def apply(self, loop: Loop) -> None:
        journal, amount = loop.journal, (self.steps, self.until)
        end = self.end(journal.step, loop.target)
        status = loop.status()
        loop.check_open()
        if end is None or end == ENDLESS:
            has_end = journal.step < status.schedules_end < ENDLESS
            labels_decide = end is None and status.is_painted and not has_end
            if not labels_decide and (end := status.schedules_end) <= journal.step:
                return
            loop.schedules_target = end
        elif amount != (None, None) and not self.repeated:
            loop.schedules_target = None
        loop.follows_labels, loop.is_held = amount == (None, None), False
        target = max(end or 0, journal.step)
        if end is not None:
            loop.target = journal.goal = target
        loop.run_until(target)
        if not self.repeated and amount != (None, None):
            journal.amounts = (*journal.amounts[-MOST_AMOUNTS:], amount)
        loop.save()


class TakeSteps(Command[None]):
    """Take some steps and halt. They come after any such steps that are still to be taken."""

    count: int

    def apply(self, loop: Loop) -> None:
        if self.count:
            loop.check_labelled()
        is_stepping = loop.state == "running" and loop.halt_at != loop.target
        is_stepping, loop.follows_labels = is_stepping and not loop.follows_labels, False
        loop.run_until((loop.halt_at if is_stepping else loop.journal.step) + self.count)


class MoveTarget(Command[None]):
    """Add steps to the target, or to the present step without one, and fit the schedules to it."""

    steps: int

    def apply(self, loop: Loop) -> None:
        status = loop.status()
        planned, epoch = max(status.end or 0, status.steps_done), status.steps_per_epoch
        target = planned + self.steps
        schedules = fitted_schedules(status.optimizers, planned / epoch, target / epoch)
        loop.schedules_target = None
        loop.edit(Extend(self.steps, status.goal, schedules))
        if loop.state == "running" and (loop.halt_at == loop.target or loop.follows_labels):
            loop.halt_at = target
        loop.target = loop.journal.goal = target
        loop.state = "paused" if loop.state in ("idle", "resting") else loop.state
        loop.save()


class Resume(Command[None]):
    def apply(self, loop: Loop) -> None:
        loop.check_open()
        if loop.state != "running" and (loop.target is not None or loop.status().is_painted):
            keeps_length = loop.target is not None and not loop.follows_labels
            Start(until=loop.target if keeps_length else None, repeated=True).apply(loop)
        elif loop.state == "failed":
            loop.run_until(max(loop.halt_at, loop.journal.step))


class SetTarget(Command[None]):
    """Set the target without starting."""

    target: int

    def apply(self, loop: Loop) -> None:
        loop.target = loop.journal.goal = self.target
        loop.halt("paused")


class Pause(Command[None]):
    holds: bool = True
    """Whether a person asks for it, so that labels must not start the run again."""

    def apply(self, loop: Loop) -> None:
        loop.pause()
        loop.is_held |= self.holds
        if self.holds and loop.state in UNTIL_LABELLED:
            loop.state = "paused"


class Stop(Command[None]):
    validates: bool = True
    """Whether the step that training ends at is validated."""

    def apply(self, loop: Loop) -> None:
        loop.follows_labels, loop.is_held = False, True
        if loop.target is not None:
            loop.target = loop.journal.goal = None
        if loop.state in ("running", "paused", *UNTIL_LABELLED):
            try:
                if self.validates and loop.journal.step and not code_check.problem(loop.recipe):
                    loop.validate()
            finally:
                loop.halt("idle")


class Retire(Command[None]):
    """Stop, and release the autosave with the target in it, for the run that replaces this one.

    If that last save fails, this does all the rest and then raises.
    """

    def apply(self, loop: Loop) -> None:
        goal, autosave, loop.autosave = loop.journal.goal, loop.autosave, None
        Stop(validates=False).apply(loop)
        if autosave is not None:
            branch = loop.branches.__getitem__
            autosave.save(lambda: replace(loop.record(), goal=goal), loop.status(), branch)
            autosave.release()
            autosave.check()


class Close(Retire):
    def apply(self, loop: Loop) -> None:
        try:
            super().apply(loop)
        finally:
            loop.closed = True
            loop.prefetcher.close()


# Changes.


class MakeEdit(Command[None]):
    edit: Edit

    def apply(self, loop: Loop) -> None:
        loop.edit(self.edit)


class Paint(MakeEdit):
    """Edit the labels, and have the run learn them unless somebody has paused it."""

    def apply(self, loop: Loop) -> None:
        loop.edit(self.edit, wakes=True)


class EditLabels(Command[None]):
    """Make many edits of the labels at the cost of one."""

    edits: tuple[Edit, ...]

    def apply(self, loop: Loop) -> None:
        loop.edit(*self.edits)


class SetLoader(Command[None]):
    buffers: int | None
    workers: int | None

    def apply(self, loop: Loop) -> None:
        loop.check_open()
        if self.workers is not None:
            loop.recipe.data.workers = loop.engine.data.workers = self.workers
        if self.buffers is not None:
            loop.stepper.resize(self.buffers, loop.journal.step)
            Prefetch().apply(loop)


class Note(Command[None]):
    """Add a warning to the run's status."""

    message: str

    def apply(self, loop: Loop) -> None:
        loop.note(self.message)


# Commands that take many steps.


class Restore(Command[None]):
    """Become a recorded run, halted, and with its target if that lies ahead."""

    long = True
    record: Record
    abandoned: tuple[Branch, ...] = ()
    """To add to the run's branches."""

    def apply(self, loop: Loop) -> None:
        loop.check_open()
        record, warnings = self.record, loop.restore(self.record)
        loop.branches = functools.reduce(add_branch, self.abandoned, loop.branches)
        ahead = record.goal is not None and record.goal > record.step and not record.stopped
        loop.target, loop.error, loop.notice = record.goal if ahead else None, None, ""
        loop.follows_labels = False
        loop.note(*warnings)
        loop.halt("paused" if ahead else "idle")


class Rewind(Command[None]):
    long = True
    step: int
    keep_labels: bool = True
    taken: frozenset[str] = frozenset()
    """The names that the abandoned branch must not get."""

    def apply(self, loop: Loop) -> None:
        here = loop.record()
        there = here.at(self.step, self.keep_labels)
        name = unused_name(f"abandoned at {here.step:,}", {*self.taken, *loop.status().abandoned})
        has_moved = (there.step, there.edits) != (here.step, here.edits)
        Restore(there, (Branch(name, here),) if has_moved else ()).apply(loop)
        if has_moved:
            for each in loop.event_files:
                each.note_rewind(loop.journal, here.step)
            loop.write_events()


class LoadState(Command[None]):
    """Take another loop's place, and go on training if that loop was."""

    long = True
    state: LoopState

    def apply(self, loop: Loop) -> None:
        status, record, loop.branches = self.state
        warnings = loop.restore(record)
        loop.follows_labels, loop.is_held = status.follows_labels, status.is_held
        if status.state == "running":
            loop.run_until(status.halt_at)
        loop.state, loop.target, loop.halt_at = status.state, status.target, status.halt_at
        loop.notes, loop.notice, loop.error = status.notes, status.notice, status.error
        loop.branch, loop.closed = status.branch + 1, status.closed
        loop.note(*warnings)
        loop.check_precision()


class Verify(Command[list[str]]):
    """Take the run's first steps again, for some seconds. Return a warning if they differ."""

    long = read_only = True
    seconds: float

    def apply(self, loop: Loop) -> list[str]:
        loop.check_open()
        recomputation = Recomputation(loop.stepper)
        with loop.borrowing_engine() as here:
            recomputation.verify(here, self.seconds)
        return recomputation.warnings


class FindLearningRate(Command[rate_search.RateSearch]):
    long = True
    group: str | None
    rates: np.ndarray

    def apply(self, loop: Loop) -> rate_search.RateSearch:
        loop.check_open()
        loop.check_labelled()
        with loop.borrowing_engine() as here:
            now = here.snapshots[-1]
            return rate_search.search(loop.stepper, loop.recipe, now, self.group, self.rates)


class TimeOperations(Command[Profile]):
    long = True

    def apply(self, loop: Loop) -> Profile:
        loop.check_open()
        with loop.borrowing_engine() as here:
            loop.stepper.step(here.step, wait=True)  # So that the buffers hold real values.
            return Profile(tuple(loop.engine.time_operations()))


# Reading.


class GetState(Command[LoopState]):
    def apply(self, loop: Loop) -> LoopState:
        return loop.export()


class Query(Command[R]):
    read_only = True


class GetRecord(Query[Record]):
    step: int | None = None
    keep_labels: bool = False

    def apply(self, loop: Loop) -> Record:
        record = loop.record()
        return record if self.step is None else record.at(self.step, self.keep_labels)


class GetBranch(Query[Branch]):
    index: int

    def apply(self, loop: Loop) -> Branch:
        name, record = loop.branches[self.index]
        shared = (s for s in loop.journal.snapshots.kept if s.leads_to(record.edits, record.step))
        record = replace(record, snapshots=(*shared, *record.snapshots), goal=None)
        return Branch(name, record.thinned())


class GetWeights(Query[dict[str, np.ndarray]]):
    averaged: bool = False

    def apply(self, loop: Loop) -> dict[str, np.ndarray]:
        return loop.engine.get_weights(self.averaged)


class GetPastWeights(Query[dict[int, Mapping[str, np.ndarray]]]):
    def apply(self, loop: Loop) -> dict[int, Mapping[str, np.ndarray]]:
        return loop.journal.past_weights(loop.engine)


class GetBest(Query[Best | None]):
    def apply(self, loop: Loop) -> Best | None:
        return loop.journal.best


class MeasureLayers(Query[list[LayerSample]]):
    """Have the next step measured, and return the steps after `after` that were."""

    after: int

    def apply(self, loop: Loop) -> list[LayerSample]:
        loop.measure_next = True
        return [sample for sample in loop.measured if sample[0] > self.after]


class TryStep(Query[LayerSample | None]):
    """Measure the next step of a run that is halted, and take that step back."""

    long = True

    def apply(self, loop: Loop) -> LayerSample | None:
        if loop.closed or loop.state in ("running", "failed"):
            return None
        with loop.borrowing_engine() as here:
            loop.stepper.step(here.step, wait=True)
            return sample_layers(loop.engine, here.step + 1, here.snapshots[-1].state.weights)


class GetPreview(Query[preview.Preview]):
    """Predict a few fixed examples, without making training wait for a GPU."""

    deferred = True
    count: int

    def apply(self, loop: Loop) -> Any:
        step, unscored = loop.journal.step + loop.engine.pending, loop.engine.overrides.unscored
        with loop.engine.averaged_weights():
            return loop.previewer.start(loop.engine.predictor, step, self.count, unscored)


class Prefetch(Query[None]):
    """Fill the ring of a run that is not training, so that there is something to look at."""

    def apply(self, loop: Loop) -> None:
        if loop.state != "running" and not loop.closed:
            loop.prefetcher.feed()
            loop.prefetcher.rest()


class ReadLoader(Query[R]):
    any_thread = True
    read: Callable[[GPULoader], R]

    def apply(self, loop: Loop) -> R:
        return self.read(loop.prefetcher.loader)


class GetReadStats(Query[ReadStats]):
    any_thread = True

    def apply(self, loop: Loop) -> ReadStats:
        return loop.recipe.data.read_stats()
