"""Scores a model that finds single objects, and tunes its thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from nbkit.backend import Device, Shape
from nbkit.base import random
from nbkit.batches import Batches, Crops
from nbkit.batches.batches import FIXED_SEED
from nbkit.batches.cutting.whole_pairs import Pair, WholePairs
from nbkit.batches.held_out import HeldOut
from nbkit.images.boxes import Box, sides_of, within
from nbkit.images.objects import grid, label_files, tuning
from nbkit.images.objects.matching import Counts, Overlaps
from nbkit.images.objects.numbering import UNLABELLED, Numbering
from nbkit.images.objects.watershed import Thresholds, Watershed, levels_of
from nbkit.inference.predictor import Predictor, new_predictor
from nbkit.nn import Layer
from nbkit.nn.encoding import probabilities
from nbkit.run.recipe import Recipe
from nbkit.run.scores import Scores
from nbkit.run.scoring.large_images import LargeImage
from nbkit.run.user_metrics import MetricTotals

TUNING_IMAGES = 32
_WEIGHTS = {2: 4, 3: 2}
"""Scored blocks are so many times smaller, to leave room for training. In 3-D halos cost more."""
Predict = Callable[[np.ndarray], np.ndarray]
"""Gives a model's own output for a whole image or volume."""


def _whole(data: Batches) -> WholePairs:
    assert isinstance(data, Crops)
    return WholePairs(data.window_cutter, data.preprocessing)


def _outcome(whole: WholePairs, number: int, box: Box, predict: Predict) -> Pair | None:
    """Return the model's own output for a box by itself and its target, unless it is unlabelled."""
    if (pair := whole.part(number, box)) is None or np.isnan(pair[1]).all():
        return None
    if (output := predict(pair[0])).shape[:-1] != pair[1].shape[:-1]:
        raise ValueError(
            f"The model's output has shape {output.shape}, but its target {pair[1].shape}."
        )
    return output, pair[1]


def _examples(
    whole: WholePairs, number: int, box: Box, predict: Predict
) -> Iterator[tuning.Example]:
    """Yield the predicted maps and the true labels in a box of a whole image or volume.

    Each run of labelled slices is an example, as objects cannot be followed across the others.
    """
    if (outcome := _outcome(whole, number, box, predict)) is None:
        return
    maps, true = probabilities(outcome[0], "sigmoid"), whole.labels(number, box, outcome[1])
    if true.ndim == 2:
        yield maps, true
        return
    unlabelled = true == UNLABELLED
    ends = np.flatnonzero(np.diff(~unlabelled.all(axis=(1, 2)), prepend=False, append=False))
    yield from ((maps[start:stop], true[start:stop]) for start, stop in ends.reshape(-1, 2))


def _windows(whole: WholePairs, number: int, sides: Shape) -> Iterator[Box]:
    """Yield a box around a pixel of an object, or if there is none, around a labelled one.

    Large data gets four with half the rows and columns, which show more of it in less memory.
    """
    shape = whole.shapes[number]
    share = random.uniform(FIXED_SEED, random.Purpose.WINDOWS, number, 1)[0]
    spots: Iterable[np.ndarray | None] = [None]
    if sides != shape and whole.pairs.is_large:
        sides = *sides[:-2], *(-(-side // 2) for side in sides[-2:])
        shares = (np.arange(4) + share) / 4
        spots = np.unique(label_files.spots(whole.counted(number), shares), axis=0)
    elif sides != shape:
        spots = [_spot(whole, number, share)]
    for spot in spots:
        middle = np.floor_divide(shape, 2) if spot is None else spot[-len(shape) :]
        starts = (middle - np.floor_divide(sides, 2)).clip(0, np.subtract(shape, sides)).tolist()
        yield tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))


