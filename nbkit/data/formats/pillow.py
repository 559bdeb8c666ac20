"""JPEG, PNG, WebP, BMP, GIF, AVIF and PNM. Of an animation, the first frame."""

from __future__ import annotations

import importlib
import struct
from typing import IO, Any

import numpy as np
from PIL import Image

from nbkit.data.formats import colour
from nbkit.data.formats.series import Colour, Decoding, Series, UnknownFormatError, picture
from nbkit.data.pixels import stored

_GREY = {"1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "BMP": "Bmp",
    "GIF": "Gif",
    "WEBP": "WebP",
    "PPM": "Ppm",
    "AVIF": "Avif",
}
_ORIENTATION = 0x0112


def _open(file: IO[bytes]) -> Image.Image:
    """Open an image without `Image.open`, whose limit on size is global and lower than ours."""
    start = file.read(16)
    for name, plugin in _PLUGINS.items():
        if name not in Image.OPEN:
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
        factory, accepts = Image.OPEN[name]
        if accepts is not None and accepts(start) is True:
            file.seek(0)
            try:
                return factory(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error) as error:
                raise UnknownFormatError from error
    raise UnknownFormatError


def _orientation(image: Image.Image) -> Any:
    """Return the EXIF orientation from the header alone: `getexif` would decode a whole PNG."""
    holders = {"PNG": {"exif"}, "JPEG": {"exif", "xmp"}}.get(image.format or "")
    if holders and holders.isdisjoint(image.info):
        return 1
    try:
        return image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):  # Garbled EXIF does not spoil the picture.
        return 1


def _colour_codes(file: IO[bytes]) -> tuple[int, int]:
    """An AVIF's primaries and transfer curve, which Pillow does not pass on."""
    file.seek(0)
    head = file.read(65536)
    at = head.find(b"colrnclx") + 8
    return struct.unpack_from(">HH", head, at) if 8 <= at <= len(head) - 4 else (1, 13)


def read_series(file: IO[bytes]) -> Series:
    image = _open(file)
    if image.format == "AVIF":
        colour.check_transfer(_colour_codes(file)[1])
    orientation = _orientation(image)
    grey, alpha = image.mode in _GREY, image.has_transparency_data
    dtype = {"I": np.uint16, "F": np.float32}.get(image.mode[0], np.uint8)
    if image.format == "PNG":
        depth, kind = _png_kind(file)
        grey, dtype = kind in (0, 4), np.uint16 if depth == 16 else np.uint8
    across, down = (float(value) for value in image.info.get("dpi", (0, 0)))
    dpi = (down, across) if orientation in (5, 6, 7, 8) else (across, down)
    size = colour.upright_size(image.height, image.width, orientation)
    meaning = Colour(1 if grey else 3, alpha, np.dtype(dtype))
    return picture(*size, meaning, _decode, dpi if across > 0 and down > 0 else None)


def _png_kind(file: IO[bytes]) -> bytes:
    """The bit depth and the colour type."""
    file.seek(24)
    return file.read(2)


def _decode(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    image = _open(file)
    depth, kind = _png_kind(file) if image.format == "PNG" else (8, None)
    # Pillow cuts 16-bit colour to 8 bits, and loses the transparency of grey under 8 bits.
    lossy = depth == 16 or (kind == 0 and "transparency" in image.info)
    if lossy and decoding is not Decoding.LABELS:
        import imagecodecs

        file.seek(0)
        pixels = stored(imagecodecs.png_decode(file.read()), "It")
        colours, profile = 1 if kind in (0, 4) else 3, image.info.get("icc_profile")
        pixels = colour.to_srgb(pixels, colours, profile, decoding)
        return colour.upright(pixels, _orientation(image))
    pixels = pixels_of(image, decoding)
    if image.format == "AVIF" and "icc_profile" not in image.info:
        return colour.from_primaries(pixels, _colour_codes(file)[0])
    return pixels


def pixels_of(image: Image.Image, decoding: Decoding) -> np.ndarray:
    orientation = _orientation(image)
    if decoding is Decoding.LABELS or image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.format == "PPM" and image.mode == "I":  # Sixteen bits, in a 32-bit type.
            pixels = pixels.astype(np.uint16)
        return colour.upright(stored(pixels, "It"), orientation)
    mode = "L" if image.mode in _GREY else "CMYK" if image.mode == "CMYK" else "RGB"
    alpha = image.has_transparency_data
    converted = image if image.mode == mode + "A" * alpha else image.convert(mode + "A" * alpha)
    profile = image.info.get("icc_profile")
    pixels = colour.to_srgb(stored(converted, "It"), len(mode), profile, decoding)
    return colour.upright(pixels, orientation)
