"""Divides an array of any number of dimensions into images, by the meaning of its axes."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from nbkit.images import chunks
from nbkit.images.boxes import Window, sides_of, within
from nbkit.images.cache import Latest
from nbkit.images.formats import colour
from nbkit.images.formats.series import Colour, Decoding, Series
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.pixels import (
    is_wide,
    needs_doubles,
    onto_white,
    stored,
    stored_exactly,
    stored_labels,
)

SHARED_BYTES = 2**28
"""Images that are interleaved in a file are read all at once, up to this size."""
JUDGED_VALUES = 2**24
"""Whether an image needs float64 is judged from all of it, up to this size."""
_PROBES, _PROBE_SIDE = 32, 64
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
        axes = None if series.legend else axes  # A saved mask may differ from its image.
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
        self._doubles: dict[int | None, bool] = {}

    @property
    def chunks(self) -> tuple[int, int, int] | None:
        """The planes along Z, the upright rows and the columns of what is decoded as one piece.

        None if a window costs no more than its own pixels, and the image's size if the format
        gives only whole images.
        """
        if self.series.read_box is None:
            return 1, self.height, self.width
        if self.series.chunks is None:
            return None
        sides = list(map(min, self.series.chunks, self.series.shape))
        rows, columns = (sides[axis] for axis in self.image_axes[:2])
        planes = sides[self.axes.index("Z")] if "Z" in self.axes else 1
        return planes, *colour.upright_size(rows, columns, self.series.orientation)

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
        if self.colour and self.colour.decode:
            as_stored = stored_labels if decoding is Decoding.LABELS else stored
            pixels = as_stored(self.colour.decode(file, index, decoding), "It")
        else:
            pixels = self._converted(file, index, self._planes(file, index), decoding)
        return colour.upright(pixels, self.series.orientation)

    def box(
        self, file: IO[bytes], indices: Sequence[int], window: Window, decoding: Decoding
    ) -> list[np.ndarray]:
        """Return a window of some images, with the values that `read` gives. Do not change them."""
        series, orientation = self.series, self.series.orientation
        if series.read_box is None or (self.colour and self.colour.decode):
            size = self.dtype.itemsize if self.dtype.kind == "u" else max(self.dtype.itemsize, 4)
            nbytes = self.height * self.width * self.samples * size
            reads = (functools.partial(self.read, file, index, decoding) for index in indices)
            return [
                chunks.kept(self, (index, decoding), nbytes, read)[window]  # Files share a series.
                for index, read in zip(indices, reads, strict=True)
            ]
        window = colour.stored_window(window, self.height, self.width, orientation)
        return [
            colour.upright(self._converted(file, index, samples, decoding), orientation)
            for index, samples in zip(indices, self._windows(file, indices, window), strict=True)
        ]

    def _converted(
        self, file: IO[bytes], index: int, samples: np.ndarray, decoding: Decoding
    ) -> np.ndarray:
        """Return the samples of an image, or of any window of it, as stored pixels."""
        if decoding is Decoding.LABELS:
            if step := self.series.step:  # Scaling turns a mask's 1 into 0.996.
                whole = np.rint(samples)
                samples = np.where(np.abs(samples - whole) <= step, whole, samples)
            return stored_labels(samples, "It")
        if self.colour and self.colour.convert:
            return stored(self.colour.convert(file, index, np.atleast_3d(samples), decoding), "It")
        pixels = stored_exactly(samples, "It", self._needs_doubles(file, index, samples))
        on_white = self.colour and self.colour.alpha and decoding is Decoding.ON_WHITE
        return onto_white(pixels) if on_white else pixels

    def _needs_doubles(self, file: IO[bytes], index: int, samples: np.ndarray) -> bool:
        """Return whether an image stays in float64, whichever window of it `samples` is.

        Where a whole image is costly to read, some fixed windows decide for the whole stack.
        """
        if not is_wide(samples.dtype):
            return False
        size, sides = self.height * self.width * self.samples, self.series.chunks
        is_costly = size > JUDGED_VALUES or (sides and any(sides[i] > 1 for i in self.other_axes))
        key = None if is_costly and self.series.read_box else index
        if key is None and key not in self._doubles:
            probes = self._probes(file)
            is_blank = not (probes[:, 1:] > probes[:, :-1]).any()  # Then nothing may be rounded.
            self._doubles[key] = is_blank or needs_doubles(probes.reshape(-1, self.samples))
        elif key not in self._doubles:
            whole = samples if samples.size == size else self._planes(file, index)
            self._doubles[key] = needs_doubles(whole)
        return self._doubles[key]

    def _probes(self, file: IO[bytes]) -> np.ndarray:
        """Return small windows from all over the stack, as (all their rows, columns, samples)."""
        sizes, probes = [self.series.shape[axis] for axis in self.image_axes[:2]], []
        for n in range(_PROBES):
            sides = [min(_PROBE_SIDE, size) for size in sizes]
            # Multiples of irrational numbers spread evenly.
            shares = (0.5 + n * 0.7549) % 1, (0.5 + n * 0.5698) % 1
            top, left = (int(f * (a - b)) for f, a, b in zip(shares, sizes, sides, strict=True))
            window = slice(top, top + sides[0]), slice(left, left + sides[1])
            probes += [*self._windows(file, [n * self.count // _PROBES], window)]
        return np.concatenate(probes)

    def _windows(self, file: IO[bytes], indices: Sequence[int], window: Window) -> np.ndarray:
        """Return a window of some images' samples, as (images, stored rows, columns, samples)."""
        series, others = self.series, self.other_axes
        box = dict(zip(self.image_axes, (*window, slice(0, self.samples)), strict=False))
        result = np.empty((len(indices), *sides_of(box.values())), series.dtype)
        sizes = [series.shape[axis] for axis in others]
        places = np.transpose(np.unravel_index(indices, [1, *sizes]))[:, 1:]
        if series.chunks:
            sizes = [series.chunks[axis] for axis in others]
        elif math.prod(np.ptp(places, axis=0) + 1) > 2 * len(indices):
            sizes = [1] * len(others)  # They are far apart, so each is read by itself.
        together = defaultdict[tuple[int, ...], list[int]](list)
        for number, cell in enumerate((places // sizes).tolist()):
            together[tuple(cell)].append(number)
        wanted = list(box.values())
        for numbers in together.values():
            at = places[numbers]
            first = at.min(axis=0)
            box |= zip(others, map(slice, first.tolist(), (at.max(0) + 1).tolist()), strict=True)
            for part, piece in chunks.pieces(series, file, tuple(box[i] for i in sorted(box))):
                where = within([part[axis] for axis in self.image_axes], wanted)
                piece = piece.transpose(*others, *self.image_axes)
                for number, place in zip(numbers, (at - first).tolist(), strict=True):
                    result[number][where] = piece[tuple(place)]
        return result.reshape(*result.shape[:3], self.samples)

    def selection(self, index: int) -> list[Any]:
        """Return the subscript that picks one image out of the whole array."""
        sizes = [self.series.shape[axis] for axis in self.other_axes]
        chosen = dict(zip(self.other_axes, map(int, np.unravel_index(index, sizes)), strict=True))
        return [chosen.get(axis, slice(None)) for axis in range(len(self.axes))]

    def _planes(self, file: IO[bytes], index: int) -> np.ndarray:
        series, selection = self.series, self.selection(index)
        depth = min(series.indexable, *self.image_axes[:2])
        shared = any(axis >= depth and series.shape[axis] > 1 for axis in self.other_axes)
        nbytes = math.prod(series.shape[depth:]) * series.dtype.itemsize
        spans_blocks = any(side > 1 for side in (series.chunks or ())[:depth])
        if series.read_box and (spans_blocks or (shared and nbytes > SHARED_BYTES)):
            rows, columns = (slice(0, series.shape[axis]) for axis in self.image_axes[:2])
            return self._windows(file, [index], (rows, columns))[0]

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
    long = [i for i, length in enumerate(series.shape) if length > 1]
    if len(axes) == len(long) < len(series.shape) and not series.is_bare:
        # Axes of length 1 need no letter. One whose own is taken gets that of another, or none.
        stated, taken = dict(zip(long, axes, strict=True)), re.sub("[CS]", "CS", axes)
        free = (series.axes[i] for i in long if series.axes[i] not in f"{taken}CS")
        axes = "".join(
            stated.get(i) or (next(free, "Q") if own in taken else own)
            for i, own in enumerate(series.axes)
        )
    if len(axes) != len(series.shape):
        raise ValueError(
            f"it has the {len(series.shape)} axes {series.axes} of sizes {series.shape}, but "
            f"axes={axes!r} names {len(axes)}. Read files with other axes by a call of their own "
            "to get_images"
        )
    declared = series.colour and (series.colour.decode or series.colour.convert)
    if declared and not series.ambiguity and series.axes[-1] == "S" and axes[-1] in "YX":
        raise ValueError(f"its last axis holds colours, so it cannot have axes={axes!r}")
    return axes
