"""A model whose predictions are averaged over shifts of its input."""

from __future__ import annotations

import itertools
from typing import Any

import nbkit.functional as F
from nbkit.base.arguments import from_config
from nbkit.graph.node import ShapeError
from nbkit.nn.layer import Layer, image_shape
from nbkit.nn.module import Module


class CycleSpinning(Module):
    """Trains a model as it is, and predicts the mean over its input's four shifts by one pixel.

    A model that halves the side once then treats even and odd pixels alike, so that it leaves no
    checkerboard, and part of its error averages out. Predicting takes four times as long.

    Args:
        model: A model whose output has its input's height and width.
        name: A label, under which a `MultiOptimizer` finds the model.

    Example:
        >>> halving = nk.Sequential(nk.Conv(12, 3, stride=2), nk.PixelShuffle(2))
        >>> nk.CycleSpinning(halving).output_shape((32, 32, 3))
        (32, 32, 3)
    """

    def __init__(self, model: Layer, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.model = from_config(Layer, model, "CycleSpinning: model")

    def _attributes(self) -> dict[str, Any]:
        return super()._attributes() | {"model": self.model}

    def forward(self, x: Any) -> Any:
        (height, width, _), total = image_shape(self, x.shape[1:]), self.model(x)
        if total.shape[1:-1] != (height, width):
            raise ShapeError(
                f"CycleSpinning needs a model that keeps the size, but it turns {x.shape[1:]} into "
                f"{total.shape[1:]}."
            )
        if self.training:
            return total
        for down, across in list(itertools.product(range(2), repeat=2))[1:]:
            shifted = self.model(F.pad(x, (across, across, down, down), "reflect"))
            total = total + shifted[:, down : down + height, across : across + width]
        return total / 4
