"""TIFF. A stack is many images; its channel axis, if it has one, gives each its channels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from nbkit.data.formats import common
from nbkit.data.pixels import stored

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_COLOURS = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_PREMULTIPLIED, _STRAIGHT = 1, 2


def _open(file: IO[bytes]) -> Any:
    import tifffile

    return tifffile.TiffFile(file, name="image.tif", _multifile=False)


@dataclass(frozen=True)
class _Planes:
    """One image: the pages of its channels, or their byte offsets if the data is one block."""

    keyframe: int
    places: tuple[int, ...]
    in_block: bool

    def __call__(self, file: IO[bytes], labels: bool) -> np.ndarray:
        with _open(file) as tiff:
            # Pages of one series may each have their own palette.
            page = tiff.pages[self.keyframe if self.in_block else self.places[0]].aspage()
            planes = [self._read(tiff, page, place) for place in self.places]
            if page.axes.startswith("S"):
                planes = [np.moveaxis(plane, 0, -1) for plane in planes]
            pixels = np.dstack(planes)
            pixels = stored(pixels, "It") if labels else _interpreted(pixels, page)
            return common.upright(pixels, page.tags.valueof(274))

    def _read(self, tiff: Any, page: Any, place: int) -> np.ndarray:
        if not self.in_block:
            return tiff.pages[place].asarray()
        tiff.filehandle.seek(place)
        dtype = tiff.byteorder + page.dtype.char
        return tiff.filehandle.read_array(dtype, page.size).reshape(page.shape)


def read_headers(file: IO[bytes]) -> list[common.Header]:
    with _open(file) as tiff:
        whole = [series for series in tiff.series if not series.keyframe.is_reduced]
        headers = [header for series in whole or tiff.series for header in _headers(series)]
    if not headers:
        raise common.UnknownFormatError
    return headers


def _headers(series: Any) -> list[common.Header]:
    page = series.keyframe
    if (
        page.photometric not in _COLOURS
        or page.imagedepth > 1
        or page.dtype is None
        or page.dtype.kind == "c"
    ):
        kind = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"nbkit does not read this kind of TIFF ({kind}, {page.dtype})")
    if page.photometric == _YCBCR and page.compression not in (6, 7):
        raise ValueError("nbkit reads YCbCr TIFF only when it is JPEG-compressed")
    count = series.size // page.size
    in_block = count > 1 and series.dataoffset is not None and not _is_palette(page)
    if in_block:  # ImageJ gives a large stack no more than its first page's tags.
        places = [series.dataoffset + index * page.nbytes for index in range(count)]
    else:
        places = [frame.index for frame in series.pages]
    outer = [
        (axis, size)
        for axis, size in zip(series.axes, series.shape, strict=True)
        if axis not in page.axes
    ]
    grid = np.array(places).reshape(-1, 1)
    axes = [axis for axis, _ in outer]
    if "C" in axes and page.samplesperpixel == 1 and math.prod(size for _, size in outer) == count:
        grid = np.moveaxis(grid.reshape([size for _, size in outer]), axes.index("C"), -1)
    size = common.upright_size(page.imagelength, page.imagewidth, page.tags.valueof(274))
    channels = _channels(page) * grid.shape[-1]
    return [
        common.Header(*size, channels, _Planes(page.index, tuple(row), in_block), page.dtype.name)
        for row in grid.reshape(-1, grid.shape[-1]).tolist()
    ]


def _alpha(page: Any) -> int:
    first = page.extrasamples[0] if len(page.extrasamples) == 1 else 0
    return int(first) if first in (_PREMULTIPLIED, _STRAIGHT) else 0


def _is_palette(page: Any) -> bool:
    """ImageJ's lookup tables only colour the display of measured values."""
    return page.photometric == _PALETTE and not page.parent.is_imagej


def _channels(page: Any) -> int:
    if page.photometric == _CMYK or _is_palette(page):
        return 3
    return page.samplesperpixel - bool(_alpha(page))


def _interpreted(pixels: np.ndarray, page: Any) -> np.ndarray:
    if _is_palette(page):
        colours = page.colormap if page.colormap.max() > 255 else page.colormap.astype(np.uint8)
        return colours.T[pixels[..., 0].astype(np.intp)]
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        pixels = common.widen(pixels, page.bitspersample)
    pixels, colours, alpha = stored(pixels, "It"), _COLOURS[page.photometric], _alpha(page)
    full = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    if page.photometric == _WHITE_IS_ZERO:
        pixels[..., :colours] = full - pixels[..., :colours]
    if alpha == _PREMULTIPLIED and colours != 4:
        rest = full - pixels[..., -1:]
        pixels, alpha = np.minimum(pixels[..., :-1], pixels[..., -1:]) + rest, 0
    if colours != 4 and pixels.shape[2] != colours + bool(alpha):
        return pixels  # Further channels are measurements.
    return common.finish(pixels, colours, page.iccprofile, bool(alpha))
