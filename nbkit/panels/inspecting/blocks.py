"""The part of a volume that a model is run on, so that one plane of its result can be shown."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.graph.receptive_field import Fields
from nbkit.plots.rendering.section import Section

WHOLE_VOXELS = 2**22
"""A volume of up to so many is predicted whole, and a larger one in blocks of a quarter of that."""
WIDEST, THINNEST = 256, 8
"""A block's greatest side within the plane that is shown, and its least across that."""
MOST_CONTEXT = 64
"""No more voxels than this are read on each side of a block, however far the model sees."""

Ranges = tuple[range, ...]
"""A box, with a range along each of the first axes."""


def as_slices(box: Ranges) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


class Block(NamedTuple):
    """A box in a volume. Its result is that of the whole volume, if it `is_exact`."""

    shape: Shape
    """The sides of the volume."""
    kept: Ranges
    read: Ranges
    """`kept`, with as much around it as the model sees."""
    is_exact: bool = True

    @classmethod
    def around(
        cls, shape: Shape, section: Section, centre: Shape, fields: Fields | None, size: Shape
    ) -> Block:
        """Return a block with a section's plane, at the voxel `centre` (row, column) of that.

        A model without `fields` takes only `size`.
        """
        whole = tuple(map(range, shape))
        if shape == size or (fields and math.prod(shape) <= WHOLE_VOXELS):
            return cls(shape, whole, whole)
        if fields:
            sides = [min(side, WIDEST) for side in shape]
            area = math.prod(sides) // sides[section.axis]
            sides[section.axis] = max(WHOLE_VOXELS // 4 // area, THINNEST)
            size = tuple(_rounded_up(n, 2 * f.multiple) for n, f in zip(sides, fields, strict=True))
        place, kept, read, is_exact = list(centre), [], [], True
        place.insert(section.axis, section.number(shape))
        for axis, (side, count, at) in enumerate(zip(shape, size, place, strict=True)):
            multiple, halo = (fields[axis].multiple, fields[axis].halo) if fields else (1, 0)
            # Blocks lie on a grid, so that a small move needs no new one.
            step = count if axis == section.axis else max(count // 2, 1)
            start = (at - (count - step) // 2) // step * step
            start = max(min(start, _rounded_up(side - count, multiple)), 0)
            context = _rounded_up(min(math.ceil(halo), MOST_CONTEXT), multiple)
            kept.append(range(start, min(start + count, side)))
            read.append(range(max(start - context, 0), min(start + count + context, side)))
            is_exact &= context >= halo or len(read[-1]) == side
        return cls(shape, tuple(kept), tuple(read), is_exact)

    @property
    def is_whole(self) -> bool:
        return tuple(map(len, self.kept)) == self.shape

    def backdrop(self, section: Section) -> Ranges:
        """Return the box of inputs to show around the block: all that its planes hold in view."""
        first = section.number(self.shape)
        if section.axis == 0:
            return range(first, first + 1), *map(range, self.shape[1:])
        return *self.kept[:2], range(self.shape[2])

    def cropped(self, values: np.ndarray) -> np.ndarray:
        """Return what is kept of values that cover `read`, at whatever resolution."""
        box = []
        for kept, read, count in zip(self.kept, self.read, values.shape, strict=False):
            first, last = (
                (end - read.start) * count / len(read) for end in (kept.start, kept.stop)
            )
            box.append(slice(math.floor(first), math.ceil(last)))
        return values[tuple(box)]

    def grid(self, values: np.ndarray) -> Shape:
        """Return the shape that the volume has at the resolution of values that cover `kept`."""
        sides = zip(self.shape, values.shape, self.kept, strict=False)
        return *(round(side * count / len(kept)) for side, count, kept in sides), values.shape[3]

    def plane(
        self, values: np.ndarray, section: Section, *others: tuple[Ranges, np.ndarray]
    ) -> np.ndarray:
        """Return a plane of the volume to draw, from values that cover `kept`.

        Beyond those it has the values of any other boxes, or NaN.
        """
        axis, grid = section.axis, self.grid(values)
        plane = np.full((grid[1 - axis], *grid[2:]), np.nan, np.float32)
        for box, known in *others, (self.kept, values):
            places = [  # Of the known voxel under each one of the grid.
                ((2 * np.arange(n) + 1) * side - 2 * n * own.start) * count // (2 * n * len(own))
                for n, side, own, count in zip(grid, self.shape, box, known.shape, strict=False)
            ]
            cut = known.take(places.pop(axis)[section.number(grid)], axis, mode="clip")
            inside = [(at >= 0) & (at < n) for at, n in zip(places, cut.shape, strict=False)]
            plane[np.ix_(*inside)] = cut[np.ix_(*map(np.compress, inside, places))]
        return section.regridded((*self.shape, 1), grid).stretched(plane)
