"""Activations. The first four cost nothing after a convolution, which takes them over."""

from __future__ import annotations

from typing import Any

import nbkit.functional as F
from nbkit.base.arguments import argument
from nbkit.nn.module import Module


class ReLU(Module):
    """The rectifier: `max(x, 0)`.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.ReLU().build((2,))([-1.0, 2.0]).tolist() == [0, 2]
        True
    """

    def forward(self, x: Any) -> Any:
        return F.relu(x)


class LeakyReLU(Module):
    """A rectifier that lets some through below zero: `x if x > 0 else slope * x`.

    Args:
        slope: The factor below zero.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.LeakyReLU(0.5).build((2,))([-1.0, 2.0]).tolist()
        [-0.5, 2.0]
    """

    slope: float = argument(default=0.01, at_least=0)

    def forward(self, x: Any) -> Any:
        return F.leaky_relu(x, self.slope)


class Tanh(Module):
    """The hyperbolic tangent.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Tanh().build((2,))([0.0, 20.0]).tolist()
        [0.0, 1.0]
    """

    def forward(self, x: Any) -> Any:
        return F.tanh(x)


class Sigmoid(Module):
    """The logistic function: `1 / (1 + exp(-x))`.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Sigmoid().build((1,))([0.0]).tolist()
        [0.5]
    """

    def forward(self, x: Any) -> Any:
        return F.sigmoid(x)


class GELU(Module):
    """`x` times the standard normal distribution function at `x`, as `torch.nn.GELU`.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.GELU().build((2,))([0.0, 10.0]).tolist()
        [0.0, 10.0]
    """

    def forward(self, x: Any) -> Any:
        return F.gelu(x)


class SiLU(Module):
    """`x * sigmoid(x)`, as `torch.nn.SiLU`.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.SiLU().build((2,))([0.0, 30.0]).tolist()
        [0.0, 30.0]
    """

    def forward(self, x: Any) -> Any:
        return F.silu(x)


class Identity(Module):
    """Returns its input, in a place where a layer is needed.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Identity().build((1,))([2.0]).tolist()
        [2.0]
    """

    def forward(self, x: Any) -> Any:
        return x
