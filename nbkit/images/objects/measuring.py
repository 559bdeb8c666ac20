"""Measures objects block by block: their sizes, centres and mean intensities."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.images.boxes import Box
from nbkit.images.formats.voxels import PIXEL, VoxelSize

Columns = dict[str, np.ndarray]
"""A value for each object, under the column's heading."""


class Sums:
    """Adds up what the `count` objects in some planes, rows and columns are measured by."""

    def __init__(self, shape: Sequence[int], count: int, channels: int) -> None:
        self._shape, self._sums = shape, np.zeros((4 + channels, count))
        self._on_border = np.zeros(count + 1, bool)

    def add(self, labels: np.ndarray, pixels: np.ndarray, block: Box) -> None:
        """Take a block's labels, and its input's pixels."""
        inside = np.unravel_index(np.flatnonzero(labels), labels.shape)
        places = (indices + span.start for indices, span in zip(inside, block, strict=True))
        own = labels[inside].astype(np.intp) - 1
        for sums, term in zip(self._sums, [1, *places, *pixels[inside].T], strict=True):
            np.add.at(sums, own, np.asarray(term, np.float64))
        for axis, (span, side) in enumerate(zip(block, self._shape, strict=True)):
            ends = [0] * (span.start == 0) + [-1] * (span.stop == side)
            self._on_border[labels.take(ends * (side > 1), axis)] = True

    def columns(self, voxel: VoxelSize | None, channels: Sequence[str]) -> Columns:
        """Return the measurements, given a name for each channel.

        A centre is the mean of the pixels' positions, with the middle of the first pixel at 0.
        """
        sizes, *others = self._sums
        means, rank = [total / sizes for total in others], 2 + (self._shape[0] > 1)
        size, cells = ("area", "pixels") if rank == 2 else ("volume", "voxels")
        unit = voxel.unit if voxel else PIXEL
        sides = [voxel.z, voxel.y, voxel.x] if voxel and unit != PIXEL else [None, None, None]
        sides = sides[-rank:]
        columns: Columns = {"object": np.arange(1, len(sizes) + 1)}
        if all(sides):
            columns[f"{size} ({unit}{'²³'[rank - 2]})"] = sizes * np.prod(np.array(sides))
        columns[f"{size} ({cells})"] = sizes.astype(np.int64)
        for axis, side, mean in zip("zyx"[-rank:], sides, means[3 - rank : 3], strict=True):
            steps = "slices" if axis == "z" else "pixels"
            columns[f"{axis} ({unit if side else steps})"] = mean * (side or 1)
        for name, mean in zip(channels, means[3:], strict=True):
            columns[f"mean ({name})" if name else "mean"] = mean
        return columns | {"on border": self._on_border[1:].astype(np.uint8)}
