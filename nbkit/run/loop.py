"""The training loop: the only code that touches a run's live state.

A driver calls `advance` again and again, and between two calls any of the commands.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Device
from nbkit.data.feeder import Feeder
from nbkit.data.loader import Slot, Usage
from nbkit.data.source import Supply
from nbkit.run import edits, memory, rate_search
from nbkit.run.autosave import Autosave
from nbkit.run.callbacks import Callback
from nbkit.run.edits import Edit
from nbkit.run.engine import Engine
from nbkit.run.journal import Journal, shelve
from nbkit.run.meters import LayerSample, Speedometer, sample_layers
from nbkit.run.profile import Profile
from nbkit.run.ranks import Leader
from nbkit.run.recipe import Recipe
from nbkit.run.record import Best, Record
from nbkit.run.status import ENDLESS, Status
from nbkit.run.stepper import Stepper
from nbkit.run.team import Team
from nbkit.run.validation import Preview, Validator

MOST_AMOUNTS = 1000


class Handover(NamedTuple):
    """All that another loop needs to stand in for one."""

    status: Status
    record: Record
    branches: tuple[Record, ...]


class Loop:
    UNHURRIED = frozenset({"preview"})
    """Commands that need not wait for the steps that a GPU is still working on."""
    LONG = frozenset({"restore", "rewind", "find_learning_rate", "profile", "take_over"})
    OFFHAND = frozenset({"loader_slot", "loader_slots", "loader_usage", "supply"})
    """Commands that any thread may carry out at any time."""

    def __init__(
        self,
        recipe: Recipe,
        device: Device,
        callbacks: tuple[Callback, ...],
        team: Team | None = None,
    ) -> None:
        self.recipe = recipe
        self.device = device
        self.engine = Engine(recipe, device) if team is None else Leader(recipe, device, team)
        self.feeder = Feeder(
            recipe.data, recipe.seed, self.engine.rows, device, recipe.target_check()
        )
        self.stepper = Stepper(self.engine, self.feeder)
        self.journal = Journal.blank(recipe)
        self.autosave: Autosave | None = None
        self.state = "idle"
        self._callbacks = callbacks
        self._uncalled: deque[Callback] = deque()
        self._intervals = {recipe.validate_every, *(c.every for c in callbacks if c.every)}
        self._validator = Validator(recipe)
        self._target: int | None = None
        self._halt_at = 0
        self._notes: tuple[str, ...] = ()
        self._notice = ""
        self._error: BaseException | None = None
        self._closed = False
        self._branches: tuple[Record, ...] = ()
        self._branch = 0
        self._speedometer = Speedometer()
        self._measure_next = False
        self._measured: LayerSample | None = None

    def status(self) -> Status:
        return Status(
            self.state,
            self.journal.step,
            self.recipe.data.steps_per_epoch,
            self._target,
            self.journal.goal,
            self._speedometer.speed,
            self.device.description,
            self.device.name,
            self.engine.arithmetic,
            self.journal.arithmetics,
            self._halt_at,
            self.journal.called_at,
            self.engine.optimizers,
            self.engine.frozen,
            self.journal.edits,
            self._notes,
            self._notice,
            self._error,
            self._closed,
            self._branch,
            len(self._branches),
        )

    # Training.

    def advance(self) -> None:
        """Takes one step, if a batch comes in time."""
        step = self.journal.step + self.engine.pending
        if (
            step == self._halt_at
            or any(step % interval == 0 for interval in self._intervals)
            or self.journal.snapshots.due()
            or step >= self.journal.next_keyframe
            or self._measure_next
            or (self.autosave is not None and self.autosave.due())
        ):
            self.settle()
            if self.state == "running":
                self._between_steps(step)
            if self.state != "running":
                return
        before = self.weights() if self._measure_next else None
        if self.stepper.try_step(step):
            self._absorb(wait=before is not None)
            if before is not None and self.journal.step > step:
                self._measure_next = False
                self._measured = sample_layers(self.engine, step + 1, before)

    def _between_steps(self, step: int) -> None:
        journal, regular = self.journal, step % self.recipe.validate_every == 0
        if step == self._halt_at and not self._is_finite():
            return self._diverge(math.nan)
        if journal.snapshots.due():
            journal.snapshots.take(lambda: journal.snapshot(self.engine))
        if step >= journal.next_keyframe:
            journal.keep_keyframe(self.engine)
        if regular or step == self._target:
            self._validate()
        if step > max(journal.called_at, 0):
            journal.called_at = step
            due = (c for c in self._callbacks if (step % c.every == 0 if c.every else regular))
            self._uncalled = deque(due)
        while self._uncalled:  # If one raises, the rest are called when the run goes on.
            self._uncalled.popleft().call(self)
        if self.state == "running" and step == self._halt_at:
            self._leave("paused" if step < (self._target or 0) else "idle")
        elif self.autosave is not None and self.autosave.due():
            self._save()

    def settle(self) -> None:
        """Waits for the steps that a GPU is still working on."""
        if self.engine.pending:
            self._absorb(wait=True)

    def _absorb(self, wait: bool) -> None:
        journal = self.journal
        for result in self.engine.results(wait):
            if not result.finite:
                return self._diverge(result.loss)
            journal.log.add_step(result.loss, result.rates, result.squared_norms, result.terms)
            journal.step += 1
        if self._speedometer.mark(journal.step):
            self.note(*self.recipe.data._take_warnings())

    def _validate(self) -> None:
        validation, journal = self.recipe.validation, self.journal
        if validation is not None and journal.log.last_step("validation/loss") != journal.step:
            journal.validated(self._validator.measure(self.engine.predictor), self.engine)
            self.note(*validation._take_warnings())

    def _is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in self.weights().values())

    def _diverge(self, loss: float) -> None:
        step = self.journal.step
        self.feeder.seek(step)
        if step and not self._is_finite():
            # The last update itself overflowed, so the last good state is the one before.
            record = self.record()
            kept = tuple(replace(edit, step=min(edit.step, step - 1)) for edit in record.edits)
            self._restore(replace(record.at(step - 1), edits=kept))
        what = "gradients are" if np.isfinite(loss) else "loss is"
        self.note(
            f"Training diverged at step {step}: the {what} not finite. The last finite state is "
            "kept. Rewind, and lower the learning rate."
        )
        self._leave("diverged")

    def fail(self, error: BaseException) -> None:
        with suppress(Exception):  # The device itself may be what failed.
            self.settle()
        self._error = error
        self.feeder.seek(self.journal.step)
        self._leave("failed")

    def give_up(self, error: BaseException) -> None:
        self.state, self._error = "failed", self._error or error

    def _leave(self, state: str) -> None:
        self.state = state
        if state == "idle":
            self._target = None
        self.feeder.rest()
        self.note(*self.recipe.data._take_warnings())
        self._save()

    def _save(self) -> None:
        if self.autosave is not None:
            self.note(*self.autosave.save(self.record))

    def note(self, *messages: str) -> None:
        if messages:
            self._notes, self._notice = self._notes + messages, messages[-1]

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This run is closed. To go on from it, use run.fork().")

    def _go(self, halt_at: int) -> None:
        self._check_open()
        self.state, self._halt_at, self._error, self._notice = "running", halt_at, None, ""
        self._speedometer.restart()
        if halt_at > self.journal.step and self.engine.arithmetic not in self.journal.arithmetics:
            self.journal.arithmetics += (self.engine.arithmetic,)

    @contextmanager
    def _detour(self) -> Iterator[Record]:
        """For work that moves the engine elsewhere. If it fails, the engine is put back."""
        here = self.record()
        try:
            yield here
        except BaseException:
            self.stepper.jump(here.snapshots[-1])
            raise
        finally:
            self.stepper.progress = None
            self.feeder.rest()

    def _restore(self, record: Record) -> None:
        with self._detour():
            self.journal = Journal(self.stepper.reach(record))
        self._uncalled.clear()
        self._measured = None
        self._branch += 1

    # Commands. Their arguments and results can all be serialised.

    def start(self, steps: int | None, until: int | None, repeated: bool = False) -> None:
        done = self.journal.step
        if steps is not None:
            target = done + steps
        elif until is not None:
            target = max(until, done)
        else:
            target = max(ENDLESS if self._target is None else self._target, done)
        self._go(target)
        self._target = self.journal.goal = target
        if not repeated and (steps, until) != (None, None):
            self.journal.amounts = (*self.journal.amounts[-MOST_AMOUNTS:], (steps, until))
        self._save()

    def step(self, steps: int) -> None:
        self._go(self.journal.step + steps)

    def resume(self) -> None:
        self._check_open()
        if self.state != "running" and self._target is not None:
            self.start(None, None)
        elif self.state == "failed":
            self._go(max(self._halt_at, self.journal.step))

    def pause(self) -> None:
        if self.state == "running":
            self._leave("idle" if self._target is None else "paused")

    def stop(self) -> None:
        if self._target is not None:
            self._target = self.journal.goal = None
        if self.state in ("running", "paused"):
            self._leave("idle")

    def retire(self) -> None:
        """Stops, but leaves the target in the autosave for whoever takes that over."""
        goal, autosave, self.autosave = self.journal.goal, self.autosave, None
        self.stop()
        if autosave is not None:
            self.note(*autosave.save(lambda: replace(self.record(), goal=goal)))
            autosave.release()

    def close(self) -> None:
        self.retire()
        self._closed = True
        self.feeder.close()

    def edit(self, action: str, group: str | None, arguments: dict[str, Any]) -> None:
        self._check_open()
        journal = self.journal
        journal.edits += (edits.apply(Edit(journal.step, action, group, arguments), self.engine),)
        if action == "stop":
            self._leave("idle")
        elif self.state != "running":
            self._save()

    def record(self, step: int | None = None) -> Record:
        record = self.journal.record(self.engine)
        return record if step is None else record.at(step)

    def hand_over(self) -> Handover:
        return Handover(self.status(), self.record(), self._branches)

    def take_over(self, handover: Handover) -> None:
        """Becomes that loop, and goes on training if it was."""
        status, record, self._branches = handover
        self._restore(record)
        if status.state == "running":
            self._go(status.halt_at)
        self.state, self._target, self._halt_at = status.state, status.target, status.halt_at
        self._notes, self._notice, self._error = status.notes, status.notice, status.error
        self._branch, self._closed = status.branch + 1, status.closed

    def restore(self, record: Record) -> None:
        """Becomes that run, halted, and with its target if that lies ahead."""
        self._check_open()
        self._restore(record)
        ahead = record.goal is not None and record.goal > record.step and not record.stopped
        self._target, self._error, self._notice = record.goal if ahead else None, None, ""
        self._leave("paused" if ahead else "idle")

    def rewind(self, step: int) -> None:
        here = self.record()
        there = here.at(step)
        self.restore(there)
        if (there.step, len(there.edits)) != (here.step, len(here.edits)):
            self._branches = shelve(self._branches, here)

    def branch(self, index: int) -> Record:
        record = self._branches[index]
        return replace(record, snapshots=self.journal.snapshots.kept + record.snapshots, goal=None)

    def find_learning_rate(self, group: str | None, rates: np.ndarray) -> rate_search.RateSearch:
        self._check_open()
        with self._detour() as here:
            found = rate_search.search(self.stepper, self.recipe, here.snapshots[-1], group, rates)
            self.stepper.jump(here.snapshots[-1])
        return found

    def profile(self) -> Profile:
        self._check_open()
        with self._detour() as here:
            self.stepper.step(here.step, wait=True)  # So that the buffers hold real values.
            measured = self.engine.profile()
            self.stepper.jump(here.snapshots[-1])
        return measured

    def prefetch(self) -> None:
        """Fills the ring of a run that is not training, so that there is something to look at."""
        if self.state != "running" and not self._closed:
            self.feeder.feed()
            self.feeder.rest()

    def weights(self) -> dict[str, np.ndarray]:
        return self.engine.get_weights()

    def past_weights(self) -> dict[int, Mapping[str, np.ndarray]]:
        return self.journal.past_weights(self.engine)

    def measure_layers(self) -> LayerSample | None:
        """Has the next step measured, and gives the last that was."""
        self._measure_next = True
        return self._measured

    def set_loader(self, buffers: int | None, workers: int | None) -> None:
        self._check_open()
        if workers is not None:
            vars(self.recipe.data)["workers"] = workers
        if buffers is not None:
            self.feeder.resize(buffers, self.journal.step)
            self.prefetch()

    def loader_slots(self, samples: int, only: int | None) -> list[Slot]:
        return self.feeder.loader.inspect(samples, only)

    def loader_slot(self, index: int) -> Slot:
        return self.feeder.loader._whole_slot(index)

    def loader_usage(self) -> Usage:
        return self.feeder.loader._usage()

    def supply(self) -> Supply:
        return self.recipe.data._supply()

    def aim(self, target: int) -> None:
        """Sets the target without starting."""
        self._target = self.journal.goal = target
        self._leave("paused")

    def best(self) -> Best | None:
        return self.journal.best

    def preview(self, count: int) -> Callable[[], Preview]:
        """The driver calls the result on the asking thread, so training does not wait for it."""
        step = self.journal.step + self.engine.pending
        return self._validator.preview(self.engine.predictor, step, count)


def new_loop(
    recipe: Recipe, device: Device, callbacks: tuple[Callback, ...], team: Team | None = None
) -> Loop:
    with suppress(MemoryError), device.active():
        return Loop(recipe, device, callbacks, team)
    raise memory.out_of_memory(recipe, device)
