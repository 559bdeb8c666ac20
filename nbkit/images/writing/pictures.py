"""Writes the formats that hold one picture, with its transparency, dpi and EXIF."""

from __future__ import annotations

import struct
import zlib
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from nbkit.images.writing import avif, exif
from nbkit.images.writing.result import ResultStack

_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")
_PNM = (".ppm", ".pgm")
_PILLOW: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(_JPEG, ("JPEG", {"quality": 95, "subsampling": 0})),
    **dict.fromkeys(_PNM, ("PPM", {})),
    ".bmp": ("BMP", {}),
    ".gif": ("GIF", {}),
    ".webp": ("WEBP", {"lossless": True, "exact": True}),
    ".avif": ("AVIF", {"quality": 95}),
}
SUFFIXES = (".png", ".heic", ".heif", *_PILLOW)
_INCH = 0.0254


def holds(suffix: str, result: ResultStack) -> bool:
    """Return whether the format can store the result's channels, type and transparency."""
    is_picture = result.channels == 1 or (result.channels == 3 and result.is_colour)
    if not is_picture or result.dtype not in (np.uint8, np.uint16) or result.nodata is not None:
        return False
    if suffix not in _PILLOW:
        return suffix == ".png"
    if result.alpha and (suffix not in (".bmp", ".gif", ".webp", ".avif") or result.channels == 1):
        return False
    if result.is_labels and suffix not in (".pgm", ".bmp"):  # Others blur them or add colours.
        return False
    if result.dtype == np.uint16:
        as_before = result.source.dtype == np.uint16 and result.same_units
        return suffix in _PNM or (as_before and (suffix in _JPEG or _is_deep_avif(suffix, result)))
    return True


def _is_deep_avif(suffix: str, result: ResultStack) -> bool:
    return suffix == ".avif" and getattr(result.metadata, "bits", None) in (10, 12)


def write(file: BinaryIO, suffix: str, result: ResultStack) -> None:
    import imagecodecs

    (pixels,) = result.box([0], (slice(0, result.height), slice(0, result.width)))
    pixels = np.ascontiguousarray(pixels[..., 0] if result.samples == 1 else pixels)
    dpi = result.dpi or ()
    per_metre = tuple(round(value / _INCH) for value in dpi)
    tags = kept.tobytes() if (kept := exif.of(result)) else b""
    if suffix == ".png":  # Pillow cannot write 16-bit colour, nor imagecodecs the resolution.
        data = bytes(imagecodecs.png_encode(pixels))
        chunks = _png_chunk(b"pHYs", struct.pack(">IIB", *per_metre, 1)) if dpi else b""
        chunks += _png_chunk(b"eXIf", tags.removeprefix(b"Exif\0\0")) if tags else b""
        file.write(data[:33] + chunks + data[33:])
    elif suffix == ".avif" and pixels.dtype == np.uint16:
        avif.write(file, pixels, result.metadata.bits, tags)
    elif suffix in _PNM and pixels.dtype == np.uint16:  # Pillow has no colour and no maximum.
        maximum = (result.same_units and getattr(result.metadata, "maximum", None)) or 65535
        kind = "P5" if result.channels == 1 else "P6"
        file.write(f"{kind}\n{result.width} {result.height}\n{maximum}\n".encode())
        file.write(np.rint(pixels * (maximum / 65535)).astype(">u2").tobytes())
    elif suffix == ".bmp" and result.alpha:  # Pillow's header would not declare the opacity.
        file.write(imagecodecs.bmp_encode(pixels, ppm=per_metre[0] if dpi else None))
    elif suffix in _JPEG and pixels.dtype == np.uint16:
        twelve = np.rint(pixels * (4095 / 65535)).astype(np.uint16)
        data = bytes(imagecodecs.jpeg8_encode(twelve, 95, bitspersample=12, subsampling="444"))
        segment = struct.pack(">HH", 0xFFE1, len(tags) + 2) + tags if tags else b""
        file.write(data[:2] + segment + data[2:])
    else:
        kind, options = _PILLOW[suffix]
        if kind == "AVIF" and result.alpha:  # At any lower quality the opacity would change.
            options = {"quality": 100}
        image = _paletted(pixels) if kind == "GIF" and result.alpha else Image.fromarray(pixels)
        image.save(file, kind, exif=tags, **options, **({"dpi": dpi} if dpi else {}))


def _png_chunk(kind: bytes, content: bytes) -> bytes:
    checksum = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + checksum


def _paletted(pixels: np.ndarray) -> Image.Image:
    """Return RGBA with a transparent index. Pillow's own conversion would shift exact colours."""
    hidden, colours = pixels[..., 3] < 128, pixels[..., :3].copy()
    colours[hidden] = colours.reshape(-1, 3)[hidden.argmin()]
    image = Image.fromarray(colours).quantize(255)
    image.putpalette([*(image.getpalette() or []), *[0] * 768][:768])
    image.paste(255, mask=Image.fromarray(hidden))
    image.info["transparency"] = 255
    return image
