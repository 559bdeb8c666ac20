"""Attention, as a composite whose kernels never store the matrix of scores."""

from __future__ import annotations

import numpy as np

from nbkit.backend.elementwise import Function
from nbkit.graph import primitives as p
from nbkit.graph.node import Node, apply, composite, constant, expand, reshape, where


def attention(
    query: Node, key: Node, value: Node, mask: Node | None, scale: float, causal: bool
) -> Node:
    """Return softmax(scale * query · key + mask) · value, with the shapes of `ops.Attention`."""
    batch, queries, heads, _ = query.shape
    shapes = (batch, queries, heads, value.shape[3]), (batch, heads, queries)
    inputs = [query, key, value, *filter(None, [mask])]
    y, log_sums = p.items(Node("attend", inputs, (), shapes=shapes, scale=scale, causal=causal))
    return composite(
        "attention", y, *inputs, log_sums=log_sums, fields=None, scale=scale, causal=causal
    )


def gradients(y: Node, dy: Node) -> list[Node]:
    """Return the gradients of `attention`."""
    dy, attrs = expand(dy, y.shape), {name: y.attrs[name] for name in ("scale", "causal")}
    inputs, shapes = [*y.inputs, y, y.attrs["log_sums"], dy], [x.shape for x in y.inputs[:3]]
    found = p.items(Node("attend_gradient", inputs, (), shapes=shapes, **attrs))
    return found if len(y.inputs) == 3 else [*found, _mask_gradient(y, dy)]


def _mask_gradient(y: Node, dy: Node) -> Node:
    """Return the gradient of a mask that is trained, which takes the whole matrix of scores."""
    query, key, value, mask = y.inputs
    scores = _pairs(query, key) * y.attrs["scale"] + mask
    log_sums = reshape(y.attrs["log_sums"], (*scores.shape[:3], 1))
    shares = apply(Function.EXP, scores - log_sums)
    if y.attrs["causal"]:
        rows, columns = (np.arange(side) for side in scores.shape[2:])
        shares = where(constant(rows[:, None]) < constant(columns), 0, shares)
    centres = p.permute(p.total(dy * y, [3]), (0, 2, 1, 3))
    return p.total_to(shares * (_pairs(dy, value) - centres), mask.shape)


def _pairs(a: Node, b: Node) -> Node:
    """Return the dot product of each position of `a` with each of `b`, head by head."""
    (batch, rows, heads, width), columns = a.shape, b.shape[1]
    left = reshape(p.permute(a, (0, 2, 1, 3)), (batch * heads, rows, width))
    right = reshape(p.permute(b, (0, 2, 3, 1)), (batch * heads, width, columns))
    return reshape(p.matmul(left, right), (batch, heads, rows, columns))
