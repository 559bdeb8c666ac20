"""How close an output is to its target, for images in 0..1.

After training with a cross-entropy, outputs here are probabilities. Only a loss sees logits.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from nbkit.data.pixels import resize
from nbkit.data.statistics import Sample
from nbkit.run.task import Task

MOST_PSNR = 100.0
"""The PSNR of identical images, so that one such pair does not make a mean infinite."""


def _clipped(output: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clip an output as a saved image would be: to 0..1, or to the target's wider range.

    Hot pixels are clipped in both, as the error at one of them would outweigh the whole image.
    """
    low, high = min(float(target.min()), 0.0), max(float(target.max()), 1.0)
    if high - low > 4 and target.ndim == 3:
        least, most = Sample.of(target, target.dtype).extent
        low, high = max(low, min(2 * least - most, 0)), min(high, max(2 * most - least, 1))
        target = target.clip(low, high)
    return output.clip(low, high), target


def squared_error(output: np.ndarray, target: np.ndarray) -> float:
    """Return the mean squared error of the clipped output."""
    return float(np.square(np.subtract(*_clipped(output, target))).mean(dtype=np.float64))


def psnr(output: np.ndarray, target: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio in dB, for a peak of 1."""
    error = squared_error(output, target)
    return min(-10 * math.log10(error), MOST_PSNR) if error else MOST_PSNR


def ssim(output: np.ndarray, target: np.ndarray) -> float:
    """Return Wang et al.'s SSIM, with their Gaussian window, as a mean over the channels."""
    from skimage.metrics import structural_similarity

    side = min(target.shape[:2])
    if side < 3:
        return math.nan
    window = {"gaussian_weights": True} if side >= 11 else {"win_size": side - 1 + side % 2}
    settings = {"data_range": 1.0, "channel_axis": 2, "use_sample_covariance": False}
    return float(structural_similarity(*_clipped(output, target), **settings, **window))


def baseline(task: Task, x: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return the result of doing nothing: the input, enlarged with a bicubic filter if need be."""
    if not task.has_baseline or np.array_equal(x, target):
        return None
    return x if x.shape == target.shape else resize(x, (target.shape[0], target.shape[1]))


def classes(output: np.ndarray, target: np.ndarray, head: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the predicted and the true class of each pixel or sample, from probabilities."""
    if head == "sigmoid":
        return output > 0.5, target > 0.5
    truth = target if target.shape[-1] == 1 else target.argmax(axis=-1, keepdims=True)
    return output.argmax(axis=-1, keepdims=True), truth


def accuracy(output: np.ndarray, target: np.ndarray, head: str) -> float:
    """Return the share that is right. A target that is no class, such as -100, does not count."""
    found, true = classes(output, target, head)
    counted = (true >= 0) & (true < max(output.shape[-1], 2))
    return float((found == true)[counted].mean()) if counted.any() else math.nan


def measure(
    name: str, function: Callable[..., Any], output: np.ndarray, target: np.ndarray
) -> float:
    """Call a user's metric, with copies so that it cannot spoil the next measurement."""
    value = function(output.copy(), target.copy())
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "buif":
        raise TypeError(f"The metric {name!r} must return one number, but returned {value!r}.")
    return float(np.asarray(value).item())


def score(
    triples: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    task: Task,
    own: Mapping[str, Callable[..., Any]],
) -> dict[str, float]:
    """Return each score's mean over (input, prediction, target) triples."""
    values = defaultdict[str, list[float]](list)
    for x, output, target in triples:
        if output.shape[:-1] != target.shape[:-1]:
            raise ValueError(
                f"The model's output has shape {output.shape}, but its target {target.shape}."
            )
        if task.head is not None:
            values["accuracy"].append(accuracy(output, target, task.head))
        elif task.metric == "psnr":
            for prefix, result in ("", output), ("baseline_", baseline(task, x, target)):
                if result is not None:
                    values[f"{prefix}psnr"].append(psnr(result, target))
                if result is not None and task.has_images:
                    values[f"{prefix}ssim"].append(ssim(result, target))
        for name, function in own.items():
            values[name].append(measure(name, function, output, target))
    if scored := [share for share in values.get("accuracy", ()) if not math.isnan(share)]:
        values["accuracy"] = scored
    return {name: float(np.mean(series)) for name, series in values.items()}
