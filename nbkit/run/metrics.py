"""How close an output is to its target, for images in 0..1."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

MOST_PSNR = 100.0
"""For identical images, so that one of them does not make a mean infinite."""


def squared_error(output: np.ndarray, target: np.ndarray) -> float:
    """The mean. The output is clipped as a saved image would be: to 0..1, or the target's range."""
    low, high = min(float(target.min()), 0.0), max(float(target.max()), 1.0)
    return float(np.square(output.clip(low, high) - target).mean(dtype=np.float64))


def psnr(output: np.ndarray, target: np.ndarray) -> float:
    """In dB, for a peak of 1."""
    error = squared_error(output, target)
    return min(-10 * math.log10(error), MOST_PSNR) if error else MOST_PSNR


def ssim(output: np.ndarray, target: np.ndarray) -> float:
    """Wang et al.'s index, with their Gaussian window, as a mean over the channels."""
    from skimage.metrics import structural_similarity

    side = min(target.shape[:2])
    if side < 3:
        return math.nan
    window = {"gaussian_weights": True} if side >= 11 else {"win_size": side - 1 + side % 2}
    settings = {"data_range": 1.0, "channel_axis": 2, "use_sample_covariance": False}
    return float(structural_similarity(output.clip(0, 1), target, **settings, **window))


def score(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Means over (output, target) pairs."""
    scores = []
    for output, target in pairs:
        if output.shape != target.shape:
            raise ValueError(
                f"The model's output has shape {output.shape}, but its target {target.shape}."
            )
        scores.append(
            (psnr(output, target), ssim(output, target) if target.ndim == 3 else math.nan)
        )
    means = np.mean(scores, axis=0).tolist()
    return {"psnr": means[0], "ssim": means[1]}
