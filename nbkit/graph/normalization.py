"""Normalisations, as composites whose gradients take two passes over memory."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.backend.elementwise import Function
from nbkit.graph.node import Node, ShapeError, apply, composite, expand, reshape
from nbkit.graph.primitives import mean, total_to


def _group_means(x: Node, groups: int) -> Node:
    """Return, for each channel, the mean over its group of channels."""
    if groups == x.shape[-1]:
        return x
    if groups == 1:
        return mean(x, [len(x.shape) - 1])
    grouped = reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    return reshape(expand(mean(grouped, [len(x.shape)]), grouped.shape), x.shape)


def moments(x: Node, axes: Sequence[int], groups: int) -> tuple[Node, Node]:
    """Return the mean and the variance over some axes and over each group of channels."""
    centre = _group_means(mean(x, axes), groups)
    offsets = x - centre
    return centre, _group_means(mean(offsets * offsets, axes), groups)


def inverse_deviation(variance: Node, eps: float) -> Node:
    return 1 / apply(Function.SQRT, variance + eps)


def normalize(
    x: Node,
    weight: Node,
    bias: Node,
    statistics: tuple[Node, Node],
    axes: Sequence[int],
    groups: int,
    eps: float,
) -> Node:
    """Return `x` with its own `moments` taken out, and then scaled and shifted by channel."""
    centre, inverse = statistics[0], inverse_deviation(statistics[1], eps)
    gain = inverse * weight
    attrs = {"centre": centre, "inverse": inverse, "axes": axes, "groups": groups}
    return composite("normalize", (x - centre) * gain + bias, x, weight, bias, **attrs)


def batch_norm(
    x: Node,
    weight: Node,
    bias: Node,
    running: tuple[Node, Node],
    momentum: float | None,
    eps: float,
) -> list[Node]:
    """Return the output and the new running mean and variance or, with no momentum, the output.

    That is then normalised with the running statistics, and not with the batch's.
    """
    if momentum is None:
        gain = inverse_deviation(running[1], eps) * weight
        return [(x - running[0]) * gain + bias]
    if (count := x.size // x.shape[-1]) < 2:
        raise ShapeError("BatchNorm needs two values for each channel: raise batch_size.")
    axes, channels = range(len(x.shape) - 1), x.shape[-1]
    statistics, shares = moments(x, axes, channels), (momentum, momentum * count / (count - 1))
    updated = [
        reshape(new * share + reshape(old, new.shape) * (1 - momentum), (channels,))
        for new, share, old in zip(statistics, shares, running, strict=True)
    ]
    return [normalize(x, weight, bias, statistics, axes, channels, eps), *updated]


def gradients(y: Node, dy: Node) -> tuple[Node, Node, Node]:
    """Return the gradients of `normalize`.

    Where an expression is written twice, computing it again is quicker than storing it.
    """
    x, weight, _ = y.inputs
    centre, inverse, axes, groups = y.attrs.values()
    plain, along = mean(dy, axes), mean(dy * (x - centre), axes)
    shift, slope = (_group_means(part * weight, groups) for part in (plain, along))
    shift, slope, gain = shift * inverse, slope * (inverse * inverse * inverse), inverse * weight
    dx = dy * gain - shift - (x - centre) * slope
    count = x.size / plain.size
    by_weight = (along if axes else dy * (x - centre)) * inverse
    return dx, total_to(by_weight * count, weight.shape), total_to(plain * count, weight.shape)
