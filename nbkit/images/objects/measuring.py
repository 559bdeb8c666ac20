"""Measures objects block by block: their sizes, centres and mean intensities."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.images.formats.voxels import PIXEL, VoxelSize

Columns = dict[str, np.ndarray]
"""A value for each object, under the column's heading."""


class Sums:
    """Adds up what objects are measured by, for each basin of an image or a volume of `shape`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._count = shape, 0
        self._blocks: list[np.ndarray] = []

    def add(self, basins: np.ndarray, pixels: np.ndarray, corner: tuple[int, ...]) -> None:
        """Take a block's basins, whose numbers follow those of the last, and its input's pixels."""
        inside = np.nonzero(basins)
        own = basins[inside] - (self._count + 1)
        places = [indices + start for indices, start in zip(inside, corner, strict=True)]
        ends = zip(places, self._shape, strict=True)
        on_border = sum((at == 0) | (at == side - 1) for at, side in ends if side > 1)
        terms = None, on_border + np.zeros(len(own)), *places, *pixels[inside].T
        self._blocks.append(np.array([np.bincount(own, term) for term in terms], np.float64))
        self._count += self._blocks[-1].shape[1]

    def columns(
        self, objects: np.ndarray, voxel: VoxelSize | None, channels: Sequence[str]
    ) -> Columns:
        """Return the measurements, given the object of each basin and a name for each channel.

        A centre is the mean of the pixels' positions, with the middle of the first pixel at 0.
        """
        sums = (np.bincount(objects[1:], row, 1)[1:] for row in np.hstack(self._blocks))
        sizes, on_border, *others = sums
        means, rank = [total / sizes for total in others], len(self._shape)
        size, cells = ("area", "pixels") if rank == 2 else ("volume", "voxels")
        unit = voxel.unit if voxel else PIXEL
        sides = [voxel.z, voxel.y, voxel.x] if voxel and unit != PIXEL else [None, None, None]
        sides = sides[-rank:]
        columns: Columns = {"object": np.arange(1, len(sizes) + 1)}
        if all(sides):
            columns[f"{size} ({unit}{'²³'[rank - 2]})"] = sizes * np.prod(np.array(sides))
        columns[f"{size} ({cells})"] = sizes.astype(np.int64)
        for axis, side, mean in zip("zyx"[-rank:], sides, means, strict=False):
            steps = "slices" if axis == "z" else "pixels"
            columns[f"{axis} ({unit if side else steps})"] = mean * (side or 1)
        for name, mean in zip(channels, means[rank:], strict=True):
            columns[f"mean ({name})" if name else "mean"] = mean
        return columns | {"on border": (on_border > 0).astype(np.int64)}
