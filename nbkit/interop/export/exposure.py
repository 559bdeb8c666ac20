"""Writes for an exported model what `images/units/exposure.py` does to each image in `predict`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbkit.backend.elementwise import Function
from nbkit.images.units import exposure
from nbkit.images.units.conversion import PAGES_FOR_EXPOSURE
from nbkit.images.units.units import Units
from nbkit.interop.export.builder import Builder, Handle


def per_channel(builder: Builder, values: Any, rank: int = 4) -> Handle:
    """Return a constant, with one value or one for each channel of a batch of `rank` axes."""
    return builder.constant(np.array(values, np.float32).reshape(1, -1, *[1] * (rank - 2)))


def corners(builder: Builder, x: Handle, rank: int) -> list[Handle]:
    """Return the four pixels of the cells of a batch of images, or of the slices of volumes."""
    parts = [x]
    for axis in rank - 2, rank - 1:
        side = builder.side(x, axis)
        step = side // exposure.GRID_SIDE * 2 + 1
        places = builder.arange((side + step - 1) // step) * step
        parts = [builder.take(p, axis, (places + shift) % side) for p in parts for shift in (0, 1)]
    return parts


def percentile(builder: Builder, x: Handle, thousandths: int) -> Handle:
    """Return a percentile of each channel of each image, shaped (batch, channels, 1, 1)."""
    count = builder.side(x, 2) * builder.side(x, 3)
    rows = builder.reshape(x, [builder.side(x, 0), builder.side(x, 1), 1, count])
    at = (count - 1) * thousandths // 1000
    return builder.slice(builder.sort(rows, 3), 3, at, at + 1, 1)


def _some_slices(builder: Builder, x: Handle) -> Handle:
    """Return the evenly spaced slices of volumes that are measured."""
    used = builder.side(builder.slice(x, 2, 0, PAGES_FOR_EXPOSURE, 1), 2)
    return builder.take(x, 2, builder.arange(used) * builder.side(x, 2) // used)


def _counted_slices(builder: Builder, cell: list[Handle]) -> Handle:
    """Return 1 for the slices of volumes that count, as (batch, 1, depth, 1, 1), and else 0."""
    apply, zero = builder.apply, builder.number(0)
    spreads = (
        builder.reduce("max", x, [3, 4]) + builder.reduce("max", zero - x, [3, 4]) for x in cell
    )
    spread = functools.reduce(functools.partial(apply, Function.MAXIMUM), spreads)
    varies = apply(Function.LESS, zero, builder.reduce("max", spread, [1]))
    return varies + (builder.number(1) - builder.reduce("max", varies, [2]))


def _percentile_of_slices(builder: Builder, counted: Handle, x: Handle, thousandths: int) -> Handle:
    """As `percentile`, over the `counted` slices of each volume. The others are sorted last."""
    apply, (batch, channels, depth, *plane) = builder.apply, (builder.side(x, i) for i in range(5))
    cells = plane[0] * plane[1]
    kept = apply(Function.WHERE, counted, x, builder.number(np.inf))
    rows = builder.sort(builder.reshape(kept, [batch, channels, depth * cells]), 2)
    counts = builder.to_indices(builder.reshape(builder.reduce("sum", counted, [2]), [-1])) * cells
    # Row i has its percentile at its own place, so the rows are laid end to end.
    places = (counts - 1) * thousandths // 1000 + builder.arange(batch) * (depth * cells)
    joined = builder.reshape(builder.permute(rows, (0, 2, 1)), [-1, channels])
    return builder.reshape(builder.take(joined, 0, places), [batch, channels, 1, 1, 1])


def matched(builder: Builder, x: Handle, rank: int, units: Units) -> Handle:
    """Return a batch of `rank` axes with each sample's own range moved to the training images'."""
    if units.exposure is None:
        return x
    apply, constant = builder.apply, functools.partial(per_channel, builder, rank=rank)
    start, width = units.range.offset_and_width()
    a, b, c, d = cell = corners(builder, _some_slices(builder, x) if rank == 5 else x, rank)
    level = functools.partial(percentile, builder)
    if rank == 5:
        level = functools.partial(_percentile_of_slices, builder, _counted_slices(builder, cell))
    darkest, brightest = (
        functools.reduce(functools.partial(apply, function), cell)
        for function in (Function.MINIMUM, Function.MAXIMUM)
    )
    low = level(brightest, exposure.LOW)
    span = level(darkest, exposure.HIGH) - low
    noise = level(apply(Function.ABS, (a - b) - (c - d)), exposure.MIDDLE)
    ratio = noise / constant(np.multiply(width, units.exposure.noise))
    ratio = builder.clamp(ratio, *map(constant, exposure.NOISE_RATIOS))
    own_width = apply(Function.MAXIMUM, span, ratio * constant(exposure.FLOOR * width))
    below = (own_width - span) * constant(units.exposure.background)
    return (x - (low - below)) / own_width * constant(width) + constant(start)
