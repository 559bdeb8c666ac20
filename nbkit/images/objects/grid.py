"""The blocks in which objects are found, numbered and measured, and the windows around them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from nbkit.images.boxes import Box, cell_ranges, whole_box

BLOCK_PIXELS = 2**21


def block_sides(shape: Sequence[int], weight: int = 1) -> list[int]:
    """Return the sides of a block, which are powers of 2 or whole sides.

    It is smaller if each of its pixels stands for `weight` values.
    """
    sides, axes = [1] * len(shape), range(len(shape))[::-1]
    while math.prod(sides) * weight < BLOCK_PIXELS and sides != list(shape):
        axis = min((axis for axis in axes if sides[axis] < shape[axis]), key=sides.__getitem__)
        sides[axis] = min(2 * sides[axis], shape[axis])
    return sides


def blocks(shape: Sequence[int], weight: int = 1) -> Iterator[Box]:
    """Yield the blocks of an image or a volume, each after those that lie before it on any axis."""
    return (block for _, block in touching(whole_box(shape), shape, weight))


def touching(box: Box, shape: Sequence[int], weight: int = 1) -> Iterator[tuple[int, Box]]:
    """Yield the `blocks` that have a part of a box, with their positions among all.

    The longest axis changes last, so that few finished blocks border on unfinished ones.
    """
    sides, axes = block_sides(shape, weight), sorted(range(len(shape)), key=lambda a: -shape[a])
    ranges = cell_ranges(box, sides)
    for cell in itertools.product(*(ranges[axis] for axis in axes)):
        position, block = 0, list(box)
        for axis, at in zip(axes, cell, strict=True):
            position = position * -(-shape[axis] // sides[axis]) + at
            block[axis] = slice(at * sides[axis], min((at + 1) * sides[axis], shape[axis]))
        yield position, tuple(block)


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
