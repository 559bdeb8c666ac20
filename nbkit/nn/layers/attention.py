"""Self-attention over all positions of a sequence or an image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import nbkit.functional as F
from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.graph.node import ShapeError
from nbkit.nn.layer_base import Uniform
from nbkit.nn.layers.convolution import Dense
from nbkit.nn.module import Module
from nbkit.nn.parameter import Parameter

_PARTS = "query", "key", "value", "output"


class _Projection(Dense):
    """A `Dense` layer that takes as many units as it has inputs."""

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Parameter]:
        self.units = shape[-1]
        return super().make_params(shape, uniform)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"units": 1}

    def shown_class_name(self) -> str:
        return "Dense"

    def __repr__(self) -> str:
        return f"Dense({self.units if self.params else '…'})"


class Attention(Module):
    """Multi-head self-attention: every position of a sequence, image or volume looks at all others.

    It keeps the shape, and knows nothing of where a position is. Its parts are the `Dense` layers
    `query`, `key`, `value` and `output`. It looks at the whole image, so `predict` cannot work in
    tiles. `Arrays` takes sequences as `(samples, length, 1, channels)`. For masks or a second
    sequence, use `F.scaled_dot_product_attention`.

    Args:
        heads: The number of heads, which divides the channels.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Residual(nk.LayerNorm(), nk.Attention(4)).output_shape((8, 8, 32))
        (8, 8, 32)
    """

    _held = *_PARTS, "heads"

    def __init__(self, heads: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.heads = checks.integer("Attention: heads", heads, at_least=1)
        self.query, self.key, self.value, self.output = (_Projection(1) for _ in _PARTS)

    def forward(self, x: Any) -> Any:
        if len(x.shape) < 3:
            raise ShapeError(
                f"{self!r} takes sequences shaped (length, channels) or images, but gets "
                f"{x.shape[1:]}."
            )
        if (channels := x.shape[-1]) % self.heads:
            fix = " Give Arrays sequences as (samples, length, 1, channels)." * (channels == 1)
            raise ShapeError(
                f"{self!r} needs a multiple of {self.heads} channels, but gets {channels}.{fix}"
            )
        by_head = x.shape[0], -1, self.heads, channels // self.heads
        q, k, v = (
            F.reshape(part(x), by_head).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        )
        return self.output(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))
