"""A model's predictions for a few examples, which the panels show."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbkit.batches import Batches
from nbkit.batches.batches import Examples
from nbkit.inference.predictor import Predictor, Resident
from nbkit.nn.tracing import receptive_field
from nbkit.run.exclusions import without_held_out
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe
from nbkit.run.scoring import metrics
from nbkit.run.scoring.overlap import Overlap
from nbkit.run.task import Task

PREVIEW_SIDE = 128


class Preview(NamedTuple):
    """The model's predictions for a few examples at one step."""

    step: int
    held_out: bool
    names: tuple[str, ...]
    inputs: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray | None
    """None where the truth is not known."""
    task: Task
    seconds: float = 0.0
    """How long predicting held up training."""

    def score(self, index: int) -> float | None:
        """Return an example's PSNR, or its IoU or accuracy in percent, if it has one."""
        if self.targets is None or self.task.metric is None:
            return None
        output, target = self.outputs[index], self.targets[index]
        if self.task.metric == "iou":
            overlap = Overlap.of(output, target, self.task)
            score = 100 * overlap.mean(overlap.iou())
        elif self.task.head:
            score = 100 * metrics.accuracy(output, target, self.task)
        else:
            score = metrics.psnr(output, target)
        return None if np.isnan(target).all() or (self.task.head and np.isnan(score)) else score

    def baseline(self, index: int) -> float | None:
        """Return the PSNR of an example's input, if it can be scored."""
        if self.targets is None:
            return None
        plain = metrics.baseline(self.task, self.inputs[index], self.targets[index])
        return None if plain is None else metrics.psnr(plain, self.targets[index])

    @property
    def unit(self) -> str:
        unit = {"iou": "% IoU", "accuracy": "% right"}.get(self.task.metric or "", " dB")
        if self.task.is_segmentation and self.targets is not None:
            counted = self.task.classes_of(self.outputs, self.targets)[2]
            unit += " (labelled)" * (not counted.all())
        return unit


def check_predicts(recipe: Recipe) -> None:
    if not recipe.predicts:
        raise ValueError(
            "This run has no predictions to show, as its model does not map one array of inputs "
            "to a result. Show pictures with moment.log_image in a callback."
        )


def previews_of(recipe: Recipe, source: Batches, count: int, side: int = PREVIEW_SIDE) -> Examples:
    """Return examples that are larger than the training crops, if the model takes any size.

    A volume or an image of objects that one example covers is given only once.
    """
    check_predicts(recipe)
    fields = receptive_field(recipe.model)
    if fields is None or len(source.x_shape) < 3:
        examples = source.preview_examples(count, None)
    else:
        multiple = math.lcm(*(field.multiple for field in fields[-2:]))
        examples = source.preview_examples(count, side, multiple)
    if not (source.along or recipe.task.finds_objects):
        return examples
    x, y, names = examples
    rows = [i for i in range(len(x)) if not any(np.array_equal(x[i], each) for each in x[:i])]
    return Examples(x[rows], y[rows], tuple(names[row] for row in rows))


class Previewer:
    """Predicts the same few examples again and again, which stay on the device."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._unscored = recipe, frozenset[str]()
        self._previews: dict[int, tuple[Examples, Resident]] = {}

    def start(
        self, predictor: Predictor, step: int, count: int, unscored: frozenset[str]
    ) -> Callable[[], Preview]:
        """Start predicting a few examples. Return a function that waits for the result."""
        if unscored != self._unscored:
            self._unscored, self._previews = unscored, {}
        if count not in self._previews:
            code_check.check_predictions(self._recipe)
            source = without_held_out(self._recipe, unscored).validation or self._recipe.data
            examples = previews_of(self._recipe, source, count)
            self._previews[count] = examples, predictor.resident(examples.x)
        (x, y, names), predict = self._previews[count]
        began = time.monotonic()
        outputs, held_out = predict(), self._recipe.is_held_out
        task, seconds = self._recipe.task, time.monotonic() - began
        truth = y if task.has_truth else None
        return lambda: Preview(
            step, held_out, names, x, task.predictions(outputs()), truth, task, seconds
        )
