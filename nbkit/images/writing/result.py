"""The images that are written for one stack, and their order in the file."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbkit.images.axes import Stack
from nbkit.images.boxes import Window
from nbkit.images.formats import colour


class Stretch(NamedTuple):
    """Says that a model of volumes gives another number of planes than it takes."""

    axis: str
    """The letter of the axis along the volumes, which the source may lack."""
    scale: float
    """Planes for each of the source's."""
    margin: float
    """The source's planes that a model without padding cuts off each end."""


@dataclass(frozen=True)
class ResultStack:
    """The `count` images that a model made of those of `source`, or of a part of them."""

    source: Stack
    metadata: Any
    """The record that the source's reader gave."""
    count: int
    height: int
    width: int
    channels: int
    """Without the opacity, which follows them if `alpha`."""
    dtype: np.dtype
    read: Callable[[Sequence[int], Window], np.ndarray] | None = None
    """Gives a `box`, in any order and any number of times. None while the result is a plan."""
    alpha: bool = False
    is_colour: bool = False
    is_labels: bool = False
    same_units: bool = True
    """Whether the values mean what the source's do, so that its display range still holds."""
    scale: tuple[float, float] = 1, 1
    """Pixels for each of the source's, down and across the upright images."""
    nodata: float | None = None
    is_part: bool = False
    """Whether only some of the source's images were used."""
    stretch: Stretch | None = None
    class_names: Sequence[str] = ()
    """For probabilities, the class of each channel."""

    @property
    def samples(self) -> int:
        return self.channels + self.alpha

    @property
    def same_planes(self) -> bool:
        """Whether there is one plane here for each of the source's, which takes its place."""
        is_other = self.is_part or self.stretch or self.class_names
        return not is_other and self.samples == self.source.samples

    def scale_along(self, axis: str) -> float:
        """Return the pixels or planes for each of the source's, along a stored axis such as "X"."""
        if axis in "YX":
            is_turned = colour.upright_size(0, 1, self.source.series.orientation)[0]
            return self.scale["YX".index(axis) ^ is_turned]
        is_along = self.stretch and axis == re.sub("[IQ]", "Z", self.stretch.axis)
        return self.stretch.scale if self.stretch and is_along else 1

    @property
    def dpi(self) -> tuple[float, float] | None:
        """The resolution across and down, if the source is a picture that has one."""
        dpi = self.source.series.dpi
        return dpi and (dpi[0] * self.scale_along("X"), dpi[1] * self.scale_along("Y"))

    @property
    def same_size(self) -> bool:
        return (self.height, self.width) == (self.source.height, self.source.width)

    @property
    def stored_size(self) -> tuple[int, int]:
        """The rows and columns before the source's orientation tag is applied."""
        return colour.upright_size(self.height, self.width, self.source.series.orientation)

    @property
    def margins(self) -> tuple[float, float]:
        """The source's stored rows and columns that a model without padding cut off each side."""
        sides = (self.source.series.shape[axis] for axis in self.source.image_axes)
        down, across = (
            max(old - new / self.scale_along(axis), 0) / 2
            for old, new, axis in zip(sides, self.stored_size, "YX", strict=False)
        )
        return down, across

    @property
    def margins_by_axis(self) -> dict[str, float]:
        """What a model cut off each end of the axes whose length it may change."""
        along = {self.stretch.axis: self.stretch.margin} if self.stretch else {}
        return dict(zip("YX", self.margins, strict=True)) | along

    def layout(self, channels_last: bool = False) -> tuple[str, tuple[int, ...]]:
        """Return the axes and the shape to write: the source's, as far as they still fit."""
        source, size = self.source, dict(zip("YX", self.stored_size, strict=True))
        dimensions = list(zip(source.axes, source.series.shape, strict=True))
        if self.same_planes:
            dimensions = [(axis, size.get(axis, length)) for axis, length in dimensions]
        else:
            dimensions = [dimensions[axis] for axis in source.other_axes]
            if self.is_part:
                dimensions = [("Q", self.count)] * (self.count > 1)
            elif self.stretch:
                letter, dimensions = self.stretch.axis, source.separate_axes
                dimensions += [(letter, 1)] * (letter not in dict(dimensions))
                dimensions = [
                    (axis, length * self.count // source.count if axis == letter else length)
                    for axis, length in dimensions
                ]
            taken = any(axis == "C" for axis, _ in dimensions)
            if self.samples > 1 and (self.is_colour or self.alpha or taken or channels_last):
                dimensions += [*size.items(), ("S", self.samples)]
            else:
                dimensions += [*[("C", self.samples)] * (self.samples > 1), *size.items()]
        return "".join(axis for axis, _ in dimensions), tuple(n for _, n in dimensions)

    def box(self, positions: Sequence[int], window: Window) -> np.ndarray:
        """Return a window of some upright images, as (images, rows, columns, samples)."""
        assert self.read is not None, "The result has only been planned."
        return self.read(positions, window)

    def array(self, axes: str, shape: tuple[int, ...]) -> ResultArray:
        """Return the array to store, given a `layout`."""
        return ResultArray(self, axes, shape)


class ResultArray:
    """A result as the array that its file holds. Each box is read when it is asked for."""

    def __init__(self, result: ResultStack, axes: str, shape: tuple[int, ...]) -> None:
        self._result, self.shape, self.ndim, self.dtype = result, shape, len(shape), result.dtype
        channel = axes.rfind("S" if "S" in axes else "C") if result.samples > 1 else -1
        self._own = [axes.index("Y"), axes.index("X"), *[channel] * (channel >= 0)]
        self._others = [axis for axis in range(len(axes)) if axis not in self._own]

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> np.ndarray:
        """Take indices and slices without a step, as NumPy does, and give a C-contiguous array."""
        given = itertools.chain(key if isinstance(key, tuple) else [key], [slice(None)] * self.ndim)
        chosen = [range(length)[part] for length, part in zip(self.shape, given, strict=False)]
        spans = [part if isinstance(part, range) else range(part, part + 1) for part in chosen]
        shape = [len(part) for part in chosen if isinstance(part, range)]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        positions = [0]
        for axis in self._others:
            positions = [at * self.shape[axis] + index for at in positions for index in spans[axis]]
        rows, columns, *samples = (spans[axis] for axis in self._own)
        result, orientation = self._result, self._result.source.series.orientation
        stored = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        window = colour.stored_window(stored, *result.stored_size, colour.inverse(orientation))
        images = result.box(positions, window)
        values = colour.as_stored(np.moveaxis(images, 0, 3), orientation)
        values = values[:, :, samples[0].start : samples[0].stop] if samples else values
        order = self._own + self._others
        values = values.reshape([len(spans[axis]) for axis in order]).transpose(np.argsort(order))
        return np.ascontiguousarray(values).reshape(shape)
