"""One small operation for each kind of call, to see whether cuDNN works on a machine."""

from __future__ import annotations

from nbkit.backend import ops
from nbkit.backend.buffer import BFLOAT16, DType
from nbkit.backend.plan import Plan


def samples(dtype: DType) -> dict[str, ops.Op]:
    """Return operations by name. Their buffers have no memory, and `Cudnn.tried` needs none."""
    buffer, windows = Plan().buffer, (ops.Window(1, 1),) * 2
    x, y = buffer((2, 8, 8, 32), dtype), buffer((2, 8, 8, 32), dtype)
    found: dict[str, ops.Op] = {}
    for kind, channels in ("convolution", 32), ("grouped convolution", 8):
        weight, gradient = buffer((3, 3, channels, 32), dtype), buffer((3, 3, channels, 32))
        found[kind] = ops.Convolve(x, weight, y, windows)
        found[f"{kind}'s input gradient"] = ops.Convolve(y, weight, x, windows, transposed=True)
        found[f"{kind}'s weight gradient"] = ops.WeightGradient(x, y, gradient, windows)
    weight, relu = buffer((3, 3, 32, 32), dtype), ops.Activation(slope=0.0)
    found["convolution with a ReLU"] = ops.Convolve(
        x, weight, y, windows, False, buffer((32,)), relu
    )
    found["matrix product"] = ops.Matmul(*(buffer((2, 64, 64), dtype) for _ in range(3)))
    if dtype == BFLOAT16:
        query, key, value, out, *gradients = (buffer((1, 128, 2, 64), dtype) for _ in range(8))
        shared = query, key, value, None, out, buffer((1, 2, 128)), 0.125, False
        found["attention"] = ops.Attention(*shared)
        found["attention's gradient"] = ops.AttentionGradient(*shared, *gradients)
    return found
