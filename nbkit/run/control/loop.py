"""The training loop: the only code that touches a run's live state.

A driver calls `advance` again and again, and applies commands between two calls.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbkit.backend import Device
from nbkit.run.control.callbacks import Callback, Moment, TensorBoard
from nbkit.run.engine import memory
from nbkit.run.engine.choice import new_engine, new_rank
from nbkit.run.engine.engine import Engine
from nbkit.run.engine.meters import LayerSample, Speedometer, sample_layers, thinned
from nbkit.run.engine.parallel.process_group import ProcessGroup
from nbkit.run.engine.stepper import Stepper
from nbkit.run.io.autosave import Autosave
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe
from nbkit.run.scoring.preview import Previewer
from nbkit.run.scoring.validator import Validator
from nbkit.run.state.branches import Branch
from nbkit.run.state.edits import EarlyStop, Edit, LabelEdit, apply_all
from nbkit.run.state.journal import Journal
from nbkit.run.state.recompute import Recomputation
from nbkit.run.state.record import Record
from nbkit.run.state.status import ENDLESS, NO_LABELS, Status

UNLABELLED_STEPS = 100
SECONDS_A_CALL, SECONDS_IN_FLIGHT = 0.01, 0.02
"""About how much work a GPU gets at a time, and in all. A command waits for that to be done."""
SECONDS_VALIDATING = 0.05
"""A validation is interrupted this often, to answer commands."""


class LoopState(NamedTuple):
    """All that another loop needs to go on in a loop's place."""

    status: Status
    record: Record
    branches: tuple[Branch, ...]


