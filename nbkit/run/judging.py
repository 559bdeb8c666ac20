"""Decides whether a model is better than doing nothing, for the command line and the page."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nbkit.data.access import DataView, entries_of
from nbkit.nn import Layer
from nbkit.run.analysis import metrics
from nbkit.run.analysis.validation import evaluate
from nbkit.run.view import RunView

SCORED_PIXELS = 2**23
"""Whole images are scored until they have so many, and at least one is."""
LEAST_REMOVED = 0.004
"""A share of the images' range: one count in 8 bits."""


def measure(run: RunView, model: Layer) -> dict[str, float]:
    """Return a model's scores on whole held-out images, or without any on training images."""
    recipe = run.recipe
    images = (recipe.validation or recipe.data).images
    assert images is not None
    before = np.cumsum([0, *(entry.height * entry.width for entry in entries_of(images))])
    count = int((before[:-1] < SCORED_PIXELS).sum())
    source = recipe.data.applied_to(images[:count], "validation")
    scores = evaluate(recipe, model, source, run.device)
    if source.has_targets and "psnr" in scores:
        scores["blank_psnr"] = _blank_psnr(source)
        if recipe.task.has_baseline:  # It is left out where the inputs equal their targets.
            scores.setdefault("baseline_psnr", metrics.MOST_PSNR)
    return scores


def _blank_psnr(source: DataView) -> float:
    """Return the score of an image of one shade, which beats an input that is unlike its target."""
    targets = (y for _, y in source.whole() if not np.isnan(y).all())
    return float(np.mean([metrics.psnr(np.full_like(y, np.nanmean(y)), y) for y in targets]))


def is_better_than_nothing(scores: Mapping[str, float]) -> bool | None:
    """Return whether scores clearly beat their baselines, or None if they have none.

    Those of a validation lack some baselines, so only a False from them is certain.
    """
    if "relative_error" in scores:
        return scores["relative_error"] < 0.97 and scores.get("removed", 1) >= LEAST_REMOVED
    if "baseline_iou" in scores:
        return scores["iou"] > scores["baseline_iou"] + 0.02
    baselines = [scores[key] for key in ("baseline_psnr", "blank_psnr") if key in scores]
    return scores["psnr"] > max(baselines) + 0.1 if baselines else None
