"""TIFF, through tifffile: which of a file's planes are colours, and reading one page at a time."""

from __future__ import annotations

import functools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from nbkit.images.formats import colour, npy, ome, tiff_checks, tiff_metadata, voxels
from nbkit.images.formats.series import (
    CUT_SHORT,
    Ambiguity,
    Colour,
    Decoding,
    FormatError,
    Series,
    UnknownFormatError,
    contiguous,
    flat_index,
    three_channels,
)
from nbkit.images.formats.tiff_metadata import GDAL_NODATA, ORIENTATION
from nbkit.images.pixels import stored

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_COLOURS = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_PREMULTIPLIED, _STRAIGHT = 1, 2


class _ThreadsFile(threading.local):
    """Stands for whichever open file the calling thread has put in `file`."""

    file: IO[bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


class _Directory:
    """A TIFF's parsed pages, which outlive the open file.

    Pages form a linked list, so finding each one anew would make reading a stack quadratic.
    """

    def __init__(self) -> None:
        self._stream = _ThreadsFile()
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
                if len(series) > 1 or any(one.size > one.keyframe.size for one in series):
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
    return [*series, *(level for one in series for level in _false_levels(one))]


def _false_levels(series: Any) -> list[Any]:
    """Return the pages that tifffile takes for a pyramid only because of their size."""
    pages = [(level, level.keyframe) for level in series.levels[1:] if series.kind == "generic"]
    return [level for level, p in pages if not (p.is_reduced or p.is_tiled or p.is_subifd)]


class _Reader:
    """Reads the pages of one series."""

    def __init__(self, directory: _Directory, number: int, series: Any) -> None:
        self._directory, self._number = directory, number
        page, size = series.keyframe, series.parent.filehandle.size
        self.count = series.size // page.size
        self._block = None
        if self.count > 1 and series.dataoffset is not None:
            tiff_checks.check_strips(page, size)
            tiff_checks.check_count(self.count, (size - series.dataoffset) // page.nbytes)
            dtype = np.dtype(series.parent.byteorder + page.dtype.char)
            self._block = contiguous(series.dataoffset, (self.count, *page.shape), dtype)
            return
        tiff_checks.check_count(self.count, len(series))
        for frame in series:
            if frame is None:
                raise FormatError("some of its planes are missing, or in other files")
            tiff_checks.check_strips(frame, size)

    def _page(self, file: IO[bytes], series: Any, index: int) -> np.ndarray:
        if self._block is not None:
            return self._block(file, (index,))
        frame = series[index]
        tiff_checks.check_strips(frame, file.seek(0, os.SEEK_END))  # It may have been cut since.
        tiff_checks.check_jpeg(frame, file)
        return frame.asarray(maxworkers=None if self.count == 1 else 1)

    def read(self, shape: tuple[int, ...], file: IO[bytes], indices: tuple[int, ...]) -> np.ndarray:
        count = self.count // math.prod(shape[: len(indices)])
        first = flat_index(indices, shape) * count
        with self._directory.opened(file) as every:
            pages = [self._page(file, every[self._number], first + i) for i in range(count)]
        return (np.stack(pages) if count > 1 else pages[0]).reshape(shape[len(indices) :])

    def decode(self, file: IO[bytes], index: int, decoding: Decoding) -> np.ndarray:
        with self._directory.opened(file) as every:
            series = every[self._number]
            page, pixels = series.keyframe, self._page(file, series, index)
            pixels = np.moveaxis(pixels, 0, -1) if page.axes[0] == "S" else np.atleast_3d(pixels)
            if decoding is Decoding.LABELS:
                return pixels
            if page.photometric != _PALETTE:
                return _picture(pixels, page, decoding)
            table = (series[index].aspage() if index < len(series) else page).colormap
            if table.max() <= 255:
                table = table.astype(np.uint8)
            elif decoding is Decoding.WITH_ALPHA:  # Programs widen 8 bits by 256 or by 257.
                table = (table >> 8).astype(np.uint8)
            return table.T[pixels[..., 0].astype(np.intp)]

    def metadata(self, file: IO[bytes]) -> tiff_metadata.TiffMetadata:
        with self._directory.opened(file) as every:
            return tiff_metadata.read(every[self._number], file)


def read_series(file: IO[bytes]) -> list[Series]:
    directory = _Directory()
    with directory.opened(file) as every:
        found = [_describe(directory, number, series) for number, series in enumerate(every)]
    if not found:
        raise UnknownFormatError
    return found


def _describe(directory: _Directory, number: int, series: Any) -> Series:
    import tifffile

    page = series.keyframe
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        kind = getattr(page.compression, "name", page.compression)
        raise FormatError(f"nbkit does not read TIFF with the compression {kind}")
    if page.photometric not in _COLOURS or page.dtype is None or page.dtype.kind == "c":
        kind = getattr(page.photometric, "name", page.photometric)
        raise FormatError(f"nbkit does not read this kind of TIFF ({kind}, {page.dtype})")
    if page.imagedepth > 1:
        raise FormatError(
            "nbkit does not read TIFF with tiles in three dimensions: save it as pages"
        )
    if page.photometric == _YCBCR and page.compression not in (6, 7):
        raise FormatError("nbkit reads YCbCr TIFF only when it is JPEG-compressed")
    reader = _Reader(directory, number, series)
    shape, axes, indexable = _dimensions(series, reader.count)
    meaning, nodata = None, None
    if _holds_pictures(series, shape, axes, indexable):
        channels = 3 if page.photometric == _PALETTE else min(_COLOURS[page.photometric], 3)
        narrow = page.photometric == _PALETTE or _has_few_bits(page)
        dtype = np.dtype(np.uint8) if narrow else None
        meaning = Colour(channels, bool(_alpha(page)), dtype, reader.decode)
    if GDAL_NODATA in page.tags and not (meaning and meaning.dtype is not None):
        with suppress(ValueError):  # GDAL ignores a value that is not a number, too.
            nodata = float(page.tags[GDAL_NODATA].value.replace(",", "."))
    xml = series.parent.ome_metadata if series.kind in ("generic", "uniform") else None
    in_set = xml is not None and ome.is_part_of_set(xml)
    if xml is not None and not in_set and reader.count > 1 and ome.declares_channels(xml):
        cause = "its OME-XML declares channels, but is damaged or does not fit its pages"
        raise FormatError(f"{cause}: save it again")
    return Series(
        shape,
        axes,
        page.dtype,
        functools.partial(reader.read, shape),
        indexable,
        colour=meaning,
        ambiguity=meaning and _doubt(series, axes),
        orientation=page.tags.valueof(ORIENTATION),
        nodata=nodata,
        metadata=reader.metadata,
        channel_names=_channel_names(series, number) if "C" in axes else tuple,
        voxel_size=_voxel_size(series, number),
        in_ome_set=in_set,
        from_viewer=_is_from_viewer(series),
    )


def _is_from_viewer(series: Any) -> bool | None:
    software = series.keyframe.software
    if series.kind == "imagej" or "Bio-Formats" in software or software == tiff_metadata.FROM_MRC:
        return True
    return False if series.kind == "shaped" or software == "tifffile.py" else None


def _channel_names(series: Any, number: int) -> Callable[[], tuple[str, ...]]:
    """Return the function that gives a series' names, for which OME-XML is parsed when needed."""
    tiff, names = series.parent, ()
    if series.kind == "ome" and (xml := tiff.ome_metadata):
        return functools.cache(lambda: [*ome.images(xml)][number].channel_names)
    if series.kind == "imagej" and series.axes.endswith("CYX"):
        labels, count = tiff.imagej_metadata.get("Labels"), series.shape[-3]
        # Labels that differ between slices, or that Bio-Formats has numbered, are of planes.
        if isinstance(labels, list) and labels == labels[:count] * (len(labels) // count):
            names = tuple(label for label in labels[:count] if not re.match(r"c:\d+/", label))
    return lambda: names


def _voxel_size(series: Any, number: int) -> Callable[[], voxels.VoxelSize | None]:
    """Return the function that gives a series' calibration, which keeps no file open."""
    page, xml = series.keyframe, series.parent.ome_metadata
    resolution = [page.tags.valueof(name) for name in ("YResolution", "XResolution")]
    fields = tiff_metadata.fields_of(series) or {}
    tagged = voxels.from_tiff(resolution, page.resolutionunit, fields)
    return lambda: (xml and ome.voxel_size(xml, number)) or tagged


def _dimensions(series: Any, pages: int) -> tuple[tuple[int, ...], str, int]:
    """Return a series' shape, its axes, and how many of those run across pages."""
    shape, axes, page = tuple(series.shape), series.axes, series.keyframe
    across = [n for n in range(len(shape)) if math.prod(shape[:n]) == pages]
    if across and axes.count("Y") == axes.count("X") == 1:
        return shape, axes[:-3] + "YXC" if _has_channels_last(series) else axes, across[0]
    if pages == 1:
        return page.shape, page.axes, 0
    return (pages, *page.shape), f"Q{page.axes}", 1


def _has_channels_last(series: Any) -> bool:
    """Return whether tifffile saved an array such as (512, 512, 2), with a page for each row."""
    if series.axes[-3:] not in ("QYX", "IYX") or series.keyframe.software != "tifffile.py":
        return False
    height, width, last = series.shape[-3:]
    return last < npy.MANY_CHANNELS and min(height, width) > 2 * max(last, 8)


def _holds_pictures(series: Any, shape: tuple[int, ...], axes: str, indexable: int) -> bool:
    """Return whether each page is a picture, and not a set of measured planes."""
    page, tiff = series.keyframe, series.parent
    if page.samplesperpixel > 1:
        is_photo = page.photometric == _RGB and page.dtype == np.uint8
        usual = axes.endswith(page.axes) or (axes.endswith("YXC") and is_photo)
        return usual and page.samplesperpixel == _COLOURS[page.photometric] + bool(_alpha(page))
    inside = [axes[i] for i in range(indexable, len(axes)) if shape[i] > 1]
    if "C" in axes or set(inside) - {"Y", "X"} or axes.index("Y") > axes.index("X"):
        return False
    if page.dtype == bool and page.software == "tifffile.py" and page.photometric != _PALETTE:
        return False  # It tags every boolean array as inverted.
    # The lookup tables of ImageJ and OME only colour or invert the display of measured values.
    return (
        not (tiff.is_imagej or tiff.is_ome) and page.dtype.kind in "bu" and page.dtype.itemsize < 4
    )


def _doubt(series: Any, axes: str) -> Ambiguity | None:
    """Return why pages that are tagged as pictures may well hold measurements."""
    page, samples = series.keyframe, series.keyframe.samplesperpixel
    deep, from_array = page.dtype.itemsize > 1, series.kind == "shaped"
    leading = "TZ"[max(5 - len(axes), 0) :]
    if page.photometric == _WHITE_IS_ZERO and deep:
        return Ambiguity(
            "it is tagged to be shown inverted, which would change measured values",
            f"axes={axes.replace('Q', 'Z').replace('I', 'Z')!r} to take the values as they are",
        )
    if page.photometric != _RGB or series.kind in ("imagej", "ome"):
        return None
    if page.axes[0] == "S" and (from_array or (deep and not page.is_geotiff)):
        return Ambiguity(
            f"its {samples} planes are tagged as colours, as tifffile tags any stack of {samples}",
            f"axes='{'T' * len(leading)}ZYX' for slices, '{leading}CYX' for measured channels or "
            f"'{leading}SYX' for colours",
        )
    if _alpha(page) == _STRAIGHT and (from_array or page.is_geotiff):
        return Ambiguity(
            "its fourth channel is tagged as transparency, as many programs tag any fourth channel",
            f"axes='{leading}{page.axes}' for transparency, or mode='native' for measurements",
        )
    return three_channels(leading) if from_array and deep and samples == 3 else None


def _alpha(page: Any) -> int:
    first = page.extrasamples[0] if len(page.extrasamples) == 1 else 0
    return int(first) if first in (_PREMULTIPLIED, _STRAIGHT) else 0


def _has_few_bits(page: Any) -> bool:
    return isinstance(page.bitspersample, int) and page.bitspersample < 8


def _picture(pixels: np.ndarray, page: Any, decoding: Decoding) -> np.ndarray:
    if _has_few_bits(page):
        pixels = colour.widen(pixels, page.bitspersample)
    pixels, colours, alpha = stored(pixels, "It"), _COLOURS[page.photometric], _alpha(page)
    full = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    if page.photometric == _WHITE_IS_ZERO:
        pixels[..., :colours] = full - pixels[..., :colours]
    if alpha == _PREMULTIPLIED and colours != 4 and decoding is Decoding.ON_WHITE:
        rest = full - pixels[..., -1:]
        pixels = np.minimum(pixels[..., :-1], pixels[..., -1:]) + rest
    return colour.to_srgb(pixels, colours, page.iccprofile, decoding)
