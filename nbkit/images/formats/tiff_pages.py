"""Reads the pages of a TIFF through tifffile: whole, or only the tiles or strips under a box."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from nbkit.images.boxes import Box, cells, overlap, sides_of, within
from nbkit.images.formats import ome, tiff_checks
from nbkit.images.formats.opened import ThreadsFile
from nbkit.images.formats.series import CUT_SHORT, FormatError, contiguous, flat_index, read_indexed
from nbkit.images.formats.tiff_metadata import is_false_level

_KEPT = 2**22
"""The header of a single page is parsed anew for each use, unless it has more samples than this."""


class Directory:
    """A TIFF's parsed pages, which outlive the open file.

    Pages form a linked list, so finding each one anew would make reading a stack quadratic.
    """

    def __init__(self) -> None:
        self._stream = ThreadsFile()
        self._kept: list[Any] | None = None

    @contextmanager
    def opened(self, file: IO[bytes]) -> Iterator[list[Any]]:
        """Yield tifffile's series at full resolution, reading from `file`."""
        stream: Any = self._stream
        # The methods that tifffile calls most are bound, as `__getattr__` is slow.
        vars(stream).update(file=file, read=file.read, seek=file.seek, tell=file.tell)
        try:
            if (series := self._kept) is None:
                series = _whole_series(file, stream)
                if len(series) > 1 or any(s.size > min(s.keyframe.size, _KEPT) for s in series):
                    self._kept = series
            yield series
        finally:
            vars(stream).clear()


