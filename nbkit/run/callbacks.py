"""Functions that the loop calls between steps. What they change becomes edits, like a person's."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.base import checks
from nbkit.nn import Layer
from nbkit.optim import Optimizer

if TYPE_CHECKING:
    from nbkit.run.loop import Loop


class Moment:
    """What a callback is given: the run at `step`, and the means to change it from there."""

    def __init__(self, loop: Loop) -> None:
        self._live: Loop | None = loop
        self.step = loop.journal.step
        self.epoch = self.step / loop.recipe.data.steps_per_epoch
        self.history = loop.journal.log.until(self.step)
        self.edits = loop.journal.edits
        self.validate_every = loop.recipe.validate_every

    @property
    def _loop(self) -> Loop:
        if self._live is None:
            raise RuntimeError("This moment has passed. Use it inside the callback only.")
        return self._live

    @property
    def model(self) -> Layer:
        return self._loop.recipe.model_with(self._loop.weights())

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return copy.deepcopy(self._loop.engine.optimizers)

    def log(self, key: str, value: float) -> None:
        """Adds a value to `run.history[key]`."""
        taken = ("loss", "step", "validation", "learning_rate", "gradient_norm")
        if not isinstance(key, str) or not key or key.partition("/")[0] in taken:
            raise ValueError(f"log cannot use the key {key!r}. Give it a name of your own.")
        self._loop.journal.log.add(key, self.step, float(value))

    def set(self, group: str | None = None, **arguments: Any) -> None:
        """As `Run.set`."""
        self._loop.edit("set", group, arguments)

    def stop(self) -> None:
        """Ends training here, as if this were the target."""
        self._loop.edit("stop", None, {})


@dataclass(frozen=True)
class Callback:
    function: Callable[[Moment], object]
    every: int | None
    """Steps, or None for after each regular validation."""
    needs: str | None = None
    """A key of the history."""

    def call(self, loop: Loop) -> None:
        moment = Moment(loop)
        try:
            self.function(moment)
        finally:
            moment._live = None


def every(n: int, function: Callable[[Moment], object]) -> Callback:
    """A callback that calls `function(moment)` after every `n` steps, on the training thread.

    The moment has `step`, `epoch`, `history`, `edits`, `model` and `optimizers` to read, and
    `log(key, value)`, `set(group, **arguments)` and `stop()`.
    """
    if not callable(function):
        raise TypeError(f"every takes a number of steps and then a function, not {function!r}.")
    return Callback(function, checks.integer("every: n", n, at_least=1))


def higher_is_better(metric: str, mode: str | None) -> bool:
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a key such as 'validation/loss', but got {metric!r}.")
    if mode is None:
        return metric.endswith(("psnr", "ssim", "accuracy"))
    return checks.choice("mode", mode, ["min", "max"]) == "max"


@dataclass(frozen=True)
class _Plateau:
    """It keeps no count of its own, so rewinding and loading cannot put it out of step."""

    metric: str
    patience: int
    threshold: float
    higher_is_better: bool

    @classmethod
    def checked(cls, metric: str, patience: int, threshold: float, mode: str | None) -> _Plateau:
        return cls(
            metric,
            checks.integer("patience", patience, at_least=1),
            checks.number("threshold", threshold, at_least=0, below=1),
            higher_is_better(metric, mode),
        )

    def reached(self, moment: Moment, since: int) -> bool:
        """Whether the last `patience` validations, all after step `since`, brought no gain."""
        steps = moment.history.steps(self.metric)
        regular = steps % moment.validate_every == 0
        values = moment.history[self.metric][regular] * (-1 if self.higher_is_better else 1)
        if len(values) <= self.patience or steps[regular][-self.patience] <= since:
            return False
        best = np.nanmin(values[: -self.patience])
        return not (values[-self.patience :] < best - self.threshold * abs(best)).any()


def reduce_on_plateau(
    metric: str = "validation/loss",
    *,
    factor: float = 0.5,
    patience: int = 5,
    threshold: float = 1e-3,
    mode: str | None = None,
) -> Callback:
    """Multiplies every `rate_scale` by `factor` when `patience` validations in a row bring no gain.

    A gain beats the best value so far by `threshold` of it. `mode` is "min" or "max", and by
    default "max" for PSNR, SSIM and accuracy.
    """
    plateau = _Plateau.checked(metric, patience, threshold, mode)
    factor = checks.number("factor", factor, above=0, below=1)

    def reduce(moment: Moment) -> None:
        changes = (edit.step for edit in moment.edits if "rate_scale" in edit.arguments)
        if plateau.reached(moment, max(changes, default=-1)):
            for group, optimizer in moment.optimizers.items():
                moment.set(group, rate_scale=optimizer.rate_scale * factor)

    return Callback(reduce, None, metric)


def early_stopping(
    metric: str = "validation/loss",
    *,
    patience: int = 10,
    threshold: float = 1e-3,
    mode: str | None = None,
) -> Callback:
    """Stops when `patience` validations in a row bring no gain, as for `reduce_on_plateau`."""
    plateau = _Plateau.checked(metric, patience, threshold, mode)

    def stop(moment: Moment) -> None:
        stops = (edit.step for edit in moment.edits if edit.action == "stop")
        if plateau.reached(moment, max(stops, default=-1)):
            moment.stop()

    return Callback(stop, None, metric)


def checked_callbacks(given: Any, validation_keys: list[str]) -> tuple[Callback, ...]:
    listed = [given] if isinstance(given, Callback) or callable(given) else given
    callbacks = checks.sequence("callbacks", listed, "[nk.every(100, function)]")
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks holds {callback!r}. Wrap a function as nk.every(n, function)."
            )
        if callback.needs is not None:
            if not validation_keys:
                raise ValueError(
                    f"A callback watches {callback.needs!r}: give the run validation=."
                )
            checks.choice("A callback's metric", callback.needs, validation_keys)
    return callbacks
