"""Measures the live model on fixed, held-out examples."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbkit.data.source import Examples
from nbkit.nn.inference import Predictor, Resident
from nbkit.run import metrics
from nbkit.run.recipe import Recipe

PREVIEW_SIDE = 128


class Preview(NamedTuple):
    """What the model makes of a few examples at one step."""

    step: int
    held_out: bool
    names: tuple[str, ...]
    inputs: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray


class Validator:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._source = recipe.validation or recipe.data
        self._previews: dict[int, tuple[Examples, Resident]] = {}

    @functools.cached_property
    def _examples(self) -> Examples:
        return self._source.examples()

    def measure(self, predictor: Predictor) -> dict[str, float]:
        """The loss over all examples, and the PSNR as a mean over the images they are from."""
        x, y, names = self._examples
        size = self._recipe.data.batch_size
        outputs = np.concatenate(
            [predictor.forward(x[i : i + size]) for i in range(0, len(x), size)]
        )
        measured = {"loss": self._recipe.loss(outputs, y)}
        if y.ndim == 4:
            starts = [i for i, name in enumerate(names) if i and name != names[i - 1]]
            images = zip(np.split(outputs, starts), np.split(y, starts), strict=True)
            measured["psnr"] = float(np.mean([metrics.psnr(*image) for image in images]))
        for name, function in self._recipe.metrics.items():
            values = [
                metrics.measure(name, function, *pair) for pair in zip(outputs, y, strict=True)
            ]
            measured[name] = float(np.mean(values))
        return measured

    def preview(self, predictor: Predictor, step: int, count: int) -> Callable[[], Preview]:
        """Starts the work. The function that it gives waits for the pictures."""
        if count not in self._previews:
            footprint = self._recipe.model.footprint()
            any_size = footprint is not None and len(self._source.x_shape) == 3
            multiple = footprint.multiple if footprint else 1
            examples = self._source.previews(count, PREVIEW_SIDE if any_size else None, multiple)
            self._previews[count] = examples, predictor.resident(examples.x)
        (x, y, names), start = self._previews[count]
        outputs, held_out = start(), self._recipe.validation is not None
        return lambda: Preview(step, held_out, names, x, outputs(), y)
