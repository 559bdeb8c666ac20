"""What the readers of pictures share: turning upright, and converting colours to sRGB."""

from __future__ import annotations

import functools
import io
from typing import Any

import numpy as np

from nbkit.images.boxes import Window
from nbkit.images.formats.series import Decoding, FormatError
from nbkit.images.pixels import onto_white


def upright_size(height: int, width: int, orientation: Any) -> tuple[int, int]:
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def upright(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    """`orientation` is the EXIF tag."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]


def inverse(orientation: Any) -> Any:
    """Return the orientation that undoes another."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def as_stored(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    """Undo `upright`."""
    return upright(pixels, inverse(orientation))


def stored_window(window: Window, height: int, width: int, orientation: Any) -> Window:
    """Return where a window of an upright image of that size is in the stored one."""
    rows, columns = window
    if orientation in (3, 4, 7, 8):
        rows = slice(height - rows.stop, height - rows.start)
    if orientation in (2, 3, 6, 7):
        columns = slice(width - columns.stop, width - columns.start)
    return (columns, rows) if orientation in (5, 6, 7, 8) else (rows, columns)


def widen(values: np.ndarray, bits: int) -> np.ndarray:
    """Values of `bits` bits, over the whole range of the next larger type."""
    dtype = np.uint8 if bits <= 8 else np.uint16
    return np.rint(values * (np.iinfo(dtype).max / (2**bits - 1))).astype(dtype)


@functools.lru_cache(16)
def _space(profile: bytes) -> str | None:
    """The colour space of a profile, or None if it is sRGB already or cannot be read."""
    from PIL import ImageCms

    try:
        parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile
    except (OSError, ImageCms.PyCMSError):
        return None
    return (
        None
        if "srgb" in (parsed.profile_description or "").lower()
        else parsed.xcolor_space.strip()
    )


def to_srgb(
    pixels: np.ndarray, colours: int, profile: bytes | None, decoding: Decoding
) -> np.ndarray:
    """Convert grey (1), RGB (3) or CMYK (4) `colours`, followed by any opacity, to grey or sRGB.

    Grey is left as it is: in scientific files those values are measurements.
    """
    colour, space = pixels[..., :colours], {3: "RGB", 4: "CMYK"}.get(colours)
    if space and profile and pixels.dtype.kind == "u" and _space(profile) == space:
        import imagecodecs

        arguments: Any = {"colorspace": space.lower(), "outcolorspace": "rgb", "intent": 0}
        target = imagecodecs.cms_profile("srgb")
        colour = imagecodecs.cms_transform(
            np.ascontiguousarray(colour), profile, target, **arguments
        )
    elif space == "CMYK":
        full = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
        light = (full - colour[..., :3]) * ((full - colour[..., 3:]) / np.float32(full))
        colour = (np.rint(light) if full > 1 else light).astype(pixels.dtype)
    if pixels.shape[2] == colours:
        return colour
    pixels = np.dstack([colour, pixels[..., colours]])
    return onto_white(pixels) if decoding is Decoding.ON_WHITE else pixels


# From linear light in other primaries to sRGB's, by their code in ITU-T H.273.
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}


def check_transfer(transfer: int) -> None:
    if transfer in (16, 18):
        raise FormatError("it is HDR (PQ or HLG), which has no one sRGB form: export it as SDR")


def from_primaries(pixels: np.ndarray, primaries: int) -> np.ndarray:
    """Convert from BT.2020 or Display P3, which AVIF and HEIC may name without a profile."""
    if primaries not in _TO_SRGB or pixels.shape[2] < 3:
        return pixels
    full = np.iinfo(pixels.dtype).max
    values = pixels[..., :3] / np.float32(full)
    linear = np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)
    linear = (linear @ np.array(_TO_SRGB[primaries], np.float32).T).clip(0, 1)
    values = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return np.dstack([np.rint(values * full).astype(pixels.dtype), pixels[..., 3:]])
