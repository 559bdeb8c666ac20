"""JPEG with 12 bits, which Pillow does not open."""

from __future__ import annotations

import struct
from typing import IO

import numpy as np

from nbkit.data.formats import colour
from nbkit.data.formats.series import Colour, Decoding, Series, UnknownFormatError, picture
from nbkit.data.pixels import stored

_FRAME_MARKERS = (0xFFC1, 0xFFC2, 0xFFC9, 0xFFCA)


def read_series(file: IO[bytes]) -> Series:
    file.seek(0)
    if file.read(2) == b"\xff\xd8":
        while len(segment := file.read(10)) == 10:
            marker, length, bits, height, width, channels = struct.unpack(">HHBHHB", segment)
            if marker in _FRAME_MARKERS and bits == 12 and channels in (1, 3):
                return picture(height, width, Colour(channels, False, np.dtype(np.uint16)), _decode)
            if marker < 0xFFC0:
                break
            file.seek(length - 8, 1)
    raise UnknownFormatError


def _decode(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    import imagecodecs

    pixels = stored(imagecodecs.jpeg8_decode(file.read()), "It")
    return pixels if decoding is Decoding.LABELS else colour.widen(pixels, 12)
