"""Writes for an exported denoiser what `inference/noise_level.py` does in `predict`."""

from __future__ import annotations

import functools

from nbkit.backend.elementwise import Function
from nbkit.inference import noise_level
from nbkit.interop.export.builder import Builder, Handle
from nbkit.interop.export.exposure import per_channel
from nbkit.nn.encoding import Encoding


def _block_sums(builder: Builder, values: Handle) -> Handle:
    """Return the sum of each block, by adding neighbours in pairs."""
    for axis in (2, 3) * (noise_level.BLOCK.bit_length() - 1):
        side = builder.side(values, axis)
        values = builder.pad(values, [(0, int(each == axis)) for each in range(4)])
        even, odd = (builder.slice(values, axis, *part, 2) for part in [(0, side), (1, side + 1)])
        values = even + odd
    return values


def _differences(builder: Builder, values: Handle, order: int, lag: int = 1) -> Handle:
    for axis in [2] * order + [3] * order:
        side = builder.side(values, axis)
        later = builder.slice(values, axis, lag, side, 1)
        values = later - builder.slice(values, axis, 0, side - lag, 1)
    return builder.apply(Function.ABS, values)


def damped(builder: Builder, x: Handle, output: Handle, encoding: Encoding) -> Handle:
    """Return a batch of outputs, each moved back to its input as far as that has little noise."""
    if not encoding.least_noise:
        return output
    apply, constant = builder.apply, functools.partial(per_channel, builder)
    less, maximum = (functools.partial(apply, f) for f in (Function.LESS, Function.MAXIMUM))
    level = noise_level.THRESHOLD * encoding.least_noise_as_read
    flat = constant(noise_level.FLAT * level)

    def total(values: Handle) -> Handle:
        return builder.reduce("sum", values, [2, 3])

    def ramp(values: Handle, at_zero: float, at_one: float) -> Handle:
        line = (values - constant(at_zero)) / constant(at_one - at_zero)
        return builder.clamp(line, constant(0), constant(1))

    second, inner = _differences(builder, x, 2), x
    for axis in 2, 3:
        inner = builder.slice(inner, axis, 1, builder.side(x, axis), 1)
    first, wide = _differences(builder, inner, 1), _differences(builder, x, 1, lag=2)
    parts = less(flat, second), second, first, wide
    counts, seconds, firsts, wides = (_block_sums(builder, part) for part in parts)
    area = builder.to_float(builder.side(x, 2) * builder.side(x, 3))
    counted = maximum(total(counts), constant(noise_level.LEAST_AREA) * area)

    noisy = counts * less(constant(level) * counts, seconds)
    mean = total(seconds) / counted
    deviation = total(apply(Function.ABS, seconds - mean * counts)) / counted / maximum(mean, flat)
    is_smooth = less(constant(noise_level.SMOOTH) * wides, seconds)
    smooth = (total(noisy * is_smooth) + constant(noise_level.BLOCK**2)) / counted
    is_even = ramp(deviation, noise_level.UNEVEN, noise_level.EVEN)
    is_no_texture = maximum(is_even, ramp(smooth, *noise_level.SMOOTH_SHARES))
    all_over = ramp(total(noisy) / counted, noise_level.NONE, noise_level.ALL) * is_no_texture

    is_strong, white = (
        less(constant(noise_level.STRONG * level) * counts, seconds),
        noise_level.WHITE,
    )
    ratio = total(seconds * is_strong) / maximum(total(firsts * is_strong), flat)
    whiteness = apply(Function.MINIMUM, ramp(ratio, *white[:2]), ramp(ratio, white[3], white[2]))
    in_parts = whiteness * ramp(total(counts * is_strong) / counted, *noise_level.STRONG_SHARES)
    return x + maximum(all_over, in_parts) * (output - x)
