"""Writes images, at the bit depth of their arrays."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from nbkit.base import files

_PILLOW: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(
        [".jpg", ".jpeg", ".jpe", ".jfif"], ("JPEG", {"quality": 95, "subsampling": 0})
    ),
    **dict.fromkeys([".ppm", ".pgm"], ("PPM", {})),
    ".bmp": ("BMP", {}),
    ".gif": ("GIF", {}),
    ".webp": ("WEBP", {"lossless": True}),
    ".avif": ("AVIF", {"quality": 95}),
}
_TIFF = (".tif", ".tiff")


def name_for(name: str, stack: bool) -> str:
    """The image's own file name, with an ending added if its format cannot be written."""
    name = re.sub(r"\[\d+\]$", "", name) if stack else name
    suffix = Path(name).suffix.lower()
    if suffix in _TIFF or (not stack and suffix in (".png", *_PILLOW)):
        return name
    return name + (".png" if suffix in (".heic", ".heif") else ".tif")


def write(path: Path, images: Iterator[np.ndarray], count: int) -> None:
    """Atomically. Only TIFF holds several images, floats, or other than 1 or 3 channels."""
    suffix = path.suffix.lower()
    with files.replacing(path) as file:
        first = next(images)
        if suffix in _TIFF:
            return _write_tiff(file, first, images, count)
        if first.shape[2] not in (1, 3) or first.dtype.kind != "u":
            raise ValueError(f"{first.shape[2]} channels of {first.dtype} need a TIFF as input")
        pixels = first[..., 0] if first.shape[2] == 1 else first
        if suffix == ".png":
            import imagecodecs

            file.write(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
        else:
            kind, options = _PILLOW[suffix]
            if pixels.dtype == np.uint16 and suffix != ".pgm":  # From a 12-bit JPEG.
                pixels = np.rint(pixels / 257).astype(np.uint8)
            Image.fromarray(pixels).save(file, kind, **options)


def _write_tiff(file: BinaryIO, first: np.ndarray, rest: Iterator[np.ndarray], count: int) -> None:
    import tifffile

    with tifffile.TiffWriter(file, bigtiff=count * first.nbytes > 2**31) as writer:
        pixels: np.ndarray | None = first
        while pixels is not None:
            channels = pixels.shape[2]
            writer.write(
                pixels[..., 0] if channels == 1 else pixels,
                photometric="rgb" if channels == 3 else "minisblack",
                planarconfig=None if channels == 1 else "contig",
                extrasamples=None if channels in (1, 3) else [0] * (channels - 1),
                contiguous=True,
            )
            pixels = next(rest, None)
