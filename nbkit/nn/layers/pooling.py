"""Layers that shrink an image, a window at a time."""

from __future__ import annotations

from typing import Any

import nbkit.functional as F
from nbkit.base.arguments import argument
from nbkit.nn.module import Module


class MaxPool(Module):
    """Takes each window's largest value, as `torch.nn.MaxPool2d`.

    Args:
        kernel: The window's side.
        stride: The distance between windows. By default, their side.
        padding: Pixels added to each side.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.MaxPool(2).output_shape((9, 8, 3))
        (4, 4, 3)
    """

    kernel: int = argument(at_least=1)
    stride: int | None = argument(default=None, at_least=1)
    padding: int = argument(default=0, at_least=0)

    def forward(self, x: Any) -> Any:
        return F.max_pool2d(x, self.kernel, self.stride, self.padding)


class AvgPool(Module):
    """Takes each window's mean, as `torch.nn.AvgPool2d`.

    Args:
        kernel: The window's side.
        stride: The distance between windows. By default, their side.
        padding: Pixels added to each side.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.AvgPool(2).output_shape((9, 8, 3))
        (4, 4, 3)
    """

    kernel: int = argument(at_least=1)
    stride: int | None = argument(default=None, at_least=1)
    padding: int = argument(default=0, at_least=0)

    def forward(self, x: Any) -> Any:
        return F.avg_pool2d(x, self.kernel, self.stride, self.padding)


class GlobalAvgPool(Module):
    """Takes each channel's mean over the whole image, which makes it a vector.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.GlobalAvgPool().output_shape((9, 8, 3))
        (3,)
    """

    def forward(self, x: Any) -> Any:
        return F.mean(x, range(1, len(x.shape) - 1))
