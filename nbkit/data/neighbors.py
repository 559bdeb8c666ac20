"""Targets for learning to denoise from noisy images alone.

The input is every second pixel of every second row. Its target is interpolated, at the same places,
from the pixels between. If each pixel's noise is independent and has a mean of zero, the input
tells nothing of the target's noise, so the least squared error is that of the clean signal
(Lehtinen et al., Noise2Noise, 2018). Neighbor2Neighbor (Huang et al., 2021) takes one neighbour as
the target, which lies a pixel away and so teaches a blur. This interpolation is centred.
"""

from __future__ import annotations

import numpy as np

from nbkit.backend.windows import to_float

STRIDE = 2
KERNEL = np.array([[-1, 2, -1], [2, 0, 2], [-1, 2, -1]], np.float32) / 4
"""It is exact for polynomials up to the third degree, and for any edge along a row or a column."""


def interpolated(pixels: np.ndarray) -> np.ndarray:
    """Return each of some stored pixels as its eight neighbours give it, or NaN if one is NaN."""
    from scipy import ndimage

    values = to_float(pixels)
    result = ndimage.convolve(values, KERNEL[..., None], mode="mirror")
    result[np.isnan(values)] = np.nan
    return result


def span(size: tuple[int, int], stride: int) -> tuple[int, int]:
    """Return the rows and columns that a crop covers if it takes every `stride`th of them."""
    return (size[0] - 1) * stride + 1, (size[1] - 1) * stride + 1
