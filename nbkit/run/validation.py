"""Measures the live model on fixed, held-out examples."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbkit.data.source import Batches, Examples
from nbkit.nn.encoding import probabilities
from nbkit.nn.inference import Predictor, Resident
from nbkit.run import metrics
from nbkit.run.recipe import Recipe

PREVIEW_SIDE = 128


class Preview(NamedTuple):
    """What the model makes of a few examples at one step. With a `head`, it gives probabilities."""

    step: int
    held_out: bool
    names: tuple[str, ...]
    inputs: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray
    head: str | None = None

    def pictures(self) -> tuple[np.ndarray, np.ndarray]:
        """Outputs and targets as values in 0..1 of one shape: for classes, shades of grey."""
        if self.head == "softmax":
            found, true = metrics.classes(self.outputs, self.targets, self.head)
            return found / (self.outputs.shape[-1] - 1), true / (self.outputs.shape[-1] - 1)
        return (
            self.outputs,
            self.targets if self.targets.shape == self.outputs.shape else self.outputs,
        )

    def score(self, index: int) -> float:
        """PSNR, or for classes the percentage that is right."""
        if self.head:
            return 100 * metrics.accuracy(self.outputs[index], self.targets[index], self.head)
        return metrics.psnr(*(side[index] for side in self.pictures()))

    @property
    def unit(self) -> str:
        return "% right" if self.head else " dB"


def previews_of(recipe: Recipe, source: Batches, count: int) -> Examples:
    """Windows larger than the training crops, if the model takes any size."""
    footprint = recipe.model._footprint()
    if footprint is None or len(source.x_shape) != 3:
        return source._previews(count, None)
    return source._previews(count, PREVIEW_SIDE, footprint.multiple)


class Validator:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._source = recipe.validation or recipe.data
        self._previews: dict[int, tuple[Examples, Resident]] = {}

    @functools.cached_property
    def _examples(self) -> Examples:
        examples = self._source._examples()
        self._recipe.target_check()(examples.y)
        return examples

    def _psnr(self, outputs: np.ndarray) -> float:
        _, y, names = self._examples
        starts = [i for i, name in enumerate(names) if i and name != names[i - 1]]
        images = zip(np.split(outputs, starts), np.split(y, starts), strict=True)
        return float(np.mean([metrics.psnr(*image) for image in images]))

    @functools.cached_property
    def _baseline(self) -> float | None:
        x, y, _ = self._examples
        results = [metrics.baseline(*pair) for pair in zip(x, y, strict=True)]
        if all(result is None for result in results):
            return None
        return self._psnr(
            np.stack([t if r is None else r for r, t in zip(results, y, strict=True)])
        )

    def measure(self, predictor: Predictor) -> dict[str, float]:
        """The loss over all examples, and the PSNR as a mean over the images they are from."""
        x, y, _ = self._examples
        size = self._recipe.data.batch_size
        outputs = np.concatenate(
            [predictor.forward(x[i : i + size]) for i in range(0, len(x), size)]
        )
        measured = {"loss": self._recipe.loss(outputs, y)}
        if head := self._recipe.loss._head():
            measured["accuracy"] = metrics.accuracy(probabilities(outputs, head), y, head)
        elif y.ndim == 4 and outputs.shape == y.shape:
            measured["psnr"] = self._psnr(outputs)
            if self._baseline is not None:
                measured["baseline_psnr"] = self._baseline
        for name, function in self._recipe.metrics.items():
            values = [
                metrics.measure(name, function, *pair) for pair in zip(outputs, y, strict=True)
            ]
            measured[name] = float(np.mean(values))
        return measured

    def preview(self, predictor: Predictor, step: int, count: int) -> Callable[[], Preview]:
        """Starts the work. The function that it gives waits for the pictures."""
        if count not in self._previews:
            examples = previews_of(self._recipe, self._source, count)
            self._previews[count] = examples, predictor.resident(examples.x)
        (x, y, names), start = self._previews[count]
        outputs, held_out = start(), self._recipe.validation is not None
        head = self._recipe.loss._head()
        return lambda: Preview(step, held_out, names, x, probabilities(outputs(), head), y, head)
