"""How close an output is to its target, for images in 0..1.

After training with a cross-entropy, outputs here are probabilities. Only a loss sees logits.
Targets that are NaN do not count, and where none is left a score is NaN.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nbkit.images.pixels import resize
from nbkit.images.units.statistics import ValueSample
from nbkit.nn.losses import SSIM
from nbkit.run.class_scores import MeanF1
from nbkit.run.scores import Scores
from nbkit.run.scoring.overlap import Overlap
from nbkit.run.task import Task
from nbkit.run.user_metrics import MetricTotals

MOST_PSNR = 100.0
"""The PSNR of identical images, so that one such pair does not make a mean infinite."""
SSIM_REACH = 5


class Limits(NamedTuple):
    """What an output is clipped to, as a saved image would be: 0..1, or the target's wider range.

    Hot pixels are clipped in both, as the error at one of them would outweigh the whole image.
    """

    low: float
    high: float

    @classmethod
    def of(cls, low: float, high: float, sample: Callable[[], ValueSample] | None) -> Limits:
        """Return those for a target that spans `low` to `high` together with 0..1."""
        if high - low > 4 and sample:
            least, most = sample().extent
            return cls(max(low, min(2 * least - most, 0)), min(high, max(2 * most - least, 1)))
        return cls(low, high)


class Outcome(NamedTuple):
    """An input, a model's own output and the target: of a whole example, or of a box in one."""

    x: np.ndarray
    output: np.ndarray
    target: np.ndarray
    core: tuple[slice, ...] = ()
    """The box itself, which has the `SSIM_REACH` around it as far as the image goes."""
    limits: Limits | None = None


def sample_of(target: np.ndarray) -> ValueSample:
    return ValueSample.of(target.reshape(-1, *target.shape[-2:]), target.dtype)


def _clipped(
    output: np.ndarray, target: np.ndarray, limits: Limits | None
) -> tuple[np.ndarray, np.ndarray]:
    if limits is None:
        low, high = (float(f(target, initial=end)) for f, end in ((np.nanmin, 0), (np.nanmax, 1)))
        limits = Limits.of(low, high, (lambda: sample_of(target)) if target.ndim >= 3 else None)
    return output.clip(*limits), target.clip(*limits)


def squared_errors(x: np.ndarray, output: np.ndarray, target: np.ndarray) -> list[float]:
    """Return the output's and the input's summed squared errors, limited against hot pixels."""
    counted = ~np.isnan(target)
    return [float(np.square((side - target)[counted].clip(-1, 1)).sum()) for side in (output, x)]


def relative_error(x: np.ndarray, output: np.ndarray, target: np.ndarray) -> float:
    """Return the output's squared error over the input's. Below 1 it is better than doing nothing.

    That also holds for a noisy target, as long as its noise is independent of the input's.
    """
    after, before = squared_errors(x, output, target)
    return after / before if before else math.nan if np.isnan(target).all() else 1.0


