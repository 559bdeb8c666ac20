"""Weights, and their place in a device's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkit.backend import Array, Device, Shape
from nbkit.backend.buffer import aligned
from nbkit.base import limits
from nbkit.functional.tensor import Operand, Tensor
from nbkit.graph.node import Node, constant
from nbkit.graph.primitives import permute
from nbkit.graph.trace import current


def as_numpy(value: Any) -> Any:
    """Return a PyTorch tensor as a NumPy array, and anything else as it is."""
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


class Parameter(Operand):
    """Weights that are trained. In a `Module`, keep one in an attribute and use it as a tensor.

    Its `value` and `grad` are writable float32 arrays of one shape. Assigning to either writes
    into the array, since plans point at its memory.

    Args:
        array: The starting values, which are copied.

    Example:
        >>> class Gain(nk.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.gain = nk.Parameter(np.full(2, 3.0))
        ...     def forward(self, x):
        ...         return self.gain * x
        >>> Gain().build((2,))([1.0, 2.0]).tolist()
        [3.0, 6.0]
    """

    def __init__(self, array: Any) -> None:
        if isinstance(array, Operand | tuple):
            raise TypeError(
                f"Parameter takes an array of starting values, such as np.zeros(shape), but got "
                f"{array!r}. Make it in __init__."
            )
        limits.spend(values=math.prod(getattr(array, "shape", ())))
        self._value: Array = np.array(as_numpy(array), np.float32, order="C")
        if not self._value.size:
            raise ValueError(
                f"Parameter needs at least one value, but got the shape {self._value.shape}."
            )
        self._grad: Array | None = None
        """Made on first use, as most copies of a model never need it."""
        self.axes = tuple(range(self._value.ndim))
        """The transposition of `value` that gives PyTorch's layout."""
        self.dtype: Any = np.float32
        """What `state_dict` gives."""

    @property
    def shape(self) -> Shape:
        """The shape that it has as a tensor, and in `state_dict`."""
        return tuple(self._value.shape[axis] for axis in self.axes)

    def __node__(self) -> Node:
        trace = current()
        return permute(trace.value_of(self) if trace else constant(self._value), self.axes)

    @property
    def value(self) -> Array:
        """The weights, in the kernels' layout.

        A convolution keeps them as (kernel, kernel, in, out), a transposed one as (kernel, kernel,
        out, in), and `Dense` as (in, out). For volumes there is a third kernel axis in front.
        """
        if (trace := current()) is not None:
            trace.values_read.add(self)
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value[...] = value

    @property
    def grad(self) -> Array:
        """The gradient of the loss with respect to `value`."""
        if self._grad is None:
            self._grad = np.zeros_like(self._value)
        return self._grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        self.grad[...] = grad

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            raise AttributeError(
                "A Parameter has no requires_grad. Hold fixed values in a NumPy array, or give it "
                "a group in a MultiOptimizer and call run.freeze(group)."
            )
        if name not in ("value", "grad", "axes", "dtype") and not name.startswith("_"):
            raise AttributeError(
                f"Assigning to a Parameter's {name} would have no effect. Its weights are .value."
            )
        super().__setattr__(name, value)

    def __eq__(self, other: Any) -> Any:
        is_number = isinstance(other, int | float | np.ndarray | Tensor)
        return (self <= other) * (self >= other) if is_number else self is other

    def __ne__(self, other: Any) -> Any:
        return not equal if isinstance(equal := self == other, bool) else 1 - equal

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<Parameter {self.shape}>"


def view_of_array(array: np.ndarray, axes: Sequence[int]) -> Parameter:
    """Return a parameter that shares an array's memory and type. `axes` are as in `Parameter`."""
    parameter = Parameter(0)
    parameter._value, parameter.axes, parameter.dtype = array, tuple(axes), array.dtype
    return parameter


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
