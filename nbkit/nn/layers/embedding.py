"""The layer that turns class numbers or tokens into vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.backend import Shape
from nbkit.base.arguments import argument
from nbkit.nn.layer_base import Uniform
from nbkit.nn.layers.weighted import Weighted


class Embedding(Weighted):
    """A trained vector for each whole number from 0, as `torch.nn.Embedding`.

    The output has the input's shape and one more axis. A number that has no vector gives NaN.

    Args:
        count: The number of vectors.
        features: The length of each.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Embedding(10, 32).output_shape((5,))
        (5, 32)
    """

    count: int = argument(at_least=1, at_most=2**24)
    features: int = argument(at_least=1)
    _decide_weights = "count", "features"

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, np.ndarray]:
        return {"weight": math.sqrt(3) * uniform((self.count, self.features))}  # A variance of 1.

    def forward(self, x: Any) -> Any:
        return F.embedding(x, self.weight)
