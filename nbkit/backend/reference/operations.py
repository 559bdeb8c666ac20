"""The definition of each operation, on NumPy or CuPy arrays (`xp`)."""

from __future__ import annotations

from collections.abc import Iterator
from functools import singledispatch
from typing import Any

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import Array, Shape
from nbkit.backend.reference import rules


def run_all(operations: list[ops.Op], xp: Any) -> None:
    with np.errstate(all="ignore"):  # Overflow is the Guard's to report.
        for op in operations:
            run(op, xp)


@singledispatch
def run(op: ops.Op, xp: Any) -> None:
    raise NotImplementedError(f"{type(op).__name__} has no reference definition.")


def _activate(x: Array, activation: ops.Activation, xp: Any) -> Array:
    if activation.curve is ops.Curve.TANH:
        return xp.tanh(x)
    if activation.curve is ops.Curve.SIGMOID:
        return 1 / (1 + xp.exp(-x))
    return x if activation == ops.IDENTITY else xp.where(x > 0, x, activation.slope * x)


def _gate(x: Array, gate: Array, activation: ops.Activation, xp: Any) -> Array:
    if activation.curve is ops.Curve.TANH:
        return x * (1 - gate * gate)
    if activation.curve is ops.Curve.SIGMOID:
        return x * gate * (1 - gate)
    return xp.where(gate > 0, x, activation.slope * x)


def _padded(shape: Shape, window: ops.Window, xp: Any) -> tuple[Array, Array]:
    """A zeroed image with its padding, and the view of it without."""
    n, h, w, c = shape
    p = window.padding
    padded = xp.zeros((n, h + 2 * p, w + 2 * p, c), "float32")
    return padded, padded[:, p : p + h, p : p + w]


def _taps(
    padded: Array, kernel: int, features: Shape, window: ops.Window
) -> Iterator[tuple[tuple[int, int], Array]]:
    """Each position in the kernel, with the pixels that it meets as the kernel slides."""
    s, d = window.stride, window.dilation
    for i in range(kernel):
        for j in range(kernel):
            yield (i, j), padded[:, i * d :: s, j * d :: s][:, : features[1], : features[2]]


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


@run.register
def _convolve(op: ops.Convolve, xp: Any) -> None:
    x, weight = op.x.array, op.weight.array
    if op.transposed:
        padded, out = _padded(op.out.shape, op.window, xp)
        for tap, pixels in _taps(padded, len(weight), x.shape, op.window):
            pixels += (_rows(x) @ weight[tap].T).reshape(pixels.shape)
    else:
        padded, inside = _padded(x.shape, op.window, xp)
        inside[...] = x
        out = xp.zeros(op.out.shape, "float32")
        for tap, pixels in _taps(padded, len(weight), out.shape, op.window):
            out += (_rows(pixels) @ weight[tap]).reshape(out.shape)
    if op.bias is not None:
        out += op.bias.array
    out = _activate(out, op.activation, xp)
    op.out.array[...] = _gate(out, op.gate.array, op.gate_activation, xp) if op.gate else out


@run.register
def _weight_gradient(op: ops.WeightGradient, xp: Any) -> None:
    padded, inside = _padded(op.image.shape, op.window, xp)
    inside[...] = op.image.array
    for tap, pixels in _taps(padded, op.out.shape[0], op.features.shape, op.window):
        op.out.array[tap] = _rows(pixels).T @ _rows(op.features.array)


@run.register
def _channel_sum(op: ops.ChannelSum, xp: Any) -> None:
    terms = op.x.array
    if op.centre is not None:
        terms = terms - op.centre.array
        terms = terms * (op.other.array if op.other else terms)
    op.out.array[...] = op.scale * _rows(terms).sum(axis=0, dtype="float64")


@run.register
def _normalize(op: ops.Normalize, xp: Any) -> None:
    gain = op.weight.array / xp.sqrt(op.variance.array + op.eps)
    op.out.array[...] = (op.x.array - op.mean.array) * gain + op.bias.array


