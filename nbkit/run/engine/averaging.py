"""An exponential moving average of the trained parameters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nbkit.backend import Array, Buffer, Device, Plan
from nbkit.graph.lowering import lower
from nbkit.graph.node import placeholder, where


class MovingAverage:
    """Follows the array `weights`. `values` is laid out like it."""

    def __init__(self, decay: float, weights: Array, device: Device) -> None:
        self._decay, self._weights = decay, weights
        self.values = device.zeros(weights.size)
        self.values[...] = weights

    def share(self, step: int) -> float:
        """Return the share that the weights get after step number `step`.

        It starts high, as in TensorFlow, so that the random starting weights are soon forgotten.
        """
        return 1 - min(self._decay, (2 + step) / (11 + step))

    def record(self, plan: Plan, share: Buffer, halted: Buffer) -> None:
        """Add the update, which does nothing in a step that has halted."""
        buffers = Buffer.of(self.values), Buffer.of(self._weights), share, halted
        inputs = {placeholder((buffer.size,)): buffer for buffer in buffers}
        old, new, amount, flag = inputs
        lower(plan, [(where(flag, old, old + amount * (new - old)), buffers[0])], inputs)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        trained = self._weights.copy()
        try:
            self._weights[...] = self.values
            yield
        finally:
            self._weights[...] = trained
