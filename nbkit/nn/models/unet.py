"""The U-Net of Ronneberger, Fischer and Brox, with padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.base import checks
from nbkit.functional.resampling import max_pool
from nbkit.functional.shapes import pad_ends
from nbkit.graph.spatial import PerAxis, image_sides, per_axis
from nbkit.nn.layer import Layer
from nbkit.nn.layers.activations import ReLU
from nbkit.nn.layers.containers import Sequential
from nbkit.nn.layers.convolution import Conv, ConvTranspose
from nbkit.nn.layers.normalization import BatchNorm
from nbkit.nn.models.levels import per_level
from nbkit.nn.module import Module


def _block(width: int, kernel: PerAxis, batch_norm: bool) -> Sequential:
    layers: list[Layer] = []
    for _ in range(2):
        layers += [Conv(width, kernel, bias=not batch_norm), *[BatchNorm()] * batch_norm, ReLU()]
    return Sequential(*layers)


class UNet(Module):
    """A U-Net: two 3×3 convolutions at each size, max pooling down, and skips to the way up.

    It takes images or volumes of any size: their last pixels are repeated up to a multiple of the
    halvings, and the output is trimmed again. Its parts are `down`, `enlarge`, `up` and `head`.

    Args:
        widths: The number of channels at each size, from the largest.
        out_channels: The output's channels.
        batch_norm: Put a `BatchNorm` before each activation.
        strides: For each step down, by how much the sides shrink: one number, or one for each
            axis. By default, 2. With `(1, 2, 2)`, a volume keeps all its slices.
        kernels: For each of `widths`, the convolutions' odd sides, likewise. By default, 3.
        name: A label, under which a `MultiOptimizer` finds the model.

    Example:
        >>> nk.UNet([16, 32, 64], 2).output_shape((50, 67, 3))
        (50, 67, 2)
        >>> coarse_z = nk.UNet([16, 32, 64], 2, strides=[(1, 2, 2), 2], kernels=[(1, 3, 3), 3, 3])
        >>> coarse_z.output_shape((9, 50, 67, 1))
        (9, 50, 67, 2)
    """

    _held = "down", "enlarge", "up", "head"

    def __init__(
        self,
        widths: Sequence[int],
        out_channels: int,
        *,
        batch_norm: bool = False,
        strides: Sequence[PerAxis] | None = None,
        kernels: Sequence[PerAxis] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        given = checks.sequence("UNet: widths", widths, "[16, 32, 64]")
        widths = [checks.integer("UNet: each of widths", width, at_least=1) for width in given]
        if not widths:
            raise ValueError("UNet: widths needs at least one entry, as in [16, 32, 64].")
        checks.flag("UNet: batch_norm", batch_norm)
        strides = per_level("UNet: strides", strides, len(widths) - 1, "step down", 2)
        kernels = per_level("UNet: kernels", kernels, len(widths), "of widths", 3)
        if any(np.prod(kernel) % 2 == 0 for kernel in kernels):
            raise ValueError(f"UNet: kernels must be odd, but got {kernels}.")
        levels = list(zip(widths, kernels, strict=True))
        self.down = [_block(*level, batch_norm) for level in levels]
        self.enlarge = [
            ConvTranspose(width, stride, stride=stride)
            for width, stride in zip(widths[-2::-1], strides[::-1], strict=True)
        ]
        self.up = [_block(*level, batch_norm) for level in levels[-2::-1]]
        self.head = Conv(checks.integer("UNet: out_channels", out_channels, at_least=1), 1)

    def forward(self, x: Any) -> Any:
        sides, skips = image_sides(self, x.shape[1:]), []
        strides = [per_axis("UNet: strides", up.stride, len(sides)) for up in self.enlarge[::-1]]
        extra = [-side % math.prod(each) for side, *each in zip(sides, *strides, strict=True)]
        x = pad_ends(x, extra, "replicate")
        for block, stride in zip(self.down[:-1], strides, strict=True):
            skips.append(block(x))
            x = max_pool(skips[-1], stride)
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(F.cat([enlarge(x), skips.pop()]))
        return self.head(x)[:, *map(slice, sides)]
