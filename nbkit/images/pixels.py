"""Conversions of arrays of pixels.

*Stored* pixels are a contiguous HWC array of uint8, uint16 or float32: as compact as the file
was. They become floats, in which the two unsigned types span 0..1, only when they are cropped.
Values that differ too little for float32, such as heights above the earth's centre, stay float64
until they are normalised.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from nbkit.backend.windows import to_float

MODES = {"RGB": 3, "L": 1, "auto": None, "native": None, "labels": 1}
"""Each mode's number of channels, or None if the file decides."""

COPIED_BYTES = 2**27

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
        with np.errstate(over="ignore"):  # The least float64 often stands for no data.
            pixels = pixels.astype(np.float32, copy=False)
    return np.ascontiguousarray(pixels[..., None] if pixels.ndim == 2 else pixels)


def is_wide(dtype: np.dtype) -> bool:
    """Return whether a type has values that float32 lacks."""
    return dtype.itemsize >= 4 and (dtype.kind, dtype.itemsize) != ("f", 4)


def needs_doubles(array: np.ndarray) -> bool:
    """Return whether float32 would leave only a few steps between neighbouring values."""
    if not is_wide(array.dtype) or array.size == 0:
        return False
    along = np.moveaxis(np.asarray(array), int(np.argmax(array.shape)), -1)
    places = np.unravel_index(np.arange(0, along.size - 1, along.size // 2**12 | 1), along.shape)
    values, following = (
        along[*places[:-1], (places[-1] + shift) % along.shape[-1]].astype(np.float64)
        for shift in (0, 1)
    )
    with np.errstate(all="ignore"):
        steps = np.abs(following / values - 1)
        steps = steps[steps > 0]
        is_fine = steps.size and np.mean(steps < 2**-16) > 0.1
        return bool(is_fine and (np.abs(values - values.astype(np.float32)) > 0).any())


def stored_exactly(array: Any, label: str, as_doubles: bool | None = None) -> np.ndarray:
    """Return `stored` pixels, but in float64 if they need that, or as `as_doubles` says."""
    pixels, array = stored(array, label), np.asarray(array)
    if not (needs_doubles(array) if as_doubles is None else as_doubles):
        return pixels
    return np.ascontiguousarray(array, np.float64).reshape(pixels.shape)


def stored_labels(array: Any, label: str) -> np.ndarray:
    """Return `stored` pixels, but in float64 if float32 could give two objects one number.

    No value depends on the others.
    """
    pixels, array = stored(array, label), np.asarray(array)
    if not is_wide(array.dtype) or not (pixels >= 2**24).any():
        return pixels
    return np.where(pixels >= 2**24, array.reshape(pixels.shape), pixels).astype(np.float64, "C")


def as_read(pixels: np.ndarray) -> np.ndarray:
    """Return a copy of stored pixels as floats, in which doubles stay doubles."""
    return pixels.copy() if pixels.dtype == np.float64 else to_float(pixels)


def own_copy(array: np.ndarray, label: str, axes: str | None = None) -> np.ndarray:
    """Return a copy of a user's image or stack, with NaN where a masked array is masked.

    A large read-only memory map is returned as it is, if its values need no conversion.
    """
    fits = array.ndim >= 2 if axes else array.ndim in (2, 3)
    if array.dtype.kind not in "buif" or not fits or array.size == 0:
        raise ValueError(
            f"{label} must be an array of numbers shaped (height, width) or (height, width, "
            f"channels), but is {array.dtype} of shape {array.shape}. For a stack, pass axes=."
        )
    is_mapped = isinstance(array, np.memmap) and array.mode == "r" and array.flags.c_contiguous
    if is_mapped and array.nbytes > COPIED_BYTES and array.dtype in ("u1", "u2", "f4"):
        return array
    with np.errstate(over="ignore"):
        floats = np.float64 if needs_doubles(array) else np.float32
        dtype = floats if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
        copy = np.array(array, dtype, order="C")
    if np.ma.is_masked(array):
        copy = np.divide(copy, full_scale(dtype), dtype=floats)
        copy[np.ma.getmaskarray(array)] = np.nan
    if copy.dtype.kind == "f" and not np.isfinite(copy).any():
        raise ValueError(f"{label} holds NaN or infinite values only. Leave it out.")
    return copy


def full_scale(dtype: Any) -> int:
    """Return the count that is read as 1.0: 255 for uint8, 65535 for uint16, and otherwise 1."""
    dtype = np.dtype(dtype)
    return int(np.iinfo(dtype).max) if dtype.kind == "u" and dtype.itemsize <= 2 else 1


def _like(values: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Floats in 0..1, stored as `original` is."""
    if original.dtype.kind == "u":
        return to_counts(values, full_scale(original.dtype), original.dtype)
    return values.astype(np.float32)


def to_counts(values: np.ndarray, full: int, dtype: np.dtype) -> np.ndarray:
    """Return floats times `full` in another type: rounded and clipped, never wrapped."""
    scaled: Any = values.astype(np.float32 if dtype.itemsize < 4 else np.float64)
    scaled *= full
    if dtype.kind == "f":
        return scaled.clip(np.finfo(dtype).min, np.finfo(dtype).max, out=scaled).astype(dtype)
    limits = np.iinfo(dtype)
    high = np.nextafter(limits.max, 0) if dtype.itemsize == 8 else limits.max
    return np.rint(scaled.clip(limits.min, high, out=scaled), out=scaled).astype(dtype)


def onto_white(pixels: np.ndarray) -> np.ndarray:
    """Drop the last channel, which is opacity, by laying the image on white."""
    values = to_float(pixels)
    alpha = values[..., -1:]
    return _like(values[..., :-1] * alpha + (1 - alpha), pixels)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Return grey pixels as RGB, or RGB pixels as their luma, if they have the other number."""
    if (pixels.shape[2], channels) == (1, 3):
        return pixels.repeat(3, axis=2)
    if (pixels.shape[2], channels) != (3, 1):
        return pixels
    red, green, blue = np.split(to_float(pixels), 3, axis=2)
    return _like(0.299 * red + 0.587 * green + 0.114 * blue, pixels)


def resize(
    values: np.ndarray, size: tuple[int, int], resample: str = "bicubic", box: Any = None
) -> np.ndarray:
    """Float pixels, or Pillow's `box` of them, at (height, width), filtered and not clipped."""
    planes = [
        Image.fromarray(np.ascontiguousarray(plane)).resize(size[::-1], RESAMPLING[resample], box)
        for plane in np.moveaxis(values, 2, 0)
    ]
    return np.stack([np.asarray(plane) for plane in planes], axis=2)


def resized(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return stored pixels at (height, width), with Pillow's bilinear filter, in their own type."""
    height, width = size
    if pixels.shape[:2] == (height, width):
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return np.array(Image.fromarray(pixels).resize((width, height), RESAMPLING["bilinear"]))
    if pixels.dtype == np.float64:
        middle = pixels.mean(axis=(0, 1))
        return middle + resize((pixels - middle).astype(np.float32), (height, width), "bilinear")
    return _like(resize(to_float(pixels), (height, width), "bilinear"), pixels)


def looks_channels_first(shape: tuple[int, ...]) -> bool:
    """Return whether a sample's shape is far more likely to be (channels, ..., width)."""
    return len(shape) in (3, 4) and shape[0] <= 4 and min(shape[1:]) >= 8
