"""A model's result for one of the viewer's images or blocks, aligned with it and scored."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbkit.images.objects.watershed import Thresholds
from nbkit.inference import convert_back
from nbkit.inference.noise_level import damped
from nbkit.inference.predictor import Predictor
from nbkit.panels.inspecting.blocks import Block
from nbkit.panels.inspecting.whole_images import WholeImage
from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.pictures import as_image
from nbkit.run.recipe import Recipe
from nbkit.run.reporting.figures import as_drawn
from nbkit.run.scoring.preview import Preview


class Prediction(NamedTuple):
    """An input, a result and any target of one size, as they are drawn, with NaN for no data."""

    step: int
    x: np.ndarray
    result: np.ndarray
    target: np.ndarray | None
    score: str
    tally: outlines.Tally


def predict(
    recipe: Recipe,
    predictor: Predictor,
    image: WholeImage,
    block: Block | None,
    step: int,
    thresholds: Thresholds | None,
) -> Prediction:
    """Return a model's result for an image or a block, and its score where the truth is known."""
    task, x = recipe.task, image.x
    planes = np.split(x, x.shape[-1], axis=-1) if image.by_plane else [x]
    least = recipe.model.image_encoding.least_noise
    results = [damped(plane, task.predictions(predictor.image(plane)), least) for plane in planes]
    result = np.concatenate(results, axis=-1) if image.by_plane else results[0]
    result, target = as_drawn(task, result, image.target if task.has_truth else None, thresholds)

    def kept(values: np.ndarray) -> np.ndarray:
        return block.cropped(values) if block and values.ndim == 4 else values

    value, unit, tally = None, outlines.UNIT, outlines.Tally()
    if target is not None and task.finds_objects:
        pair = kept(result), kept(target)
        value, tally = outlines.f1(*pair), outlines.tally(*pair)
    elif target is not None and result.shape[:-1] == target.shape[:-1]:
        inputs, outputs, targets = (kept(side)[None] for side in (x, result, target))
        scored = Preview(step, True, (image.name,), inputs, outputs, targets, task)
        value, unit = scored.score(0), scored.unit

    def in_rank(values: np.ndarray) -> np.ndarray:
        """Return a sample as a volume if the input is one, and otherwise as an image."""
        if x.ndim != 4:
            return as_image(values)
        return values if values.ndim == 4 else as_image(values)[None]

    shape = in_rank(result if result.ndim == x.ndim else x).shape[:-1]

    def aligned(values: np.ndarray, scale: Any = None) -> np.ndarray:
        values = in_rank(values)
        if values.shape[:-1] != shape:
            values = convert_back.on_grid(values, shape, scale)
        if image.missing is None:
            return kept(values)
        missing = convert_back.missing_in_output(image.missing, values.shape, predictor.scale)
        return kept(np.where(missing, np.nan, values))

    if result.ndim == 1 < x.ndim and task.head == "softmax":  # One class for the whole image.
        result, target = result[None, None], None if target is None else target.reshape(1, 1, -1)
    truth = None if target is None else aligned(target)
    score = "" if value is None else f"{value:.1f}{unit}"
    return Prediction(step, aligned(x, predictor.scale), aligned(result), truth, score, tally)
