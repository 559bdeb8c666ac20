"""Conversions of arrays of pixels.

*Stored* pixels are a contiguous HWC array of uint8, uint16 or float32: as compact as the file
was. They become floats in 0..1 only when they are cropped.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from nbkit.backend.windows import to_float

MODES = {"RGB": 3, "L": 1, "native": None, "labels": 1}
"""Each mode's number of channels."""

RESAMPLING = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "box": Image.Resampling.BOX,
}


def stored(array: Any, label: str) -> np.ndarray:
    """An HW or HWC array as stored pixels. It may share the array's memory."""
    pixels = np.asarray(array)
    if pixels.dtype.kind not in "buif" or pixels.ndim not in (2, 3) or pixels.size == 0:
        raise ValueError(
            f"{label} must be an array of numbers shaped (height, width) or (height, width, "
            f"channels), but is {pixels.dtype} of shape {pixels.shape}."
        )
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    else:
        pixels = pixels.astype(np.float32, copy=False)
        if not np.isfinite(pixels).all():
            raise ValueError(f"{label} holds NaN or infinite values. Replace them first.")
    return np.ascontiguousarray(pixels[..., None] if pixels.ndim == 2 else pixels)


def _like(values: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Floats in 0..1, stored as `original` is."""
    if original.dtype.kind == "u":
        return to_integers(values, original.dtype)
    return values.astype(np.float32)


def to_integers(values: np.ndarray, dtype: Any = np.uint8) -> np.ndarray:
    """Floats in 0..1 as the whole range of an unsigned type: clipped, never wrapped."""
    scaled = np.nan_to_num(values.clip(0, 1), copy=False)
    scaled *= np.iinfo(dtype).max
    return np.rint(scaled, out=scaled).astype(dtype)


def onto_white(pixels: np.ndarray) -> np.ndarray:
    """Drops the last channel, which is opacity, by laying the image on white."""
    values = to_float(pixels)
    alpha = values[..., -1:]
    return _like(values[..., :-1] * alpha + (1 - alpha), pixels)


def in_mode(pixels: np.ndarray, mode: str) -> np.ndarray:
    """Grey or colour pixels, with or without opacity, in one of MODES."""
    if mode == "native":
        return pixels
    if mode == "labels":
        if (pixels != pixels[..., :1]).any():
            raise ValueError("it is in colour, and labels need a grey or a palette image")
        return pixels[..., :1].astype(np.float32)
    if pixels.shape[2] in (2, 4):
        pixels = onto_white(pixels)
    if pixels.shape[2] == MODES[mode]:
        return pixels
    if mode == "RGB":
        return pixels.repeat(3, axis=2)
    red, green, blue = np.split(to_float(pixels), 3, axis=2)
    return _like(0.299 * red + 0.587 * green + 0.114 * blue, pixels)


def resize(values: np.ndarray, size: tuple[int, int], resample: str = "bicubic") -> np.ndarray:
    """Float pixels at (height, width), filtered in floating point and not clipped."""
    planes = [
        Image.fromarray(np.ascontiguousarray(plane)).resize(size[::-1], RESAMPLING[resample])
        for plane in np.moveaxis(values, 2, 0)
    ]
    return np.stack([np.asarray(plane) for plane in planes], axis=2)
