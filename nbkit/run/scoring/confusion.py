"""Which classes a classifier takes for which, and the samples on which it is most wrong."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

from nbkit.backend import Device
from nbkit.batches.held_out import HeldOut
from nbkit.inference.predictor import new_predictor
from nbkit.nn import Layer
from nbkit.plots.confusion import Confusion, Mistake
from nbkit.plots.rendering.pictures import Display
from nbkit.run.recipe import Recipe

TRAINING_SAMPLES = 500
"""A run without validation is judged on a random subset of so many."""
MOST_MISTAKES = 48


def measure(
    recipe: Recipe,
    model: Layer,
    device: Device,
    step: int,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Confusion:
    """Classify the samples that validation scores. `progress` may raise, to give up."""
    task, source = recipe.task, recipe.validation or recipe.data
    samples = recipe.validation_samples if recipe.validation else TRAINING_SAMPLES
    held_out, names = HeldOut(source, recipe.data.batch_size, samples), source.trained_names()
    pairs, worst = [np.empty((0, 2), int)], list[tuple[float, int, int, int, float, Any]]()
    layout = recipe.data.layout
    images = (
        n for n, field in enumerate(layout.fields) if field.has_rows and len(field.shape) in (3, 4)
    )
    drawn = next(images, None)
    with device.active():
        predictor = new_predictor(model, device)
        for number, batch in enumerate(held_out):
            progress(number, held_out.batch_count)
            output = predictor.scored(recipe.loss, layout, batch.arrays).output
            shares = task.predictions(output)
            found, true, counted = (side[:, 0] for side in task.classes_of(shares, batch.y))
            found, true = found.astype(int), np.where(counted, true, 0).astype(int)
            shares = np.hstack([1 - shares, shares]) if task.channels == 1 else shares
            pairs.append(np.stack([true, found], axis=1)[counted])
            for row in np.flatnonzero(counted & (found != true)).tolist():
                own, taken = np.nan_to_num(shares[row, [true[row], found[row]]]).tolist()
                x = None if drawn is None else batch.arrays[drawn][row].copy()
                worst.append((own, int(batch.sources[row]), true[row], found[row], taken, x))
            worst = heapq.nsmallest(MOST_MISTAKES, worst, key=lambda each: each[:2])
    display = Display.of(recipe.data) if recipe.predicts else Display()
    mistakes = tuple(
        Mistake(names[index], int(true), int(found), taken, x)
        for _, index, true, found, taken, x in worst
    )
    classes = task.class_names or tuple(map(str, range(max(task.channels, 2))))
    what = "held out" if recipe.is_held_out else "trained on"
    what += ", a subset" * (held_out.share < 1)
    what += f", {len(recipe.unscored):,} excluded" * bool(recipe.unscored)
    return Confusion(step, what, classes, np.concatenate(pairs), mistakes, display)
