"""The primitives beyond node.py's arithmetic. Callers have checked the shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbkit.backend import Shape
from nbkit.graph.node import Node, expand, reshape
from nbkit.graph.spatial import Windows

Box = tuple[range, ...]
"""A part of a tensor: its indices along each axis, which rise."""


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def replaced(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    """Return a shape or a box with another value for one axis."""
    return (*values[:axis], value, *values[axis + 1 :])


def permute(x: Node, order: Sequence[int]) -> Node:
    if x.op == "permute":
        x, order = x.inputs[0], [x.attrs["order"][axis] for axis in order]
    if list(order) == sorted(order):
        return x
    return Node("permute", (x,), tuple(x.shape[axis] for axis in order), order=tuple(order))


def pixel_shuffle(x: Node, factors: Sequence[int]) -> Node:
    """Return images that are `factors` times as large, made of the channels of `x`."""
    (n, *sides, channels), rank = x.shape, len(factors)
    channels //= math.prod(factors)
    pairs = [axis for side in range(1, rank + 1) for axis in (side, side + rank + 1)]
    moved = permute(reshape(x, (n, *sides, channels, *factors)), [0, *pairs, rank + 1])
    return reshape(moved, (n, *(a * b for a, b in zip(sides, factors, strict=True)), channels))


def select(x: Node, box: Box) -> Node:
    return x if box == whole(x.shape) else Node("select", (x,), tuple(map(len, box)), box=box)


def place(parts: Sequence[Node], boxes: Sequence[Box], shape: Shape) -> Node:
    """Return zeros, with each part in its box. The boxes do not overlap."""
    return parts[0] if parts[0].shape == shape else Node("place", parts, shape, boxes=tuple(boxes))


def _reduce(op: str, x: Node, axes: Iterable[int], **attrs: Any) -> Node:
    shape = tuple(1 if axis in axes else side for axis, side in enumerate(x.shape))
    return Node(op, (x,), shape, axes=tuple(a for a in sorted(axes) if x.shape[a] > 1), **attrs)


def total(x: Node, axes: Sequence[int], scale: float = 1.0) -> Node:
    """Return the sum over some axes, times `scale`. Like all reductions, it keeps the axes."""
    if all(x.shape[axis] == 1 for axis in axes):
        return x * scale
    return _reduce("sum", x, axes, scale=scale)


def mean(x: Node, axes: Sequence[int]) -> Node:
    return total(x, axes, 1 / math.prod(x.shape[axis] for axis in axes))


def largest(x: Node, axes: Sequence[int]) -> Node:
    return x if all(x.shape[axis] == 1 for axis in axes) else _reduce("max", x, axes)


def total_to(x: Node, shape: Shape) -> Node:
    """Return the sum of `x` over the axes along which a tensor of `shape` is broadcast to it."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    return reshape(total(x, [axis for axis, side in enumerate(padded) if side == 1]), shape)


def convolve(
    x: Node,
    weight: Node,
    bias: Node | None,
    shape: Shape,
    windows: Windows | None,
    transposed: bool = False,
) -> Node:
    """Return a convolution with a result of `shape`. The weight is laid out as ops.py says.

    Without `windows` the weight is a matrix, which multiplies the last axis of any tensor.
    """
    inputs = (x, weight) if bias is None else (x, weight, bias)
    return Node("convolve", inputs, shape, windows=windows, transposed=transposed)


def weight_gradient(image: Node, features: Node, shape: Shape, windows: Windows | None) -> Node:
    return Node("weight_gradient", (image, features), shape, windows=windows)


def matmul(a: Node, b: Node) -> Node:
    """Return the products of two stacks of matrices."""
    return Node("matmul", (a, b), (*a.shape[:2], b.shape[2]))


def max_pool(x: Node, shape: Shape, kernel: Shape, windows: Windows) -> Node:
    return Node("max_pool", (x,), shape, kernel=kernel, windows=windows)


def gather(x: Node, axis: int, indices: Node, weights: Node | None = None) -> Node:
    """Return weighted sums of the slices along an axis: one for each row of `indices`."""
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    inputs = [reshape(x, (outer, x.shape[axis], inner)), indices, *filter(None, [weights])]
    taken = Node("gather", inputs, (outer, indices.shape[0], inner), transposed=False)
    return reshape(taken, replaced(x.shape, axis, indices.shape[0]))


def repeat_pixels(x: Node, factors: Sequence[int]) -> Node:
    n, *sides, channels = x.shape

    def with_copies(counts: Sequence[int]) -> Shape:
        return n, *(size for pair in zip(sides, counts, strict=True) for size in pair), channels

    repeated = expand(reshape(x, with_copies([1] * len(sides))), with_copies(factors))
    return reshape(repeated, (n, *map(operator.mul, sides, factors), channels))


def call(
    function: Callable[..., None], inputs: Sequence[Node], shapes: Sequence[Shape]
) -> list[Node]:
    """Return the results of Python code, which gets arrays for them and then the inputs.

    The first result is one number, or has as many rows as the first input.
    """
    return items(Node("call", inputs, (), function=function, shapes=shapes))


def items(node: Node) -> list[Node]:
    """Return the results of a node that has several, whose shapes are its attribute `shapes`."""
    return [Node("item", (node,), shape, index=i) for i, shape in enumerate(node.attrs["shapes"])]
