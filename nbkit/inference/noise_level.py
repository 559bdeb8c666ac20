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
import math
from typing import Any

import numpy as np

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
BLOCK, BAND = 8, 512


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


def _effect(x: np.ndarray, level: Any) -> np.ndarray:
    """Return how much of the model's change each channel gets, from 0 to 1."""
    bands = [_blocks(x[top : top + BAND + 2], level) for top in range(0, len(x), BAND)]
    counts, seconds, firsts, wides = map(np.concatenate, zip(*bands, strict=True))
    total = functools.partial(np.sum, axis=(0, 1), dtype=np.float64)
    counted = np.maximum(total(counts), LEAST_AREA * x.shape[0] * x.shape[1])

    noisy = counts * (seconds > level * counts)
    mean = total(seconds) / counted
    deviation = total(np.abs(seconds - mean * counts)) / counted / np.maximum(mean, FLAT * level)
    smooth = (total(noisy * (seconds > SMOOTH * wides)) + BLOCK**2) / counted
    is_no_texture = np.maximum(_ramp(deviation, UNEVEN, EVEN), _ramp(smooth, *SMOOTH_SHARES))
    all_over = _ramp(total(noisy) / counted, NONE, ALL) * is_no_texture

    is_strong = seconds > STRONG * level * counts
    ratio = total(seconds * is_strong) / np.maximum(total(firsts * is_strong), FLAT * level)
    whiteness = np.minimum(_ramp(ratio, WHITE[0], WHITE[1]), _ramp(ratio, WHITE[3], WHITE[2]))
    in_parts = whiteness * _ramp(total(counts * is_strong) / counted, *STRONG_SHARES)
    return np.maximum(all_over, in_parts).astype(np.float32)


def damped(x: np.ndarray, output: np.ndarray, least_noise: Any) -> np.ndarray:
    """Return a denoiser's output, moved back to its input `x` as far as that has little noise.

    `least_noise` is in the units of both, for all channels or for each. With 0 nothing is moved.
    """
    if not np.any(least_noise) or x.shape != output.shape or x.ndim != 3:
        return output
    effect = _effect(x, THRESHOLD * least_noise)
    return output if (effect == 1).all() else x + effect * (output - x)
