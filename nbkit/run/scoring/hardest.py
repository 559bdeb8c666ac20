"""Finds the training or held-out images on which a run's model has the highest loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from nbkit.backend import Device
from nbkit.batches import Crops
from nbkit.inference.predictor import new_predictor
from nbkit.nn import Layer
from nbkit.run.engine.overrides import Overrides
from nbkit.run.exclusions import HELD_OUT
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe

Row = TypeVar("Row", bound=tuple[Any, ...])


def _rank(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss


def hardest_first(rows: Iterable[Row]) -> list[Row]:
    """Sort rows that begin with a name and a loss."""
    return sorted(rows, key=lambda row: -_rank(row[1]))


class HardestImages:
    """Measures a copy of a run's present model, with the loss that it trains on."""

    def __init__(
        self, recipe: Recipe, overrides: Overrides, model: Layer, device: Device, held_out: bool
    ) -> None:
        code_check.check(recipe)
        if (data := recipe.validation if held_out else overrides.data(recipe)) is None:
            raise ValueError("This run has no held-out images: give it validation=.")
        self._recipe, self._device, self._prefix = recipe, device, HELD_OUT * held_out
        self._data, self._excluded = data, overrides.all_excluded
        self._names = self._data.trained_names()
        self._weights = tuple(overrides.loss_weights.items())
        with device.active():
            self._predictor = new_predictor(model, device)

    def _scored(self, *arrays: np.ndarray) -> tuple[np.ndarray, float]:
        loss, layout = self._recipe.loss, self._data.layout
        with self._device.active():
            return self._predictor.scored(loss, layout, arrays, self._weights)[:2]

    def losses(
        self, progress: Callable[[int, int], object] = lambda done, total: None
    ) -> list[tuple[str, float]]:
        """Return each image's name and loss, hardest first. `progress` may raise, to give up."""
        losses = []
        for index in range(len(self._names)):
            progress(index, len(self._names))
            name = self._prefix + self._names[index]
            if (
                name not in self._excluded
                and (parts := self._data.fixed_batch_of(index)) is not None
            ):
                losses.append((name, self._scored(*parts)[1]))
        return hardest_first(losses)

    def worst_crop(self, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Return the input, the prediction and the target where an image's loss is highest.

        A slice comes with the crop of a volume around it, and with how deep it lies there: 0 to 1.
        """
        data, index, depth = self._data, self._names.find(name.removeprefix(self._prefix))[0], 0.5
        parts = data.fixed_batch_of(index)
        assert parts is not None
        scored = [self._scored(x[None], y[None]) for x, y in zip(*parts, strict=True)]
        row = max(range(len(scored)), key=lambda row: _rank(scored[row][1]))
        if isinstance(data, Crops) and data.along:
            slab = data.window_cutter.pairs.volumes.slab(index, 0.5, data.size[0])
            depth = (slab.index(index) + 0.5) / len(slab)
            parts = data.fixed_batch_of(index, all_slices=True) or parts
        return parts[0][row], self._recipe.task.predictions(scored[row][0])[0], parts[1][row], depth
