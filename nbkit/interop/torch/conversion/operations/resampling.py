"""ATen's pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.functional import resampling
from nbkit.functional.shapes import pad_ends
from nbkit.interop.torch.conversion.operations.table import (
    OPERATIONS,
    channels_first,
    channels_last,
    for_each_rank,
    full,
    operation,
    require,
)
from nbkit.nn.layers.rearrange import PixelShuffle


def _windows(x: Any, given: dict[str, Any]) -> tuple[Any, Any, Any, list[int]]:
    """Return a pooling's kernel, stride and padding, and what `ceil_mode` adds to each side."""
    names = "kernel_size", "stride" if given["stride"] else "kernel_size", "padding"
    rank = len(x.shape) - 2
    require(all(len(given[name]) in (1, rank) for name in names), "an input that is no batch")
    kernel, stride, padding = ((given[name] * rank)[:rank] for name in names)
    extra = []
    for side, size, step, border in zip(x.shape[2:], kernel, stride, padding, strict=True):
        more = -(side + 2 * border - size) % step
        extra.append(more * (given["ceil_mode"] and more + border < size))
    return kernel, stride, padding, extra


def max_pool(x: Any, **given: Any) -> Any:
    require(set(given["dilation"]) == {1}, "a dilation")
    kernel, stride, padding, extra = _windows(x, given)
    padded = pad_ends(channels_last(x), extra, value=-math.inf)
    return channels_first(resampling.max_pool(padded, kernel, stride, padding))


def avg_pool(x: Any, **given: Any) -> Any:
    require(given["divisor_override"] is None, "a divisor_override")
    kernel, stride, border, extra = _windows(x, given)
    x = channels_last(x)
    result = resampling.avg_pool(pad_ends(x, extra), kernel, stride, border)
    if not any(extra) and (given["count_include_pad"] or not any(border)):
        return channels_first(result)
    inside, around = full(None, [1, *x.shape[1:-1], 1], 1), np.repeat(border[::-1], 2).tolist()
    counted = F.pad(inside, around, value=given["count_include_pad"] * 1.0)
    return channels_first(result / resampling.avg_pool(pad_ends(counted, extra), kernel, stride))


def adaptive_avg_pool(x: Any, output_size: list[int], **_: Any) -> Any:
    axes = list(range(2, len(x.shape)))
    if set(output_size) == {1}:
        return OPERATIONS["mean"](x, axes, True)
    for new in output_size[::-1]:  # A matrix averages along the last axis, which then goes first.
        old, places, cells = x.shape[-1], np.arange(x.shape[-1]), np.arange(new)[:, None]
        inside = (places >= cells * old // new) & (places < -(-(cells + 1) * old // new))
        x = F.linear(x, inside / inside.sum(1, keepdims=True)).permute(0, 1, -1, *axes[:-1])
    return x


def adaptive_max_pool(x: Any, output_size: list[int], **_: Any) -> Any:
    require(set(output_size) == {1}, "an output of more than one pixel")
    return [OPERATIONS["amax"](x, list(range(2, len(x.shape))), True), None]


def _resized(mode: str) -> Callable[..., Any]:
    def resized(x: Any, output_size: Any, scale_factors: Any = None, **given: Any) -> Any:
        settings = output_size, scale_factors, mode, given.get("align_corners")
        return channels_first(F.interpolate(channels_last(x), *settings))

    return resized


OPERATIONS.update(
    for_each_rank(
        max_pool=max_pool,
        avg_pool=avg_pool,
        adaptive_avg_pool=adaptive_avg_pool,
        adaptive_max_pool=adaptive_max_pool,
        upsample_nearest=_resized("nearest"),
    ),
    upsample_bilinear2d=_resized("bilinear"),
    upsample_trilinear3d=_resized("trilinear"),
)


@operation
def pixel_shuffle(x: Any, upscale_factor: int, **_: Any) -> Any:
    return channels_first(PixelShuffle(upscale_factor).forward(channels_last(x)))
