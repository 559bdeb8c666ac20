"""The amount of arithmetic in an operation."""

from __future__ import annotations

import math

from nbkit.backend import ops


def flop(op: ops.Op) -> int:
    """Return the operations in a matrix product or a direct convolution, with padding."""
    if isinstance(op, ops.Convolve):
        return 2 * op.weight.size * math.prod((op.x if op.transposed else op.out).shape[:-1])
    if isinstance(op, ops.WeightGradient):
        return 2 * op.out.size * math.prod(op.features.shape[:-1])
    if isinstance(op, ops.Matmul):
        return 2 * op.out.size * op.a.shape[2]
    if isinstance(op, ops.Attention | ops.AttentionGradient):
        forward = 2 * op.key.shape[1] * (op.query.size + op.y.size)
        return forward if isinstance(op, ops.Attention) else 2 * forward
    return getattr(op, "flop", 0)  # A back end's own operation may state it.
