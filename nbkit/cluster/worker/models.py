"""A model that stays on a worker's device, with its plans, from one call to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Device, Shape
from nbkit.inference.predict import forward_of
from nbkit.inference.predictor import Predictor, new_predictor
from nbkit.inference.tiles.tiled_model import Outline
from nbkit.inference.write import identify
from nbkit.nn import Layer


class Behaviour(NamedTuple):
    """What decides the bits that a worker's copy of a model gives."""

    arithmetic: str
    tile_bytes: int
    probe: list[float]


class ResidentModel:
    def __init__(self, model: Layer, device: Device) -> None:
        self._model, self._device = model, device
        self._using = threading.Lock()
        with device.active():
            self._predictor = new_predictor(model, device)

    def forward(self, batch: object) -> np.ndarray:
        with self._using, self._device.active():
            return self._predictor.samples(batch)

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        with self._using, self._device.active():
            return forward_of(self._predictor)(pixels)

    def outline(self, shape: Shape) -> Outline:
        with self._using, self._device.active():
            return self._predictor.outline(shape)

    def apply(self, function: Callable[[Predictor, Any], Any], argument: Any) -> Any:
        with self._using, self._device.active():
            return function(self._predictor, argument)

    def behaviour(self) -> Behaviour:
        with self._using, self._device.active():
            _, probe = identify(self._model)
            return Behaviour(self._device.arithmetic, self._predictor.tile_bytes, probe)
