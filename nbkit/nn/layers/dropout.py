"""The layer that zeroes values at random."""

from __future__ import annotations

from typing import Any

import nbkit.functional as F
from nbkit.base.arguments import argument
from nbkit.nn.module import Module


class Dropout(Module):
    """While training, zeroes some of the values and scales up the rest, as `torch.nn.Dropout`.

    Which values depends only on the seed, the step and the sample, on every back end.

    Args:
        rate: The share of the values that is zeroed.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Sequential(nk.Dense(64), nk.Dropout(0.2), nk.Dense(10)).output_shape((20,))
        (10,)
    """

    rate: float = argument(default=0.5, at_least=0, below=1)

    def forward(self, x: Any) -> Any:
        return dropped(x, self.rate) if self.training else x


def dropped(x: Any, rate: float) -> Any:
    threshold = round(rate * 2**24) / 2**24  # The random numbers have 24 bits.
    return F.where(F.rand_like(x) < threshold, 0, x * (1 / (1 - rate)))
