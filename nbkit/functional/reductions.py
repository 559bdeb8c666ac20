"""Functions that go along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbkit.backend.elementwise import Function
from nbkit.functional.operators import axis_of
from nbkit.functional.tensor import method, node
from nbkit.graph import primitives
from nbkit.graph.node import Node, apply, composite, constant, reshape, where

Dim = int | Sequence[int] | None


def _reduced(reduce: Callable[[Node, list[int]], Node], x: Node, dim: Dim, keepdim: bool) -> Node:
    dims = range(len(x.shape)) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    axes = sorted({axis_of(x, each) for each in dims})
    kept = tuple(side for axis, side in enumerate(x.shape) if axis not in axes)
    return reduce(x, axes) if keepdim else reshape(reduce(x, axes), kept)


def _smallest(x: Node, axes: list[int]) -> Node:
    return -primitives.largest(-x, axes)


def _first_largest(x: Node, axes: list[int]) -> Node:
    shape = tuple(side if axis in axes else 1 for axis, side in enumerate(x.shape))
    count = math.prod(shape)
    is_largest = apply(Function.EQUAL, x, primitives.largest(x, axes))
    places = constant(np.arange(count).reshape(shape))
    is_number = apply(Function.EQUAL, x, x)  # As in PyTorch, NaN counts as the largest.
    return _smallest(where(is_number, where(is_largest, places, count), places), axes)


def _shifted(x: Node, dim: int) -> tuple[Callable[[], Node], list[int]]:
    """Return what gives `x` less its maximum, which is quicker to compute twice than to store."""
    axes = [axis_of(x, dim)]
    top = primitives.largest(x, axes)
    return lambda: x - top, axes


@method
def sum(x: Any, dim: Dim = None, keepdim: bool = False) -> Any:
    """Return the sum along axes.

    Args:
        x: A tensor.
        dim: An axis, several, or None for all.
        keepdim: Keep those axes, with one element each.

    Example:
        >>> F.sum([[1, 2], [3, 4]], dim=-1).tolist()
        [3.0, 7.0]
    """
    return _reduced(primitives.total, node(x), dim, keepdim)


@method
def mean(x: Any, dim: Dim = None, keepdim: bool = False) -> Any:
    """Return the mean along axes.

    Args:
        x: A tensor.
        dim: An axis, several, or None for all.
        keepdim: Keep those axes, with one element each.

    Example:
        >>> F.mean([[1, 2], [3, 4]], dim=-1).tolist()
        [1.5, 3.5]
    """
    return _reduced(primitives.mean, node(x), dim, keepdim)


@method
def amax(x: Any, dim: Dim = None, keepdim: bool = False) -> Any:
    """Return the largest value along axes. Equal ones share the gradient.

    Args:
        x: A tensor.
        dim: An axis, several, or None for all.
        keepdim: Keep those axes, with one element each.

    Example:
        >>> F.amax([[1, 2], [3, 4]], dim=-1).tolist()
        [2.0, 4.0]
    """
    return _reduced(primitives.largest, node(x), dim, keepdim)


@method
def amin(x: Any, dim: Dim = None, keepdim: bool = False) -> Any:
    """Return the smallest value along axes. Equal ones share the gradient.

    Args:
        x: A tensor.
        dim: An axis, several, or None for all.
        keepdim: Keep those axes, with one element each.

    Example:
        >>> F.amin([[1, 2], [3, 4]], dim=-1).tolist()
        [1.0, 3.0]
    """
    return _reduced(_smallest, node(x), dim, keepdim)


@method
def argmax(x: Any, dim: int | None = -1, keepdim: bool = False) -> Any:
    """Return the index of the first largest value along an axis, as a float.

    Args:
        x: A tensor.
        dim: The axis, or None to count through all elements.
        keepdim: Keep that axis, with one element.

    Example:
        >>> F.argmax([[1, 5, 5]]).tolist()
        [1.0]
    """
    return _reduced(_first_largest, node(x), dim, keepdim)


@method
def argmin(x: Any, dim: int | None = -1, keepdim: bool = False) -> Any:
    """Return the index of the first smallest value along an axis, as a float.

    Args:
        x: A tensor.
        dim: The axis, or None to count through all elements.
        keepdim: Keep that axis, with one element.

    Example:
        >>> F.argmin([[4, 5, 2]]).tolist()
        [2.0]
    """
    return _reduced(_first_largest, -node(x), dim, keepdim)


@method
def normalize(x: Any, *, dim: int = -1, eps: float = 1e-12) -> Any:
    """Return `x` divided by its Euclidean length along an axis.

    Args:
        x: A tensor.
        dim: The axis.
        eps: The least length to divide by.

    Example:
        >>> F.normalize([0.0, -2.0]).tolist()
        [0.0, -1.0]
    """
    x = node(x)
    squares = apply(Function.MAXIMUM, primitives.total(x * x, [axis_of(x, dim)]), eps * eps)
    return x * (1 / apply(Function.SQRT, squares))


@method
def softmax(x: Any, dim: int = -1) -> Any:
    """Return `exp(x)`, scaled so that it sums to 1 along an axis.

    Args:
        x: A tensor.
        dim: The axis.

    Example:
        >>> F.softmax([3.0, 3.0]).tolist()
        [0.5, 0.5]
    """
    shifted, axes = _shifted(x := node(x), dim)
    powers = apply(Function.EXP, shifted())
    return composite("softmax", powers * (1 / primitives.total(powers, axes)), x, axes=axes)


@method
def log_softmax(x: Any, dim: int = -1) -> Any:
    """Return the logarithm of `softmax`, without overflow.

    Args:
        x: A tensor.
        dim: The axis.

    Example:
        >>> F.log_softmax([0.0, -200.0]).tolist()
        [0.0, -200.0]
    """
    shifted, axes = _shifted(x := node(x), dim)
    log_total = apply(Function.LOG, primitives.total(apply(Function.EXP, shifted()), axes))
    return composite("log_softmax", shifted() - log_total, x, axes=axes)
