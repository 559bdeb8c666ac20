"""Where an image's bytes or pixels are kept."""

from __future__ import annotations

import errno
import functools
import io
import itertools
import math
import os
import struct
import time
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.base.threads import cached_property
from nbkit.images import formats
from nbkit.images.axes import Stack
from nbkit.images.boxes import Box, Window, sides_of
from nbkit.images.cache import Latest
from nbkit.images.formats import npy, ome
from nbkit.images.formats.series import (
    CUT_SHORT,
    DAMAGED,
    Decoding,
    FormatError,
    Series,
    flat_index,
    read_indexed,
)
from nbkit.images.formats.tiff_metadata import TiffMetadata
from nbkit.images.pixels import is_wide

MOST_PIXELS = 200_000_000
"""The most that are decoded at once: a whole image, or a chunk."""
LARGEST_PLANE, MOST_IMAGES = 10**12, 10**6
_IN_TILES = "save it as a tiled TIFF or as OME-Zarr"
_unpacked = Latest[bytes]()
_reopened = weakref.WeakKeyDictionary[zipfile.ZipFile, tuple[int, zipfile.ZipFile | None]]()


class TooLargeError(ValueError):
    """Why a sound image is not read whole, as a clause that can follow its name."""


def is_damage(error: Exception) -> bool:
    """Return whether an error in reading comes from a file's content, and not from its drive."""
    # A damaged file can ask for an impossible seek. Decoders' own OSErrors have no number.
    return getattr(error, "errno", None) in (None, errno.EINVAL, errno.EOVERFLOW)


@contextmanager
def in_plain_words() -> Iterator[None]:
    """Turn whatever a decoder raises on a file's content into a `FormatError`."""
    try:
        yield
    except (FormatError, MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        if not is_damage(error):
            raise
        is_cut = isinstance(error, struct.error | EOFError) or "truncated" in str(error).lower()
        raise FormatError(CUT_SHORT if is_cut else DAMAGED) from error


class Page(NamedTuple):
    """One image of a file: its stack, and its position in that."""

    stack: Stack
    position: int


class Origin:
    """A file or an array that holds images."""

    def open(self) -> IO[bytes]:
        """Open the file. What is not one file needs none, and gives an empty one."""
        return io.BytesIO()

    @cached_property
    def series(self) -> list[Series]:
        with in_plain_words(), self.open() as file:
            return formats.read_series(file)

    @cached_property
    def _pages(self) -> dict[tuple[str | None, bool], list[Page]]:
        return {}

    def pages(self, axes: str | None, as_planes: bool) -> list[Page]:
        """Return every image in the file. The arguments are those of `Stack`."""
        if (axes, as_planes) not in self._pages:
            stacks = [Stack(series, axes, as_planes) for series in self.series]
            self._check_sizes(stacks)
            pages = [Page(stack, i) for stack in stacks for i in range(stack.count)]
            self._pages[axes, as_planes] = pages
        return self._pages[axes, as_planes]

    def _check_sizes(self, stacks: Sequence[Stack]) -> None:
        """Raise if a file claims an absurd size, or must be decoded in too large pieces."""
        for stack in stacks:
            size, series = f"{stack.height}×{stack.width}", stack.series
            limit = f"over the limit of {MOST_PIXELS // 10**6} megapixels"
            if stack.height * stack.width > LARGEST_PLANE:
                raise ValueError(f"at {size} it is over the limit of a million megapixels")
            if series.read_box is None and stack.height * stack.width > MOST_PIXELS:
                raise ValueError(f"at {size} it is {limit} for its format: {_IN_TILES}")
            sides = list(map(min, series.chunks or (), series.shape))
            pixels = math.prod(n for i, n in enumerate(sides) if i not in stack.image_axes[2:])
            if pixels > MOST_PIXELS:
                piece = "×".join(str(side) for side in sides if side > 1)
                raise ValueError(f"it is stored in pieces of {piece}, {limit}: {_IN_TILES}")
        if (count := sum(stack.count for stack in stacks)) > MOST_IMAGES:
            with self.open() as file:
                if count > file.seek(0, os.SEEK_END) // 16:  # So it does not really hold them.
                    raise ValueError(
                        f"its {count:,} images are over the limit of {MOST_IMAGES:,} for one file: "
                        "check its axes, or divide it"
                    )

    def pixels(self, page: Page, decoding: Decoding) -> np.ndarray:
        """Decode one image to upright stored pixels."""
        stack = page.stack
        if stack.height * stack.width > MOST_PIXELS and not isinstance(self, Decoded):
            raise TooLargeError(
                f"at {stack.height}×{stack.width} it is over the limit of {MOST_PIXELS // 10**6} "
                "megapixels for an image that is read whole: take a part, as with "
                "images.region(rows=(0, 4096), columns=(0, 4096))"
            )
        with in_plain_words(), self.open() as file:
            return page.stack.read(file, page.position, decoding)

    def box(self, pages: Sequence[Page], window: Window, decoding: Decoding) -> np.ndarray:
        """Decode one window of some images of a size, as a new (images, rows, columns, channels).

        The values are those of `pixels`. Labels that are stored in more than 16 bits are float64
        in every window, unless they are stored as float32.
        """
        first = pages[0].stack
        rows, columns = (
            slice(*part.indices(side)[:2])
            for part, side in zip(window, (first.height, first.width), strict=True)
        )
        images = []
        with in_plain_words(), self.open() as file:
            for stack, some in itertools.groupby(pages, lambda page: page.stack):
                images += stack.box(file, [p.position for p in some], (rows, columns), decoding)
        is_exact = decoding is Decoding.LABELS and is_wide(first.series.dtype)
        return np.array(images, np.float64 if is_exact else None, order="C")

    def location(self) -> tuple[Path, str | None] | None:
        """The file on disk, and the member if that is a zip."""
        return None

    def has_changed(self) -> bool:
        """Whether the file was written to after it was indexed."""
        return False

    def has_changed_in(self, series: Sequence[Series]) -> bool:
        """Whether the file was written to where it keeps these series, as far as that is known."""
        return self.has_changed()

    def nbytes(self) -> int:
        """How much must be read from disk to see all of it."""
        return 0


class EncodedFile(Origin):
    """An image file, wherever it is."""


@dataclass(frozen=True)
class File(EncodedFile):
    path: Path
    found_at: float = field(default_factory=time.time, compare=False)

    def has_changed(self) -> bool:
        with suppress(OSError):
            return self.found_at < self.path.stat().st_mtime <= time.time()
        return False

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def location(self) -> tuple[Path, None]:
        return self.path, None

    def nbytes(self) -> int:
        with suppress(OSError):
            return self.path.stat().st_size
        return 0


@dataclass(frozen=True, eq=False)
class Copy(EncodedFile):
    """A file from another machine, which checkpoints describe as the original."""

    path: Path
    original: tuple[Path, str | None] | None
    checksum: str | None
    """That of a zip's member."""
    folder: object
    """Whatever must live for the file to stay."""

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def location(self) -> tuple[Path, str | None] | None:
        return self.original

    def nbytes(self) -> int:
        return self.path.stat().st_size if self.original and self.checksum is None else 0


@dataclass(frozen=True, eq=False)
class ZipMember(EncodedFile):
    """A file in a zip. Members share the open archive, whose directory is slow to read."""

    archive: zipfile.ZipFile
    member: str
    process: int = field(default_factory=os.getpid)

    def open(self) -> IO[bytes]:
        """Unpack the member, once for all the pages of a stack that are read in a row."""
        return io.BytesIO(_unpacked.get(self, None, self._read))

    def _read(self) -> bytes:
        """Open the archive anew after a fork, which shares its position, or a drive's failure."""
        process, archive = _reopened.get(self.archive, (self.process, self.archive))
        if archive is None or process != os.getpid():
            archive = zipfile.ZipFile(self.location()[0])
            _reopened[self.archive] = os.getpid(), archive
        if archive.getinfo(self.member).flag_bits & 1:
            raise FormatError("it needs a password: unpack the zip first")
        try:
            return archive.read(self.member)
        except NotImplementedError:
            raise FormatError("Python lacks its compression: unpack the zip first") from None
        except OSError:
            _reopened[self.archive] = os.getpid(), None
            raise

    def location(self) -> tuple[Path, str]:
        return Path(str(self.archive.filename)), self.member


@dataclass(frozen=True, eq=False)
class Bytes(EncodedFile):
    data: bytes

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.data)