class Loop:
    """Takes steps, and logs, validates, saves and calls callbacks between them."""

    def __init__(
        self, recipe: Recipe, device: Device, engine: Engine, callbacks: tuple[Callback, ...]
    ) -> None:
        self.recipe, self.device, self.engine = recipe, device, engine
        self.stepper = Stepper(engine, recipe, device)
        self.prefetcher = self.stepper.prefetcher
        self.validator, self.previewer = Validator(recipe), Previewer(recipe)
        self.journal = Journal.blank(recipe)
        self.autosave: Autosave | None = None
        self.state = "idle"
        self.target: int | None = None
        self.schedules_target: int | None = None
        """The target, if nobody gave one and it is where the schedules end."""
        self.halt_at = 0
        self.follows_labels = self.is_held = False
        self.notes: tuple[str, ...] = ()
        self.notice = ""
        self.error: BaseException | None = None
        self.closed = False
        self.branches: tuple[Branch, ...] = ()
        self.branch = 0
        self.measure_next = False
        self.measured: list[LayerSample] = []
        self._callbacks = callbacks
        self.event_files = [c._event_files() for c in callbacks if isinstance(c, TensorBoard)]
        self._uncalled: deque[Callback] = deque()
        self._intervals = {recipe.validate_every, *(c.every for c in callbacks if c.every)}
        self._speedometer = Speedometer()
        self._is_miscompiled = bool(code_check.problem(recipe)) and recipe.has_graph
        engine.before_tracing = functools.partial(code_check.check, recipe)
        self.check_precision()

    def check_precision(self) -> None:
        """Note, once, that a run which asks for bfloat16 does not get it."""
        message = (
            f"This run has precision='bf16', but trains in float32 here: {self.device.description} "
            "has no bfloat16 instructions."
        )
        is_met = self.recipe.precision == "fp32" or self.device.has_bfloat16
        if not is_met and message not in self.notes:
            self.note(message)

    def status(self) -> Status:
        return Status(
            self.state,
            self.journal.step,
            self.recipe.steps_per_epoch,
            self.target,
            self.journal.goal,
            self._speedometer.speed,
            self.device.description,
            self.device.name,
            self.engine.arithmetic,
            self.journal.arithmetics,
            self.halt_at,
            self.journal.called_at,
            self.engine.optimizers,
            self.engine.frozen,
            self.journal.edits,
            self.notes,
            self.notice,
            self.error,
            self.closed,
            self.branch,
            tuple(branch.name for branch in self.branches),
            self.engine.data.has_labels,
            self.engine.overrides.labelled_at,
            self.follows_labels,
            self.is_held,
        )

    def advance(self) -> None:
        """Start one step or, on a GPU, the next few, if their batches come in time."""
        code_check.check_step(self.recipe)
        step, speed = self.journal.step + self.engine.pending, self._speedometer.speed
        if (
            step == self.halt_at
            or any(step % interval == 0 for interval in self._intervals)
            or self.journal.snapshots.due()
            or step >= self.journal.next_keyframe
            or 0 < speed * SECONDS_IN_FLIGHT <= self.engine.pending
            or self.measure_next
            or (self.autosave is not None and self.autosave.interval_is_over)
        ):
            self.synchronize()
            if self.state == "running" and step == self.halt_at and not self._is_finite():
                self._diverge(math.nan)
            ends = self.halt_at if self.follows_labels else self.target
            is_due = self.validator.is_regular(step) or step == ends
            if self.state == "running" and is_due and not self.validate(SECONDS_VALIDATING):
                return
            if self.state == "running":
                self._between_steps(step)
            if self.state != "running":
                return
            code_check.check_step(self.recipe)  # Callbacks and validation take their time.
        before = self.engine.get_weights() if self.measure_next else None
        stops = (step + interval - step % interval for interval in self._intervals)
        end = min(self.halt_at, self.journal.next_keyframe, *stops)
        most = 1 if before is not None else max(min(end - step, int(speed * SECONDS_A_CALL)), 1)
        if self.stepper.try_step(step, most):
            self._log_results(wait=before is not None)
            if before is not None and self.journal.step > step:
                self.measure_next = False
                sample = sample_layers(self.engine, step + 1, before)
                self.measured = thinned([*self.measured, sample])

    def _between_steps(self, step: int) -> None:
        journal, regular = self.journal, step % self.recipe.validate_every == 0
        if journal.snapshots.due():
            journal.keep_snapshot(self.engine)
        if step >= journal.next_keyframe:
            journal.keep_keyframe(self.engine)
            self.measure_next |= bool(journal.keyframes)  # Not if the model is too large for them.
        data = self.recipe.data  # One without masks has labels whenever it trains.
        if (regular or step == self.halt_at) and step and data.may_ignore and data.has_labels:
            self._check_labels()
        if step > max(journal.called_at, 0):
            journal.called_at = step
            due = (c for c in self._callbacks if (step % c.every == 0 if c.every else regular))
            self._uncalled = deque(due)
        while self._uncalled:  # If one raises, the rest are called when the run goes on.
            self._uncalled.popleft().call(Moment(journal, self.engine, self.edit))
        self.write_events()
        if self.state == "running" and step == self.halt_at:
            rests = self.follows_labels and self.engine.overrides.labelled_at is not None
            self.halt("paused" if step < (self.target or 0) else "resting" if rests else "idle")
        elif self.autosave is not None and self.autosave.interval_is_over:
            self.save()

    def synchronize(self) -> None:
        """Wait for the steps that a GPU is still working on."""
        if self.engine.pending:
            self._log_results(wait=True)

    def _log_results(self, wait: bool) -> None:
        journal = self.journal
        for result in self.engine.results(wait):
            if not result.finite:
                return self._diverge(result.loss)
            journal.log.add_step(result.loss, result.rates, result.squared_norms, result.terms)
            journal.step += 1
        if self._speedometer.mark(journal.step):
            self.note(*self.recipe.data.take_warnings())

    def validate(self, seconds: float = math.inf) -> bool:
        """Validate the present step for about so long. Return False if there is more to do."""
        if (validation := self.recipe.validation) is None:
            return True
        is_done = self.validator.validate(self.journal, self.engine, seconds)
        self.note(*validation.take_warnings())
        return is_done

    def _check_labels(self) -> None:
        losses = self.journal.log.until(self.journal.step)["loss"][-UNLABELLED_STEPS:]
        message = (
            "The loss has been exactly zero for a while, as it is when every target is NaN. "
            "Check any transform or, if labels are sparse, use Crops(..., sampling='labels')."
        )
        if len(losses) > 2 and not losses.any() and message not in self.notes:
            self.note(message)

    def _is_finite(self) -> bool:
        """Return whether all weights are finite, apart from such as a mask that never was."""
        weights = self.engine.get_weights()
        suspects = [key for key, values in weights.items() if not np.isfinite(values).all()]
        initial = self.recipe.model.state_views() if suspects else {}
        return all(np.array_equal(weights[key], initial[key], equal_nan=True) for key in suspects)

    def _diverge(self, loss: float) -> None:
        step = self.journal.step
        self.stepper.seek(step)
        if step and not self._is_finite():
            # The last update itself overflowed, so the last good state is the one before.
            record = self.record()
            kept = tuple(replace(edit, step=min(edit.step, step - 1)) for edit in record.edits)
            self.note(*self.restore(replace(record.at(step - 1), edits=kept)))
        what = "gradients are" if np.isfinite(loss) else "loss is"
        self.note(
            f"Training diverged at step {step}: the {what} not finite. The last finite state is "
            "kept. Rewind, and lower the learning rate."
            + " At step 0, look for NaN in the inputs, or a logarithm of zero in the loss."
            * (not step)
        )
        self.halt("diverged")

    def fail(self, error: BaseException) -> None:
        with suppress(Exception):  # The device itself may be what failed.
            self.synchronize()
        self.error = error
        self.stepper.seek(self.journal.step)
        self.halt("failed")

    def give_up(self, error: BaseException) -> None:
        self.state, self.error = "failed", self.error or error

    def pause(self) -> None:
        if self.state == "running":
            self.halt(self.status().state_when_paused)

    def halt(self, state: str) -> None:
        self.state = state
        if state in ("idle", "resting"):
            self.target = None
        self.prefetcher.rest()
        self.note(*self.recipe.data.take_warnings())
        self.write_events()
        self.save()

    def write_events(self) -> None:
        for each in self.event_files:
            self.note(*each.write(self.journal))

    def save(self) -> None:
        if (autosave := self.autosave) is not None:
            if self.notice == str(autosave.error):
                self.notice = ""
            problems = autosave.save(self.record, self.status(), self.branches.__getitem__)
            self.note(*problems)
            if autosave.error is not None and self.state != "running" and not problems:
                self.notice = str(autosave.error)

    @property
    def has_unsaved_edits(self) -> bool:
        return self.autosave is not None and self.autosave.lacks_edits(self.status())

    def save_edits(self, at_once: bool = False) -> None:
        """Save a halted run's edits, unless so many have come that this should wait."""
        if self.autosave is None or self.state == "running" or not self.has_unsaved_edits:
            return
        if at_once or self.autosave.is_due(self.status()):
            self.save()

    def note(self, *messages: str) -> None:
        if messages:
            self.notes, self.notice = self.notes + messages, messages[-1]

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This run is closed. To go on from it, use run.fork().")
        if self._is_miscompiled:
            raise ValueError(
                "This run had to be compiled again while a global or a closure that its code reads "
                "had another value. Set that back, and go on with run.fork()."
            )

    def check_labelled(self) -> None:
        if not self.engine.data.has_labels:
            raise ValueError(NO_LABELS)

    def run_until(self, halt_at: int) -> None:
        """Train until a step or, if the run follows its labels, until it rests."""
        self.check_open()
        self.state, self.halt_at, self.error, self.notice = "running", halt_at, None, ""
        self._follow_labels()
        self._speedometer.restart()
        for each in self.event_files:
            each.is_wanted = True
        if (
            self.halt_at > self.journal.step
            and self.engine.arithmetic not in self.journal.arithmetics
        ):
            self.journal.arithmetics += (self.engine.arithmetic,)

    def _follow_labels(self) -> None:
        """Have a running loop go on for new labels, and wait if it has none."""
        if self.follows_labels:
            self.halt_at = self.status().rest_at
        wants_steps = self.follows_labels or self.halt_at > self.journal.step
        if wants_steps and not self.engine.data.has_labels:
            self.halt("waiting")

    @contextmanager
    def borrowing_engine(self, comes_back: bool = True) -> Iterator[Record]:
        """Lend the engine to other work. It is put back if that fails, or if it `comes_back`."""
        here, failed = self.record(), True
        try:
            yield here
            failed = False
        finally:
            if failed or comes_back:
                self.stepper.jump(here.step, here.snapshots[-1].state)
            self.stepper.progress = None
            self.prefetcher.rest()

    def restore(self, record: Record) -> list[str]:
        """Become the recorded run. Return a warning if recomputing gave other losses."""
        recomputation = Recomputation(self.stepper)
        with self.borrowing_engine(comes_back=False):
            self.journal = Journal(recomputation.reach(record))
        self._uncalled.clear()
        self.measured = [sample for sample in self.measured if sample[0] <= record.step]
        self.branch += 1
        for each in self.event_files:
            each.go_on_from(record.step)
        return recomputation.warnings

    def edit(self, *edits: Edit, wakes: bool = False) -> None:
        """Make and log an edit, or several of the labels, or raise and change nothing.

        Labels start a halted run that follows them or, if this `wakes` it, any that is not held.
        """
        self.check_open()
        journal, optimizers = self.journal, self.engine.optimizers
        edits = tuple(replace(e, step=journal.step).checked(self.recipe, optimizers) for e in edits)
        apply_all(edits, self.engine, self.recipe)
        journal.edits += edits
        self.stepper.follow_data(journal.step)
        are_labels = isinstance(edits[0], LabelEdit)
        if not are_labels and (end := self.target) and end == self.schedules_target != ENDLESS:
            end = max(end, self.status().schedules_end)
            self.target = self.schedules_target = journal.goal = end
        wakes = are_labels and (wakes or self.follows_labels) and not self.is_held
        if self.state == "running":
            self._follow_labels()
        elif self.state == "waiting":
            self.run_until(self.halt_at)
        elif wakes and self.state not in ("diverged", "failed"):
            self.follows_labels = True
            self.run_until(journal.step)
        if self.state != "running":
            self.write_events()
        if isinstance(edits[0], EarlyStop):
            self.validate()
            self.halt("idle")
        self.save_edits()

    def record(self) -> Record:
        return self.journal.record(self.engine)

    def export(self) -> LoopState:
        return LoopState(self.status(), self.record(), self.branches)


def new_loop(
    recipe: Recipe,
    device: Device,
    callbacks: tuple[Callback, ...],
    ranks: ProcessGroup | None = None,
) -> Loop:
    """Return a loop at step 0, with the engine that suits it."""
    with suppress(*[MemoryError] * recipe.has_graph), device.active():
        engine = new_engine(recipe, device) if ranks is None else new_rank(recipe, device, ranks)
        return Loop(recipe, device, engine, callbacks)
    raise memory.out_of_memory(recipe, device)
