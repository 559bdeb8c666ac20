"""Scores a model that finds single objects, and tunes its thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from nbkit.backend import Device, Shape
from nbkit.base import random
from nbkit.batches import Batches, Crops
from nbkit.batches.batches import FIXED_SEED
from nbkit.batches.cutting.whole_pairs import WholePairs
from nbkit.batches.held_out import HeldOut
from nbkit.images.objects import tuning
from nbkit.images.objects.matching import Counts, match
from nbkit.images.objects.numbering import UNLABELLED, Box
from nbkit.images.objects.watershed import labels_of
from nbkit.inference.predictor import new_predictor
from nbkit.nn import Layer
from nbkit.nn.encoding import probabilities
from nbkit.run.recipe import Recipe
from nbkit.run.scores import Scores
from nbkit.run.user_metrics import MetricTotals

TUNING_IMAGES = 32
Predict = Callable[[np.ndarray], np.ndarray]
"""Gives a model's own output for a whole image or volume."""


def _whole(data: Batches) -> WholePairs:
    assert isinstance(data, Crops)
    return WholePairs(data.window_cutter, data.preprocessing)


def _examples(
    whole: WholePairs, number: int, box: Box, predict: Predict, own: MetricTotals | None = None
) -> Iterator[tuning.Example]:
    """Yield the predicted maps and the true labels in a box of a whole image or volume.

    Each run of labelled slices is an example, as objects cannot be followed across the others.
    """
    if (pair := whole.part(number, box)) is None or np.isnan(pair[1]).all():
        return
    output, unlabelled = predict(pair[0]), np.isnan(pair[1][..., 0])
    if output.shape[:-1] != unlabelled.shape:
        raise ValueError(
            f"The model's output has shape {output.shape}, but its target {pair[1].shape}."
        )
    if own is not None:
        own.add(output[None], pair[1][None])
    maps, true = probabilities(output, "sigmoid"), whole.labels(number, box, pair[1])
    if true.ndim == 2:
        yield maps, true
        return
    ends = np.flatnonzero(np.diff(~unlabelled.all(axis=(1, 2)), prepend=False, append=False))
    yield from ((maps[start:stop], true[start:stop]) for start, stop in ends.reshape(-1, 2))


def _window(whole: WholePairs, number: int, sides: Shape) -> Box:
    """Return a box around a pixel of an object, or if there is none, around a labelled one."""
    pairs, shape = whole.pairs, whole.shapes[number]
    planes, middle, best = pairs.volumes.planes[number], np.floor_divide(shape, 2), -1
    for position in sorted(range(len(planes)), key=lambda at: abs(2 * at - len(planes))):
        if sides == shape or best == 1:
            break
        if (target := pairs.readable_target(planes[position])) is not None:
            foreground = np.nan_to_num(target[..., 0], nan=-1)
            if (level := foreground.max()) > best:
                pixels = np.flatnonzero(foreground == level)
                share = random.uniform(FIXED_SEED, random.Purpose.WINDOWS, number, 1)[0]
                spot = np.unravel_index(pixels[int(share * len(pixels))], foreground.shape)
                middle, best = np.array([position, *spot])[-len(shape) :], level
    starts = (middle - np.floor_divide(sides, 2)).clip(0, np.subtract(shape, sides)).tolist()
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))


def validation(held_out: HeldOut, predict: Predict) -> Iterator[dict[str, float] | None]:
    """Yield None after each image, and then the tuned thresholds with the scores they give."""
    whole, examples = _whole(held_out.data), list[tuning.Example]()
    for number, sides in held_out.object_windows.items():
        examples += _examples(whole, number, _window(whole, number, sides), predict)
        yield None
    thresholds, counts = tuning.tuned(examples)
    yield counts.scores() | thresholds.as_scores()


def validation_of(model: Layer, held_out: HeldOut, device: Device) -> dict[str, float]:
    """Return what `validation` gives for a copy of a run's model."""
    with device.active():
        return next(filter(None, validation(held_out, new_predictor(model, device).image)))


def tuned_model(recipe: Recipe, weights: Mapping[str, np.ndarray], device: Device) -> Layer:
    """Return a run's model with some weights and, if it finds objects, its thresholds for those.

    Without held-out images they are tuned on some training images.
    """
    if not recipe.task.finds_objects:
        return recipe.model_with(weights)
    source, samples = recipe.validation, recipe.validation_samples
    if source is None:
        source, samples = recipe.data, TUNING_IMAGES
    held_out = HeldOut(source, recipe.data.batch_size, samples)
    return recipe.model_with(weights, validation_of(recipe.model_with(weights), held_out, device))


def evaluate(recipe: Recipe, model: Layer, source: Batches, device: Device) -> Scores:
    """Return the scores of all objects in whole images or volumes, with a model's thresholds."""
    thresholds, own = model.image_encoding.thresholds, recipe.metric_totals()
    counts, labelled, whole = Counts(), 0, _whole(source)
    with device.active():
        predict = new_predictor(model, device).image
        for number in range(len(whole.shapes)):
            for maps, true in _examples(whole, number, (), predict, own):
                counts = counts.plus(match(labels_of(maps, thresholds), true).counts)
                labelled += int(np.count_nonzero(true != UNLABELLED))
    if not labelled:
        raise ValueError("No pixel of these images is labelled, so there is nothing to score.")
    scores = Scores(counts.scores(), true_objects=counts.true, found_objects=counts.found)
    if (share := labelled / np.prod(whole.shapes, axis=1).sum()) < 1:
        scores["labelled"] = float(share)
    scores.update(own.scores())
    return scores
