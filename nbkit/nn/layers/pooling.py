"""Layers that shrink an image or a volume, a window at a time."""

from __future__ import annotations

from typing import Any

import nbkit.functional as F
from nbkit.base.arguments import argument
from nbkit.functional.resampling import avg_pool, max_pool
from nbkit.graph.spatial import PerAxis, image_sides, one_or_each
from nbkit.nn.layers.convolution import padding_pixels
from nbkit.nn.module import Module


class MaxPool(Module):
    """Takes each window's largest value, as `torch.nn.MaxPool2d` or `MaxPool3d`.

    Args:
        kernel: The window's side. Like the next two, one number or one for each spatial axis.
        stride: The distance between windows. By default, their side.
        padding: Pixels added to each side.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.MaxPool(2).output_shape((9, 8, 3))
        (4, 4, 3)
    """

    kernel: PerAxis = argument(check=one_or_each)
    stride: PerAxis | None = argument(default=None, check=one_or_each)
    padding: PerAxis = argument(default=0, check=padding_pixels)

    def forward(self, x: Any) -> Any:
        image_sides(self, x.shape[1:])
        return max_pool(x, self.kernel, self.stride, self.padding)


class AvgPool(Module):
    """Takes each window's mean, as `torch.nn.AvgPool2d` or `AvgPool3d`.

    Args:
        kernel: The window's side. Like the next two, one number or one for each spatial axis.
        stride: The distance between windows. By default, their side.
        padding: Pixels added to each side.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.AvgPool(2).output_shape((9, 8, 3))
        (4, 4, 3)
    """

    kernel: PerAxis = argument(check=one_or_each)
    stride: PerAxis | None = argument(default=None, check=one_or_each)
    padding: PerAxis = argument(default=0, check=padding_pixels)

    def forward(self, x: Any) -> Any:
        image_sides(self, x.shape[1:])
        return avg_pool(x, self.kernel, self.stride, self.padding)


class GlobalAvgPool(Module):
    """Takes each channel's mean over the whole image or volume, which makes it a vector.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.GlobalAvgPool().output_shape((9, 8, 3))
        (3,)
    """

    def forward(self, x: Any) -> Any:
        return F.mean(x, range(1, len(x.shape) - 1))
