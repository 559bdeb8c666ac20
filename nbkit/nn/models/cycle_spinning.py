"""A model whose predictions are averaged over shifts of its input."""

from __future__ import annotations

import functools
import itertools
import math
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

WIDE = 8
"""The deviation, in pixels, of the window that stands for a pixel's surroundings."""


class CycleSpinning(Module):
    """Trains a model as it is, and predicts the mean over its input's four shifts by one pixel.

    A model that halves the side once then treats even and odd pixels alike, so that it leaves no
    checkerboard, and part of its error averages out. Predicting takes four times as long. A volume
    is shifted along its depth too, which makes that eight, if the model shrinks that axis.

    Args:
        model: A model whose output has its input's sides.
        keep_brightness: Give each prediction its input's local mean, over a Gaussian window with
            a deviation of 8 pixels, within each slice. For denoising images in 0..1.
        keep_spots: Give faint, isolated spots of a few pixels most of the light back that the model
            took for noise. Likewise for denoising.
        name: A label, under which a `MultiOptimizer` finds the model.

    Example:
        >>> halving = nk.Sequential(nk.Conv(12, 3, stride=2), nk.PixelShuffle(2))
        >>> nk.CycleSpinning(halving).output_shape((32, 32, 3))
        (32, 32, 3)
    """

    _held = "model", "keep_brightness", "keep_spots"

    def __init__(
        self,
        model: Layer,
        *,
        keep_brightness: bool = False,
        keep_spots: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.model = from_config(Layer, model, "CycleSpinning: model")
        self.keep_brightness = checks.flag("CycleSpinning: keep_brightness", keep_brightness)
        self.keep_spots = checks.flag("CycleSpinning: keep_spots", keep_spots)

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
        if self.keep_brightness or self.keep_spots:
            removed = F.clamp(x - mean, -1, 1)  # A hot pixel must not come back as a glow.
            lost = _blur(removed, WIDE) if self.keep_brightness else 0
            return mean + lost + (_lost_from_spots(mean, removed - lost) if self.keep_spots else 0)
        return mean


def _lost_from_spots(result: Any, removed: Any) -> Any:
    """Return the light that was removed around the result's faint, isolated peaks.

    Least squares shrinks whatever might be noise. Where the model has left a peak all the same, the
    mean of what it removed there is that spot's. Strong peaks and textures have lost little, and
    would only get noise back.
    """
    near = _blur(removed, 2)
    peaks = F.relu(_blur(result, 1) - _blur(result, 3)) ** 2
    peak, noise = _blur(peaks, 1.5), _blur(near**2, WIDE) + 1e-12
    contrast = ((peak / (noise / 2 + 6 * _blur(peaks, WIDE))) ** 2) ** 2
    # The blur and the gate each lose part of a spot, which the factor makes up for.
    return 2.5 * near * contrast / (1 + contrast) / (1 + peak / (20 * noise))


def _blur(image: Any, deviation: float) -> Any:
    """Return a Gaussian blur of each slice, in which what lies outside the image has no weight."""
    reach = [0] * (len(image.shape) - 4) + [math.ceil(2.5 * deviation)] * 2
    blur = functools.partial(gaussian_blur, deviation=deviation, reach=reach, padding=reach)
    return blur(image) / blur(image * 0 + 1)
