"""The definition of each operation, on NumPy or CuPy arrays (`xp`)."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce, singledispatch
from typing import Any

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import BFLOAT16, Array, Buffer, Shape
from nbkit.backend.elementwise import Apply, Constant, Elementwise, Function, Layout, Read, Uniform
from nbkit.backend.reference import attention, rules
from nbkit.backend.reference.functions import FUNCTIONS, from_bfloat16, to_bfloat16, uniform


def run_all(operations: list[ops.Op], xp: Any) -> None:
    with np.errstate(all="ignore"):  # Overflow is the Guard's to report.
        for op in operations:
            with _in_float32(op):
                run(op, xp)


@contextmanager
def _in_float32(op: ops.Op) -> Iterator[None]:
    """Give an operation's bfloat16 buffers float32 arrays, and afterwards round its results."""
    narrow = {b.storage: b.storage.array for b in op.buffers() if b.dtype == BFLOAT16}
    try:
        for storage, bits in narrow.items():
            storage.array = from_bfloat16(bits)
        yield
        for storage in narrow.keys() & {buffer.storage for buffer in op.outputs()}:
            narrow[storage][...] = to_bfloat16(storage.array)
    finally:
        for storage, bits in narrow.items():
            storage.array = bits


@singledispatch
def run(op: ops.Op, xp: Any) -> None:
    raise NotImplementedError(f"{type(op).__name__} has no reference definition.")


def _padded(like: Array, windows: ops.Windows, xp: Any, value: float = 0.0) -> tuple[Array, Array]:
    """Return an image that holds `value`, with its padding, and the view of it without."""
    margins = [0, *(window.padding for window in windows), 0]
    axes = list(zip(like.shape, margins, strict=True))
    padded = xp.full([size + 2 * margin for size, margin in axes], value, like.dtype)
    return padded, padded[tuple(slice(margin, margin + size) for size, margin in axes)]


