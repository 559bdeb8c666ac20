"""The Gaussian blur that a loss and a model share."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbkit.functional.products import conv


def gaussian_blur(x: Any, deviation: float, reach: int, padding: int = 0) -> Any:
    """Return images blurred along one axis after another, with a bell cut at `reach` pixels."""
    _, *sides, channels = x.shape
    bell = np.exp(-(np.arange(-reach, reach + 1) ** 2) / (2 * deviation**2))
    for axis in range(len(sides)):
        is_along = [other == axis for other in range(len(sides))]
        kernel = [len(bell) if along else 1 for along in is_along]
        weight = np.tile(bell / bell.sum(), channels).reshape(channels, 1, *kernel)
        x = conv(x, weight, padding=[padding * along for along in is_along], groups=channels)
    return x
