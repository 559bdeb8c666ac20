"""Layers that move or repeat values."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import nbkit.functional as F
from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.base.arguments import argument
from nbkit.functional.resampling import MODES
from nbkit.functional.tensor import Tensor, node
from nbkit.graph import primitives
from nbkit.graph.node import ShapeError, composite
from nbkit.graph.receptive_field import ReceptiveField
from nbkit.graph.spatial import (
    PerAxis,
    image_sides,
    is_image,
    one_or_each,
    per_axis,
    to_channels_last,
)
from nbkit.nn.module import Module


class PixelShuffle(Module):
    """Turns each `factor`² channels into a square of pixels, as `torch.nn.PixelShuffle`.

    In a volume, `factor`³ channels become a cube of voxels.

    Args:
        factor: How many times larger each side becomes: one number, or one for each side.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.PixelShuffle(2).output_shape((8, 8, 12))
        (16, 16, 3)
    """

    factor: PerAxis = argument(check=one_or_each)

    def forward(self, x: Any) -> Any:
        rank, channels = len(image_sides(self, x.shape[1:])), x.shape[-1]
        factors = per_axis("PixelShuffle: factor", self.factor, rank)
        if channels % math.prod(factors):
            raise ShapeError(
                f"{self!r} needs a multiple of {math.prod(factors)} channels, but gets {channels}. "
                "Change out_channels in the layer before it."
            )
        fields = tuple(ReceptiveField(Fraction(by), 1, Fraction(by > 1)) for by in factors)
        y = primitives.pixel_shuffle(node(x), factors)
        return Tensor(composite("pixel_shuffle", y, node(x), fields=fields))


class Upsample(Module):
    """Enlarges an image or a volume, as `torch.nn.Upsample`.

    Args:
        factor: How many times larger each side becomes: one number, or one for each side.
        mode: "nearest" repeats each pixel, and "bilinear" or "trilinear" interpolates.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Upsample(2).output_shape((8, 8, 3))
        (16, 16, 3)
    """

    factor: PerAxis = argument(check=one_or_each)
    mode: str = argument(
        default="nearest", check=lambda label, value: checks.choice(label, value, MODES)
    )
    _stored_if_given = ("mode",)

    def forward(self, x: Any) -> Any:
        return F.interpolate(x, scale_factor=self.factor, mode=self.mode)


class Flatten(Module):
    """An image as a vector, channel by channel as in PyTorch, so that Dense weights carry over.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Flatten().output_shape((4, 4, 3))
        (48,)
    """

    def forward(self, x: Any) -> Any:
        return _by_channel(x)


def _by_channel(x: Any) -> Any:
    """Return each sample as a vector, one channel after another."""
    n, channels = x.shape[0], x.shape[-1]
    return F.reshape(F.permute(F.reshape(x, n, -1, channels), 0, 2, 1), n, -1)


def _image_shape(label: str, value: Any) -> Shape:
    sides = checks.sequence(label, value, "(8, 8, 16)")
    if not is_image(tuple(sides)):
        raise ValueError(
            f"{label} must be (height, width, channels) or (depth, height, width, channels), "
            f"but got {value!r}."
        )
    return tuple(checks.integer(f"{label}: each side", side, at_least=1) for side in sides)


class Reshape(Module):
    """Rearranges a sample into an image, taking and placing the values in PyTorch's order.

    Args:
        shape: The image's `(height, width, channels)`, or a volume's with the depth first.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Reshape((4, 4, 3)).output_shape((48,))
        (4, 4, 3)
    """

    shape: Shape = argument(check=_image_shape)

    def forward(self, x: Any) -> Any:
        if math.prod(shape := x.shape[1:]) != math.prod(self.shape):
            raise ShapeError(
                f"{self!r} needs {math.prod(self.shape)} values, but gets {math.prod(shape)} "
                f"(shape {shape}). Change the layer before it."
            )
        *sides, channels = self.shape
        planes = F.reshape(_by_channel(x), -1, channels, *sides)
        return F.permute(planes, to_channels_last(len(planes.shape)))
