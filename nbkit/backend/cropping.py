"""How windows on images are described to the kernels that cut them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbkit.backend.buffer import Array, Shape

FLIP_ACROSS, FLIP_DOWN, SWAP_AXES = 1, 2, 4
"""The bits of a turn. Together they give the eight flips and rotations of a square."""
FLIP_DEEP, SWAP_DEEP_DOWN, SWAP_DEEP_ACROSS = 8, 16, 32
"""Those that then turn a volume. With at most one of these swaps, they give a cube's 48 turns."""

CROP_WORDS = 14


class Cropping(NamedTuple):
    """How a device cuts the batch `x`, `y` out of images in its own memory.

    A step's *windows* have `words` int64 for each sample: the `walk_deep` over its input and that
    over its target, the seed, the step, the bits of the noise's deviation as a double, those of the
    input's gain and offset as two floats, and then the order of the channels if they are shuffled.
    """

    x: Array
    y: Array
    words: int
    ranges: np.ndarray
    """The offset and the width that normalise each channel of `x`, and then of `y`."""
    first_sample: int
    """Where `x` starts in a batch that ranks share."""


def walk(
    address: Any,
    itemsize: Any,
    columns: Any,
    top: Any,
    left: Any,
    turn: Any,
    shape: Shape,
) -> tuple[Any, Any, Any, Any]:
    """Return a window's first address, the bytes to its next row and pixel, and `itemsize`.

    The image is HWC and `columns` wide. All but the window's `shape` may be numbers or arrays.
    """
    height, width, channels = shape
    mirrored, upturned, swapped = turn & FLIP_ACROSS, turn // FLIP_DOWN & 1, turn // SWAP_AXES & 1
    across = channels * itemsize
    down = columns * across
    first = address + top * down + left * across
    first = first + upturned * (height - 1) * down + mirrored * (width - 1) * across
    down, across = down * (1 - 2 * upturned), across * (1 - 2 * mirrored)
    return first, down + swapped * (across - down), across + swapped * (down - across), itemsize


def walk_deep(plane: tuple[Any, ...], plane_bytes: Any, turn: Any, depth: int) -> tuple[Any, ...]:
    """Return the `walk` over a window's first plane, with the bytes to its next after the address.

    The window has `depth` planes, which lie `plane_bytes` apart.
    """
    first, down, across, itemsize = plane
    reverse, with_down = turn // FLIP_DEEP & 1, turn // SWAP_DEEP_DOWN & 1
    first, deep = first + reverse * (depth - 1) * plane_bytes, plane_bytes * (1 - 2 * reverse)
    to_down, to_across = with_down * (down - deep), turn // SWAP_DEEP_ACROSS * (across - deep)
    return first, deep + to_down + to_across, down - to_down, across - to_across, itemsize
