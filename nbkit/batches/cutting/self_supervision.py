"""Targets for learning to denoise from noisy images alone.

The input is every second pixel of every second row. Its target is interpolated, at the same places,
from the pixels between. If each pixel's noise is independent and has a mean of zero, the input
tells nothing of the target's noise, so the least squared error is that of the clean signal
(the principle of Noise2Noise). Neighbor2Neighbor takes one neighbour as the target, which lies a
pixel away. This interpolation is centred, and less noisy.
"""

from __future__ import annotations

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.windows import to_float

STRIDE = 2
KERNEL = np.array([[-1, 3, -1], [3, 0, 3], [-1, 3, -1]], np.float32) / 8
"""Halfway between the mean of the four nearest, which blurs, and the weights that are exact for any
edge along a row or a column, which pass on more noise. It gives a better denoiser than either."""


def interpolated(pixels: np.ndarray) -> np.ndarray:
    """Return each of some stored pixels as its eight neighbours give it, or NaN if one is NaN."""
    from scipy import ndimage

    values = to_float(pixels)
    result = ndimage.convolve(values, KERNEL[..., None], mode="mirror")
    result[np.isnan(values)] = np.nan
    return result


def span(size: Shape, stride: int) -> Shape:
    """Return the sides that a crop covers if it takes every `stride`th pixel along each."""
    return tuple((side - 1) * stride + 1 for side in size)
