"""What indexing, `**` and `@` do to nodes."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from nbkit.backend.elementwise import Function
from nbkit.graph import primitives
from nbkit.graph.node import (
    Node,
    ShapeError,
    apply,
    broadcast,
    composite,
    constant,
    expand,
    reshape,
)
from nbkit.graph.primitives import replaced, whole


def axis_of(x: Node, dim: Any) -> int:
    """Return a `dim` argument as a place among the axes."""
    rank = len(x.shape)
    if not isinstance(dim, numbers.Integral) or not -rank <= int(dim) < rank:
        raise ShapeError(f"dim={dim!r} is not an axis of a tensor of shape {x.shape}.")
    return int(dim) % rank


def power(x: Node, exponent: Node) -> Node:
    value = exponent.attrs["value"] if exponent.op == "constant" and not exponent.shape else None
    if value in (-4, -3, -2, -1, -0.5):
        return 1 / power(x, -exponent)
    if value in (1, 2, 3, 4):
        return x if value == 1 else x * power(x, exponent - 1)
    return apply(Function.SQRT, x) if value == 0.5 else apply(Function.POWER, x, exponent)


def times_matrix(x: Node, matrix: Node, bias: Node | None = None) -> Node:
    """Return `x @ matrix + bias`. A transposed matrix is used as it lies."""
    shape, transposed = (*x.shape[:-1], matrix.shape[1]), matrix.op == "permute"
    weight = matrix.inputs[0] if transposed else matrix
    return primitives.convolve(x, weight, bias, shape, None, transposed)


def matmul(a: Node, b: Node) -> Node:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[max(-2, -len(b.shape))]:
        raise ShapeError(
            f"The shapes {a.shape} and {b.shape} cannot be multiplied as matrices: the first's "
            "last size must be the second's last but one."
        )
    if len(b.shape) == 1:
        return reshape(times_matrix(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    if len(b.shape) == 2:
        return times_matrix(a, b)
    stack, rows = broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2:-1]
    left, right = (
        reshape(expand(x, stack + matrix), (math.prod(stack), *matrix))
        for x, matrix in ((a, (math.prod(rows), a.shape[-1])), (b, b.shape[-2:]))
    )
    return reshape(primitives.matmul(left, right), (*stack, *rows, b.shape[-1]))


def take(x: Node, axis: int, indices: Node) -> Node:
    """Return the slices along an axis that `indices` name, whose axes take that one's place."""
    taken = primitives.gather(x, axis, reshape(indices, (indices.size, 1)))
    result = reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return composite("embedding", result, indices, x, fields=None) if axis == 0 else result


def index(x: Node, key: tuple[Any, ...]) -> Node:
    """Return `x[key]`, for numbers, slices, None, `...` and at most one list or node of indices."""
    given = sum(part is not None and part is not ... for part in key)
    dots = [place for place, part in enumerate(key) if part is ...]
    if given > len(x.shape) or len(dots) > 1:
        raise IndexError(f"There are too many indices for a tensor of shape {x.shape}.")
    if sum(isinstance(part, Node | list | np.ndarray) for part in key) > 1:
        raise IndexError("Only one axis at a time can be indexed with a list or a tensor.")
    at = dots[0] if dots else len(key)
    key = (*key[:at], *[slice(None)] * (len(x.shape) - given), *key[at + 1 :])
    box, shape, lists = whole(x.shape), list[int](), list[tuple[int, Node]]()
    axes = iter(range(len(x.shape)))
    for part in key:
        if part is None:
            shape.append(1)
            continue
        side = x.shape[axis := next(axes)]
        if isinstance(part, slice) and not (chosen := range(side)[part]):
            raise ShapeError(f"{part} leaves nothing of axis {axis} of the shape {x.shape}.")
        if isinstance(part, slice) and chosen.step > 0:
            box = replaced(box, axis, chosen)
            shape.append(len(chosen))
        elif isinstance(part, numbers.Integral):
            first = int(_checked(part, x, axis))
            box = replaced(box, axis, range(first, first + 1))
        else:
            part = list(chosen) if isinstance(part, slice) else part
            indices = part if isinstance(part, Node) else constant(_checked(part, x, axis))
            lists.append((len(shape), indices))
            shape.append(side)
    result = reshape(primitives.select(x, box), tuple(shape))
    for axis, indices in reversed(lists):
        result = take(result, axis, indices)
    return result


def _checked(indices: Any, x: Node, axis: int) -> np.ndarray:
    values, side = np.asarray(indices), x.shape[axis]
    if values.dtype.kind not in "iu" or not values.size:
        raise IndexError(
            f"A tensor is indexed with whole numbers and slices, not with {indices!r}. To apply a "
            "mask, multiply by it or use F.where."
        )
    if values.min() < -side or values.max() >= side:
        raise IndexError(f"The index {indices} is outside axis {axis} of the shape {x.shape}.")
    return values.astype(np.int64) % side
