"""The blocks in which objects are found, numbered and measured, and the windows around them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

BLOCK_PIXELS = 2**21

Box = tuple[slice, ...]
"""A part of an image or a volume, with a start and a stop along each axis."""


def block_sides(shape: Sequence[int], pixels: int) -> list[int]:
    """Return the sides of a block of about so many pixels. They are powers of 2, or whole sides."""
    sides = [1] * len(shape)
    while math.prod(sides) < pixels and sides != list(shape):
        axis = min(
            (a for a in reversed(range(len(shape))) if sides[a] < shape[a]), key=sides.__getitem__
        )
        sides[axis] = min(2 * sides[axis], shape[axis])
    return sides


def blocks(shape: Sequence[int]) -> Iterator[Box]:
    """Yield the blocks of an image or a volume, each after those that lie before it on any axis.

    The longest axis changes last, so that few finished blocks border on unfinished ones.
    """
    sides = block_sides(shape, BLOCK_PIXELS)
    axes = sorted(range(len(shape)), key=lambda axis: -shape[axis])
    for starts in itertools.product(*(range(0, shape[axis], sides[axis]) for axis in axes)):
        yield tuple(
            slice(at, min(at + sides[axis], shape[axis]))
            for axis, at in sorted(zip(axes, starts, strict=True))
        )


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, side) for side in shape)


def sides_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def widened(box: Box, margin: int | np.ndarray, shape: Sequence[int]) -> Box:
    """Return a box with a margin, or with one for each axis, as far as that lies within `shape`."""
    margins = margin.tolist() if isinstance(margin, np.ndarray) else [margin] * len(box)
    return tuple(
        slice(max(span.start - own, 0), min(span.stop + own, side))
        for span, own, side in zip(box, margins, shape, strict=True)
    )


def within(box: Box, window: Box) -> Box:
    """Return where a box lies in the array of a window around it."""
    return tuple(
        slice(span.start - outer.start, span.stop - outer.start)
        for span, outer in zip(box, window, strict=True)
    )


def cuts(window: Box, shape: Sequence[int], depth: int = 1) -> Iterator[Box]:
    """Yield the outermost layers of a window's array, on each side beyond which there is more."""
    for axis, (span, side) in enumerate(zip(window, shape, strict=True)):
        for layers, has_more in (slice(depth), span.start), (slice(-depth, None), span.stop < side):
            if has_more:
                yield (*[slice(None)] * axis, layers)


def neighbours(rank: int) -> Iterator[tuple[Box, Box]]:
    """Yield for each axis the subscripts of all pixels but the last, and of the next ones."""
    for axis in range(rank):
        before = (slice(None),) * axis
        yield (*before, slice(None, -1)), (*before, slice(1, None))
