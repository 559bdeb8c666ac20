"""ATen's convolutions, matrix products and attention."""

from __future__ import annotations

from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.functional.attention import attend
from nbkit.functional.products import conv, conv_transpose
from nbkit.functional.tensor import Tensor, node
from nbkit.interop.torch.conversion.operations.table import (
    OPERATIONS,
    channels_first,
    channels_last,
    for_each_rank,
    operation,
)
from nbkit.nn.layers.dropout import dropped


def _per_axis(values: Any) -> Any:
    return values if isinstance(values, str) or len(values) > 1 else values[0]


def convolution(x: Any, weight: Any, bias: Any, groups: int, **given: Any) -> Any:
    sliding = {name: _per_axis(given[name]) for name in ("stride", "padding", "dilation")}
    rank = len(weight.shape) - 2
    return channels_first(conv(channels_last(x), weight, bias, groups=groups, rank=rank, **sliding))


@operation
def conv1d(x: Any, weight: Any, bias: Any, groups: int, **given: Any) -> Any:
    padding = given["padding"] if isinstance(given["padding"], str) else [0, *given["padding"]]
    sliding = {name: [1, *given[name]] for name in ("stride", "dilation")}
    images = convolution(
        x[:, :, None], weight[:, :, None], bias, groups, padding=padding, **sliding
    )
    return images[:, :, 0]


def transposed(x: Any, weight: Any, bias: Any, groups: int, **given: Any) -> Any:
    named = {name: _per_axis(value) for name, value in given.items()}
    rank = len(weight.shape) - 2
    return channels_first(
        conv_transpose(channels_last(x), weight, bias, groups=groups, rank=rank, **named)
    )


@operation
def linear(x: Any, weight: Any, bias: Any, **_: Any) -> Any:
    return F.linear(x, weight, bias)


@operation
def matmul(a: Any, other: Any = None, mat2: Any = None, **_: Any) -> Any:
    return F.matmul(a, mat2 if other is None else other)


@operation
def scaled_dot_product_attention(query: Any, key: Any, value: Any, **given: Any) -> Any:
    mask, causal, scale = given["attn_mask"], given["is_causal"], given["scale"]
    if not given["dropout_p"]:
        mask = None if mask is None else node(mask)
        return Tensor(attend(node(query), node(key), node(value), mask, causal, scale))
    # Dropout acts on the matrix of weights, so that has to be stored.
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores + np.triu(np.full(scores.shape[-2:], -np.inf), 1)
    if mask is None:
        return dropped(F.softmax(scores), given["dropout_p"]) @ value
    is_blind = F.amax(mask, -1, True) == -np.inf
    weights = F.softmax(scores + F.where(is_blind, 0, mask))
    return F.where(is_blind, 0, dropped(weights, given["dropout_p"]) @ value)


OPERATIONS.update({"mm": matmul, "bmm": matmul})
OPERATIONS.update(for_each_rank(conv=convolution, conv_transpose=transposed))
