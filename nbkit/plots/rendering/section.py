"""Cuts the plane to draw out of a volume, so that every drawing is 2-D."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.batches import Batches
from nbkit.images.formats.voxels import VoxelSize, proportions

LONGEST_SIDE = 8192
"""No side is stretched beyond so many pixels, whatever a file says of its voxels."""


def nearest(count: int, new: int) -> np.ndarray:
    """Return which of `count` cells lies under the middle of each of `new` over the same length."""
    return (2 * np.arange(new) + 1) * count // (2 * new)


def resampled(values: np.ndarray, sides: Shape) -> np.ndarray:
    """Return an image or a volume with its values repeated or dropped, to have other sides."""
    if values.shape[: len(sides)] == tuple(sides):
        return values
    return values[np.ix_(*map(nearest, values.shape, sides))]


class Section(NamedTuple):
    """A plane through volumes of the shape (z, y, x, channels).

    Example:
        >>> from nbkit.plots.rendering.section import Section
        >>> section, volume = Section(axis=1, spacing=(3, 1, 1)), np.zeros((5, 8, 9, 1))
        >>> section.of(volume).shape, section.label(volume.shape)
        ((15, 9, 1), 'XZ at y = 4')
    """

    axis: int = 0
    """The axis that is cut: 0 for the XY view, or 1 for the XZ view."""
    place: float = 0.5
    """Along that axis, from 0 to 1, so that volumes of different sizes are cut alike."""
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    """The sides of a voxel, in any one unit."""
    letter: str = "Z"
    """Of the first axis, which is T for a time series."""

    @classmethod
    def through(cls, voxel: VoxelSize | None, letter: str | None = None) -> Section:
        """Return the middle XY plane of volumes along an axis, whose voxels may be known."""
        z, y, x = proportions(voxel)
        return cls(spacing=(x if letter == "T" else z, y, x), letter=letter or "Z")

    @classmethod
    def of_data(cls, data: Batches) -> Section:
        """Return the middle XY plane of a run's input volumes."""
        return cls.through(data.input_voxel_size, data.along) if data.along else cls()

    def placed_as(self, other: Section) -> Section:
        """Return another section's plane, in volumes with this one's voxels."""
        return self._replace(axis=other.axis, place=other.place)

    def regridded(self, shape: Shape, new: Shape) -> Section:
        """Return the section for a volume that covers the same space with other voxels."""
        if not len(shape) == len(new) == 4 or shape[:3] == new[:3]:
            return self
        sides = zip(self.spacing, shape, new, strict=False)
        return self._replace(spacing=tuple(side * old / count for side, old, count in sides))

    def number(self, shape: Shape) -> int:
        """Return the number of the plane in a volume."""
        return min(int(self.place * shape[self.axis]), shape[self.axis] - 1)

    def of(self, values: np.ndarray) -> np.ndarray:
        """Return a volume's plane with square pixels. Any other sample is returned as it is."""
        return self.stretched(self.cut(values)) if values.ndim == 4 else values

    def of_each(self, batch: np.ndarray) -> np.ndarray:
        """Return the planes of a batch of volumes. Any other batch is returned as it is."""
        return np.stack(list(map(self.of, batch))) if batch.ndim == 5 and batch.size else batch

    def cut(self, volume: np.ndarray) -> np.ndarray:
        """Return the plane with one pixel for each voxel."""
        return volume[(slice(None),) * self.axis + (self.number(volume.shape),)]

    def stretched(self, plane: np.ndarray) -> np.ndarray:
        """Return a plane of voxels with its rows or columns repeated, to its true aspect."""
        return resampled(plane, self._sides(plane.shape))

    def _sides(self, shape: Shape) -> Shape:
        lengths = self.spacing[1 - self.axis], self.spacing[2]
        return tuple(
            max(min(round(side * length / min(lengths)), LONGEST_SIDE), side)
            for side, length in zip(shape, lengths, strict=False)
        )

    def voxel(self, shape: Shape, row: int, column: int, corner: Shape = (0, 0)) -> str:
        """Return the coordinates of the voxel that a pixel of a volume's plane shows.

        `corner` is the volume's first row and column in a larger one.
        """
        counts = shape[1 - self.axis], shape[2]
        down, x = (
            nearest(count, side)[at]
            for count, side, at in zip(counts, self._sides(counts), (row, column), strict=True)
        )
        z, y = (down, self.number(shape)) if self.axis else (self.number(shape), down)
        return f"x {x + corner[1]}, y {y + corner[0]}, {self.letter.lower()} {z}"

    @property
    def view(self) -> str:
        return f"X{self.letter}" if self.axis else "XY"

    def label(self, shape: Shape, first_row: int = 0) -> str:
        """Return which plane of a volume this is, or nothing for any other sample."""
        across, first = ("y", first_row) if self.axis else (self.letter.lower(), 0)
        return f"{self.view} at {across} = {first + self.number(shape)}" if len(shape) == 4 else ""

    def views(self, shape: Shape) -> list[Section]:
        """Return what a still picture shows of a sample: for a volume, the XY and the XZ view."""
        return [self._replace(axis=axis) for axis in range(2 if len(shape) == 4 else 1)]


MIDDLE = Section()
