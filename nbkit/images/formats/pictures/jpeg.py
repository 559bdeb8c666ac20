"""What Pillow does not do for JPEG: 12 bits, and noticing a file that ends in zeros."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from nbkit.images.formats import colour
from nbkit.images.formats.series import (
    CUT_SHORT,
    Colour,
    Decoding,
    FormatError,
    PictureMetadata,
    Series,
    UnknownFormatError,
    picture,
)
from nbkit.images.pixels import stored

_FRAME_MARKERS = (0xFFC1, 0xFFC2, 0xFFC9, 0xFFCA)
_EXIF, _SCAN = 0xFFE1, 0xFFDA


def _segments(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each marker before the pixels, with its content."""
    file.seek(0)
    if file.read(2) == b"\xff\xd8":
        while len(start := file.read(4)) == 4:
            marker, length = struct.unpack(">HH", start)
            if not 0xFFC0 <= marker < 0xFFFF or marker == _SCAN or length < 2:
                return
            yield marker, file.read(length - 2)


def check_end(file: IO[bytes]) -> None:
    """Raise if no end follows the pixels. Decoders would make up the rows that are missing."""
    for _ in _segments(file):  # A thumbnail among them has an end of its own.
        pass
    if b"\xff\xd9" not in file.read():
        raise FormatError(CUT_SHORT)


def read_series(file: IO[bytes]) -> Series:
    for marker, content in _segments(file):
        if marker in _FRAME_MARKERS:
            bits, height, width, channels = struct.unpack_from(">BHHB", content)
            if bits == 12 and channels in (1, 3):
                meaning = Colour(channels, False, np.dtype(np.uint16))
                series = picture(height, width, meaning, _decode, metadata=_metadata)
                return replace(series, orientation=_orientation(file))
    raise UnknownFormatError


def _metadata(file: IO[bytes]) -> PictureMetadata:
    exif = (text for marker, text in _segments(file) if marker == _EXIF and text[:4] == b"Exif")
    return PictureMetadata(next(exif, None))


def _orientation(file: IO[bytes]) -> Any:
    with suppress(SyntaxError, ValueError, struct.error):  # Garbled EXIF does not spoil it.
        exif = Image.Exif()
        exif.load(_metadata(file).exif or b"")
        return exif.get(ExifTags.Base.Orientation)
    return None


def _decode(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    import imagecodecs

    check_end(file)
    file.seek(0)
    pixels = stored(imagecodecs.jpeg8_decode(file.read()), "It")
    return pixels if decoding is Decoding.LABELS else colour.widen(pixels, 12)
