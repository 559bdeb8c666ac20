"""Each operation as the integers, floats and buffers that its native builder reads, in order."""

from __future__ import annotations

from nbkit.backend import ops
from nbkit.backend.buffer import Buffer


def encode(op: ops.Op) -> tuple[list[int], list[float], list[Buffer | None]]:
    match op:
        case ops.Convolve():
            shapes = [*op.x.shape, *op.out.shape, op.weight.shape[0], *op.window]
            return (
                [*shapes, op.transposed, op.activation.curve, op.gate_activation.curve],
                [op.activation.slope, op.gate_activation.slope],
                [op.x, op.weight, op.bias, op.gate, op.out],
            )
        case ops.WeightGradient():
            shapes = [*op.image.shape, *op.features.shape, op.out.shape[0], *op.window]
            return shapes, [], [op.image, op.features, op.out]
        case ops.Activate() | ops.Gate():
            return [op.activation.curve], [op.activation.slope], [*op.buffers()]
        case ops.Copy():
            axes = zip(op.shape, op.source.strides, op.target.strides, strict=True)
            head = [len(op.shape), op.source.offset, op.target.offset, op.add]
            return [*head, *(value for axis in axes for value in axis)], [], [op.x, op.out]
        case ops.Loss():
            return [op.distance], [], [*op.buffers()]
        case ops.ChannelSum():
            return [], [op.scale], [op.x, op.out, op.centre, op.other]
        case ops.Normalize() | ops.NormalizeGradient():
            return [], [op.eps], [*op.buffers()]
        case ops.Mix():
            return [], [op.a, op.b, op.c], [op.x, op.y, op.out, op.halted]
        case ops.Drop():
            return [op.salt, op.threshold, op.origin], [1 / (1 - op.rate)], [*op.buffers()]
        case ops.SoftmaxLoss():
            return [op.x.shape[-1]], [], [*op.buffers()]
        case ops.Update():
            return [op.rule], [], [*op.buffers()]
    return [], [], [*op.buffers()]
