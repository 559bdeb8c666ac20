"""Random tensors. In training they follow from the run's seed, the step and the call."""

from __future__ import annotations

import math
from typing import Any

from nbkit.backend import Shape
from nbkit.backend.elementwise import Function
from nbkit.base import checks
from nbkit.functional.tensor import method, node, traced
from nbkit.graph.node import Node, apply
from nbkit.graph.trace import current


def _shape(name: str, size: Any) -> Shape:
    sides = size[0] if len(size) == 1 and isinstance(size[0], tuple | list) else size
    return tuple(checks.integer(f"{name}: each size", side, at_least=1) for side in sides)


def _uniform(shape: Shape) -> Node:
    trace = current()
    assert trace is not None
    return trace.uniform(shape)


def _normal(shape: Shape) -> Node:
    radius = apply(Function.SQRT, apply(Function.LOG, 1 - _uniform(shape)) * -2.0)  # Box, Muller.
    return radius * apply(Function.COS, _uniform(shape) * (2 * math.pi))


@traced
def rand(*size: Any) -> Any:
    """Return random numbers that are uniform in [0, 1).

    In training they depend on the run's seed and the step, and each call gives others.

    Args:
        *size: Their shape, as numbers or as one tuple.

    Example:
        >>> F.rand(2, 3).shape
        (2, 3)
    """
    return _uniform(_shape("rand", size))


@traced
def randn(*size: Any) -> Any:
    """Return standard normal random numbers.

    In training they depend on the run's seed and the step, and each call gives others.

    Args:
        *size: Their shape, as numbers or as one tuple.

    Example:
        >>> F.randn(2, 3).shape
        (2, 3)
    """
    return _normal(_shape("randn", size))


@traced
def randint(low: int, high: int, size: Any) -> Any:
    """Return random whole numbers, as floats, that are uniform from `low` to below `high`.

    In training they depend on the run's seed and the step, and each call gives others.

    Args:
        low, high: The bounds, at most 2**24 apart.
        size: Their shape.

    Example:
        >>> F.randint(3, 4, (2,)).tolist()
        [3.0, 3.0]
    """
    low = checks.integer("randint: low", low)
    count = checks.integer("randint: high", high, at_least=low + 1, at_most=low + 2**24) - low
    spread = _uniform(_shape("randint", [size])) * count
    nearest = apply(Function.ROUND, spread)
    return apply(Function.MINIMUM, nearest - (nearest > spread), count - 1) + low


@method
def rand_like(x: Any) -> Any:
    """Return random numbers that are uniform in [0, 1).

    In training they depend on the run's seed, the step and the sample, and in prediction on the
    sample's place in the batch.

    Args:
        x: A tensor, whose shape they take.

    Example:
        >>> F.rand_like(np.zeros((2, 3))).shape
        (2, 3)
    """
    return _uniform(node(x).shape)


@method
def randn_like(x: Any) -> Any:
    """Return standard normal random numbers.

    In training they depend on the run's seed, the step and the sample, and in prediction on the
    sample's place in the batch.

    Args:
        x: A tensor, whose shape they take.

    Example:
        >>> F.randn_like(np.zeros((2, 3))).shape
        (2, 3)
    """
    return _normal(node(x).shape)
