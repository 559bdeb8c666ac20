"""Keeps a scan aligned with a target whose affine runs through the same voxels in another order."""

from __future__ import annotations

from dataclasses import replace
from typing import IO

import numpy as np

from nbkit.images.boxes import Box
from nbkit.images.formats.series import Series
from nbkit.images.formats.voxels import VoxelSize

AS_STORED = "XYZ"
"""An order has the stored axis that becomes X, Y and Z, in lower case if it is reversed."""
_TOLERANCE = 0.75
"""In the image's voxels. Programs that resample differ by up to half of one."""


def _sides(series: Series) -> np.ndarray:
    lengths = dict(zip(series.axes, series.shape, strict=True))
    return np.array([lengths.get(axis, 1) for axis in AS_STORED])


def _is_made_up(affine: np.ndarray) -> bool:
    """Return whether an affine is what nibabel's and ITK's users give to a bare array."""
    return np.array_equal(np.abs(affine), np.eye(4))


def order_like(image: Series, target: Series) -> tuple[str, str | None]:
    """Return the order in which to read a target, and any doubt. It raises if none is right."""
    if image.affine is None or target.affine is None:
        return AS_STORED, None
    finite = [np.nan_to_num(affine) for affine in (image.affine, target.affine)]
    if np.array_equal(*finite):
        return AS_STORED, None
    to_image = np.linalg.pinv(finite[0]) @ finite[1]
    sources = np.abs(to_image[:3, :3]).argmax(axis=1)
    order = "".join(("XYZ", "xyz")[bool(to_image[i, j] < 0)][j] for i, j in enumerate(sources))
    corners = np.array([*np.ndindex(2, 2, 2)]) * _sides(target) - 0.5
    places = corners @ to_image[:3, :3].T + to_image[:3, 3] + 0.5
    is_whole = np.abs([places.min(0), places.max(0) - _sides(image)]).max() <= _TOLERANCE
    is_flat = "Z" not in target.axes and order[2] not in "Zz"
    if is_whole and len({*sources}) == 3 and not is_flat:
        return order, None
    is_bare = _is_made_up(finite[0]) != _is_made_up(finite[1])
    if order == AS_STORED:
        return order, None if is_bare else "has an affine that puts it elsewhere than its input"
    if is_bare:
        return AS_STORED, "has another orientation than its input, but one of the two is a default"
    raise ValueError(
        "has another orientation than its input, and does not cover the same space. Resample it "
        "with nibabel.processing.resample_from_to or, if their arrays match, give it that affine"
    )


def reordered(series: Series, order: str) -> Series:
    """Return a series with its spatial axes in another order."""
    stored = dict(zip(AS_STORED, order, strict=True))
    sources = [
        series.axes.index(stored[axis].upper()) if axis in stored else position
        for position, axis in enumerate(series.axes)
    ]
    flipped = tuple(i for i, axis in enumerate(series.axes) if axis.lower() in order)

    def read(file: IO[bytes], box: Box) -> np.ndarray:
        assert series.read_box is not None
        own = [box[position] for position in np.argsort(sources)]
        for i in flipped:
            own[i] = slice(series.shape[i] - own[i].stop, series.shape[i] - own[i].start)
        return np.flip(series.read_box(file, tuple(own)), flipped).transpose(sources)

    size = series.voxel_size()
    if size is not None:
        size = VoxelSize.of([getattr(size, axis) for axis in order[::-1].lower()], [size.unit] * 3)
    new = Series.of_boxes(tuple(series.shape[i] for i in sources), series.axes, series.dtype, read)
    chunks = series.chunks and tuple(series.chunks[i] for i in sources)
    return replace(
        new, chunks=chunks, colour=series.colour, step=series.step, voxel_size=lambda: size
    )