@dataclass(frozen=True, eq=False)
class Decoded(Origin):
    """An array in memory."""

    array: np.ndarray

    @cached_property
    def series(self) -> list[Series]:
        array = self.array
        return [npy.unnamed_axes(array.shape, array.dtype, lambda _, box: array[box])]

    def _check_sizes(self, stacks: Sequence[Stack]) -> None:
        """An array holds what it claims."""


class PlaneLayout(NamedTuple):
    """Where the planes of one stack are among the pages of several files."""

    axes: str
    """Those before the rows and columns."""
    shape: list[int]
    places: list[list[int]]
    """Each plane's file and page."""
    channel_names: list[str]


@dataclass(frozen=True, eq=False)
class Joined(Origin):
    """The files of an OME-TIFF set that hold the channels of the same images."""

    parts: tuple[Origin, ...]
    layout: PlaneLayout
    xml: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.parts, self.layout, self.xml)

    @cached_property
    def series(self) -> list[Series]:
        first, (axes, leading, _, names) = self.parts[0].series[0], self.layout
        shape = (*leading, *first.shape[-2:])
        joined = replace(first, shape=shape, axes=f"{axes}YX", indexable=len(axes), colour=None)
        read = functools.partial(read_indexed, self._read_box, shape)
        reading: Any = {"read": read, "metadata": self._metadata, "in_ome_set": False}
        reading["chunks"] = first.chunks and (*[1] * len(leading), *first.chunks[-2:])
        reading["read_box"] = self._read_box
        if self.xml is not None:
            reading["voxel_size"] = functools.partial(ome.voxel_size, self.xml)
        return [replace(joined, channel_names=lambda: tuple(names), **reading)]

    def _read_box(self, _: IO[bytes], box: Box) -> np.ndarray:
        planes = []
        for at in itertools.product(*(range(s.start, s.stop) for s in box[:-2])):
            number, page = self.layout.places[flat_index(at, self.series[0].shape)]
            series: Any = self.parts[number].series[0]
            with self.parts[number].open() as file:
                own = (slice(page, page + 1), *box[-2:])[-len(series.shape) :]
                planes.append(series.read_box(file, own).reshape(-1))
        return np.stack(planes).reshape(sides_of(box))

    def _metadata(self, _: IO[bytes]) -> TiffMetadata:
        with self.parts[0].open() as file:
            read: Any = self.parts[0].series[0].metadata
            return replace(read(file), kind="joined", ome=self.xml)

    def location(self) -> tuple[Path, str | None] | None:
        return self.parts[0].location()

    def has_changed(self) -> bool:
        return any(part.has_changed() for part in self.parts)

    def nbytes(self) -> int:
        return sum(part.nbytes() for part in self.parts)
