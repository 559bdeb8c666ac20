"""What every optimizer shares: the rate and its schedule, decay and clipping."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nbkit.backend import Array, Shape
from nbkit.backend.ops import Rule, Settings
from nbkit.backend.reference import rules
from nbkit.base import checks
from nbkit.base.arguments import Configurable, argument
from nbkit.nn import Layer, Parameter
from nbkit.nn.layer_base import LayerBase
from nbkit.optim.assignment import check_assignment
from nbkit.optim.schedules import Schedule, check_schedule

MOST_MOMENTUM = 0.9999


@dataclass
class _Memory:
    state: np.ndarray
    count: int = 0


class OptimizerBase(Configurable):
    """What a run uses of an `Optimizer`: its arguments, and its rule for one parameter."""

    learning_rate: float = argument(at_least=0, example=1e-3)
    wdecay: float = argument(default=0.0, at_least=0, kw_only=True)
    l1: float = argument(default=0.0, at_least=0, kw_only=True)
    gradient_clip_norm: float | None = argument(default=None, above=0, kw_only=True)
    gradient_clip_value: float | None = argument(default=None, above=0, kw_only=True)
    param_clip_value: float | None = argument(default=None, above=0, kw_only=True)
    schedule: Schedule = argument(default=None, check=check_schedule, kw_only=True)
    rate_scale: float = argument(default=1.0, at_least=0, kw_only=True)

    _rule: ClassVar[Rule | None] = None
    state_names: ClassVar[tuple[str, ...]] = ()
    """The running quantities that are kept for each weight. They start at zero."""

    def __setattr__(self, name: str, value: Any) -> None:
        check_assignment(self, name)
        super().__setattr__(name, value)

    def rate(self, epoch: float) -> float:
        """Return the learning rate after the schedule and `rate_scale`.

        Args:
            epoch: The time in epochs, which may be fractional.

        Example:
            >>> nk.SGD(0.1, schedule=nk.ExpSchedule(0.5), rate_scale=2).rate(2)
            0.1
        """
        rate = self.rate_scale * self.schedule.get_learning_rate(self.learning_rate, epoch)
        if not rate >= 0:
            raise ValueError(
                f"{self.schedule!r} gave the rate {rate} at epoch {epoch:g}. "
                "A schedule must give a number that is at least 0."
            )
        return float(rate)

    def settings_of_update(self, epoch: float, count: int) -> Settings:
        """Return the numbers for this optimizer's `count`-th update, counted from 1."""
        return Settings(
            rate=self.rate(epoch),
            wdecay=self.wdecay,
            l1=self.l1,
            clip_norm=self.gradient_clip_norm or math.inf,
            clip_value=self.gradient_clip_value or math.inf,
            clip_param=self.param_clip_value or math.inf,
        )

    def update(self, value: Array, grad: Array, state: dict[str, Array], rate: float) -> None:
        """Change one parameter in place. Write this in an optimizer of your own.

        Args:
            value: The parameter's weights.
            grad: Their gradient, after clipping and decay.
            state: An array under each of `state_names`, zero at first.
            rate: The learning rate of this step.

        Example:
            >>> class HeavyBall(nk.Optimizer):
            ...     state_names = ("velocity",)
            ...     def update(self, value, grad, state, rate):
            ...         state["velocity"][...] = 0.9 * state["velocity"] + grad
            ...         value -= rate * state["velocity"]
            >>> nk.Run(model, data, HeavyBall(1e-3)).fit(steps=5)
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs update(self, value, grad, state, rate)."
        )

    @property
    def kernel_rule(self) -> Rule | None:
        """The back ends' rule for this optimizer, or None if a user wrote its `update`."""
        return self._rule if type(self).update is OptimizerBase.update else None

    def update_with_arrays(
        self, value: Array, grad: Array, state: Array, settings: Settings, norm2: float
    ) -> None:
        """Update one parameter with array code. `norm2` is its group's squared gradient norm."""
        step = self._call_update if self.kernel_rule is None else rules.RULES[self.kernel_rule]
        rules.apply(step, value, grad, state, settings, norm2)

    @property
    def class_in_use(self) -> type:
        """The class that has the rule. Only optimizers of one such class can share a state."""
        return type(self)

    @property
    def averages_weights(self) -> bool:
        """Whether the weights for evaluation are others than those that it trains."""
        return False

    def check_model(
        self,
        model: LayerBase,
        shapes: Mapping[str, Shape],
        earlier: OptimizerBase | None = None,
    ) -> None:
        """Raise if it cannot train parameters of some shapes, or go on from an `earlier`."""

    def trial_updates(self, start: Array, gradients: list[Array], rate: float) -> Array:
        """Return what a step for each gradient, at a fixed rate, adds to some weights."""
        value, state = start.copy(), np.zeros((len(self.state_names), *start.shape), np.float32)
        for count, gradient in enumerate(gradients, 1):
            settings = self.settings_of_update(0, count)._replace(rate=rate)
            self.update_with_arrays(value, gradient, state, settings, float((gradient**2).sum()))
        return value - start

    def _call_update(self, value: Array, grad: Array, state: Array, settings: Settings) -> None:
        arrays = dict(zip(self.state_names, state, strict=True))
        given = dict(arrays)
        update: Any = self.update
        if (returned := update(value, grad, given, settings.rate)) is not None:
            value[...] = returned
        for name, array in arrays.items():  # `state[name] = ...` works as well as `-=` does.
            if given[name] is not array:
                array[...] = given[name]