def _whole_series(file: IO[bytes], stream: Any) -> list[Any]:
    """Return the series at full resolution, or raise if the file has fewer pages than it says."""
    import tifffile

    pages = tiff_checks.count_pages(file)
    if not pages:
        raise FormatError(CUT_SHORT)
    file.seek(0)
    tiff = tifffile.TiffFile(stream, name="image.tif", _multifile=False)
    first = tiff.pages.first
    is_ome = first.is_ome
    in_set = is_ome and ome.is_part_of_set(first.description)
    declared = 1 if in_set or first.is_micromanager else tiff_checks.declared_pages(tiff)
    # ImageJ gives a large stack no more than its first page's tags.
    in_one_piece = declared > pages and not is_ome and first.is_final and first.nbytes
    room = (tiff.filehandle.size - first.dataoffsets[0]) // first.nbytes if in_one_piece else 0
    tiff_checks.check_count(declared, max(pages, room))
    tiff.is_ome = is_ome and not in_set  # It would make a list of all the planes in the set.
    every = tiff.series
    tiff.is_ome = is_ome
    levels = (level for one in every for level in one.levels)
    tiff_checks.check_count(declared, sum(one.size // one.keyframe.size for one in levels))
    series = [one for one in every if not one.keyframe.is_reduced] or every
    smaller = ((one, level) for one in series for level in one.levels[1:])
    return [*series, *(level for one, level in smaller if is_false_level(one, level.keyframe))]


class Pages:
    """The pages of one series."""

    def __init__(self, directory: Directory, number: int, series: Any) -> None:
        self._directory, self._number = directory, number
        page, size = series.keyframe, series.parent.filehandle.size
        self.count = series.size // page.size
        self._shaped = (page.shaped[0], *page.shaped[2:])
        """A page's separate samples, rows, columns and interleaved samples."""
        self._dtype = page.dtype.newbyteorder(series.parent.byteorder)
        self._tile = None
        is_raw = page.compression == page.predictor == page.fillorder == page.samplesperpixel == 1
        self._is_bitmap = (
            is_raw and page.bitspersample == 1 and page.rowsperstrip >= page.imagelength
        )
        """Whether a page is one strip of bits, as tifffile and Pillow save a mask of any size."""
        if not (page.is_final or self._is_bitmap):
            rows = page.tilelength if page.is_tiled else page.rowsperstrip
            self._tile = 1, rows, page.tilewidth or page.imagewidth, self._shaped[3]
        self._offset = series.dataoffset if self.count > 1 else None
        if self._offset is not None:
            tiff_checks.check_strips(page, size)
            tiff_checks.check_count(self.count, (size - self._offset) // page.nbytes)
            return
        tiff_checks.check_count(self.count, len(series))
        for frame in series:
            if frame is None:
                raise FormatError("some of its planes are missing, or in other files")
            tiff_checks.check_strips(frame, size)

    @contextmanager
    def opened(self, file: IO[bytes]) -> Iterator[Any]:
        """Yield tifffile's series, reading from `file`."""
        with self._directory.opened(file) as every:
            yield every[self._number]

    def readers(self, shape: tuple[int, ...], indexable: int) -> dict[str, Any]:
        """Return the arguments with which a `Series` of that shape reads these pages."""
        own = [axis for axis in range(indexable, len(shape)) if shape[axis] > 1]
        places = [place for place, side in enumerate(self._shaped) if side > 1]
        if self._offset is not None:
            block = contiguous(self._offset, shape, self._dtype)
            return {"read": functools.partial(read_indexed, block, shape), "read_box": block}
        read = functools.partial(self._read, shape)
        if [shape[axis] for axis in own] != [self._shaped[place] for place in places]:
            return {"read": read}  # Its description gives the pages another shape.
        axes = dict(zip(places, own, strict=True))

        def read_box(file: IO[bytes], box: Box) -> np.ndarray:
            inner = tuple(box[axes[place]] if place in axes else slice(0, 1) for place in range(4))
            leading = itertools.product(*(range(s.start, s.stop) for s in box[:indexable]))
            with self.opened(file) as series:
                parts = [self._part(file, series[flat_index(at, shape)], inner) for at in leading]
            whole = np.stack(parts) if len(parts) > 1 else parts[0]
            return whole.reshape(sides_of(box))

        sides = {axis: self._tile[place] for place, axis in axes.items()} if self._tile else None
        chunks = None if sides is None else tuple(sides.get(i, 1) for i in range(len(shape)))
        return {"read": read, "read_box": read_box, "chunks": chunks}

    def _read(self, shape: tuple[int, ...], file: IO[bytes], at: tuple[int, ...]) -> np.ndarray:
        count = self.count // math.prod(shape[: len(at)])
        first = flat_index(at, shape) * count
        with self.opened(file) as series:
            pages = [self._page(file, series[first + i]) for i in range(count)]
        return (np.stack(pages) if count > 1 else pages[0]).reshape(shape[len(at) :])

    def _page(self, file: IO[bytes], frame: Any) -> np.ndarray:
        tiff_checks.check_strips(frame, file.seek(0, os.SEEK_END))  # It may have been cut since.
        tiff_checks.check_jpeg(frame, file)
        return frame.asarray(maxworkers=None if self.count == 1 else 1)

    def _part(self, file: IO[bytes], frame: Any, box: Box) -> np.ndarray:
        """Return a box of one page, along the axes of `_shaped`."""
        if self._is_bitmap:
            _, rows, columns, _ = box
            packed = self._shaped[1], -(-self._shaped[2] // 8)
            span = slice(columns.start // 8, -(-columns.stop // 8))
            raw = contiguous(frame.dataoffsets[0], packed, np.dtype("B"))(file, (rows, span))
            bits = np.unpackbits(raw, axis=1)[:, columns.start % 8 :]
            return bits[None, :, : columns.stop - columns.start, None].astype(bool)
        if self._tile is None:
            return contiguous(frame.dataoffsets[0], self._shaped, self._dtype)(file, box)
        page, tile = frame.keyframe, self._tile
        result = np.empty(sides_of(box), page.dtype)
        grid = tuple(-(-side // n) for side, n in zip(self._shaped, tile, strict=True))
        for cell, whole in cells(box, tile, self._shaped):
            number = flat_index(cell, grid)
            part, data = overlap(box, whole), tiff_checks.read_strip(frame, number, file)
            decoded = page.decode(
                data, number, jpegtables=frame.jpegtables, jpegheader=page.jpegheader
            )[0]
            is_omitted = decoded is None
            result[within(part, box)] = page.nodata if is_omitted else decoded[within(part, whole)]
        return result
