"""What a reader learns from a file's header: the arrays in it, and how to get their pixels."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.images.boxes import Box, sides_of, whole_box
from nbkit.images.formats.mask_legend import MaskLegend
from nbkit.images.formats.voxels import VoxelSize

ReadArray = Callable[[IO[bytes], tuple[int, ...]], np.ndarray]
"""Takes the open file and indices along the leading axes, and returns `array[indices]`."""
ReadBox = Callable[[IO[bytes], Box], np.ndarray]
"""Takes the open file and a box, and returns `array[box]`. Only what that touches is read."""

CUT_SHORT, DAMAGED = "it is cut short", "it is damaged"
_SKIPPED_BYTES = 4096
"""Reading past so many unwanted bytes is quicker than seeking."""


class FormatError(ValueError):
    """Why a file cannot be read, as a clause that can follow its name."""


class UnknownFormatError(FormatError):
    def __init__(self, reason: str = "it is damaged, or not in a format that nbkit reads") -> None:
        super().__init__(reason)


class Decoding(enum.Enum):
    """What to make of a picture's samples."""

    ON_WHITE = enum.auto()
    """Grey or sRGB, with any transparency laid on white."""
    WITH_ALPHA = enum.auto()
    """Grey or sRGB, with any opacity as a last channel."""
    LABELS = enum.auto()
    """The file's own numbers, such as palette indices."""


class Colour(NamedTuple):
    """Says that a series holds pictures, whose samples are grey or colour and perhaps opacity."""

    channels: int
    """One or three, without the opacity."""
    alpha: bool = False
    dtype: np.dtype | None = None
    """The type of the decoded picture, if it is not that of the samples."""
    decode: Callable[[IO[bytes], int, Decoding], np.ndarray] | None = None
    """Returns the whole picture with that index as HWC, if the format gives no bare samples."""
    convert: Callable[[IO[bytes], int, np.ndarray, Decoding], np.ndarray] | None = None
    """Turns any HWC samples of the picture with that index into colours, pixel by pixel."""

    @classmethod
    def of_samples(cls, count: int) -> Colour:
        """Return the usual meaning of one to four samples: grey or RGB, and then opacity."""
        return cls(1 if count < 3 else 3, count in (2, 4))


class Ambiguity(NamedTuple):
    """Why a series can be read in more than one way, and the values of `axes=` that settle it."""

    cause: str
    choices: str
    if_blended: bool = False
    """Whether it matters only when three channels become one."""

    def __str__(self) -> str:
        return f"{self.cause}: pass {self.choices}"


def three_channels(leading: str) -> Ambiguity:
    """Return the ambiguity about an array's three last channels, after the axes `leading`."""
    return Ambiguity(
        "its three channels, which are blended into grey, may be measurements",
        f"axes='{leading}YXS' for colours or '{leading}YXC' for measurements",
        if_blended=True,
    )


@dataclass(frozen=True, eq=False)
class Series:
    """One array of any number of dimensions in a file.

    `axes` has a letter for each dimension, as in tifffile: Y and X for rows and columns, S for the
    samples of a pixel, C for channels, and any other for separate images.
    """

    shape: tuple[int, ...]
    axes: str
    dtype: np.dtype
    read: ReadArray
    indexable: int = 0
    """How many leading axes `read` can index without reading the rest of the array."""
    read_box: ReadBox | None = None
    """None if the format can give only whole planes."""
    chunks: tuple[int, ...] | None = None
    """The shape of the pieces that are decoded whole, if `read_box` has such."""
    name: str = ""
    """That of a scene, a well or a dataset, as a path within its file."""
    is_dataset: bool = False
    """Whether its use may differ from that of the file's other series, as with raw and label."""
    by_name_only: bool = False
    """Whether it is read only when it is asked for, like the labels that belong to an image."""
    refusal: str | None = None
    """Why this one of a file's named series cannot be read."""
    is_bare: bool = False
    """Whether nothing says what its axes are, so that `axes` is a guess."""
    colour: Colour | None = None
    """None if the planes are measurements."""
    ambiguity: Ambiguity | None = None
    orientation: Any = None
    """The EXIF orientation that is still to be applied."""
    nodata: float | None = None
    """The value that the file declares to stand for a missing measurement."""
    step: float = 0
    """The difference between two neighbouring values, if they are stored as scaled integers."""
    dpi: tuple[float, float] | None = None
    metadata: Callable[[IO[bytes]], Any] | None = None
    """Reads the record of calibration and descriptions that this format's writer takes."""
    channel_names: Callable[[], tuple[str, ...]] = tuple
    """Gives the names along the C axis, as far as the file has any."""
    voxel_size: Callable[[], VoxelSize | None] = lambda: None
    """Gives the calibration of the array as it is stored. `Stack` has that of its images."""
    affine: np.ndarray | None = None
    """From the indices along X, Y and Z to a place in a scanner, if the file says."""
    in_ome_set: bool = False
    """Whether these are the bare pages of a file whose axes are in XML that several files share."""
    is_mrc: bool = False
    from_viewer: bool | None = None
    """True if Fiji or its like saved it, False if it was saved from an array, or else None."""
    legend: MaskLegend | None = None
    """What the values mean, in a mask from `save_labels`."""
    at_eight_bits: Series | None = None
    """A deeper AVIF or PPM as Pillow reads it, which is what some stored runs were trained on."""
    has_more_frames: bool = False
    """Whether this is the first frame of an animation."""

    @classmethod
    def of_boxes(
        cls, shape: tuple[int, ...], axes: str, dtype: np.dtype, read_box: ReadBox, **described: Any
    ) -> Series:
        """Return the series of an array of which any box can be read by itself."""
        read = functools.partial(read_indexed, read_box, shape)
        return cls(shape, axes, dtype, read, len(shape), read_box, **described)

    @classmethod
    def refused(cls, name: str, refusal: str, **described: Any) -> Series:
        """Return what stands for a named series that cannot be read, while the others can."""

        def read(*_: object) -> np.ndarray:
            raise FormatError(refusal)

        return cls((), "", np.dtype(np.uint8), read, name=name, refusal=refusal, **described)