def _spot(whole: WholePairs, number: int, share: float) -> np.ndarray | None:
    """Return the plane, row and column of a pixel for `_windows`, in a plane near the middle."""
    planes, spot, best = whole.pairs.volumes.planes[number], None, -1
    for position in sorted(range(len(planes)), key=lambda at: abs(2 * at - len(planes))):
        if best < 1 and (target := whole.pairs.readable_target(planes[position])) is not None:
            foreground = np.nan_to_num(target[..., 0], nan=-1)
            if (level := foreground.max()) > best:
                pixels = np.flatnonzero(foreground == level)
                place = np.unravel_index(pixels[int(share * len(pixels))], foreground.shape)
                spot, best = np.array([position, *place]), level
    return spot


def validation(held_out: HeldOut, predict: Predict) -> Iterator[dict[str, float] | None]:
    """Yield None after each window, and then the tuned thresholds with the scores they give."""
    whole, examples = _whole(held_out.data), list[tuning.Example]()
    for number, sides in held_out.object_windows.items():
        for window in _windows(whole, number, sides):
            examples += _examples(whole, number, window, predict)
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


def _labelled_planes(whole: WholePairs, number: int) -> np.ndarray:
    """Return whether each plane of an image or a volume has any label."""
    if whole.pairs.is_large:
        return np.array([len(table) > 0 for table in whole.counted(number)])
    targets = map(whole.pairs.readable_target, whole.pairs.volumes.planes[number])
    return np.array([each is not None and not np.isnan(each).all() for each in targets])


def _counts(
    whole: WholePairs, number: int, predictor: Predictor, own: MetricTotals
) -> tuple[Counts, int]:
    """Count the objects of an image or a volume block by block, and its labelled pixels."""
    shape, planes = whole.shapes[number], _labelled_planes(whole, number)
    if not planes.any():
        return Counts(), 0
    large = LargeImage(whole, number, predictor) if len(whole.boxes(number)) > 1 else None
    if at_once := None if large else _outcome(whole, number, (), predictor.image):
        own.add(at_once[0][None], at_once[1][None])
    elif large is None:
        return Counts(), 0
    thresholds = predictor.model.image_encoding.thresholds or Thresholds()
    found, true = Watershed(shape, thresholds), Numbering(partial(whole.values, number), shape)
    # No object is followed across a slice without labels.
    in_run = np.broadcast_to(planes.reshape(-1, *[1] * (len(shape) - 1)), shape)
    overlaps, labelled = list[Overlaps](), 0
    for block in grid.blocks(shape, _WEIGHTS[len(shape)]):
        core = within(block, window := found.window(block))
        if at_once:
            output, target = (side[window] for side in at_once)
        elif large and in_run[window].any():
            output, target = large.outcome(window)
            own.add(output[core][None], target[core][None])
        else:
            output = target = np.full((*sides_of(window), 2), np.nan, np.float32)
        levels = levels_of(probabilities(output.copy(), "sigmoid"), thresholds.foreground)
        basins = found.basins(block, levels * in_run[window][..., None])
        pieces = np.where(np.isnan(target[core][..., 0]), UNLABELLED, true.pieces(block))
        overlaps.append(Overlaps.of(basins, pieces))
        labelled += int(np.count_nonzero(pieces != UNLABELLED))
    basins, pieces, pixels = map(np.concatenate, zip(*overlaps, strict=True))
    matches = Overlaps(found.objects()[basins], true.objects()[pieces], pixels).matches()
    return matches.counts, labelled


def evaluate(recipe: Recipe, model: Layer, source: Batches, device: Device) -> Scores:
    """Return the scores of all objects in whole images or volumes, with a model's thresholds."""
    own, counts, labelled, whole = recipe.metric_totals(), Counts(), 0, _whole(source)
    with device.active():
        predictor = new_predictor(model, device)
        for number in range(len(whole.shapes)):
            more, pixels = _counts(whole, number, predictor, own)
            counts, labelled = counts.plus(more), labelled + pixels
    if not labelled:
        raise ValueError("No pixel of these images is labelled, so there is nothing to score.")
    scores = Scores(counts.scores(), true_objects=counts.true, found_objects=counts.found)
    if (share := labelled / np.prod(whole.shapes, axis=1).sum()) < 1:
        scores["labelled"] = float(share)
    scores.update(own.scores())
    return scores
