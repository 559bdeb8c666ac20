"""The table of operations, and how they see through PyTorch's order of axes.

Tensors here have that order. An image is thus a permutation of one with its channels last, and
each operation looks through that, so that no values are moved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.functional.tensor import Tensor, node
from nbkit.graph import node as nodes
from nbkit.graph import primitives
from nbkit.graph.node import Node
from nbkit.graph.spatial import AXES, to_channels_last

OPERATIONS: dict[str, Callable[..., Any]] = {}
"""Each takes its first argument by position and the others by name, and ignores the rest."""


class UnsupportedError(ValueError):
    """An operation has arguments that nbkit has no counterpart for."""


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add a function to `OPERATIONS`, under its name without underscores."""
    return OPERATIONS.setdefault(function.__name__.strip("_"), function)


def for_each_rank(**functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """Return functions under the names that ATen has for images and volumes, as "conv3d"."""
    return {f"{name}{rank}d": function for name, function in functions.items() for rank in AXES}


def require(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"with {what}")


def channels_last(x: Any) -> Any:
    return F.permute(x, to_channels_last(len(x.shape)))


def channels_first(x: Any) -> Any:
    rank = len(x.shape)
    return F.permute(x, 0, rank - 1, *range(1, rank - 1)) if rank > 2 else x


def as_stored(values: Sequence[Any]) -> tuple[list[Any], Sequence[int]]:
    """Undo the largest operand's permutation in all of them. Axis i is then axis `order[i]`."""
    tensors = [node(value) for value in values if isinstance(value, Tensor)]
    rank = max(len(x.shape) for x in tensors)
    permuted = [x for x in tensors if x.op == "permute" and len(x.shape) == rank]
    if not permuted:
        return list(values), range(rank)
    order = max(permuted, key=lambda x: x.size).attrs["order"]

    def undone(x: Node) -> Tensor:
        shape = (1,) * (rank - len(x.shape)) + x.shape
        back = np.argsort(order).tolist()
        if sum(side > 1 for side in shape) <= 1:
            return Tensor(nodes.reshape(x, tuple(shape[axis] for axis in back)))
        return Tensor(primitives.permute(nodes.reshape(x, shape), back))

    return [undone(node(v)) if isinstance(v, Tensor) else v for v in values], order


def elementwise(function: Callable[..., Any], *values: Any) -> Any:
    """Apply an element-wise function to tensors in the order in which they are stored."""
    stored, order = as_stored(values)
    return F.permute(function(*stored), list(order))


@operation
def full(_: Any, shape: list[int], value: float) -> Any:
    return Tensor(nodes.expand(nodes.constant(value), tuple(shape)))
