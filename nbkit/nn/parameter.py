"""Weights, and their place in a device's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkit.backend import Array, Device
from nbkit.backend.buffer import aligned


class Parameter:
    """Weights and their gradient: `value` and `grad`, writable float32 arrays of one shape.

    Assigning to either writes into the array, since plans point at its memory. `axes` is the
    transposition that gives PyTorch's layout.
    """

    def __init__(
        self, value: Any, axes: tuple[int, ...] | None = None, dtype: Any = np.float32
    ) -> None:
        self.dtype = dtype
        """What `state_dict` gives."""
        self._value: Array = np.array(value, np.float32, order="C")
        self._grad: Array | None = None
        """Made on first use, as most copies of a model never need it."""
        self.axes = tuple(range(self._value.ndim)) if axes is None else axes

    @property
    def value(self) -> Array:
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value[...] = value

    @property
    def grad(self) -> Array:
        if self._grad is None:
            self._grad = np.zeros_like(self._value)
        return self._grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        self.grad[...] = grad

    def __repr__(self) -> str:
        return f"<Parameter {self._value.shape}>"


class Weights:
    """Moves parameters to a device, where they become views of one buffer, as do their gradients.

    The gaps that align each parameter stay zero under every update rule.
    """

    def __init__(self, parameters: Sequence[Parameter], device: Device) -> None:
        self.starts: dict[Parameter, int] = {}
        size = 0
        for parameter in parameters:
            self.starts[parameter] = size
            size += aligned(parameter.value.size)
        host = np.zeros(size, np.float32)
        self.values, self.grads = device.zeros(size), device.zeros(size)
        for parameter in parameters:
            self.part(host, parameter)[...] = parameter.value
            parameter._value = self.part(self.values, parameter)
            parameter._grad = self.part(self.grads, parameter)
        device.upload(self.values, host)

    def part(self, flat: Array, parameter: Parameter, origin: int = 0) -> Array:
        """A parameter's share of an array that is laid out like `values[origin:]`."""
        start = self.starts[parameter] - origin
        return flat[start : start + parameter.value.size].reshape(parameter.value.shape)

    def span(self, parameters: Sequence[Parameter]) -> slice:
        """The stretch that holds neighbouring parameters."""
        last = parameters[-1]
        return slice(self.starts[parameters[0]], self.starts[last] + aligned(last.value.size))
