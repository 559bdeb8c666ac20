"""Functions that move values without changing them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.functional.operators import axis_of, take
from nbkit.functional.tensor import method, node, traced
from nbkit.graph import node as nodes
from nbkit.graph import primitives
from nbkit.graph.node import Node, ShapeError, composite, constant
from nbkit.graph.primitives import replaced, whole
from nbkit.graph.receptive_field import EVERYWHERE, ReceptiveField
from nbkit.graph.spatial import is_image

PADDING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""NumPy's names for PyTorch's."""


def _integers(label: str, given: Sequence[Any]) -> tuple[int, ...]:
    """Return numbers that were given one by one, or as one sequence."""
    values = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    return tuple(checks.integer(label, value) for value in values)


@method
def reshape(x: Any, *shape: Any) -> Any:
    """Return the same elements in a new shape. An image is read with its channels last.

    The layers `Flatten` and `Reshape` count as PyTorch does, with the channels first.

    Args:
        x: A tensor.
        *shape: The sizes, or a tuple of them. One may be -1, for what is left.

    Example:
        >>> F.reshape(np.zeros((2, 4, 4, 3)), (2, -1)).shape
        (2, 48)
    """
    x, given = node(x), _integers("reshape: each size", shape)
    known = math.prod(side for side in given if side != -1)
    sides = tuple(x.size // max(known, 1) if side == -1 else side for side in given)
    if given.count(-1) > 1 or min(sides, default=1) < 1 or math.prod(sides) != x.size:
        raise ShapeError(
            f"A tensor of shape {x.shape} cannot be reshaped to {given}. The batch's size varies, "
            "so write it as -1 or as x.shape[0]."
        )
    return nodes.reshape(x, sides)


@method
def permute(x: Any, *dims: Any) -> Any:
    """Return a tensor with its axes in a new order.

    Args:
        x: A tensor.
        *dims: Each axis once, or a tuple of them.

    Example:
        >>> F.permute(np.zeros((2, 4, 5, 3)), (0, 3, 1, 2)).shape
        (2, 3, 4, 5)
    """
    x = node(x)
    order = [axis_of(x, dim) for dim in _integers("permute: each of dims", dims)]
    if sorted(order) != list(range(len(x.shape))):
        raise ShapeError(f"permute needs each axis of the shape {x.shape} once, but got {order}.")
    return primitives.permute(x, order)


@traced
def cat(tensors: Sequence[Any], dim: int = -1) -> Any:
    """Return tensors joined along an axis.

    Args:
        tensors: A list of tensors whose other sizes are equal.
        dim: The axis. By default, the channels.

    Example:
        >>> F.cat([[1.0], [2.0, 3.0]]).tolist()
        [1.0, 2.0, 3.0]
    """
    if not isinstance(tensors, list | tuple) or not tensors:
        raise TypeError("cat takes a list of tensors, as in F.cat([a, b]).")
    parts = list(map(node, tensors))
    axis = axis_of(parts[0], dim)
    if len({(len(part.shape), replaced(part.shape, axis, 0)) for part in parts}) > 1:
        raise ShapeError(
            f"cat cannot join the shapes {', '.join(str(part.shape) for part in parts)} along "
            f"dim={dim}, as their other sizes differ. Channels are dim=-1."
        )
    edges = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    shape = replaced(parts[0].shape, axis, edges[-1])
    boxes = [replaced(whole(shape), axis, range(*ends)) for ends in itertools.pairwise(edges)]
    return primitives.place(parts, boxes, shape)


@method
def chunk(x: Any, chunks: int, dim: int = -1) -> Any:
    """Return a tuple of equal parts of a tensor. The last is smaller if they do not come out even.

    Args:
        x: A tensor.
        chunks: The number of parts.
        dim: The axis. By default, the channels.

    Example:
        >>> [part.tolist() for part in F.chunk([1, 2, 3, 4], 2)]
        [[1.0, 2.0], [3.0, 4.0]]
    """
    x = node(x)
    side = x.shape[axis := axis_of(x, dim)]
    size = -(-side // checks.integer("chunk: chunks", chunks, at_least=1))
    parts = (range(side)[start : start + size] for start in range(0, side, size))
    return tuple(primitives.select(x, replaced(whole(x.shape), axis, part)) for part in parts)


@method
def pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> Any:
    """Return a tensor with borders added.

    Args:
        x: A tensor.
        pad: For images, `(left, right, top, bottom)`, and for volumes those and `(front, back)`. In
            any other case, what to add before and after each axis, starting from the last. A
            negative number cuts off.
        mode: "constant", "reflect", "replicate" or "circular".
        value: What "constant" fills in.

    Example:
        >>> F.pad(np.zeros((1, 4, 4, 3)), (1, 1, 0, 3)).shape
        (1, 7, 6, 3)
    """
    x = node(x)
    amounts = _integers("pad: each of pad", [checks.sequence("pad", pad, "(1, 1, 1, 1)")])
    mode = checks.choice("pad: mode", mode, ["constant", *PADDING_MODES])
    if len(amounts) % 2 or len(amounts) > 2 * len(x.shape):
        raise ShapeError(
            f"pad needs two numbers for each axis of {x.shape} that it pads, not {pad}."
        )
    is_spatial = is_image(x.shape[1:]) and len(amounts) == 2 * (len(x.shape) - 2)
    pairs = pairs_by_axis((0, 0, *amounts) if is_spatial else amounts, len(x.shape))
    kept = tuple(
        range(max(-a, 0), side + min(b, 0)) for side, (a, b) in zip(x.shape, pairs, strict=True)
    )
    if not all(kept):
        raise ShapeError(f"pad={pad} leaves nothing of the shape {x.shape}.")
    x, pairs = primitives.select(x, kept), [(max(a, 0), max(b, 0)) for a, b in pairs]
    result = _filled(x, pairs, value) if mode == "constant" else _continued(x, pairs, mode)
    if result is x or not is_image(x.shape[1:]) or not any(map(any, pairs[1:-1])):
        return result
    fields = tuple(
        ReceptiveField(halo=EVERYWHERE if added and mode == "circular" else Fraction(added))
        for added in map(sum, pairs[1:-1])
    )
    return composite("pad", result, x, fields=fields, pairs=pairs, mode=mode, fill=value)


def pad_ends(x: Any, amounts: Sequence[int], mode: str = "constant", value: float = 0.0) -> Any:
    """Return images with so many pixels added at the end of each spatial axis."""
    return pad(x, [each for amount in reversed(amounts) for each in (0, amount)], mode, value)


def pairs_by_axis(amounts: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """Return what is added before and after each axis, given PyTorch's list from the last."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


def _filled(x: Node, pairs: list[tuple[int, int]], value: float) -> Node:
    shape = tuple(side + a + b for side, (a, b) in zip(x.shape, pairs, strict=True))
    box = tuple(range(a, a + side) for side, (a, _) in zip(x.shape, pairs, strict=True))
    result = primitives.place([x], [box], shape)
    if value == 0 or result is x:
        return result
    inside = primitives.place([nodes.expand(constant(1), x.shape)], [box], shape)
    return nodes.where(inside, result, node(value))


def _continued(x: Node, pairs: list[tuple[int, int]], mode: str) -> Node:
    for axis, pair in enumerate(pairs):
        if any(pair):
            indices = np.pad(np.arange(x.shape[axis]), pair, PADDING_MODES[mode])  # type: ignore[call-overload]
            x = take(x, axis, constant(indices))
    return x
