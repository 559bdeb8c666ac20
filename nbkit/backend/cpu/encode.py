"""Each operation as the integers, floats and buffers that its native builder reads, in order."""

from __future__ import annotations

import itertools
import math

from nbkit.backend import ops
from nbkit.backend.buffer import BFLOAT16, Buffer
from nbkit.backend.elementwise import Apply, Constant, Elementwise, Read, Uniform

Encoded = tuple[list[int], list[float], list[Buffer | None]]

SIDES = 3
"""How many the kernels take. An image with fewer gets sides of 1 in front."""


def encode(op: ops.Op) -> Encoded:
    match op:
        case Elementwise():
            return _elementwise(op.merged())
        case ops.Convolve():
            shapes = [*_images(op.x), *_images(op.out), *_sliding(op.weight.shape, op.windows)]
            return (
                [*shapes, op.groups, op.transposed, op.activation.curve, op.gate_activation.curve],
                [op.activation.slope, op.gate_activation.slope],
                [op.x, op.weight, op.bias, op.addend, op.gate, op.out],
            )
        case ops.WeightGradient():
            shapes = [*_images(op.image), *_images(op.features)]
            shapes += _sliding(op.out.shape, op.windows)
            return [*shapes, op.groups, op.sums_image], [], [op.image, op.features, op.out, op.sums]
        case ops.MaxPool() | ops.MaxPoolGradient():
            shapes = [*_images(op.x), *_images(op.buffers()[1]), *_sliding(op.kernel, op.windows)]
            return shapes, [], [*op.buffers()]
        case ops.Matmul():
            return [*op.a.shape, op.b.shape[2]], [], [*op.buffers()]
        case ops.Attention() | ops.AttentionGradient():
            return _attention(op)
        case ops.Gather():
            sizes = [*(op.out if op.transposed else op.x).shape, *op.indices.shape]
            return [*sizes, op.transposed], [], [op.x, op.indices, op.weights, op.out]
        case ops.Update():
            return [op.rule], [], [*op.buffers()]
    return [], [], [*op.buffers()]


def sizes_and_types(buffers: list[Buffer | None]) -> list[int]:
    """Two numbers for each buffer: how many values it holds, and whether they are bfloat16."""
    return [n for b in buffers for n in ((b.size, b.dtype == BFLOAT16) if b else (0, False))]


def _attention(op: ops.Attention | ops.AttentionGradient) -> Encoded:
    shape = op.mask.shape if op.mask else (1, 1, 1, 1)
    mask_strides = [math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in range(3)]
    ints = [*op.query.shape, op.key.shape[1], op.value.shape[3], *mask_strides, op.causal]
    buffers = [op.query, op.key, op.value, op.mask, op.y, op.log_sums]
    if isinstance(op, ops.AttentionGradient):
        buffers += [op.dy, *op.outputs()]
    return ints, [op.scale], buffers


def _images(buffer: Buffer) -> list[int]:
    count, *sides, channels = buffer.shape
    return [count, *[1] * (SIDES - len(sides)), *sides, channels]


def _sliding(kernel: tuple[int, ...], windows: ops.Windows) -> list[int]:
    given = [n for size, window in zip(kernel, windows, strict=False) for n in (size, *window)]
    return [1, *ops.Window()] * (SIDES - len(windows)) + given


def _elementwise(op: Elementwise) -> Encoded:
    axes = ((size, axis in op.axes) for axis, size in enumerate(op.shape))
    ints = [len(op.shape), *itertools.chain(*axes), len(op.values)]
    reals = []
    for value in op.values:
        ints.append([Read, Constant, Uniform, Apply].index(type(value)))
        match value:
            case Read():
                ints += [value.layout.offset, *value.layout.strides]
            case Constant():
                reals.append(value.value)
            case Uniform():
                ints += [value.salt, value.origin]
            case Apply():
                ints += [value.function, *(value.arguments * 3)[:3]]
    ints.append(len(op.writes))
    for write in op.writes:
        ints += [write.value, write.layout.offset, *write.layout.strides]
    ints.append(len(op.reductions))
    for reduction in op.reductions:
        ints += [reduction.value, reduction.maximum]
        reals.append(reduction.scale)
    return ints, reals, [*op.buffers()]
