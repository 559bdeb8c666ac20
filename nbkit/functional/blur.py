"""The Gaussian blur that a loss and a model share."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbkit.functional.products import conv
from nbkit.graph.spatial import PerAxis, per_axis


def gaussian_blur(x: Any, deviation: float, reach: PerAxis, padding: PerAxis = 0) -> Any:
    """Return images blurred along one axis after another, with a bell cut at `reach` pixels."""
    rank, channels = len(x.shape) - 2, x.shape[-1]
    paddings = np.diag(per_axis("padding", padding, rank, 0)).tolist()
    for axis, own in enumerate(per_axis("reach", reach, rank, 0)):
        if own:
            bell = np.exp(-(np.arange(-own, own + 1) ** 2) / (2 * deviation**2))
            kernel = [len(bell) if other == axis else 1 for other in range(rank)]
            weight = np.tile(bell / bell.sum(), channels).reshape(channels, 1, *kernel)
            x = conv(x, weight, padding=paddings[axis], groups=channels)
    return x
