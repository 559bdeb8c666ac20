"""Masks in colour: one number for each colour, and the colour again for each number.

A grey's number is its level, so a grey mask reads the same however it was saved. Any other colour's
is 0xRRGGBB, except that the pure blues, which would collide with the greys, take the greys' places.
"""

from __future__ import annotations

import colorsys
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkit.images.formats.series import Colour

BLACK_PAINT = 2**24
"""Opaque black in a file that has clear pixels, as those are 0."""
FOR_BLACK = np.array([0x78, 0x5E, 0xF0], np.uint8)
"""A violet, in which a class that has no colour is painted."""
_GREY = 0x010101
_DISTINCT = "000000 e69f00 56b4e9 009e73 f0e442 0072b2 d55e00 cc79a7 ffffff"


def as_labels(pixels: np.ndarray, colour: Colour | None) -> np.ndarray:
    """Return a mask's own numbers, or those of its colours, as one channel of floats."""
    if (pixels == pixels[..., :1]).all() or pixels.shape[2] == 1:
        return pixels[..., :1].astype(np.promote_types(pixels.dtype, np.float32))
    has_alpha = colour is not None and colour.alpha and pixels.shape[2] in (2, 4)
    if has_alpha and pixels.shape[2] == 4 and _is_one_hot(pixels):
        raise ValueError(
            "it has a channel for each of its four classes: save the class numbers, as "
            "mask.argmax(axis=-1) gives them"
        )
    paint = pixels[..., : pixels.shape[2] - has_alpha]
    labels = paint[..., :1] if (paint == paint[..., :1]).all() else _numbers(paint)
    labels = labels.astype(np.float32)
    if has_alpha and (clear := _is_clear(pixels[..., -1:])).any():
        labels[labels == 0] = BLACK_PAINT
        labels[clear] = 0
    return labels


def _is_one_hot(pixels: np.ndarray) -> bool:
    """Return whether each pixel has just one channel that is set, and at least three occur."""
    is_set = pixels != 0
    return bool((is_set.sum(axis=2) == 1).all() and is_set.any(axis=(0, 1)).sum() > 2)


def _is_clear(opacity: np.ndarray) -> np.ndarray:
    """Return where there is no paint: a soft edge ends at half the opacity of its stroke."""
    from scipy import ndimage

    return opacity <= ndimage.maximum_filter(opacity, (5, 5, 1)) / 2


def _numbers(paint: np.ndarray) -> np.ndarray:
    if paint.dtype == np.uint16 and paint.max() > 255:
        paint = paint >> 8
    if paint.shape[2] != 3 or ((paint < 0) | (paint > 255) | (paint % 1 != 0)).any():
        raise ValueError(
            "it has several channels that are not RGB in whole numbers: save it as grey or as RGB, "
            "with one shade for each class"
        )
    red, green, blue = np.split(paint.astype(np.int32), 3, axis=2)
    return _swapped(red << 16 | green << 8 | blue)


def _swapped(packed: np.ndarray) -> np.ndarray:
    """Exchange each grey with the pure blue of its level. Doing so twice changes nothing."""
    greys, blues = packed % _GREY == 0, packed < 256
    return np.where(greys, packed // _GREY, np.where(blues, (packed & 255) * _GREY, packed))


def rgb(numbers: Any) -> np.ndarray:
    """Return the colour of each number, as uint8 along a new last axis."""
    packed = _swapped(np.asarray(numbers).astype(np.int32) % BLACK_PAINT)
    return np.stack([packed >> 16, packed >> 8 & 255, packed & 255], axis=-1).astype(np.uint8)


def palette(classes: Sequence[int]) -> np.ndarray:
    """Return the colour in which each class is written. Beside black paint, clear is white."""
    return rgb([255 if value == 0 and BLACK_PAINT in classes else value for value in classes])


def distinct(count: int) -> np.ndarray:
    """Return colours that are easy to tell apart, as (count, 3) uint8. The first is black."""
    named = [tuple(bytes.fromhex(colour)) for colour in _DISTINCT.split()]
    further = (colorsys.hsv_to_rgb(0.618 * n % 1, 0.7, 255 - 60 * (n % 3)) for n in range(count))
    return np.array([*named, *further], np.uint8)[:count]


def names(values: Sequence[int], in_colour: bool) -> list[str]:
    """Return what users call each value of some masks: its digits, or a colour as "#ff0000"."""
    if not in_colour:
        return [str(value) for value in values]
    return [
        "clear" if value == 0 and BLACK_PAINT in values else f"#{rgb(value).tobytes().hex()}"
        for value in values
    ]


def parsed(value: Any) -> Any:
    """Return the number of a colour that is written as "#ff0000", and anything else as it is."""
    if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value):
        return int(_swapped(np.array(int(value[1:], 16))))
    return value
