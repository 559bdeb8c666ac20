"""A model whose predictions are averaged over shifts of its input."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.base import checks
from nbkit.base.arguments import from_config
from nbkit.functional.blur import gaussian_blur
from nbkit.functional.tensor import node
from nbkit.graph import receptive_field
from nbkit.graph.node import ShapeError
from nbkit.graph.spatial import image_sides
from nbkit.nn.layer import Layer
from nbkit.nn.module import Module

DEVIATION, REACH = 8, 20


class CycleSpinning(Module):
    """Trains a model as it is, and predicts the mean over its input's four shifts by one pixel.

    A model that halves the side once then treats even and odd pixels alike, so that it leaves no
    checkerboard, and part of its error averages out. Predicting takes four times as long. A volume
    is shifted along its depth too, which makes that eight, if the model shrinks that axis.

    Args:
        model: A model whose output has its input's sides.
        keep_brightness: Give each prediction its input's local mean, over a Gaussian window with
            a deviation of 8 pixels, within each slice. For denoising images in 0..1.
        name: A label, under which a `MultiOptimizer` finds the model.

    Example:
        >>> halving = nk.Sequential(nk.Conv(12, 3, stride=2), nk.PixelShuffle(2))
        >>> nk.CycleSpinning(halving).output_shape((32, 32, 3))
        (32, 32, 3)
    """

    _held = "model", "keep_brightness"

    def __init__(
        self, model: Layer, *, keep_brightness: bool = False, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.model = from_config(Layer, model, "CycleSpinning: model")
        self.keep_brightness = checks.flag("CycleSpinning: keep_brightness", keep_brightness)

    def forward(self, x: Any) -> Any:
        sides, total = image_sides(self, x.shape[1:]), self.model(x)
        if total.shape[1:-1] != sides:
            raise ShapeError(
                f"CycleSpinning needs a model that keeps the size, but it turns {x.shape[1:]} into "
                f"{total.shape[1:]}."
            )
        if self.training:
            return total
        counts = [2] * len(sides)
        for axis, field in enumerate((receptive_field.between(node(x), node(total)) or ())[:-2]):
            counts[axis] = min(field.multiple, 2)
        _, *shifts = itertools.product(*map(range, counts))
        for shift in shifts:
            shifted = self.model(F.pad(x, np.repeat(shift[::-1], 2).tolist(), "reflect"))
            kept = (slice(by, by + side) for by, side in zip(shift, sides, strict=True))
            total = total + shifted[:, *kept]
        mean = total / (1 + len(shifts))
        # A hot pixel that was removed must not come back as a glow.
        return mean + _local_mean(F.clamp(x - mean, -1, 1)) if self.keep_brightness else mean


def _local_mean(image: Any) -> Any:
    """Return a Gaussian blur, in which what lies outside the image has no weight."""
    reach = [0] * (len(image.shape) - 4) + [REACH] * 2
    blur = functools.partial(gaussian_blur, deviation=DEVIATION, reach=reach, padding=reach)
    return blur(image) / blur(image * 0 + 1)
