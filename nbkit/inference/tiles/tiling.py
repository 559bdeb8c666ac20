"""Cuts a large image or volume into tiles whose results join without a seam."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.graph.receptive_field import ReceptiveField
from nbkit.images.boxes import Box

MEMORY_WEIGHT = 1 / 3
"""A tile's cost is its work times its pixels to this power: twice the memory must save 20%."""


class Span(NamedTuple):
    """The entries of a `Tile` along one axis."""

    read: slice
    mirrored: int
    keep: slice
    put: slice


class Tile(NamedTuple):
    """One pass through a model. It depends on no other, so tiles may be run in any order."""

    read: Box
    """The pixels that it needs."""
    mirrored: Shape
    """By how much it passes the image's end along each axis."""
    keep: Box
    """The part of the model's output that is right."""
    put: Box
    """Where that goes in the result."""

    @property
    def sides(self) -> Shape:
        """Those of the model's input."""
        pairs = zip(self.read, self.mirrored, strict=True)
        return tuple(part.stop - part.start + extra for part, extra in pairs)

    def padded(self, pixels: np.ndarray) -> np.ndarray:
        """Return the pixels that were read, mirrored where the tile passes the image's ends."""
        widths = [(0, extra) for extra in (*self.mirrored, 0)]
        return np.pad(pixels, widths, "symmetric") if any(self.mirrored) else pixels


class Side(NamedTuple):
    """One spatial axis of an image."""

    length: int
    padded: int
    """With the pixels that are mirrored at its end, up to a multiple of the strides."""
    out: int
    """The length of the model's output for the padded side."""
    field: ReceptiveField

    @property
    def kept(self) -> int:
        """The number of the output's pixels that stand for the image's own."""
        return self.out - int((self.padded - self.length) * self.field.scale)

    @property
    def halo(self) -> int:
        """The pixels at a tile's end whose output is not kept, unless that is the image's end."""
        unit = self.field.scale.denominator
        return math.ceil(self.field.halo / unit) * unit

    @property
    def overlap(self) -> int:
        return math.ceil(2 * self.halo / self.field.multiple) * self.field.multiple

    @property
    def most_tiles(self) -> int:
        if self.padded % self.field.multiple:
            return 1
        return max((self.padded - self.overlap) // self.field.multiple, 1)

    def size_for(self, count: int) -> int:
        """Return the least length of so many tiles that cover the side."""
        if (count := min(count, self.most_tiles)) <= 1:
            return self.padded
        unit, overlap = self.field.multiple, self.overlap
        return math.ceil((self.padded - overlap) / count / unit) * unit + overlap

    def size_near(self, core: int) -> int:
        """Return the length of tiles with up to `core` pixels of their own, or two overlaps."""
        return self.size_for(math.ceil((self.padded - self.overlap) / max(core, 2 * self.overlap)))

    def starts(self, size: int) -> list[int]:
        """Return where tiles of one length begin. All have that length, and so share a plan."""
        last = self.padded - size
        return [*range(0, last, size - self.overlap), last] if last else [0]

    def spans(self, size: int) -> Iterator[Span]:
        """Yield each tile's entries along this side. Tiles overlap by all that a pixel can see."""
        scale, done = self.field.scale, 0
        for start in self.starts(size):
            stop, origin, end = start + size, int(start * scale), self.kept
            end = end if stop == self.padded else min(int((stop - self.halo) * scale), end)
            read = slice(start, min(stop, self.length))
            if end > done:
                keep = slice(done - origin, end - origin)
                yield Span(read, stop - read.stop, keep, slice(done, end))
            done = end


def spans(sides: Sequence[Side], sizes: Shape) -> list[list[Span]]:
    """Return along each axis the spans of the tiles of one size that cover an image."""
    return [list(side.spans(size)) for side, size in zip(sides, sizes, strict=True)]


def tiles(spans: Sequence[Sequence[Span]]) -> list[Tile]:
    """Return the tiles with these spans along each axis, in the order of their pixels."""
    return [Tile(*zip(*each, strict=True)) for each in itertools.product(*spans)]


def cheapest_sizes(
    sides: Sequence[Side], small: float, large: float, repeated: int, most: float = math.inf
) -> Shape:
    """Return the tile's sides with which the least is computed twice, for the memory that it takes.

    A tile with over `small` pixels must pay for itself. It has no more than `large`, unless that is
    needed to keep one part in `repeated` along each axis, and no more than `most` if that can be
    helped.
    """
    counts = (np.geomspace(1, side.most_tiles, 48).round().astype(int).tolist() for side in sides)
    options = [sorted({*map(side.size_for, own)}) for side, own in zip(sides, counts, strict=True)]
    repeats = (
        [size * len(side.starts(size)) / side.padded for size in own]
        for side, own in zip(sides, options, strict=True)
    )
    work = functools.reduce(np.multiply.outer, map(np.array, repeats))
    pixels = functools.reduce(np.multiply.outer, (np.array(own, float) for own in options))
    limit = min(max(large, pixels[work <= repeated ** len(sides)].min()), most)
    cost = work * np.maximum(pixels, small) ** MEMORY_WEIGHT
    cost[pixels > max(limit, pixels.min())] = np.inf
    last_best = cost.size - 1 - cost.ravel()[::-1].argmin()  # Of equals, the largest.
    places = np.unravel_index(last_best, cost.shape)
    return tuple(own[place] for own, place in zip(options, places, strict=True))
