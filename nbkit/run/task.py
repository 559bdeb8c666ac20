"""What a model is trained to do, as far as scoring its outputs depends on that."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nbkit.data.access import DataView
from nbkit.nn.encoding import probabilities
from nbkit.nn.objective import Outline


class Task(NamedTuple):
    """The head, the score and the baseline that a run's data and loss call for."""

    head: str | None
    """The function that turns logits into probabilities: "sigmoid", "softmax" or none."""
    terms: tuple[str, ...]
    """The names of the loss's terms, if it has several."""
    metric: str | None
    """The built-in score: "accuracy", "psnr", or none if outputs and targets differ in shape."""
    has_images: bool
    """Whether the targets are images, and not vectors."""
    has_baseline: bool
    """Whether an input, enlarged if need be, can be scored as if it were the output."""
    channels: int
    """Of the model's output."""
    weights: tuple[tuple[str, float | None], ...]
    """The terms whose weights can be changed, each with its own: None if it has several."""

    @classmethod
    def of(cls, outline: Outline, data: DataView) -> Task:
        x, y, (output, head, terms, weights, _) = data.x_shape, data.y_shape, outline
        metric = "accuracy" if head else "psnr" if output == y else None
        comparable = metric == "psnr" and len(x) == len(y) == 3 and x[2] == y[2]
        channels = math.prod(output[-1:])
        return cls(head, terms, metric, len(y) == 3, comparable, channels, tuple(weights.items()))

    @property
    def validation_metric(self) -> str | None:
        """The score that validation logs beside the loss."""
        return self.metric if self.head or self.has_images else None

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Return a model's raw outputs as metrics and panels get them: never as logits."""
        return probabilities(outputs, self.head)
