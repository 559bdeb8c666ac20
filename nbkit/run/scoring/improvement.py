"""Decides whether a model is better than doing nothing, for the command line and the page."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nbkit.backend import Device
from nbkit.batches import Batches, Crops
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.batches.held_out import random_subset
from nbkit.nn import Layer
from nbkit.run.recipe import Recipe
from nbkit.run.scores import Scores, of_exclusions
from nbkit.run.scoring import metrics
from nbkit.run.scoring.evaluation import evaluate

SCORED_PIXELS = 2**23
"""Of training images, a random subset with about so many pixels is scored."""
LEAST_REMOVED = 0.004
"""A share of the images' range: one count in 8 bits."""


def measure(recipe: Recipe, model: Layer, device: Device) -> Scores:
    """Return a model's scores on whole held-out images, or without any on training images."""
    images = (recipe.validation or recipe.data).image_set
    assert images is not None
    parts, labelled = [[index] for index in range(len(images))], set(images.labelled().entries)
    if along := recipe.data.along:  # Volumes are taken in parts of two crops' depth or more.
        volumes, depth = images.volumes(along), 2 * recipe.data.x_shape[0]
        parts = [p.tolist() for v in volumes for p in np.array_split(v, max(len(v) // depth, 1))]
        parts = [part for part in parts if any(images.entries[i] in labelled for i in part)]
    count = recipe.validation_samples or len(parts)
    if recipe.validation is None:
        pixels = sum(entry.height * entry.width for entry in images.entries)
        count = math.ceil(len(parts) * SCORED_PIXELS / pixels)
    chosen = sorted(i for at in random_subset(len(parts), count).tolist() for i in parts[at])
    source = recipe.data.applied_to(images.subset(chosen), "validation")
    scores = evaluate(recipe, model, source, device)
    scores.update(of_exclusions(recipe.unscored))
    if count < len(parts):
        scores["subset"] = count / len(parts)
    if source.has_targets and "psnr" in scores:
        scores["blank_psnr"] = _blank_psnr(source)
        if recipe.task.has_baseline:  # It is left out where the inputs equal their targets.
            scores.setdefault("baseline_psnr", metrics.MOST_PSNR)
    return scores


def _blank_psnr(source: Batches) -> float:
    """Return the score of an image of one shade, which beats an input that is unlike its target."""
    if isinstance(source, Crops) and source.window_cutter.pairs.is_large:
        whole = WholePairs(source.window_cutter, source.preprocessing)
        return float(np.nanmean([_blank_psnr_of(whole, n) for n in range(len(whole.shapes))]))
    targets = (y for _, y in source.whole_pairs() if not np.isnan(y).all())
    return float(np.mean([metrics.psnr(np.full_like(y, np.nanmean(y)), y) for y in targets]))


def _blank_psnr_of(whole: WholePairs, number: int) -> float:
    """Return that score for one large image, from the sums of its parts."""
    sums = np.zeros(3)
    for _, y in filter(None, (whole.part(number, box) for box in whole.boxes(number))):
        values = y[~np.isnan(y)].astype(np.float64)
        sums += np.array([values.size, values.sum(), values @ values])
    count, total, squares = sums.tolist()
    return metrics.decibels(max(squares / count - (total / count) ** 2, 0)) if count else math.nan


def has_objects(scores: Mapping[str, float]) -> bool:
    """Return whether scores are those of found objects. A classifier may have an F1 too."""
    return "f1" in scores and "mean_iou" in scores


def is_better_than_nothing(scores: Mapping[str, float]) -> bool | None:
    """Return whether scores clearly beat their baselines, or None if that cannot be told.

    Those of a validation lack some baselines, so only a False from them is certain.
    """
    if "relative_error" in scores:  # It is NaN, and so no good, where neighbours share noise.
        return scores["relative_error"] < 0.97 and scores.get("removed", 1) >= LEAST_REMOVED
    if has_objects(scores):
        return None if math.isnan(scores["recall"]) else scores["f1"] > 0
    if "baseline_iou" in scores:
        gain = scores["iou"] - scores["baseline_iou"]
        return None if math.isnan(gain) else gain > 0.02
    if counts := [n for key, n in scores.items() if key.startswith("count/") and n]:
        recalls = [value for key, value in scores.items() if key.startswith("recall/")]
        chance = 1 / len(counts)  # The mean recall of any way of guessing.
        error = math.sqrt(sum(chance * (1 - chance) / n for n in counts)) / len(counts)
        return None if (bar := chance + 2 * error) >= 1 else bool(np.nanmean(recalls) > bar)
    baselines = [scores[key] for key in ("baseline_psnr", "blank_psnr") if key in scores]
    return scores["psnr"] > max(baselines) + 0.1 if baselines else None
