"""The half of `Run` that starts, halts and changes training."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Any

from nbkit.base import checks
from nbkit.optim import Optimizer
from nbkit.run import waiting
from nbkit.run.driver import Driver
from nbkit.run.edits import Edit
from nbkit.run.resumption import Resumption
from nbkit.run.status import Status


def _show_nothing(*_: object) -> None:
    pass


class Steering:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._notes_told = 0
        self._resumption: Resumption | None = None

    def _activated(self) -> None:
        """Called before the run is set going."""

    def _edit(self, action: str, group: str | None, arguments: dict[str, Any]) -> None:
        if self._resumption is not None:
            status = self._status
            optimizer = status.optimizers.get(group or next(iter(status.optimizers)))
            with suppress(TypeError, ValueError):  # The loop will say what is wrong with it.
                if action == "set" and optimizer is not None:
                    changed = optimizer._changed(arguments)
                    arguments = {name: getattr(changed, name) for name in arguments}
            if self._resumption.has(edit := Edit(0, action, group, arguments)):
                return print(f"nbkit: the saved run has had {edit} already.")
        self._driver.call("edit", action, group, arguments)

    @property
    def _status(self) -> Status:
        return self._driver.status

    @property
    def state(self) -> str:
        """One of "idle", "running", "paused", "diverged" and "failed"."""
        return self._status.state

    @property
    def steps_done(self) -> int:
        return self._status.steps_done

    @property
    def epoch(self) -> float:
        return self._status.epoch

    def start(
        self,
        steps: int | None = None,
        epochs: float | None = None,
        *,
        until_epoch: float | None = None,
        **unknown: Any,
    ) -> None:
        """Trains that many more steps or epochs, or up to `until_epoch`, in the background.

        With none of them it goes on to the target it has, or else until it is stopped. The first
        call on a run restored by autosave finishes the saved target instead of adding to it.
        """
        checks.no_other_arguments(Steering.start, unknown)
        self._driver.call("start", *self._amount(steps, epochs, until_epoch))

    def _amount(
        self, steps: int | None, epochs: float | None, until_epoch: float | None
    ) -> tuple[int | None, int | None, bool]:
        """The steps to add, or the step to stop at, and whether a saved run was asked the same."""
        if sum(amount is not None for amount in (steps, epochs, until_epoch)) > 1:
            raise ValueError("Give only one of steps, epochs and until_epoch.")
        if steps is not None:
            steps = checks.integer("steps", steps, at_least=0, below=2**53)
        if epochs is not None:
            steps = self._steps_in("epochs", epochs)
        until = None if until_epoch is None else self._steps_in("until_epoch", until_epoch)
        status = self._status
        instead = self._resumption.amount((steps, until)) if self._resumption else None
        if instead is None:
            self._resumption = None
        else:
            steps, until = instead
            if (until or 0) <= status.steps_done:
                print("nbkit: the saved run has reached this target. For more, call it again.")
        self._activated()
        end = status.steps_done + steps if steps is not None else until
        _warn_of_zero_rates(status, status.end if end is None else end)
        return steps, until, instead is not None

    def _steps_in(self, label: str, epochs: float) -> int:
        epochs = checks.number(label, epochs, at_least=0, below=2**40)
        return math.ceil(round(epochs * self._status.steps_per_epoch, 6))

    def fit(
        self,
        steps: int | None = None,
        epochs: float | None = None,
        *,
        until_epoch: float | None = None,
        progress: bool = True,
        **unknown: Any,
    ) -> None:
        """As `start`, but waits, with a progress bar. Interrupting it pauses between two steps."""
        checks.no_other_arguments(Steering.fit, unknown)
        before = self._status
        if steps is None and epochs is None and until_epoch is None and before.end is None:
            raise ValueError("Say how long to train, as in fit(epochs=10) or fit(steps=1000).")
        more, until, repeated = self._amount(steps, epochs, until_epoch)
        end = before.steps_done + more if more is not None else until or before.end or 0
        with waiting.progress_bar(before.steps_done, max(end, before.steps_done), progress) as show:
            self._halting("start", more, until, repeated, show=show)

    def step(self, n: int = 1) -> None:
        """Takes `n` steps and then halts, keeping the target."""
        self._halting("step", checks.integer("step: n", n, at_least=0, below=2**53))

    def _halting(self, *command: Any, show: waiting.Show = _show_nothing) -> None:
        """Sends a command that sets the run going, and waits until it halts."""
        waiting.refuse_on_own_thread(self._driver)
        self._activated()
        try:
            self._driver.call(*command)
            self._wait(math.inf, show)
        except KeyboardInterrupt:
            self.pause()
            raise

    def pause(self) -> None:
        """Halts, keeping the target."""
        self._driver.call("pause")

    def resume(self) -> None:
        """Goes on to the target, if there is one."""
        self._resumption = None
        self._activated()
        self._driver.call("resume")

    def stop(self) -> None:
        """Halts and drops the target."""
        self._resumption = None
        self._driver.call("stop")

    def wait(self, timeout: float | None = None) -> None:
        """Returns when the run is no longer running, and raises what its loop raised.

        After `timeout` seconds it raises TimeoutError, and the run goes on.
        """
        waiting.refuse_on_own_thread(self._driver)
        limit = math.inf if timeout is None else checks.number("timeout", timeout, at_least=0)
        self._wait(limit, _show_nothing)

    def _wait(self, timeout: float, show: waiting.Show) -> None:
        deadline = time.monotonic() + timeout
        done = False
        while not done:
            left = deadline - time.monotonic()
            done = self._driver.wait(max(min(waiting.TICK, left), 0))
            if not done and left <= 0:
                raise TimeoutError(f"The run is still training after {timeout:g} s. It goes on.")
            show(*self._driver.snapshot())
            waiting.tick()
            self._tell_notes()
        if (error := self._status.error) is not None:
            raise error

    def _tell_notes(self) -> None:
        notes = self._status.notes
        new, self._notes_told = notes[self._notes_told :], len(notes)
        for note in new:
            checks.warn(note)

    def set(self, group: str | None = None, **arguments: Any) -> None:
        """Changes optimizer arguments from the next step on, as in `set(learning_rate=1e-3)`.

        With several groups, only `rate_scale` may be set without naming one.
        """
        self._edit("set", group, arguments)
        if (status := self._status).state == "running":
            _warn_of_zero_rates(status, status.end)

    def set_loader(self, *, buffers: int | None = None, workers: int | None = None) -> None:
        """Changes the ring's length, or the decoding threads. No result depends on them."""
        for label, value in ("buffers", buffers), ("workers", workers):
            if value is not None:
                checks.integer(label, value, at_least=1, at_most=256)
        self._driver.call("set_loader", buffers, workers)

    def freeze(self, group: str | None = None) -> None:
        """Holds a group's weights and optimizer state as they are."""
        self._edit("freeze", group, {})

    def unfreeze(self, group: str | None = None) -> None:
        self._edit("unfreeze", group, {})

    def reset(self, group: str | None = None) -> None:
        """Sets the state of a group's optimizer, such as its velocity, back to zero."""
        self._edit("reset", group, {})

    def swap(self, optimizer: Optimizer, group: str | None = None) -> None:
        """Gives a group a copy of another optimizer, which starts from zero state."""
        if isinstance(group, Optimizer):
            raise TypeError("swap takes the optimizer first: swap(optimizer, group).")
        self._edit("swap", group, {"optimizer": optimizer})


def _warn_of_zero_rates(status: Status, end: int | None) -> None:
    """Warns if the steps up to `end` finish at rate zero. One such step is just a curve's start."""
    end = status.steps_done + 2 if end is None else end
    if end <= status.steps_done:
        return
    epochs = [step / status.steps_per_epoch for step in (end - 1, end)]
    for group, optimizer in status.optimizers.items():
        if group not in status.frozen and not any(map(optimizer.rate, epochs)):
            whose = "The learning rate" if len(status.optimizers) == 1 else f"{group!r}'s rate"
            checks.warn(
                f"{whose} is zero by epoch {epochs[0]:.3g}, so training changes nothing there. "
                f"It comes from {optimizer!r}: lengthen the schedule or raise the rate with "
                "run.set(...)."
            )