def read_indexed(
    read_box: ReadBox, shape: tuple[int, ...], file: IO[bytes], indices: tuple[int, ...]
) -> np.ndarray:
    """Return `array[indices]` for an array of which boxes can be read."""
    rest = shape[len(indices) :]
    box = *(slice(i, i + 1) for i in indices), *whole_box(rest)
    return read_box(file, box).reshape(rest)


ONE_FRAME = "has several frames, and only the first is read: save it as a TIFF stack for all"


class PictureMetadata(NamedTuple):
    """What a file that is read as one picture holds besides."""

    exif: bytes | None
    bits: int | None = None
    """The depth of an AVIF."""
    maximum: int | None = None
    """The count that is white in a PNM."""


@functools.lru_cache(1024)
def picture(
    height: int,
    width: int,
    colour: Colour,
    decode: Callable[[IO[bytes], Decoding], np.ndarray],
    dpi: tuple[float, float] | None = None,
    metadata: Callable[[IO[bytes]], PictureMetadata] | None = None,
) -> Series:
    """Return the series of a file that holds one picture, which `decode` gives upright.

    Files with the same header share one, which spares the garbage collector in a large set.
    """
    samples = colour.channels + colour.alpha
    shape = (height, width) if samples == 1 else (height, width, samples)
    return Series(
        shape,
        "YXS"[: len(shape)],
        colour.dtype or np.dtype(np.uint8),
        lambda file, _: decode(file, Decoding.WITH_ALPHA).reshape(shape),
        colour=colour._replace(decode=lambda file, _, decoding: decode(file, decoding)),
        dpi=dpi,
        metadata=metadata,
    )


def flat_index(indices: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """Return the position of `indices` among all indices along as many leading axes."""
    return sum(index * math.prod(shape[i + 1 : len(indices)]) for i, index in enumerate(indices))


def contiguous(offset: int, shape: tuple[int, ...], dtype: np.dtype) -> ReadBox:
    """Return the reader of an uncompressed array in C order that starts at byte `offset`.

    It maps no memory: mapped pages count as used, and a file that is cut would end the process.
    """
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]

    def read(file: Any, box: Box) -> np.ndarray:
        result = np.empty(sides_of(box), dtype)
        # Each call reads a stretch of this axis, with all of the axes after it.
        axis = next(
            i
            for i, stride in enumerate(strides)
            if stride <= _SKIPPED_BYTES or result.shape[i + 1 :] == shape[i + 1 :]
        )
        starts = itertools.product(
            *(range(s.start * n, s.stop * n, n) for s, n in zip(box[:axis], strides, strict=False))
        )
        first = offset + box[axis].start * strides[axis]
        is_exact = result.shape[axis + 1 :] == shape[axis + 1 :]
        spare = None if is_exact else np.empty((result.shape[axis], *shape[axis + 1 :]), dtype)
        for start, part in zip(starts, result.reshape(-1, *result.shape[axis:]), strict=True):
            target = part if spare is None else spare
            file.seek(first + sum(start))
            if file.readinto(target.reshape(-1).view(np.uint8)) < target.nbytes:
                raise FormatError(CUT_SHORT)
            if spare is not None:
                part[...] = spare[:, *box[axis + 1 :]]
        return result

    return read