class Optimizer(OptimizerBase):
    """The base of every optimizer. For one of your own, write `update` and name its state.

    Before the optimizer's own rule, the gradient `g` of a weight `w` becomes
    `s * clip(g, gradient_clip_value) + wdecay * w + l1 * sign(w)`.

    Args:
        learning_rate: The base rate.
        wdecay: The strength of L2 weight decay.
        l1: The strength of L1 weight decay.
        gradient_clip_norm: The factor `s` brings the norm of the group's unclipped gradients down
            to this.
        gradient_clip_value: The largest size of one gradient value.
        param_clip_value: The largest size of one weight, enforced after each step.
        schedule: Gives the rate at each epoch from the base rate. By default the rate is constant.
        rate_scale: Multiplies the schedule's result.

    Example:
        >>> class SignDescent(nk.Optimizer):
        ...     def update(self, value, grad, state, rate):
        ...         value -= rate * np.sign(grad)
        >>> nk.Run(model, data, SignDescent(1e-3)).fit(steps=5)
    """

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_memory"}

    # Use outside a run, on NumPy arrays. A run keeps the state itself, on its device.

    def optimize(self, layers: Layer | Iterable[Layer | Parameter], epoch: float) -> None:
        """Take one step outside a run, from the gradients that the parameters hold.

        Args:
            layers: A built model, or a list of layers.
            epoch: The time in epochs, for the schedule.

        Example:
            >>> layer = nk.Dense(1).build((4,))
            >>> bias = layer.params["bias"]
            >>> bias.value[...], bias.grad[...] = 1, 2
            >>> nk.SGD(0.25).optimize([layer], epoch=0)
            >>> float(bias.value[0])
            0.5
        """
        parameters = parameters_of(layers)
        squared_norm = _squared_norm(parameters)
        if not math.isfinite(squared_norm):
            return checks.warn("The gradients are not finite, so this update was skipped.")
        memory = self.__dict__.setdefault("_memory", weakref.WeakKeyDictionary())
        for p in parameters:
            if p not in memory:
                memory[p] = _Memory(np.zeros((len(self.state_names), *p.value.shape), np.float32))
            memory[p].count += 1
            settings = self.settings_of_update(epoch, memory[p].count)
            self.update_with_arrays(p.value, p.grad, memory[p].state, settings, squared_norm)

    def reset(self, layers: Layer | Iterable[Layer]) -> None:
        """Set the optimizer's state, such as the velocity, back to zero.

        Args:
            layers: The built model, or the list of layers, whose state is reset.

        Example:
            >>> nk.Adam().reset([nk.Dense(1).build((4,))])
        """
        for parameter in parameters_of(layers):
            self.__dict__.get("_memory", {}).pop(parameter, None)

    @staticmethod
    def clip_gradient_norm(params: Iterable[Any], clip_norm: float | None) -> float:
        """Return the factor, at most 1, that brings the gradients' joint norm down to a limit.

        Args:
            params: Parameters whose `grad` is set.
            clip_norm: The limit.

        Example:
            >>> layer = nk.Dense(1).build((4,))
            >>> layer.params["weight"].grad[...] = 1
            >>> round(nk.Optimizer.clip_gradient_norm([layer.params["weight"]], 1.0), 3)
            0.5
        """
        if clip_norm is None:
            return 1.0
        limit = checks.number("clip_norm", clip_norm, above=0)
        return rules.norm_scale(_squared_norm(parameters_of(params)), limit)


class _WithMomentum(Optimizer):
    momentum_schedule: Schedule | None = argument(default=None, check=check_schedule, kw_only=True)

    def _scheduled(self, momentum: float, epoch: float) -> float:
        if self.momentum_schedule is None:
            return momentum
        scheduled = self.momentum_schedule.get_learning_rate(momentum, epoch)
        return min(max(scheduled, 0.0), MOST_MOMENTUM)


def parameters_of(things: Any) -> list[Parameter]:
    """The parameters in a layer, a parameter, or any nesting of lists and dicts of them."""
    if isinstance(things, Layer):
        if not things.parameters():
            things.built_input_shape()
        return things.all_trained_params()
    if hasattr(things, "grad"):
        return [things]
    inner = getattr(things, "params", things)
    if isinstance(inner, str) or not isinstance(inner, Iterable):
        raise TypeError(f"Expected layers or their parameters, but got {things!r}.")
    items = inner.values() if isinstance(inner, Mapping) else inner
    return list(dict.fromkeys(p for item in items for p in parameters_of(item)))


def _squared_norm(parameters: Iterable[Parameter]) -> float:
    return sum(float(np.square(p.grad, dtype=np.float64).sum()) for p in parameters)
