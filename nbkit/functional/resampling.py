"""Functions that make images smaller or larger."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.functional.products import images, slid, windows_of
from nbkit.functional.tensor import node, traced
from nbkit.graph import primitives
from nbkit.graph.node import Node, ShapeError, composite, constant
from nbkit.graph.receptive_field import ReceptiveField
from nbkit.graph.spatial import PerAxis, Windows, for_each_axis, is_image, per_axis

MODES = "nearest", "bilinear", "trilinear"


def _pooling(
    name: str, x: Node, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis
) -> tuple[Shape, Shape, Windows]:
    kernel = per_axis(f"{name}: kernel_size", kernel_size, len(x.shape) - 2)
    windows = windows_of(name, len(kernel), kernel if stride is None else stride, padding)
    if any(2 * window.padding > side for side, window in zip(kernel, windows, strict=True)):
        raise ValueError(f"{name}: padding={padding} must be at most half of kernel_size.")
    return slid(name, x, kernel, windows, x.shape[-1]), kernel, windows


@traced
def max_pool(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    rank: int | None = None,
) -> Any:
    """Return `max_pool2d` or `max_pool3d`: the one for `rank` axes, by default those of `x`."""
    x, name = images("max_pool", x, rank)
    return primitives.max_pool(x, *_pooling(name, x, kernel_size, stride, padding))


@traced
def avg_pool(
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    rank: int | None = None,
) -> Any:
    """Return `avg_pool2d` or `avg_pool3d`: the one for `rank` axes, by default those of `x`."""
    x, name = images("avg_pool", x, rank)
    shape, kernel, windows = _pooling(name, x, kernel_size, stride, padding)
    weight = constant(np.full((*kernel, 1, x.shape[-1]), 1 / math.prod(kernel)))
    return primitives.convolve(x, weight, None, shape, windows)


def max_pool2d(
    x: Any, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
) -> Any:
    """Return the largest value in each window of images, channel by channel.

    Args:
        x: Images.
        kernel_size: The window's side, or a pair for down and across.
        stride: The distance between windows. By default, their size.
        padding: Pixels added to each side, which are never the largest.

    Example:
        >>> F.max_pool2d(np.ones((1, 9, 8, 3)), 2).shape
        (1, 4, 4, 3)
    """
    return max_pool(x, kernel_size, stride, padding, 2)


def max_pool3d(
    x: Any, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
) -> Any:
    """Return the largest value in each window of volumes, channel by channel.

    Args:
        x: Volumes.
        kernel_size: The window's side, or its `(depth, height, width)`.
        stride, padding: As for `max_pool2d`.

    Example:
        >>> F.max_pool3d(np.ones((1, 5, 9, 8, 3)), (1, 2, 2)).shape
        (1, 5, 4, 4, 3)
    """
    return max_pool(x, kernel_size, stride, padding, 3)


def avg_pool2d(
    x: Any, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
) -> Any:
    """Return the mean of each window of images, channel by channel.

    Args:
        x: Images.
        kernel_size: The window's side, or a pair for down and across.
        stride: The distance between windows. By default, their size.
        padding: Zeros added to each side, which count in the mean.

    Example:
        >>> F.avg_pool2d(np.ones((1, 9, 8, 3)), 2).shape
        (1, 4, 4, 3)
    """
    return avg_pool(x, kernel_size, stride, padding, 2)


def avg_pool3d(
    x: Any, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
) -> Any:
    """Return the mean of each window of volumes, channel by channel.

    Args:
        x: Volumes.
        kernel_size: The window's side, or its `(depth, height, width)`.
        stride, padding: As for `avg_pool2d`.

    Example:
        >>> F.avg_pool3d(np.ones((1, 5, 9, 8, 3)), (1, 2, 2)).shape
        (1, 5, 4, 4, 3)
    """
    return avg_pool(x, kernel_size, stride, padding, 3)


@traced
def interpolate(
    x: Any,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Any:
    """Return images or volumes at another size.

    Args:
        x: Images or volumes.
        size: The new sides, or one number for all.
        scale_factor: What to multiply the sides by, in place of `size`: one number, or one for
            each side.
        mode: "nearest", or else "bilinear" or "trilinear", which both interpolate along every side.
        align_corners: When interpolating, keep the centres of the corner pixels in place, and not
            the images' edges.

    Example:
        >>> F.interpolate(np.ones((1, 4, 5, 3)), scale_factor=2, mode="bilinear").shape
        (1, 8, 10, 3)
    """
    x, mode = node(x), checks.choice("interpolate: mode", mode, MODES)
    if not is_image(x.shape[1:]):
        raise ShapeError(
            "interpolate takes images of (batch, height, width, channels) or volumes of (batch, "
            f"depth, height, width, channels), not {x.shape}."
        )
    if (size is None) == (scale_factor is None):
        raise TypeError("interpolate needs either size= or scale_factor=.")
    if align_corners and mode == "nearest":
        raise ValueError("interpolate: align_corners is only for mode='bilinear' or 'trilinear'.")
    olds, factors, corners = x.shape[1:-1], None, bool(align_corners)
    if scale_factor is None:
        sides = per_axis("interpolate: size", size, len(olds))
        scales = list(map(Fraction, sides, olds))
    else:
        label = "interpolate: scale_factor"
        given = for_each_axis(label, scale_factor, len(olds))
        factors = [checks.number(label, factor, above=0) for factor in given]
        sides = tuple(int(side * factor) for side, factor in zip(olds, factors, strict=True))
        scales = [Fraction(factor).limit_denominator(10_000) for factor in factors]
        if min(sides) < 1:
            raise ShapeError(f"scale_factor={scale_factor} leaves nothing of the shape {x.shape}.")
    result, mode = x, "nearest" if mode == "nearest" else "linear"
    if mode == "nearest" and all(scale.denominator == 1 for scale in scales):
        result = primitives.repeat_pixels(x, [scale.numerator for scale in scales])
    else:
        for i in reversed(range(len(sides))):
            if scales[i] != 1 or sides[i] != olds[i]:
                taps = _taps(olds[i], sides[i], scales[i], mode, corners)
                result = primitives.gather(result, 1 + i, *map(constant, taps))
    is_regular = not corners and all(1 in scale.as_integer_ratio() for scale in scales)
    fields = tuple(
        ReceptiveField(scale, scale.denominator, max(Fraction(1), 2 / scale) * (scale != 1))
        for scale in scales
    )
    settings = {"mode": mode, "corners": corners, "factors": factors, "scales": factors and scales}
    return composite("interpolate", result, x, fields=fields if is_regular else None, **settings)


def _taps(old: int, new: int, scale: Fraction, mode: str, corners: bool) -> list[np.ndarray]:
    """Return the indices that each new pixel is made from, and their weights if it has several."""
    places = np.arange(new)[:, None]
    if mode == "nearest":
        return [np.minimum(places * scale.denominator // scale.numerator, old - 1)]
    centres = (
        places * (old - 1) / max(new - 1, 1) if corners else (places + 0.5) / float(scale) - 0.5
    )
    share, first = np.modf(centres.clip(0, old - 1))
    return [np.hstack([first, np.minimum(first + 1, old - 1)]), np.hstack([1 - share, share])]