def psnr(output: np.ndarray, target: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio in dB, for a peak of 1."""
    return decibels(_mean_error(output, target))


def _mean_error(output: np.ndarray, target: np.ndarray, limits: Limits | None = None) -> float:
    errors, counted = np.square(np.subtract(*_clipped(output, target, limits))), ~np.isnan(target)
    return float(errors.mean(dtype=np.float64, where=counted)) if counted.any() else math.nan


def decibels(error: float) -> float:
    """Return the PSNR for a mean squared error."""
    return min(-10 * math.log10(error), MOST_PSNR) if error else MOST_PSNR


def psnr_of_rows(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return `psnr` for each row of a batch in which some target counts, hot pixels and all."""
    outputs, targets = (side.reshape(len(side), -1) for side in (outputs, targets))
    low = np.fmin.reduce(targets, axis=1, initial=0, keepdims=True)
    high = np.fmax.reduce(targets, axis=1, initial=1, keepdims=True)
    errors = np.square(np.minimum(np.maximum(outputs, low), high) - targets)
    errors[ignored := np.isnan(targets)] = 0
    counts = targets.shape[1] - np.count_nonzero(ignored, axis=1)
    means = errors.sum(axis=1, dtype=np.float64)[counts > 0] / counts[counts > 0]
    return -10 * np.log10(np.maximum(means, 10 ** (-MOST_PSNR / 10)))


def ssim(output: np.ndarray, target: np.ndarray, limits: Limits | None = None) -> float:
    """Return Wang et al.'s SSIM, with their Gaussian window, as a mean over the channels.

    In a volume the window is a ball, unless it is too thin for that. Then each slice is scored.
    """
    from skimage.metrics import structural_similarity

    if target.ndim == 4 and len(target) < 11:
        scores = [ssim(*planes, limits) for planes in zip(output, target, strict=True)]
        scores = [score for score in scores if not math.isnan(score)]
        return float(np.mean(scores)) if scores else math.nan
    side = min(target.shape[:-1])
    if side < 3:
        return math.nan
    if np.isnan(target).any():
        reach = min(5, (side - 1) // 2)
        is_empty = np.isnan(target[(slice(reach, -reach),) * (target.ndim - 1)]).all()
        return (
            math.nan
            if is_empty
            else 1 - SSIM()(*(a[None] for a in _clipped(output, target, limits)))
        )
    window = {"gaussian_weights": True} if side >= 11 else {"win_size": side - 1 + side % 2}
    settings = {"data_range": 1.0, "channel_axis": -1, "use_sample_covariance": False}
    return float(structural_similarity(*_clipped(output, target, limits), **settings, **window))


def baseline(task: Task, x: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return the result of doing nothing: the input, enlarged with a bicubic filter if need be."""
    if not task.has_baseline or (x.shape == target.shape and not (abs(x - target) > 0).any()):
        return None
    return x if x.shape == target.shape else enlarged(x, target)


def enlarged(x: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return an image, or each plane of a volume or a batch, at the size of the target's."""
    size = target.shape[-3], target.shape[-2]
    return resize(x, size) if x.ndim == 3 else np.stack([enlarged(part, target) for part in x])


def accuracy(output: np.ndarray, target: np.ndarray, task: Task) -> float:
    """Return the share of the classes that are right."""
    found, true, counted = task.classes_of(output, target)
    return float((found == true)[counted].mean()) if counted.any() else math.nan


def _means(part: Outcome, task: Task) -> Iterator[tuple[str, float, int]]:
    """Yield the means that a part's scores are made from, each with its number of values."""
    x, output, target = (side[part.core] for side in part[:3])
    counted = ~np.isnan(target)
    count = int(np.count_nonzero(counted))
    if task.head is not None:
        found, true, labelled = task.classes_of(output, target)
        are_right = (found == true)[labelled]
        yield "accuracy", float(are_right.mean()) if are_right.size else 0, are_right.size
    if task.is_segmentation:
        return
    if task.metric == "psnr":
        reach = [SSIM_REACH * (side > 2 * SSIM_REACH) for side in part.target.shape[:-1]]
        inner = tuple(slice(r, -r or None) for r in reach)
        centres = int(np.count_nonzero(~np.isnan(part.target[inner]))) if part.core else 1
        plain = baseline(task, part.x, part.target)
        for prefix, result in ("", part.output), ("baseline_", plain):
            if result is not None:
                yield f"{prefix}psnr", _mean_error(result[part.core], target, part.limits), count
            if result is not None and task.has_images:
                yield f"{prefix}ssim", ssim(result, part.target, part.limits), centres
        if plain is None:
            yield "unchanged psnr", 0, count
            yield "unchanged ssim", 1, centres
    elif not task.has_truth:
        removed = (x - output)[counted].clip(-1, 1)  # Or hot pixels would decide.
        yield "removed", float(np.square(removed, dtype=np.float64).mean()), count
        yield "brightness_shift", -float(removed.mean(dtype=np.float64)), count


def _finished(sums: dict[str, np.ndarray]) -> dict[str, float]:
    """Return an example's scores, from the weighted sums of its parts' `_means`."""
    for name in "psnr", "ssim":  # Where input and target are equal throughout, it has no baseline.
        unchanged = sums.pop(f"unchanged {name}", 0)
        if f"baseline_{name}" in sums:
            sums[f"baseline_{name}"] += unchanged
    scores = {name: float(total / n) if n else math.nan for name, (total, n) in sums.items()}
    scores |= {name: decibels(error) for name, error in scores.items() if name.endswith("psnr")}
    if "removed" in scores:
        scores["removed"] = math.sqrt(max(scores["removed"] - scores["brightness_shift"] ** 2, 0))
    return scores


def score(examples: Iterable[Iterable[Outcome]], task: Task, own: MetricTotals) -> Scores:
    """Return each score's mean over some examples, each of which comes in one part or more.

    IoU and Dice are of all their pixels together, as a small class may be in few images.
    """
    values, overlap = defaultdict[str, list[float]](list), None
    by_class = MeanF1(task) if task.is_classifier and task.class_names else None
    for parts in examples:
        sums, unlabelled = defaultdict[str, np.ndarray](lambda: np.zeros(2)), 0
        for part in parts:
            output, target = part.output[part.core], part.target[part.core]
            if output.shape[:-1] != target.shape[:-1]:
                raise ValueError(
                    f"The model's output has shape {output.shape}, but its target {target.shape}."
                )
            if np.isnan(target).all():
                unlabelled += target[..., 0].size
                continue
            own.add(output[None], target[None])
            if by_class:
                by_class.update(output, target)
            part = part._replace(output=task.predictions(part.output))
            for name, mean, count in _means(part, task):
                sums[name] += (
                    (0, 0) if math.isnan(mean) and "ssim" in name else (mean * count, count)
                )
            if task.is_segmentation:
                counts = Overlap.of(part.output[part.core], target, task)
                overlap = counts if overlap is None else overlap.plus(counts)
        if sums and overlap is not None:
            overlap = overlap._replace(pixels=overlap.pixels + unlabelled)
        for name, value in _finished(sums).items():
            values[name].append(value)
    if not values and task.metric:
        raise ValueError("No pixel of these images is labelled, so there is nothing to score.")
    for name in values.keys() & {"accuracy", "ssim", "baseline_ssim"}:
        values[name] = [score for score in values[name] if not math.isnan(score)] or [math.nan]
    means = {name: float(np.mean(series)) for name, series in values.items()} | own.scores()
    means |= by_class.of_each_class() if by_class else {}
    return Scores(means if overlap is None else overlap.scores(task) | means)
