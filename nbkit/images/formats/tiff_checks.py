"""Compares what a TIFF declares with what it holds.

tifffile only logs what is missing. It then takes a stack for its first page, or fills in zeros.
"""

from __future__ import annotations

import functools
import math
import os
import re
import struct
from typing import IO, Any

from nbkit.images.formats import ome
from nbkit.images.formats.series import CUT_SHORT, DAMAGED, FormatError
from nbkit.images.formats.tiff_metadata import GDAL_NODATA

_NEEDED_TAGS = {258, 270, 273, 279, 282, 283, 320, 324, 325, 339, 347}
_NEEDED_TAGS |= {33550, 33922, 34264, 34675, 42113, 50839}
"""Those that give the pixels their place and meaning. Good files may have garbage in others."""
_TYPE_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
_SHAPE = re.compile(r'shape"?\s*[:=]\s*[\[(]([\d, ]+)')
_MOST_TAGS = 4096
_NONE, _JPEG = 1, 7
_BEST_RATIOS = {_NONE: 1, 5: 4096, 8: 1032, 32946: 1032, 32773: 64}
"""The most bytes that one byte can stand for: raw, in LZW, in Deflate and in PackBits."""


@functools.cache
def _layout(magic: bytes) -> tuple[struct.Struct, ...]:
    """Return the forms of an offset, of a page's number of tags, and of a tag."""
    order, (word, counter) = "<" if magic[:2] == b"II" else ">", "QQ" if b"+" in magic else "IH"
    return tuple(struct.Struct(order + form) for form in (word, counter, f"HH{word}{word}"))


def count_pages(file: IO[bytes]) -> int:
    """Follow the list of pages to its end. It raises `struct.error` too if that is cut off."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(16)
    (word, counter, tag), seen = _layout(start[:4]), set()
    (offset,) = word.unpack_from(start, word.size)
    while offset:
        file.seek(min(offset, size))
        (count,) = counter.unpack(file.read(counter.size))
        if offset in seen or count > _MOST_TAGS:
            raise FormatError(DAMAGED)
        tags = file.read(count * tag.size)
        seen.add(offset)
        (offset,) = word.unpack(file.read(word.size))
        if not count:  # A copy may start as a file of zeros.
            raise FormatError(CUT_SHORT)
        for code, kind, number, at in tag.iter_unpack(tags) if len(seen) == 1 else ():
            if at + 8 * number > size and code in _NEEDED_TAGS:
                nbytes = number * _TYPE_BYTES.get(kind, 1)
                if nbytes > word.size and at + nbytes > size:
                    raise FormatError(CUT_SHORT)
    return len(seen)


def declared_pages(tiff: Any) -> int:
    """Return how many pages the description of a file promises, without making a list of them."""
    page = tiff.pages.first
    if page.is_shaped:
        sides = _SHAPE.search(page.shaped_description)
        shape = list(map(int, sides[1].replace(",", " ").split())) if sides else []
        # Programs that crop an image or take one band of it may copy a description that is wrong.
        shape, own = ([side for side in each if side != 1] for each in (shape, page.shape))
        leading = len(shape) - len(own)
        return math.prod(shape[:leading]) if leading > 0 and shape[leading:] == own else 1
    if page.is_ome:
        return ome.declared_pages(page.description)
    if page.is_imagej:
        fields = tiff.imagej_metadata
        channels = fields.get("channels", 1)
        pages = max(channels * fields.get("slices", 1) * fields.get("frames", 1), 1)
        # Bio-Formats declares the samples of a page as channels.
        as_samples = channels if channels == page.samplesperpixel else 1
        return max(pages, fields.get("images", 1)) // as_samples
    return 1


def check_count(declared: int, held: int) -> None:
    if held < declared:
        raise FormatError(f"{CUT_SHORT}: it declares {declared:,} pages and holds {held:,}")


def check_strips(frame: Any, size: int) -> None:
    """Raise unless a file of `size` bytes can hold all the strips or tiles of a page."""
    page, offsets, counts = frame.keyframe, frame.dataoffsets, frame.databytecounts
    if page.is_contiguous and offsets:  # It is read in one piece, and the counts may be too high.
        if offsets[0] + page.nbytes > size:
            raise FormatError(CUT_SHORT)
    elif len(offsets) < math.prod(page.chunked) or len(counts) < len(offsets):
        raise FormatError(f"{DAMAGED}: some of its strips are not listed")
    elif any(offset + count > size for offset, count in zip(offsets, counts, strict=False)):
        raise FormatError(CUT_SHORT)
    if not (all(offsets) and all(counts)):
        is_sparse = all(bool(o) == bool(c) for o, c in zip(offsets, counts, strict=False))
        if is_sparse and (page.is_geotiff or GDAL_NODATA in page.tags):  # GDAL omits empty tiles.
            return
        raise FormatError(f"{CUT_SHORT}: some of its pixels were never written")
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 1
    if sum(counts) * _BEST_RATIOS.get(page.compression, math.inf) < page.size * bits // 8:
        raise FormatError(CUT_SHORT)


def read_strip(frame: Any, number: int, file: IO[bytes]) -> bytes | None:
    """Return the bytes of a strip or tile, or None if it is omitted.

    It raises for a JPEG without an end, whose missing rows would be decoded as grey.
    """
    if not (count := frame.databytecounts[number]):
        return None
    file.seek(frame.dataoffsets[number])
    data = file.read(count)
    if len(data) < count or (frame.keyframe.compression == _JPEG and data.rfind(b"\xff\xd9") < 0):
        raise FormatError(CUT_SHORT)
    return data


def check_jpeg(frame: Any, file: IO[bytes]) -> None:
    for number in range(len(frame.dataoffsets) if frame.keyframe.compression == _JPEG else 0):
        read_strip(frame, number, file)
