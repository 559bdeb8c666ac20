"""Reads image files: first the header alone, and the pixels when they are needed."""

from __future__ import annotations

from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nbkit.data.pixels import onto_white, stored

_GREY = {"1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}


class Header(NamedTuple):
    """The size of an image once it is upright."""

    height: int
    width: int
    channels: int


def read_headers(file: IO[bytes]) -> list[Header]:
    """One header for each image in the file."""
    with Image.open(file) as image:
        return [header_of(image)]


def read_pixels(file: IO[bytes], page: int) -> np.ndarray:
    with Image.open(file) as image:
        return pixels_of(image)


def header_of(image: Image.Image) -> Header:
    width, height = image.size
    if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) and image.format != "TIFF":
        width, height = height, width
    return Header(height, width, 1 if image.mode in _GREY else 3)


def pixels_of(image: Image.Image) -> np.ndarray:
    """Upright stored pixels, grey or RGB, with any transparency laid on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return stored(image, "It")
    mode = "L" if image.mode in _GREY else "RGB"
    if image.has_transparency_data:
        return onto_white(np.asarray(image.convert(mode + "A")))
    return stored(image if image.mode == mode else image.convert(mode), "It")