@run.register
def _normalize_gradient(op: ops.NormalizeGradient, xp: Any) -> None:
    count, inverse = op.x.size // op.mean.size, 1 / xp.sqrt(op.variance.array + op.eps)
    along = (op.x.array - op.mean.array) * inverse * inverse * op.dy_product.array
    op.out.array[...] = (
        op.weight.array * inverse * (op.dy.array - (op.dy_sum.array + along) / count)
    )
    op.weight_gradient.array[...] = op.dy_product.array * inverse


@run.register
def _mix(op: ops.Mix, xp: Any) -> None:
    if op.halted is None or not op.halted.array.item():
        op.out.array[...] = op.a * op.x.array + op.b * op.y.array + op.c


def _scramble(bits: Array) -> Array:
    """Apply Chris Wellons's "lowbias32" integer hash."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


@run.register
def _drop(op: ops.Drop, xp: Any) -> None:
    first, second = (np.uint32(part) for part in op.key.array.tolist())
    places = xp.arange(op.x.size, dtype="uint32").reshape(op.x.shape) + np.uint32(op.origin)
    bits = _scramble(_scramble(_scramble(places ^ first) + np.uint32(op.salt)) ^ second)
    op.out.array[...] = xp.where(bits >> 8 >= op.threshold, op.x.array / (1 - op.rate), 0)


@run.register
def _activate_op(op: ops.Activate, xp: Any) -> None:
    op.out.array[...] = _activate(op.x.array, op.activation, xp)


@run.register
def _gate_op(op: ops.Gate, xp: Any) -> None:
    op.out.array[...] = _gate(op.x.array, op.gate.array, op.activation, xp)


@run.register
def _copy(op: ops.Copy, xp: Any) -> None:
    def block(flat: Array, layout: ops.Layout) -> Array:
        strides = tuple(4 * stride for stride in layout.strides)
        return xp.lib.stride_tricks.as_strided(flat[layout.offset :], op.shape, strides)

    source, target = block(op.x.storage.array, op.source), block(op.out.storage.array, op.target)
    target[...] = target + source if op.add else source


@run.register
def _zero(op: ops.Zero, xp: Any) -> None:
    op.out.array[...] = 0


@run.register
def _loss(op: ops.Loss, xp: Any) -> None:
    x, target = op.x.array, op.target.array
    error = x - target
    if op.distance is ops.Distance.SQUARED:
        terms, slopes = error * error, 2 * error
    elif op.distance is ops.Distance.ABSOLUTE:
        terms, slopes = abs(error), xp.sign(error)
    elif op.distance is ops.Distance.CHARBONNIER:
        terms = xp.sqrt(error * error + 1e-6)
        slopes = error / terms
    else:
        terms = xp.where(x > 0, x, 0) - x * target + xp.log1p(xp.exp(-abs(x)))
        slopes = 1 / (1 + xp.exp(-x)) - target
    op.out.array[...] = terms.mean(dtype="float64")
    op.gradient.array[...] = slopes / error.size


@run.register
def _softmax_loss(op: ops.SoftmaxLoss, xp: Any) -> None:
    x, target = _rows(op.x.array), _rows(op.target.array)
    if target.shape != x.shape:
        target = (target == xp.arange(x.shape[1], dtype="float32")).astype("float32")
    x = x - x.max(axis=1, keepdims=True)
    logs = x - xp.log(xp.exp(x).sum(axis=1, keepdims=True))
    op.out.array[...] = -(target * logs).sum(dtype="float64") / len(x)
    slopes = xp.exp(logs) * target.sum(axis=1, keepdims=True) - target
    op.gradient.array[...] = (slopes / len(x)).reshape(op.x.shape)


@run.register
def _squared_norm(op: ops.SquaredNorm, xp: Any) -> None:
    op.out.array[...] = (op.x.array * op.x.array).sum(dtype="float64")


@run.register
def _guard(op: ops.Guard, xp: Any) -> None:
    op.halted.array[...] = xp.where(xp.isfinite(op.x.array).all(), op.halted.array, 1)


@run.register
def _update(op: ops.Update, xp: Any) -> None:
    settings = ops.Settings(*op.settings.array.tolist())
    if settings.active and not op.halted.array.item():
        step = rules.RULES[op.rule]
        squared_norm = op.squared_norm.array.item()
        rules.apply(step, op.value.array, op.grad.array, op.state.array, settings, squared_norm)
