"""How close an output is to its target, for images in 0..1."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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


def measure(
    name: str, function: Callable[..., Any], output: np.ndarray, target: np.ndarray
) -> float:
    """One of the user's metrics. It gets copies, so that it cannot spoil the next measurement."""
    value = function(output.copy(), target.copy())
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "buif":
        raise TypeError(f"The metric {name!r} must return one number, but returned {value!r}.")
    return float(np.asarray(value).item())


def score(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], own: Mapping[str, Callable[..., Any]]
) -> dict[str, float]:
    """Means over (output, target) pairs."""
    rows = []
    for output, target in pairs:
        if output.shape != target.shape:
            raise ValueError(
                f"The model's output has shape {output.shape}, but its target {target.shape}."
            )
        row = {"psnr": psnr(output, target)}
        if target.ndim == 3:
            row["ssim"] = ssim(output, target)
        rows.append(row | {name: measure(name, f, output, target) for name, f in own.items()})
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
