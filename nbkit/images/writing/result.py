"""The images that are written for one stack, and their order in the file."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.images.axes import Stack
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
    images: Iterable[np.ndarray] = ()
    """Upright HWC arrays, which are computed as they are taken."""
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
    order: Sequence[int] = ()
    """The position of each of `images` among all, unless they come in order."""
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

    def blocks(
        self, axes: str, shape: tuple[int, ...], rank: int, folder: Path
    ) -> Iterator[np.ndarray]:
        """Yield the array of a `layout` in C order, in pieces of its last `rank` axes.

        Where the file does not keep an image's channels together, as with CZYX, or a volume's
        planes, as with ZTYX, the images pass through a temporary file in `folder`, so that memory
        holds only one at a time.
        """
        channel = axes.rfind("S" if "S" in axes else "C")
        own = [axes.index("Y"), axes.index("X"), *[channel] * (channel >= 0)]
        first = 0 if self.order else min(*own, len(axes) - rank)
        piece = shape[len(axes) - rank :]
        inner = [axis for axis in range(first, len(axes)) if axis not in own]
        sizes = [shape[axis] for axis in inner]
        turned = (colour.as_stored(image, self.source.series.orientation) for image in self.images)
        images = ((i if channel >= 0 else i[..., 0]).transpose(np.argsort(own)) for i in turned)
        if math.prod(sizes) == 1:
            for image in images:
                yield from np.ascontiguousarray(image).reshape(-1, *piece)
            return
        with tempfile.TemporaryFile(dir=folder) as spool:
            pieces = math.prod(shape[first:]) // math.prod(piece)
            for _ in range(pieces):  # Now a full disk is an error, and not a signal later.
                spool.write(np.zeros(piece, self.dtype).tobytes())
            spool.flush()

            def mapped() -> np.ndarray:
                """Map the file anew for each use, since mapped pages count as used memory."""
                return np.memmap(spool, self.dtype, "r+", shape=shape[first:])

            for _ in range(math.prod(shape[:first])):
                for position in self.order or range(math.prod(sizes)):
                    at = dict(zip(inner, np.unravel_index(position, sizes), strict=True))
                    where = tuple(at.get(axis, slice(None)) for axis in range(first, len(axes)))
                    mapped()[where] = next(images)
                for number in range(pieces):
                    yield np.array(mapped().reshape(-1, *piece)[number])
