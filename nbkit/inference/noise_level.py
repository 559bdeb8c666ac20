"""Keeps a denoiser for all levels from changing an image whose noise is below its reach.

Such a model takes a photo's own fine grain for faint noise. The noise is estimated in small blocks,
from the second difference down and across (Immerkær, 1996). The model takes effect in two cases:

- Nearly all blocks are noisy. Texture all over looks so too, but noise is as strong in one block as
  in the next, or else shows by itself in smooth blocks, and texture does neither.
- Some blocks are very noisy, as with counted photons in the bright parts, and that noise is white.

The least eigenvalue of the patches' covariance would not do: for clean grass it is that of noise
of 9/255. interop/export/noise_level.py repeats all this for exported models.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.images.boxes import Window

THRESHOLD = 1.2 * 6 * math.sqrt(2 / math.pi)
"""The mean size of the difference for Gaussian noise of 1.2 times the least noise."""
NONE, ALL = 0.7, 0.95
"""Between these shares of noisy blocks, the model's change grows from none to all of it."""
UNEVEN, EVEN = 0.23, 0.19
"""The blocks' mean deviation from their mean level, as a share of it. Noise alone gives 0.13."""
SMOOTH = 2.4
"""In a smooth block the second difference is over so many times the first between every second
pixel. Noise alone gives 3."""
SMOOTH_SHARES = 0.05, 0.1
"""Between these shares of smooth noisy blocks, they count from not at all to in full. One is taken
for granted, as a very small image may have none by chance."""
FLAT = 1e-3
"""Below this share of the threshold a pixel is in a flat or clipped area, which tells nothing."""
LEAST_AREA = 0.02
"""At least this share of the pixels is counted, so that a drawing's few edges are no noise."""
STRONG = 2
"""Blocks at so many times the threshold are tested for white noise."""
STRONG_SHARES = 0.02, 0.08
"""Between these shares of such blocks, that test counts from not at all to in full."""
WHITE = 2.76, 2.88, 3.24, 3.36
"""The second difference over the first is 3 for white noise, under 2.7 for the textures of photos
and 4 for drawings. All of the change is made between the inner values, and none past the outer."""
BLOCK, WINDOW = 8, (512, 1024)
KEPT_PIXELS = 2**26
"""Images with more are read twice, as their blocks' sums would take too much memory."""


def _block_sums(values: np.ndarray) -> np.ndarray:
    """Return the sum of each block. Those at the ends may be smaller."""
    for axis in 0, 1:
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], BLOCK), axis, np.float32)
    return values


def _differences(x: np.ndarray, order: int, lag: int = 1) -> np.ndarray:
    for _ in range(order):
        x = x[lag:] - x[:-lag]
    for _ in range(order):
        x = x[:, lag:] - x[:, :-lag]
    return np.abs(x)


def _blocks(x: np.ndarray, level: Any) -> list[np.ndarray]:
    """Return each block's count of pixels, and its sums of second, first and wide differences."""
    seconds = _differences(x, 2)
    parts = seconds > FLAT * level, seconds, _differences(x[1:, 1:], 1), _differences(x, 1, lag=2)
    return list(map(_block_sums, parts))


def _ramp(values: np.ndarray, at_zero: float, at_one: float) -> np.ndarray:
    return ((values - at_zero) / (at_one - at_zero)).clip(0, 1)


def effects(
    read: Callable[[Window], Iterable[np.ndarray]], shape: Shape, least_noise: Any
) -> np.ndarray:
    """Return how much of the model's change each channel of each image gets, from 0 to 1.

    `shape` is (images, height, width), and `read` gives a window of each image.
    """
    (_, height, width), level = shape, THRESHOLD * least_noise
    corners = list(itertools.product(range(0, height, WINDOW[0]), range(0, width, WINDOW[1])))
    total = functools.partial(np.sum, axis=(0, 1), dtype=np.float64)

    @functools.lru_cache(None if math.prod(shape) <= KEPT_PIXELS else 0)
    def blocks(top: int, left: int) -> list[np.ndarray]:
        rows = slice(top, min(top + WINDOW[0] + 2, height))
        images = read((rows, slice(left, min(left + WINDOW[1] + 2, width))))
        return [
            np.stack(each, 2) for each in zip(*(_blocks(x, level) for x in images), strict=True)
        ]

    sums: Any = 0
    for counts, seconds, firsts, wides in itertools.starmap(blocks, corners):
        noisy, is_strong = counts * (seconds > level * counts), seconds > STRONG * level * counts
        strong = (part * is_strong for part in (counts, seconds, firsts))
        parts = counts, seconds, noisy, noisy * (seconds > SMOOTH * wides), *strong
        sums += np.array(list(map(total, parts)))
    count, second, noisy, smooth, strong_count, strong_second, strong_first = sums
    counted = np.maximum(count, LEAST_AREA * height * width)

    mean, again = second / counted, itertools.starmap(blocks, corners)
    deviation = sum(total(np.abs(seconds - mean * counts)) for counts, seconds, *_ in again)
    deviation = deviation / counted / np.maximum(mean, FLAT * level)
    is_smooth = _ramp((smooth + BLOCK**2) / counted, *SMOOTH_SHARES)
    is_no_texture = np.maximum(_ramp(deviation, UNEVEN, EVEN), is_smooth)
    all_over = _ramp(noisy / counted, NONE, ALL) * is_no_texture

    ratio = strong_second / np.maximum(strong_first, FLAT * level)
    whiteness = np.minimum(_ramp(ratio, WHITE[0], WHITE[1]), _ramp(ratio, WHITE[3], WHITE[2]))
    in_parts = whiteness * _ramp(strong_count / counted, *STRONG_SHARES)
    return np.maximum(all_over, in_parts).astype(np.float32)


def moved_back(x: np.ndarray, output: np.ndarray, effect: np.ndarray) -> np.ndarray:
    """Return a denoiser's output for `x`, with the share `effect` of each channel's change."""
    if (effect == 1).all():
        return output
    return np.where(effect == 1, output, x + effect * (output - x))


def damped(x: np.ndarray, output: np.ndarray, least_noise: Any) -> np.ndarray:
    """Return a denoiser's output, moved back to its input `x` as far as that has little noise.

    `least_noise` is in the units of both, for all channels or for each. With 0 nothing is moved.
    """
    if not np.any(least_noise) or x.shape != output.shape or x.ndim != 3:
        return output
    (effect,) = effects(lambda window: [x[window]], (1, *x.shape[:2]), least_noise)
    return moved_back(x, output, effect)
