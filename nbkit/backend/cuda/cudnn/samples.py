"""One small operation for each kind of call, to see whether cuDNN works on a machine."""

from __future__ import annotations

from dataclasses import replace

from nbkit.backend import ops
from nbkit.backend.buffer import BFLOAT16, DType
from nbkit.backend.plan import Plan


def samples(dtype: DType) -> dict[str, ops.Op]:
    """Return operations by name. Their buffers have no memory, and `Cudnn.tried` needs none."""
    buffer, relu = Plan().buffer, ops.Activation(slope=0.0)
    found: dict[str, ops.Op] = {}
    kinds = ("convolution", 2, 32), ("grouped convolution", 2, 8), ("3-D convolution", 3, 32)
    for kind, rank, channels in kinds:
        x, y = (buffer((2, *(4, 8, 8)[-rank:], 32), dtype) for _ in range(2))
        shape, windows = (*[3] * rank, channels, 32), (ops.Window(1, 1),) * rank
        weight, gradient = buffer(shape, dtype), buffer(shape)
        found[kind] = plain = ops.Convolve(x, weight, y, windows)
        found[f"{kind}'s input gradient"] = ops.Convolve(y, weight, x, windows, transposed=True)
        found[f"{kind}'s weight gradient"] = ops.WeightGradient(x, y, gradient, windows)
        if plain.groups == 1:
            found[f"{kind} with a ReLU"] = replace(plain, bias=buffer((32,)), activation=relu)
    found["matrix product"] = ops.Matmul(*(buffer((2, 64, 64), dtype) for _ in range(3)))
    if dtype == BFLOAT16:
        query, key, value, out, *gradients = (buffer((1, 128, 2, 64), dtype) for _ in range(8))
        shared = query, key, value, None, out, buffer((1, 2, 128)), 0.125, False
        found["attention"] = ops.Attention(*shared)
        found["attention's gradient"] = ops.AttentionGradient(*shared, *gradients)
    return found
