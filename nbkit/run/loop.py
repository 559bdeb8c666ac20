"""The training loop: the only code that touches a run's live state.

A driver calls `advance` again and again, and between two calls any of the commands.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from nbkit.backend import Device
from nbkit.data.feeder import Feeder
from nbkit.run import edits, memory
from nbkit.run.edits import Edit
from nbkit.run.engine import Engine
from nbkit.run.history import Log
from nbkit.run.recipe import Recipe
from nbkit.run.status import ENDLESS, Status
from nbkit.run.validation import Preview, Validator

VALIDATE_EVERY = 100
PATIENCE = 0.02
"""Seconds to wait for a batch before looking for commands again."""


class Loop:
    UNHURRIED = frozenset({"preview"})
    """Commands that need not wait for the steps that a GPU is still working on."""

    def __init__(self, recipe: Recipe, device: Device) -> None:
        self.recipe = recipe
        self.device = device
        self.engine = Engine(recipe, device)
        self.feeder = Feeder(recipe.data, recipe.seed, device)
        self.log = Log(list(self.engine.optimizers))
        self.state = "idle"
        self.steps_done = 0
        self._validator = Validator(recipe)
        self._target: int | None = None
        self._halt_at = 0
        self._edits: tuple[Edit, ...] = ()
        self._notes: tuple[str, ...] = ()
        self._error: BaseException | None = None
        self._closed = False
        self._notice = ""
        self._branch = 0
        self._marks: deque[tuple[float, int]] = deque(maxlen=8)
        self._speed = 0.0

    def status(self) -> Status:
        return Status(
            self.state,
            self.steps_done,
            self.recipe.data.steps_per_epoch,
            self._target,
            self._speed,
            self.device.description,
            self.engine.optimizers,
            self._edits,
            self._notes,
            self._notice,
            self._error,
            self._closed,
            self._branch,
        )

    # Training.

    def advance(self) -> None:
        """Takes one step, if a batch comes in time."""
        self.feeder.feed()
        step = self.steps_done + self.engine.pending
        if step % VALIDATE_EVERY == 0 or step == self._halt_at:
            self.settle()
            if self.state != "running":
                return
            if step % VALIDATE_EVERY == 0 or step == self._target:
                self._validate()
            if step == self._halt_at:
                return self._leave("paused" if step < (self._target or 0) else "idle")
        if self.feeder.loader.wait_ready(PATIENCE):
            self.feeder.loader.async_load_mem(self.engine.batch)
            self.engine.step(step / self.recipe.data.steps_per_epoch)
            self._absorb(wait=False)

    def settle(self) -> None:
        """Waits for the steps that a GPU is still working on."""
        if self.engine.pending:
            self._absorb(wait=True)

    def _absorb(self, wait: bool) -> None:
        for result in self.engine.results(wait):
            if not result.finite:
                return self._diverge(result.loss)
            self.log.add_step(result.loss, result.rates, result.squared_norms)
            self.steps_done += 1
        now = time.perf_counter()
        if not self._marks or now - self._marks[-1][0] > 0.25:
            self._marks.append((now, self.steps_done))
            then, earlier = self._marks[0]
            self._speed = (self.steps_done - earlier) / (now - then) if now > then else self._speed
            self._note(*self.recipe.data.take_warnings())

    def _validate(self) -> None:
        validation = self.recipe.validation
        if validation is not None and self.log.last_step("validation/loss") != self.steps_done:
            for name, value in self._validator.measure(self.engine.predictor).items():
                self.log.add(f"validation/{name}", self.steps_done, value)
            self._note(*validation.take_warnings())

    def _diverge(self, loss: float) -> None:
        what = "gradients are" if np.isfinite(loss) else "loss is"
        self._note(
            f"Training diverged at step {self.steps_done}: the {what} not finite. That step "
            "changed nothing. Try a lower learning rate."
        )
        self.feeder.seek(self.steps_done)
        self._leave("diverged")

    def fail(self, error: BaseException) -> None:
        self._error = error
        self.feeder.seek(self.steps_done)
        self._leave("failed")

    def _leave(self, state: str) -> None:
        self.state = state
        if state == "idle":
            self._target = None
        self.feeder.rest()
        self._note(*self.recipe.data.take_warnings())

    def _note(self, *messages: str) -> None:
        if messages:
            self._notes, self._notice = self._notes + messages, messages[-1]

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This run is closed. To go on, make a new Run from run.model.")

    def _go(self, halt_at: int) -> None:
        self._check_open()
        self.state, self._halt_at, self._error, self._notice = "running", halt_at, None, ""
        self._marks.clear()

    # Commands. Their arguments and results can all be serialised.

    def start(self, steps: int | None, until: int | None) -> None:
        if steps is not None:
            target = self.steps_done + steps
        elif until is not None:
            target = max(until, self.steps_done)
        else:
            target = max(ENDLESS if self._target is None else self._target, self.steps_done)
        self._go(target)
        self._target = target

    def step(self, steps: int) -> None:
        self._go(self.steps_done + steps)

    def resume(self) -> None:
        self._check_open()
        if self.state != "running" and self._target is not None:
            self.start(None, None)

    def pause(self) -> None:
        if self.state == "running":
            self._leave("idle" if self._target is None else "paused")

    def stop(self) -> None:
        self._target = None
        if self.state in ("running", "paused"):
            self._leave("idle")

    def close(self) -> None:
        self.stop()
        self._closed = True
        self.feeder.close()

    def edit(self, action: str, group: str | None, arguments: dict[str, object]) -> None:
        self._check_open()
        self._edits += (edits.apply(Edit(self.steps_done, action, group, arguments), self.engine),)

    def prefetch(self) -> None:
        """Fills the ring of a run that is not training, so that there is something to look at."""
        if self.state != "running" and not self._closed:
            self.feeder.feed()
            self.feeder.rest()

    def weights(self) -> dict[str, np.ndarray]:
        return self.engine.get_weights()

    def preview(self, count: int) -> Callable[[], Preview]:
        """The driver calls the result on the asking thread, so training does not wait for it."""
        step = self.steps_done + self.engine.pending
        return self._validator.preview(self.engine.predictor, step, count)


def new_loop(recipe: Recipe, device: Device) -> Loop:
    with suppress(MemoryError), device.active():
        return Loop(recipe, device)
    raise memory.out_of_memory(recipe, device)
