"""Divides an array of any number of dimensions into images, by the meaning of its axes."""

from __future__ import annotations

import itertools
import math
import re
from typing import IO, Any

import numpy as np

from nbkit.images.cache import Latest
from nbkit.images.formats import colour
from nbkit.images.formats.series import Colour, Decoding, Series
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.pixels import onto_white, stored, stored_exactly, stored_labels

_shared_blocks = Latest[np.ndarray]()


def checked_axes(label: str, axes: Any) -> str | None:
    """Return a user's `axes` in capitals, or raise if they cannot describe images."""
    if axes is None:
        return None
    letters = axes.upper() if isinstance(axes, str) else ""
    if (
        not re.fullmatch("[A-Z]+", letters)
        or not letters.count("Y") == letters.count("X") == 1
        or letters.count("C") + letters.count("S") > 1
    ):
        raise ValueError(
            f"{label} must have a letter for each axis, as in 'ZYX' or 'TCYX': Y and X once, at "
            "most one C (channels) or S (colours), and any others for separate images. "
            f"But it is {axes!r}."
        )
    return letters


class Stack:
    """The images in a series, each with a height, a width and channels.

    Args:
        series: What the file's header says.
        axes: The user's letters, which override the file's. Without an S, the planes are
            measurements.
        as_planes: Take a series that may hold either pictures or measurements as measurements.
    """

    def __init__(self, series: Series, axes: str | None = None, as_planes: bool = False) -> None:
        self.series = series
        self.axes = series.axes if axes is None else _fitted(series, axes)
        ambiguity = series.ambiguity if axes is None else None
        self.ambiguity = None if ambiguity and ambiguity.if_blended else ambiguity
        self.ambiguity_if_blended = None if self.ambiguity else ambiguity
        self.colour = None if self.ambiguity and as_planes else series.colour
        if axes is not None:
            self.colour = self._stated_colour()
        # Beside colour samples, each channel is a picture of its own.
        channel = self.axes.rfind("S" if "S" in self.axes else "C")
        self.image_axes = [self.axes.index("Y"), self.axes.index("X"), *[channel] * (channel >= 0)]
        """The positions of the rows, the columns and any channels."""
        self.other_axes = [i for i in range(len(self.axes)) if i not in self.image_axes]
        rows, columns, *samples = (series.shape[i] for i in self.image_axes)
        self.height, self.width = colour.upright_size(rows, columns, series.orientation)
        self.samples = math.prod(samples)
        """How many values the file stores for each pixel of an image."""
        self.channels = self.colour.channels if self.colour else self.samples
        self.count = math.prod(series.shape[i] for i in self.other_axes)
        self.dtype: np.dtype = series.dtype
        if self.colour and self.colour.dtype is not None:
            self.dtype = self.colour.dtype

    @property
    def separate_axes(self) -> list[tuple[str, int]]:
        """The letter and the length of each axis along which there are several images."""
        axes = ((self.axes[i], self.series.shape[i]) for i in self.other_axes)
        return [axis for axis in axes if axis[1] > 1]

    @property
    def channel_names(self) -> tuple[str, ...]:
        """A name for each measured channel, or none unless the file gives each its own."""
        if self.colour or "C" not in self.axes or self.axes.find("C") != self.series.axes.find("C"):
            return ()
        names = self.series.channel_names()
        return names if all(names) and len(set(names)) == len(names) == self.channels else ()

    @property
    def voxel_size(self) -> VoxelSize | None:
        """The calibration of the upright images, and of any axis Z, if the file has one."""
        if (stored := self.series.voxel_size()) is None:
            return None
        sides = {"Y": stored.y, "X": stored.x}
        z, y, x = (
            sides.get(self.series.axes[self.axes.index(axis)], stored.z)
            if axis in self.axes
            else None
            for axis in "ZYX"
        )
        if colour.upright_size(0, 1, self.series.orientation) != (0, 1):
            y, x = x, y
        return VoxelSize.of([z, y, x], [stored.unit] * 3)

    @property
    def is_probably_rgba(self) -> bool:
        """Whether it has four interleaved samples of 8 bits, which are rarely measurements."""
        return self.dtype == np.uint8 and self.axes[-1] == "S" and self.samples == 4

    def _stated_colour(self) -> Colour | None:
        if "S" not in self.axes:
            return None
        if self.series.colour and self.axes[-3:] == self.series.axes[-3:]:
            return self.series.colour
        if (count := self.series.shape[self.axes.index("S")]) > 4:
            raise ValueError(f"S stands for up to 4 colour samples, but it has {count}: use C")
        return Colour.of_samples(count)

    def read(self, file: IO[bytes], index: int, decoding: Decoding) -> np.ndarray:
        """Return one image as upright stored pixels."""
        of_labels = stored_labels if decoding is Decoding.LABELS else None
        if self.colour and self.colour.decode:
            pixels = (of_labels or stored)(self.colour.decode(file, index, decoding), "It")
        else:
            pixels = (of_labels or stored_exactly)(self._planes(file, index), "It")
            if self.colour and self.colour.alpha and decoding is Decoding.ON_WHITE:
                pixels = onto_white(pixels)
        return colour.upright(pixels, self.series.orientation)

    def selection(self, index: int) -> list[Any]:
        """Return the subscript that picks one image out of the whole array."""
        sizes = [self.series.shape[axis] for axis in self.other_axes]
        chosen = dict(zip(self.other_axes, map(int, np.unravel_index(index, sizes)), strict=True))
        return [chosen.get(axis, slice(None)) for axis in range(len(self.axes))]

    def _planes(self, file: IO[bytes], index: int) -> np.ndarray:
        series, selection = self.series, self.selection(index)
        depth = min(series.indexable, *self.image_axes[:2])
        shared = any(axis >= depth and series.shape[axis] > 1 for axis in self.other_axes)

        def block(indices: tuple[int, ...]) -> np.ndarray:
            if not shared:
                return series.read(file, indices)[tuple(selection[depth:])]
            whole = _shared_blocks.get(series, indices, lambda: series.read(file, indices))
            return whole[tuple(selection[depth:])].copy()

        leading = zip(selection[:depth], series.shape, strict=False)
        choices = [[item] if isinstance(item, int) else range(size) for item, size in leading]
        blocks = [block(indices) for indices in itertools.product(*choices)]
        order = sorted(self.image_axes)
        planes = blocks[0] if len(blocks) == 1 else np.stack(blocks)
        planes = planes.reshape([series.shape[axis] for axis in order])
        return planes.transpose([order.index(axis) for axis in self.image_axes])


def _fitted(series: Series, axes: str) -> str:
    """Return the user's `axes` for this series, or raise if they do not fit it."""
    if len(series.shape) == 2 and len(axes) > 2:  # A stack of one image.
        return re.sub("[^YX]", "", axes)
    if len(axes) != len(series.shape):
        raise ValueError(
            f"it has the {len(series.shape)} axes {series.axes} of sizes {series.shape}, but "
            f"axes={axes!r} names {len(axes)}. Read files with other axes by a call of their own "
            "to get_images"
        )
    declared = series.colour and series.colour.decode and not series.ambiguity
    if declared and series.axes[-1] == "S" and axes[-1] in "YX":
        raise ValueError(f"its last axis holds colours, so it cannot have axes={axes!r}")
    return axes
