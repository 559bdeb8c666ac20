"""Says in plain words how good a model is, beside doing nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nbkit.app.stored import Json
from nbkit.data.access import DataView, entries_of
from nbkit.nn import Layer
from nbkit.plots.pictures import Scale
from nbkit.run.analysis import metrics
from nbkit.run.analysis.validation import evaluate
from nbkit.run.view import RunView

SCORED_PIXELS = 2**23
"""Whole images are scored until they have so many, and at least one is."""
LEAST_REMOVED = 0.004
"""A share of the images' range: one count in 8 bits."""
_ADVICE = "Keep your originals. Longer training, more images or another task may help."


def measure(run: RunView, model: Layer) -> dict[str, float]:
    """Return a model's scores on whole held-out images, or without any on training images."""
    recipe = run.recipe
    images = (recipe.validation or recipe.data).images
    assert images is not None
    before = np.cumsum([0, *(entry.height * entry.width for entry in entries_of(images))])
    source = recipe.data.applied_to(
        images[: int((before[:-1] < SCORED_PIXELS).sum())], "validation"
    )
    scores = evaluate(recipe, model, source, run.device)
    if source.has_targets and "psnr" in scores:
        scores["flat_psnr"] = _flat_psnr(source)
        if recipe.task.has_baseline:  # It is left out where the inputs equal their targets.
            scores.setdefault("baseline_psnr", metrics.MOST_PSNR)
    return scores


def _flat_psnr(source: DataView) -> float:
    """Return the score of an image of one shade, which beats an input that is unlike its target."""
    targets = (y for _, y in source.whole() if not np.isnan(y).all())
    return float(np.mean([metrics.psnr(np.full_like(y, np.nanmean(y)), y) for y in targets]))


def of(task: str | None, scores: Mapping[str, float], held_out: bool) -> Json | None:
    """Return whether the scores are `good`, a `headline`, a `text` and any `table` of classes."""
    table, better = list[Json](), metrics.is_better_than_nothing(scores)
    if "iou" in scores:
        text, table = _of_classes(scores)
    elif "relative_error" in scores:
        better = better and scores.get("removed", 1) >= LEAST_REMOVED
        text = _of_noise(scores, bool(better))
    elif "psnr" not in scores:
        return None
    elif task == "autoencode":
        headline = "A redrawn image is never better than the original."
        text = (
            f"The copies match the originals to {scores['psnr']:.1f} dB. Above 40 looks the same."
        )
        return {"good": False, "headline": headline, "text": text, "table": []}
    else:
        better, text = _of_images(task, scores)
    where = "on images that the model did not train on"
    if not held_out:
        where = "on the training images, as none could be kept back, so it is too kind"
    headline = f"The model is {'' if better else 'no '}better than doing nothing."
    if better is None:
        headline = "There is nothing to compare this model with."
    text += f" This was measured {where}." + f" {_ADVICE}" * (better is False)
    return {"good": bool(better), "headline": headline, "text": text, "table": table}


def _of_images(task: str | None, scores: Mapping[str, float]) -> tuple[bool | None, str]:
    plain = "plain enlarging" if task == "upscale" else "the images as they were"
    others = {plain: scores.get("baseline_psnr"), "a blank image": scores.get("flat_psnr")}
    known = {name: score for name, score in others.items() if score is not None}
    test = {"denoise": "With noise added as a test, its", "upscale": "On shrunk copies, its"}
    text = f"{test.get(task or '', 'Its')} results score {scores['psnr']:.1f} dB"
    if not known:
        return None, f"{text}. Higher is better."
    name = max(known, key=known.__getitem__)
    better = metrics.is_better_than_nothing({"psnr": scores["psnr"], "baseline_psnr": known[name]})
    return better, f"{text}, and {name} {known[name]:.1f} dB. Higher is better."


def _of_noise(scores: Mapping[str, float], better: bool) -> str:
    if not better:
        return (
            "It finds hardly any noise to remove. The images may be clean already, or their noise "
            "may be in streaks or blotches, which it cannot tell from detail."
        )
    amount = f" of {scores['removed']:.1%} of the images' range" if "removed" in scores else ""
    return (
        f"It removes noise{amount}. With no clean images there is no score, so look at what was "
        "removed: shapes or texture there are detail that is lost."
    )


def _of_classes(scores: Mapping[str, float]) -> tuple[str, list[Json]]:
    names = [key.removeprefix("iou/") for key in scores if key.startswith("iou/")]
    colours = Scale.of_classes(tuple(map(int, names))).colours()
    table = [
        {
            "name": name,
            "colour": "#" + colour.tobytes().hex(),
            "scores": [
                "none" if math.isnan(score := scores[f"{key}/{name}"]) else f"{score:.0%}"
                for key in ("iou", "dice", "baseline_iou", "baseline_dice")
            ],
        }
        for name, colour in zip(names, colours, strict=False)
    ]
    text = (
        f"Its regions overlap yours by {scores['iou']:.0%}, as a mean over the classes. Always "
        f"guessing the commonest class gives {scores['baseline_iou']:.0%}."
    )
    if missed := [name for name in names if scores[f"iou/{name}"] < 0.1]:
        text += f" It has not learnt class {' or '.join(missed[:5])}."
    return text, table
