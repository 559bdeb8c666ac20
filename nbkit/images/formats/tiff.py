"""TIFF, through tifffile: what a file's axes mean, and which of its planes are colours."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np

from nbkit.images.formats import colour, npy, ome, tiff_metadata, voxels
from nbkit.images.formats.mask_legend import MaskLegend
from nbkit.images.formats.series import (
    Ambiguity,
    Colour,
    Decoding,
    FormatError,
    Series,
    UnknownFormatError,
    three_channels,
)
from nbkit.images.formats.tiff_metadata import GDAL_NODATA, ORIENTATION
from nbkit.images.formats.tiff_pages import Directory, Pages
from nbkit.images.pixels import stored

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_COLOURS = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_PREMULTIPLIED, _STRAIGHT = 1, 2
_ICC_PROFILE = 34675
_BESIDE_SLIDES = ("Thumbnail", "Label", "Macro", "Map")


def read_series(file: IO[bytes]) -> list[Series]:
    directory = Directory()
    with directory.opened(file) as every:
        found = [_describe(directory, number, series) for number, series in enumerate(every)]
    if not found:
        raise UnknownFormatError
    return found


def _describe(directory: Directory, number: int, series: Any) -> Series:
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
    reader = Pages(directory, number, series)
    shape, axes, indexable = _dimensions(series, reader.count)
    meaning, nodata = None, None
    if _holds_pictures(series, shape, axes, indexable):
        channels = 3 if page.photometric == _PALETTE else min(_COLOURS[page.photometric], 3)
        narrow = page.photometric == _PALETTE or _has_few_bits(page)
        dtype = np.dtype(np.uint8) if narrow else None
        meaning = Colour(channels, bool(_alpha(page)), dtype, convert=_converter(reader, page))
    if GDAL_NODATA in page.tags and not (meaning and meaning.dtype is not None):
        with suppress(ValueError):  # GDAL ignores a value that is not a number, too.
            nodata = float(page.tags[GDAL_NODATA].value.replace(",", "."))
    xml = series.parent.ome_metadata if series.kind in ("generic", "uniform") else None
    in_set = xml is not None and ome.is_part_of_set(xml)
    if xml is not None and not in_set and reader.count > 1 and ome.declares_channels(xml):
        cause = "its OME-XML declares channels, but is damaged or does not fit its pages"
        raise FormatError(f"{cause}: save it again")
    is_aside = series.kind in tiff_metadata.SLIDES and series.name in _BESIDE_SLIDES
    return Series(
        shape,
        axes,
        page.dtype,
        indexable=indexable,
        **reader.readers(shape, indexable),
        name=series.name if is_aside else "",
        by_name_only=is_aside,
        colour=meaning,
        ambiguity=meaning and _doubt(series, axes),
        orientation=page.tags.valueof(ORIENTATION),
        nodata=nodata,
        metadata=functools.partial(_metadata, reader),
        channel_names=_channel_names(series, number) if "C" in axes else tuple,
        voxel_size=_voxel_size(series, number),
        in_ome_set=in_set,
        from_viewer=_is_from_viewer(series),
        legend=MaskLegend.in_fields(tiff_metadata.fields_of(series)),
    )


def _metadata(pages: Pages, file: IO[bytes]) -> tiff_metadata.TiffMetadata:
    with pages.opened(file) as series:
        return tiff_metadata.read(series, file)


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
    fields = tiff_metadata.fields_of(series) or tiff_metadata.slide_fields(series)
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


def _converter(pages: Pages, page: Any) -> Callable[..., np.ndarray]:
    """Return a series' `Colour.convert`, which keeps no page alive."""
    if page.photometric == _PALETTE:
        return functools.partial(_from_palette, pages)
    bits = page.bitspersample if _has_few_bits(page) else None
    photometric, colours, alpha = page.photometric, _COLOURS[page.photometric], _alpha(page)
    has_profile = _ICC_PROFILE in page.tags

    def convert(file: IO[bytes], _: int, pixels: np.ndarray, decoding: Decoding) -> np.ndarray:
        pixels, profile = stored(colour.widen(pixels, bits) if bits else pixels, "It"), None
        full = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
        if photometric == _WHITE_IS_ZERO:
            pixels = np.dstack([full - pixels[..., :colours], pixels[..., colours:]])
        if alpha == _PREMULTIPLIED and colours != 4 and decoding is Decoding.ON_WHITE:
            rest = full - pixels[..., -1:]
            pixels = np.minimum(pixels[..., :-1], pixels[..., -1:]) + rest
        if has_profile:
            with pages.opened(file) as series:
                profile = series.keyframe.iccprofile
        return colour.to_srgb(pixels, colours, profile, decoding)

    return convert


def _from_palette(
    pages: Pages, file: IO[bytes], index: int, pixels: np.ndarray, decoding: Decoding
) -> np.ndarray:
    with pages.opened(file) as series:
        table = (series[index].aspage() if index < len(series) else series.keyframe).colormap
    if table.max() <= 255:
        table = table.astype(np.uint8)
    elif decoding is Decoding.WITH_ALPHA:  # Programs widen 8 bits by 256 or by 257.
        table = (table >> 8).astype(np.uint8)
    return table.T[pixels[..., 0].astype(np.intp)]