def _taps(
    padded: Array, kernel: Shape, features: Shape, windows: ops.Windows
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each position in the kernel, with the pixels that it meets as the kernel slides."""
    for tap in itertools.product(*map(range, kernel[: len(windows)])):
        met = (
            slice(i * window.dilation, i * window.dilation + size * window.stride, window.stride)
            for i, window, size in zip(tap, windows, features[1:-1], strict=True)
        )
        yield tap, padded[(slice(None), *met)]


def _by_group(x: Array, groups: int) -> Array:
    """Return (groups, rows, channels of a group)."""
    return x.reshape(-1, groups, x.shape[-1] // groups).transpose(1, 0, 2)


def _product(x: Array, matrices: Array, shape: Shape) -> Array:
    """Multiply each group of channels by its own matrix."""
    return (_by_group(x, len(matrices)) @ matrices).transpose(1, 0, 2).reshape(shape)


@run.register
def _convolve(op: ops.Convolve, xp: Any) -> None:
    x, weight = op.x.array, op.weight.array
    if op.transposed:
        padded, out = _padded(op.out.array, op.windows, xp)
        for tap, pixels in _taps(padded, weight.shape, x.shape, op.windows):
            matrices = _by_group(weight[tap], op.groups).transpose(0, 2, 1)
            pixels += _product(x, matrices, pixels.shape)
    else:
        padded, inside = _padded(x, op.windows, xp)
        inside[...] = x
        out = xp.zeros(op.out.shape, x.dtype)
        for tap, pixels in _taps(padded, weight.shape, out.shape, op.windows):
            out += _product(pixels, _by_group(weight[tap], op.groups), out.shape)
    if op.bias is not None:
        out += op.bias.array
    if op.addend is not None:
        out += op.addend.array
    curve, slope = op.activation
    if op.activation != ops.IDENTITY:
        out = FUNCTIONS[Function[curve.name]](out, *[slope] * (curve is ops.ActivationKind.LEAKY))
    if op.gate is not None:
        curve, slope = op.gate_activation
        gradient = FUNCTIONS[Function[f"{curve.name}_GRADIENT"]]
        out = gradient(out, op.gate.array, *[slope] * (curve is ops.ActivationKind.LEAKY))
    op.out.array[...] = out


@run.register
def _weight_gradient(op: ops.WeightGradient, xp: Any) -> None:
    padded, inside = _padded(op.image.array, op.windows, xp)
    inside[...] = op.image.array
    features = _by_group(op.features.array, op.groups)
    for tap, pixels in _taps(padded, op.out.shape, op.features.shape, op.windows):
        matrices = _by_group(pixels, op.groups).transpose(0, 2, 1) @ features
        op.out.array[tap] = matrices.transpose(1, 0, 2).reshape(op.out.shape[-2:])
    if op.sums is not None:
        summed = op.image if op.sums_image else op.features
        op.sums.array[...] = _by_group(summed.array, 1).sum(1).reshape(op.sums.shape)


@run.register
def _matmul(op: ops.Matmul, xp: Any) -> None:
    op.out.array[...] = op.a.array @ op.b.array


run.register(ops.Attention, attention.forward)
run.register(ops.AttentionGradient, attention.backward)


@run.register
def _max_pool(op: ops.MaxPool, xp: Any) -> None:
    padded, inside = _padded(op.x.array, op.windows, xp, -np.inf)
    inside[...] = op.x.array
    taps = _taps(padded, op.kernel, op.out.shape, op.windows)
    op.out.array[...] = reduce(np.maximum, (pixels for _, pixels in taps))


@run.register
def _max_pool_gradient(op: ops.MaxPoolGradient, xp: Any) -> None:
    padded, inside = _padded(op.x.array, op.windows, xp, np.nan)
    inside[...] = op.x.array
    (sums, dx), left = _padded(op.x.array, op.windows, xp), op.dy.array
    both = (_taps(image, op.kernel, op.y.shape, op.windows) for image in (padded, sums))
    for (_, pixels), (_, share) in zip(*both, strict=True):
        share += np.where(pixels == op.y.array, left, 0)
        left = np.where(pixels == op.y.array, 0, left)
    op.out.array[...] = dx


@run.register
def _gather(op: ops.Gather, xp: Any) -> None:
    rows = (op.out if op.transposed else op.x).shape[1]
    indices, out = op.indices.array, xp.zeros(op.out.shape, op.x.array.dtype)
    valid = (indices >= 0) & (indices < rows) & (indices == np.rint(indices))
    indices = np.where(valid, indices, 0).astype("int32")
    weights = valid * op.weights.array if op.weights else valid.astype(out.dtype)
    for j in range(indices.shape[1]):
        if op.transposed:
            terms = weights[:, j, None] * op.x.array
            xp.add.at(out.transpose(1, 0, 2), indices[:, j], terms.transpose(1, 0, 2))
        else:
            taken = weights[:, j, None] * np.take(op.x.array, indices[:, j], axis=1)
            out += np.where(valid[:, j, None], taken, np.nan)
    op.out.array[...] = out


@run.register
def _elementwise(op: Elementwise, xp: Any) -> None:
    dtype = op.buffers()[-1].storage.array.dtype

    def block(buffer: Buffer, layout: Layout) -> Array:
        flat, strides = buffer.storage.array, [dtype.itemsize * s for s in layout.strides]
        return xp.lib.stride_tricks.as_strided(flat[layout.offset :], op.shape, tuple(strides))

    values: list[Array] = []
    for value in op.values:
        match value:
            case Read():
                result = block(*value)
            case Constant():
                result = xp.full((), value.value, dtype)
            case Uniform():
                result = uniform(value, op.shape, xp)
            case Apply():
                result = FUNCTIONS[value.function](*(values[i] for i in value.arguments))
        values.append(result.astype(dtype, copy=False))
    for index, buffer, scale, maximum in op.reductions:
        terms = np.broadcast_to(values[index], op.shape)
        total = terms.max(axis=op.axes) if maximum else terms.sum(axis=op.axes, dtype="float64")
        buffer.array[...] = (scale * total).reshape(buffer.shape)
    for index, buffer, layout in op.writes:
        block(buffer, layout)[...] = values[index]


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
