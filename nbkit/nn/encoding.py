"""How the values that a trained model sees and gives relate to those in the user's images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbkit.data.finishing import UNIT, Range


@dataclass(frozen=True)
class Encoding:
    inputs: Range = UNIT
    targets: Range = UNIT
    head: str | None = None
    """"sigmoid" or "softmax" if the loss took the output as logits."""

    def decode(self, output: np.ndarray) -> np.ndarray:
        """In place: an output in the targets' own units."""
        if self.head == "sigmoid":
            output[...] = 0.5 + 0.5 * np.tanh(0.5 * output)
        elif self.head == "softmax":
            np.exp(output - output.max(axis=-1, keepdims=True), out=output)
            output /= output.sum(axis=-1, keepdims=True)
        return self.targets.undo(output)
