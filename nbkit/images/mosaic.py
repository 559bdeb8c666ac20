"""Which images are large, and the mosaic of small windows that stands for one in statistics."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nbkit.base import random
from nbkit.images.boxes import Window

LARGE_PLANE, LARGE_STACK = 2**25, 2**28
"""The most pixels of a plane, and values of a stack, that are read in whole planes."""
SIDE, WINDOWS, PLANES = 64, 1024, 16
"""Up to so many planes of a stack share so many windows of this side."""


def is_large(count: int, height: int, width: int, channels: int) -> bool:
    """Return whether a stack of so many images is read in windows."""
    return height * width > LARGE_PLANE or count * height * width * channels > LARGE_STACK


def of(
    read: Callable[[Window], np.ndarray], shape: tuple[int, ...], count: int, position: int
) -> np.ndarray:
    """Return windows from all over an image of `shape`, put side by side.

    One lies in each cell of a grid, at a place that depends only on the arguments. The image is at
    `position` in a stack of `count`. A small image is returned whole.
    """
    height, width, channels = shape
    most = max(WINDOWS // min(count, PLANES) // math.ceil(channels / 4), 1)
    down = int(np.clip(round(math.sqrt(most * height / width)), 1, min(height / SIDE + 1, most)))
    rows, columns = (
        _spans(side, number, 2 * position + axis)
        for axis, (side, number) in enumerate([(height, down), (width, most // down)])
    )
    return np.vstack([np.hstack([read((row, column)) for column in columns]) for row in rows])


def _spans(side: int, count: int, position: int) -> list[slice]:
    """Return one span in each of `count` stretches. They start where chunks usually do."""
    if count * SIDE >= side:
        return [slice(0, side)]
    ends = np.arange(count + 1) * (side // SIDE) // count
    places = ends[:-1] + random.uniform(0, random.Purpose.WINDOWS, position, count) * np.diff(ends)
    return [slice(SIDE * place, SIDE * (place + 1)) for place in places.astype(int).tolist()]
