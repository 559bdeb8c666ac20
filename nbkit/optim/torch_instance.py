"""A `torch.optim.Optimizer` at work on a run's weights, with its state as arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from nbkit.backend import Shape
from nbkit.backend.ops import Settings
from nbkit.backend.reference.rules import norm_scale
from nbkit.base import openmp
from nbkit.interop.torch import values
from nbkit.interop.torch.randomness import Seeded
from nbkit.interop.torch.undo import Undo
from nbkit.nn.layer_base import BYTES, VALUES

VERSION = 1
STORED = VALUES, BYTES
"""The keys of the arrays that hold the state."""


class _Described(Protocol):
    """A `TorchOptimizer`."""

    learning_rate: float

    @property
    def class_in_use(self) -> type: ...
    @property
    def averages_weights(self) -> bool: ...
    @property
    def arguments(self) -> dict[str, Any]: ...


class TorchInstance:
    """An instance of a `TorchOptimizer`'s class, which updates `weights` in place."""

    def __init__(self, described: _Described, weights: Sequence[torch.Tensor]) -> None:
        self.cls, self._has_modes = described.class_in_use, described.averages_weights
        self._weights = list(weights)
        self._parameters = [torch.nn.Parameter(view) for view in weights]
        self._given = {"lr": described.learning_rate, **described.arguments}
        """The arguments as last given. The optimizer may have adapted its own since."""
        with Seeded(0):
            self._optimizer = self.cls(list(self._parameters), **self._given)
        if self._has_modes:
            self._optimizer.train()
        self._attach()

    def _attach(self) -> None:
        """Take over the values of any parameter whose `data` the optimizer has assigned."""
        for parameter, view in zip(self._parameters, self._weights, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())

    def step(
        self,
        described: _Described,
        gradients: Sequence[torch.Tensor | None],
        settings: Settings,
        squared_norm: float,
        seed: int,
    ) -> None:
        """Update the weights that have a gradient, with the present arguments."""
        for name, value in {"lr": settings.rate, **described.arguments}.items():
            if value != self._given.get(name):
                self._set(name, value)
        scale, limit = norm_scale(squared_norm, settings.clip_norm), settings.clip_value
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is not None:  # It gets a copy, as some optimizers work in the gradient.
                gradient = scale * (gradient.clamp(-limit, limit) if limit < math.inf else gradient)
            parameter.grad = gradient
        with Seeded(seed):
            self._optimizer.step()
        self._attach()
        for parameter, view in zip(self._parameters, self._weights, strict=True):
            if settings.clip_param < math.inf and parameter.grad is not None:
                view.clamp_(-settings.clip_param, settings.clip_param)
            parameter.grad = None

    def _set(self, name: str, value: Any) -> None:
        for group in self._optimizer.param_groups:
            if name not in group:
                raise ValueError(f"{self.cls.__name__} does not keep {name} in its param_groups")
            group[name] = value
        self._given[name] = value

    def undo(self) -> Undo:
        """Return what brings the weights and the state back to what they are now."""
        inner = (v for v in vars(self._optimizer).values() if isinstance(v, torch.optim.Optimizer))
        kept: list[Any] = [self._given]
        for optimizer in self._optimizer, *inner:
            kept += vars(optimizer), *optimizer.state.values()
        return Undo((), self._parameters, kept)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Have the weights be those of `eval` meanwhile. `train` would not give the bits back."""
        with ExitStack() as stack:
            if self._has_modes:
                stack.callback(self.undo().restore)
                self._optimizer.eval()
                self._attach()
            yield

    def _state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer, "given": self._given}

    def _described(self, value: Any) -> Any:
        places = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        return values.described(value, places)

    def arrays(self) -> dict[str, np.ndarray]:
        state = self._described(self._state())
        text, data = values.packed({"version": VERSION, "state": state})
        return {VALUES: text, BYTES: data}

    def load(self, text: np.ndarray, data: np.ndarray) -> None:
        """Take over the state that `arrays` gave."""
        stored = values.unpacked(text, data, VERSION)
        device = self._weights[0].device
        values.restored(stored["state"], self._state(), device, self._parameters)
        for group in self._optimizer.param_groups:  # PyTorch's optimizers count on the CPU.
            for parameter in (
                () if group.get("fused") or group.get("capturable") else group["params"]
            ):
                if torch.is_tensor((state := self._optimizer.state.get(parameter, {})).get("step")):
                    state["step"] = state["step"].cpu()

    def check_state(self) -> None:
        """Raise if a checkpoint could not hold the state."""
        if values.has("other", self._described(self._optimizer.state)):
            raise TypeError(
                "its state holds more than tensors, numbers, and lists and dicts of them"
            )


def _after_steps(
    optimizers: Sequence[_Described], weights: torch.Tensor, gradients: Any, rate: float
) -> TorchInstance:
    """Take a step with each of the optimizers' arguments in turn, and one of the gradients."""
    instance = TorchInstance(optimizers[0], [weights])
    for optimizer, gradient in zip(optimizers, gradients, strict=True):
        instance.step(optimizer, [gradient], Settings(rate=rate), 0.0, seed=0)
    return instance


def trial_updates(
    optimizer: _Described, start: np.ndarray, gradients: list[np.ndarray], rate: float
) -> np.ndarray:
    weights = torch.tensor(start)
    _after_steps([optimizer] * len(gradients), weights, map(torch.tensor, gradients), rate)
    return weights.numpy() - start


def check_steps(optimizers: Sequence[_Described], shapes: Mapping[str, Shape]) -> None:
    """Try the smallest parameter of each rank. Two optimizers are one whose arguments change."""
    name, faults = optimizers[0].class_in_use.__name__, dict[int, Exception]()
    smallest = {len(each): each for each in sorted(shapes.values(), key=math.prod, reverse=True)}
    for rank, shape in smallest.items():
        weights, gradient = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        steps, results = [optimizers[0], optimizers[-1]], [weights.clone(), weights.clone()]
        try:
            for result in results:
                _after_steps(steps, result, [gradient] * 2, steps[0].learning_rate).check_state()
            if not torch.equal(*(result.nan_to_num() for result in results)):
                raise TypeError("its steps do not repeat. Draw any random numbers with PyTorch")
        except Exception as error:
            faults[rank] = error
    openmp.release_threads()
    if not faults:
        return
    cause = next(iter(faults.values()))
    why = f"{cause if isinstance(cause, ValueError | TypeError | RuntimeError) else repr(cause)}"
    if len(optimizers) > 1:
        raise ValueError(
            f"{name} cannot go on from its present state with that change ({why}). Start it afresh "
            f"with run.swap(nk.{optimizers[-1]!r})."
        ) from cause
    keys = [key for key, shape in shapes.items() if len(shape) in faults]
    if len(keys) == len(shapes):
        raise ValueError(f"{optimizers[0]!r} cannot train {keys[0]}: {why}.") from cause
    more = f" and {len(keys) - 3:,} more" * (len(keys) > 3)
    raise ValueError(
        f"{name} cannot train {', '.join(keys[:3])}{more}: {why}. Give those another optimizer in "
        "a MultiOptimizer, with a key such as '*.bias'."
    ) from cause
