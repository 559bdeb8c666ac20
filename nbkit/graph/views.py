"""Strided views of buffers, by which reshaping, permuting and slicing cost no copy."""

from __future__ import annotations

from nbkit.backend import Shape
from nbkit.backend.elementwise import Layout
from nbkit.graph.primitives import Box


def of_box(layout: Layout, box: Box) -> Layout:
    pairs = list(zip(box, layout.strides, strict=True))
    offset = layout.offset + sum(indices.start * stride for indices, stride in pairs)
    return Layout(tuple(indices.step * stride for indices, stride in pairs), offset)


def broadcast(layout: Layout, shape: Shape) -> Layout:
    """Return a layout of `shape` with which its axes of one element can be taken as longer."""
    strides = (stride * (side > 1) for side, stride in zip(shape, layout.strides, strict=True))
    return Layout(tuple(strides), layout.offset)


def reshaped(layout: Layout, old: Shape, new: Shape) -> Layout | None:
    """Return the layout of the same elements in a new shape, if strides can describe it."""
    runs: list[tuple[int, int]] = []  # Sizes and strides, with neighbours merged where they can be.
    for size, stride in zip(old, layout.strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    strides, (left, step) = list[int](), (1, 0)
    for side in reversed(new):
        if left == 1 and runs:
            left, step = runs.pop()
        if left % side:
            return None
        strides.insert(0, step)
        left, step = left // side, step * side
    return Layout(tuple(strides), layout.offset)
