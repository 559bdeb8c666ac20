"""A model's scores on whole images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nbkit.backend import Device
from nbkit.base import checks
from nbkit.batches import Batches, Crops
from nbkit.batches.as_batches import as_held_out
from nbkit.batches.cutting.large_pairs import LargePairs
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.batches.held_out import HeldOut
from nbkit.inference.noise_level import damped
from nbkit.inference.predictor import Predictor, new_predictor
from nbkit.nn import Layer
from nbkit.run.recipe import Recipe
from nbkit.run.scores import Scores, of_exclusions
from nbkit.run.scoring import metrics, objects
from nbkit.run.scoring.large_images import LargeImage
from nbkit.run.scoring.validator import shared_noise, validation_scores


def evaluate_held_out(recipe: Recipe, model: Layer, images: Any, device: Device) -> Scores:
    """Return a model's scores on a user's images, or with None on the recipe's held-out data."""
    label = "evaluate: images"
    source = recipe.validation if images is None else as_held_out(images, recipe.data, label)
    if source is None:
        raise ValueError("This run has no validation images: call evaluate(images).")
    scores = evaluate(recipe, model, source, device)
    scores.update(of_exclusions(recipe.unscored) if images is None else {})
    for message in source.take_warnings():
        checks.warn(message)
    return scores


def evaluate(recipe: Recipe, model: Layer, source: Batches, device: Device) -> Scores:
    """Return a model's mean scores on the whole images of `source`.

    Where there is no prediction to score in that way, they are those of a validation on it all.
    """
    task, data = recipe.task, recipe.data
    if isinstance(data, Crops) and isinstance(trained := data.window_cutter.pairs, LargePairs):
        trained.cache.clear()  # The model's tiles need the room, and training reads them again.
    if task.finds_objects:
        return objects.evaluate(recipe, model, source, device)
    is_unscored = task.metric is None and (
        recipe.has_training_step or task.output_shape[:-1] != source.y_shape[:-1]
    )
    if not recipe.predicts or is_unscored or task.labels_sequences:
        return validation_scores(recipe, model, HeldOut(source, recipe.data.batch_size), device)
    with device.active():
        predictor = new_predictor(model, device)
        examples = _examples(recipe, predictor, source)
        scores = metrics.score(examples, task, recipe.metric_totals())
        if not task.has_truth:
            pairs = source.whole_pairs()
            if isinstance(source, Crops):
                pairs = WholePairs(source.window_cutter, source.preprocessing).self_supervised()
            errors = [metrics.relative_error(x, predictor.image(x), y) for x, y in pairs]
            scores["relative_error"] = float(np.nanmean(errors))
            scores.update(shared_noise(source))
        return scores


def _examples(
    recipe: Recipe, predictor: Predictor, source: Batches
) -> Iterator[Iterable[metrics.Outcome]]:
    """Yield the parts of each image or sample, with the model's output."""
    least = predictor.model.image_encoding.least_noise
    if recipe.task.is_classifier:  # Its samples have one size, and batches are far quicker.
        for batch in HeldOut(source, recipe.data.batch_size):
            rows = zip(batch.x, predictor.forward(batch.x), batch.y, strict=True)
            yield from ([metrics.Outcome(*row)] for row in rows)
    elif isinstance(source, Crops) and source.window_cutter.pairs.is_large:
        whole = WholePairs(source.window_cutter, source.preprocessing)
        for number in range(len(whole.shapes)):
            yield LargeImage(whole, number, predictor).parts(recipe.task, least)
    else:
        for x, y in source.whole_pairs():
            yield [metrics.Outcome(x, damped(x, predictor.image(x), least), y)]
