"""JPEG, PNG, WebP, BMP, GIF, AVIF and PNM. Of an animation, the first frame."""

from __future__ import annotations

import importlib
import struct
from typing import IO, Any

import numpy as np
from PIL import Image

from nbkit.data.formats import common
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
    """Without `Image.open`, whose limit on size is global and lower than ours."""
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
                raise common.UnknownFormatError from error
    raise common.UnknownFormatError


def _orientation(image: Image.Image) -> Any:
    """Only from what precedes the pixels: for a PNG, `getexif` would decode them all."""
    if image.format == "PNG" and "exif" not in image.info:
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


def read_header(file: IO[bytes]) -> common.Header:
    image = _open(file)
    if image.format == "AVIF":
        common.check_transfer(_colour_codes(file)[1])
    size = common.upright_size(image.height, image.width, _orientation(image))
    grey = _png_kind(file)[1] in (0, 4) if image.format == "PNG" else image.mode in _GREY
    return common.Header(*size, 1 if grey else 3, _decode)


def _png_kind(file: IO[bytes]) -> bytes:
    """The bit depth and the colour type."""
    file.seek(24)
    return file.read(2)


def _decode(file: IO[bytes], labels: bool) -> np.ndarray:
    image = _open(file)
    depth, kind = _png_kind(file) if image.format == "PNG" else (8, None)
    # Pillow cuts 16-bit colour to 8 bits, and loses the transparency of grey under 8 bits.
    if not labels and (depth == 16 or (kind == 0 and "transparency" in image.info)):
        import imagecodecs

        file.seek(0)
        pixels = stored(imagecodecs.png_decode(file.read()), "It")
        colours, profile = 1 if kind in (0, 4) else 3, image.info.get("icc_profile")
        pixels = common.finish(pixels, colours, profile, alpha=pixels.shape[2] > colours)
        return common.upright(pixels, _orientation(image))
    pixels = pixels_of(image, labels)
    if image.format == "AVIF" and "icc_profile" not in image.info:
        return common.from_primaries(pixels, _colour_codes(file)[0])
    return pixels


def pixels_of(image: Image.Image, labels: bool = False) -> np.ndarray:
    orientation = _orientation(image)
    if labels or image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.format == "PPM" and image.mode == "I":  # Sixteen bits, in a 32-bit type.
            pixels = pixels.astype(np.uint16)
        return common.upright(stored(pixels, "It"), orientation)
    mode = "L" if image.mode in _GREY else "CMYK" if image.mode == "CMYK" else "RGB"
    alpha = image.has_transparency_data
    converted = image if image.mode == mode + "A" * alpha else image.convert(mode + "A" * alpha)
    pixels = common.finish(stored(converted, "It"), len(mode), image.info.get("icc_profile"), alpha)
    return common.upright(pixels, orientation)
