"""Groups the tiles of an image or a volume into blocks, which are read and stored as one."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.images.boxes import Box
from nbkit.inference.convert_back import nearest
from nbkit.inference.tiles import tiling
from nbkit.inference.tiles.tiled_model import TiledModel
from nbkit.inference.tiles.tiling import Span, Tile

BLOCK = 2**22
"""The most values in a block's input or in its output, unless one tile has more."""
_ONE_PLANE = Span(slice(0, 1), 0, slice(0, 1), slice(0, 1))


class TileBlock(NamedTuple):
    """Some tiles that are next to each other. Its boxes are (planes, rows, columns)."""

    read: Box
    """The part of the input that it needs."""
    put: Box
    """Its part of the result."""
    tiles: list[Tile]
    """They have the model's number of axes."""
    indices: list[np.ndarray]
    """Along each axis, the place in `read` of the input that is nearest to each pixel of `put`."""


class BlockLayout:
    """The blocks for an input of `shape`, which has the model's number of axes and channels.

    The tiles depend on the model and the shape alone. Their grouping changes no value, and gives
    smaller blocks if each pixel stands for `weight` values of the file.
    """

    def __init__(self, model: TiledModel, shape: Shape, weight: int) -> None:
        self._rank, flat = len(shape) - 1, len(shape) == 3
        outline = model.outline(shape, always_alike=True)
        (*sides, outputs), self.is_tiled = outline.output_shape, outline.is_tiled
        self.sides, self.output_sides = (*[1] * flat, *shape[:-1]), (*[1] * flat, *sides)
        self._scales = (None,) * flat + (model.scale or (None,) * self._rank)
        self.spans = [[_ONE_PLANE]] * flat + outline.spans
        weight = max(weight, outputs * math.prod(sides) // math.prod(shape[:-1]))
        counts = _tiles_in_block(self.spans, BLOCK // weight)
        self._groups = [
            [along[at : at + count] for at in range(0, len(along), count)]
            for along, count in zip(self.spans, counts, strict=True)
        ]
        self.puts = [[_hull([s.put for s in group]) for group in along] for along in self._groups]
        """The blocks' parts of the result, along each axis."""
        self._counts = list(map(len, self._groups))

    def __len__(self) -> int:
        return math.prod(self._counts)

    def __getitem__(self, number: int) -> TileBlock:
        place = np.unravel_index(number, self._counts)
        groups = [along[at] for along, at in zip(self._groups, place, strict=True)]
        read, put, indices = zip(*map(self._along, range(3), groups), strict=True)
        return TileBlock(read, put, tiling.tiles(groups[-self._rank :]), list(indices))

    def _along(self, axis: int, group: Sequence[Span]) -> tuple[slice, slice, np.ndarray]:
        old, new = self.sides[axis], self.output_sides[axis]
        reads, put = [span.read for span in group], _hull([span.put for span in group])
        indices = nearest(old, new, self._scales[axis], put)
        if old != new:  # Missing data and opacity are brought to the result's size.
            ends, margin = [*indices[[0, -1]], *nearest(old, new, None, put)[[0, -1]]], old // new
            reads += [slice(max(min(ends) - margin - 2, 0), min(max(ends) + margin + 3, old))]
        read = _hull(reads)
        return read, put, indices - read.start

    @property
    def most_read(self) -> list[int]:
        """The longest sides of the blocks' inputs."""
        reads = (
            [self._along(axis, group)[0] for group in along]
            for axis, along in enumerate(self._groups)
        )
        return [max(read.stop - read.start for read in along) for along in reads]

    def starts(self) -> Iterator[tuple[int, ...]]:
        """Yield where the input of each block begins."""
        return itertools.product(*([g[0].read.start for g in along] for along in self._groups))

    def touching(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number and the `put` of each block that has a part of a box of the result."""
        places = (
            range(
                bisect.bisect_right(puts, part.start, key=lambda put: put.stop),
                bisect.bisect_left(puts, part.stop, key=lambda put: put.start),
            )
            for puts, part in zip(self.puts, box, strict=True)
        )
        for z, y, x in itertools.product(*places):
            number = (z * self._counts[1] + y) * self._counts[2] + x
            yield number, (self.puts[0][z], self.puts[1][y], self.puts[2][x])


def _hull(parts: Sequence[slice]) -> slice:
    return slice(int(min(part.start for part in parts)), int(max(part.stop for part in parts)))


def _tiles_in_block(spans: Sequence[Sequence[Span]], pixels: int) -> list[int]:
    """Return how many tiles along each axis make a block, with its sides as alike as can be."""

    def sides(counts: Sequence[int]) -> list[int]:
        return [along[count - 1].read.stop for along, count in zip(spans, counts, strict=True)]

    counts = [1] * len(spans)
    while True:
        open_axes = (axis for axis, along in enumerate(spans) if counts[axis] < len(along))
        if (axis := min(open_axes, key=sides(counts).__getitem__, default=None)) is None:
            return counts
        grown = [count + (each == axis) for each, count in enumerate(counts)]
        if math.prod(sides(grown)) > pixels:
            return counts
        counts = grown
