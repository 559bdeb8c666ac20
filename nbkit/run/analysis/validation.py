"""Measures the live model on fixed, held-out examples."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbkit.backend import Device
from nbkit.base.threads import cached_property
from nbkit.data import neighbors
from nbkit.data.access import DataView
from nbkit.data.source import Examples
from nbkit.nn import Layer
from nbkit.nn.access import receptive_field
from nbkit.nn.inference.predictor import Predictor, Resident
from nbkit.run.analysis import metrics
from nbkit.run.analysis.overlap import Overlap
from nbkit.run.recipe import Recipe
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
        return {"iou": "% IoU", "accuracy": "% right"}.get(self.task.metric or "", " dB")


def previews_of(recipe: Recipe, source: DataView, count: int, side: int = PREVIEW_SIDE) -> Examples:
    """Return examples that are larger than the training crops, if the model takes any size."""
    field = receptive_field(recipe.model)
    if field is None or len(source.x_shape) != 3:
        return source.previews(count, None)
    return source.previews(count, side, field.multiple)


class Validator:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._source = recipe.validation or recipe.data
        self._previews: dict[int, tuple[Examples, Resident]] = {}

    @cached_property
    def _examples(self) -> Examples:
        examples = self._source.examples()
        self._recipe.check_targets(examples.y)
        return examples

    def _psnr(self, outputs: np.ndarray) -> float:
        _, y, names = self._examples
        starts = [i for i, name in enumerate(names) if i and name != names[i - 1]]
        targets = np.split(y, starts)
        return metrics.mean(map(metrics.psnr, np.split(outputs, starts), targets), targets)

    @cached_property
    def _baseline(self) -> float | None:
        x, y, _ = self._examples
        results = [metrics.baseline(self._recipe.task, *pair) for pair in zip(x, y, strict=True)]
        if all(result is None for result in results):
            return None
        return self._psnr(
            np.stack([t if r is None else r for r, t in zip(results, y, strict=True)])
        )

    def measure(self, predictor: Predictor) -> dict[str, float]:
        """Return the loss over all examples, and the PSNR as a mean over their images."""
        x, y, _ = self._examples
        size, task = self._recipe.data.batch_size, self._recipe.task
        batches = [slice(start, start + size) for start in range(0, len(x), size)]
        scored = [predictor.scored(self._recipe.loss, x[rows], y[rows]) for rows in batches]
        counts = [np.count_nonzero(~np.isnan(y[rows])) / y[0].size for rows in batches]
        total = sum(count * loss for count, (_, loss) in zip(counts, scored, strict=True))
        measured = {"loss": total / sum(counts) if any(counts) else math.nan}
        outputs = task.predictions(np.concatenate([output for output, _ in scored]))
        if task.head:
            measured["accuracy"] = metrics.accuracy(outputs, y, task)
        if task.is_segmentation:
            scores = Overlap.of(outputs, y, task).scores(task)
            measured |= {name: scores[name] for name in ("iou", "baseline_iou")}
        elif not task.has_truth:
            measured["relative_error"] = metrics.relative_error(x, outputs, y)
        elif "psnr" in task.validation_metrics:
            measured["psnr"] = self._psnr(outputs)
            if self._baseline is not None:
                measured["baseline_psnr"] = self._baseline
        for name, function in self._recipe.metrics.items():
            pairs = [pair for pair in zip(outputs, y, strict=True) if not np.isnan(pair[1]).all()]
            values = [metrics.measure(name, function, *pair) for pair in pairs]
            measured[name] = float(np.mean(values or math.nan))
        return measured

    def preview(self, predictor: Predictor, step: int, count: int) -> Callable[[], Preview]:
        """Start predicting a few examples. Return a function that waits for the result."""
        if count not in self._previews:
            examples = previews_of(self._recipe, self._source, count)
            self._previews[count] = examples, predictor.resident(examples.x)
        (x, y, names), start = self._previews[count]
        began = time.monotonic()
        outputs, held_out = start(), self._recipe.validation is not None
        task, seconds = self._recipe.task, time.monotonic() - began
        truth = y if task.has_truth else None
        return lambda: Preview(
            step, held_out, names, x, task.predictions(outputs()), truth, task, seconds
        )


def evaluate(recipe: Recipe, model: Layer, source: DataView, device: Device) -> dict[str, float]:
    """Return a model's mean scores on the whole images of `source`."""
    with device.active():
        predictor, task = Predictor.for_copy(model, device), recipe.task
        triples = ((x, task.predictions(predictor.image(x)), y) for x, y in source.whole())
        scores = metrics.score(triples, task, recipe.metrics)
        if not task.has_truth:
            every = np.s_[:: neighbors.STRIDE, :: neighbors.STRIDE]
            pairs = ((np.ascontiguousarray(x[every]), y[every]) for x, y in source.whole())
            errors = [metrics.relative_error(x, predictor.image(x), y) for x, y in pairs]
            scores["relative_error"] = float(np.nanmean(errors))
        return scores
