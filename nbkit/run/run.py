"""A user's handle on training."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from nbkit.backend import Device, get_device
from nbkit.base import checks
from nbkit.data import Batches, GPULoader
from nbkit.nn import Layer, Loss
from nbkit.nn.inference import Predictor
from nbkit.optim import MultiOptimizer, Optimizer
from nbkit.run import metrics, waiting
from nbkit.run.driver import ThreadDriver
from nbkit.run.edits import Edit
from nbkit.run.history import History
from nbkit.run.loop import new_loop
from nbkit.run.recipe import Recipe
from nbkit.run.status import Status


class Run:
    """Trains a copy of `model` on `data`, with a copy of `optimizer`.

    `validation` holds images, which get the training task, or `Arrays`. `device` is "auto",
    "cuda", "cuda:1", "cpu" or "reference". Every method may be called from any thread, and
    returns once it has taken effect.
    """

    def __init__(
        self,
        model: Layer,
        data: Batches,
        optimizer: Optimizer | MultiOptimizer | Mapping[str, Any],
        *,
        loss: str | Loss = "mse",
        validation: Any = None,
        device: str | Device = "auto",
        seed: int = 0,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        checks.no_other_arguments(Run.__init__, unknown)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be text, but got {name!r}.")
        self.name = name
        self._device = get_device(device)
        self._recipe = Recipe.checked(model, data, optimizer, loss, validation, seed)
        self._driver = ThreadDriver(new_loop(self._recipe, self._device))
        self._notes_told = 0

    # Reading.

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

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def history(self) -> History:
        return self._driver.snapshot()[1]

    @property
    def edits(self) -> list[Edit]:
        """Every change so far, with the step from which it holds."""
        return copy.deepcopy(list(self._status.edits))

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Copies of each group's optimizer, as it is set now. Change the run's with `set`."""
        return copy.deepcopy(dict(self._status.optimizers))

    @property
    def loader(self) -> GPULoader:
        return self._driver.loader

    @property
    def model(self) -> Layer:
        """A copy at the present step, safe to use while training goes on."""
        model = copy.deepcopy(self._recipe.model)
        model.load_state_dict(self._driver.call("weights"))
        return model

    def predict(self, image: Any) -> np.ndarray:
        """The present model's output for an array, a PIL image or a file, of any size."""
        return self.model.predict(image, device=self._device)

    def evaluate(self, images: Any = None) -> dict[str, float]:
        """The PSNR and SSIM of the training task on whole images, as means over the images.

        By default these are the validation images.
        """
        source = self._recipe.validation
        if images is not None:
            source = self._recipe.data.applied_to(images, "evaluate: images")
        if source is None:
            raise ValueError("This run has no validation images: call evaluate(images).")
        model = self.model
        with self._device.active():
            predictor = Predictor.for_copy(model, self._device)
            scores = metrics.score((predictor.image(x), y) for x, y in source.whole())
        for message in source.take_warnings():
            checks.warn(message)
        return scores

    # Steering.

    def start(
        self,
        steps: int | None = None,
        epochs: float | None = None,
        *,
        until_epoch: float | None = None,
        **unknown: Any,
    ) -> None:
        """Trains that many more steps or epochs, or up to `until_epoch`, in the background.

        With none of them it goes on to the target it has, or else until it is stopped.
        """
        checks.no_other_arguments(Run.start, unknown)
        if sum(amount is not None for amount in (steps, epochs, until_epoch)) > 1:
            raise ValueError("Give only one of steps, epochs and until_epoch.")
        if steps is not None:
            steps = checks.integer("steps", steps, at_least=0, below=2**53)
        if epochs is not None:
            steps = self._steps_in("epochs", epochs)
        until = None if until_epoch is None else self._steps_in("until_epoch", until_epoch)
        before = self._status
        self._driver.call("start", steps, until)
        _warn_of_zero_rates(before, until if steps is None else before.steps_done + steps)

    def _steps_in(self, label: str, epochs: float) -> int:
        epochs = checks.number(label, epochs, at_least=0, below=2**40)
        return math.ceil(round(epochs * self._recipe.data.steps_per_epoch, 6))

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
        checks.no_other_arguments(Run.fit, unknown)
        before = self._status
        if steps is None and epochs is None and until_epoch is None and before.end is None:
            raise ValueError("Say how long to train, as in fit(epochs=10) or fit(steps=1000).")
        try:
            self.start(steps, epochs, until_epoch=until_epoch)
            end = self._status.end or self.steps_done
            with waiting.progress_bar(before._replace(target=end), progress) as show:
                self._wait(math.inf, show)
        except KeyboardInterrupt:
            self.pause()
            raise

    def step(self, n: int = 1) -> None:
        """Takes `n` steps and then halts, keeping the target."""
        n = checks.integer("step: n", n, at_least=0, below=2**53)
        try:
            self._driver.call("step", n)
            self.wait()
        except KeyboardInterrupt:
            self.pause()
            raise

    def pause(self) -> None:
        """Halts, keeping the target."""
        self._driver.call("pause")

    def resume(self) -> None:
        """Goes on to the target, if there is one."""
        self._driver.call("resume")

    def stop(self) -> None:
        """Halts and drops the target."""
        self._driver.call("stop")

    def wait(self, timeout: float | None = None) -> None:
        """Returns when the run is no longer running, and raises what its loop raised.

        After `timeout` seconds it raises TimeoutError, and the run goes on.
        """
        limit = math.inf if timeout is None else checks.number("timeout", timeout, at_least=0)
        self._wait(limit, lambda status, history: None)

    def _wait(self, timeout: float, show: waiting.Show) -> None:
        deadline = time.monotonic() + timeout
        done = False
        while not done:
            left = deadline - time.monotonic()
            done = self._driver.wait(max(min(waiting.TICK, left), 0))
            if not done and left <= 0:
                raise TimeoutError(f"The run is still training after {timeout:g} s. It goes on.")
            show(*self._driver.snapshot())
            if threading.current_thread() is threading.main_thread():
                for hook in waiting.while_waiting:
                    hook()
        status = self._status
        new, self._notes_told = status.notes[self._notes_told :], len(status.notes)
        for note in new:
            checks.warn(note)
        if status.error is not None:
            raise status.error

    def set(self, group: str | None = None, **arguments: Any) -> None:
        """Changes optimizer arguments from the next step on, as in `set(learning_rate=1e-3)`.

        With several groups, only `rate_scale` may be set without naming one.
        """
        self._driver.call("edit", "set", group, arguments)
        status = self._status
        if status.target is not None:
            _warn_of_zero_rates(status, status.end)

    def close(self) -> None:
        """Ends training for good. The model and the history can still be read."""
        self._driver.call("close")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        status = self._status
        name = f" {self.name!r}" if self.name else ""
        return f"<Run{name}: {status.state} at step {status.steps_done:,}>"


def _warn_of_zero_rates(status: Status, end: int | None) -> None:
    """Warns if the steps up to `end` finish at rate zero. One such step is just a curve's end."""
    end = status.steps_done + 2 if end is None else end
    last = range(max(end - 2, status.steps_done), end)
    for group, optimizer in status.optimizers.items():
        if last and not any(optimizer.rate(step / status.steps_per_epoch) for step in last):
            whose = "The learning rate" if len(status.optimizers) == 1 else f"{group!r}'s rate"
            checks.warn(
                f"{whose} is zero by epoch {last[0] / status.steps_per_epoch:.3g}, so training "
                f"changes nothing there. It comes from {optimizer!r}: lengthen the schedule or "
                "raise the rate with run.set(...)."
            )
