"""What a model is trained to do, as far as scoring its outputs depends on that."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nbkit.backend.elementwise import Function
from nbkit.nn import Loss
from nbkit.nn.access import head_of
from nbkit.nn.encoding import probabilities
from nbkit.nn.objective import Objective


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

    @classmethod
    def of(cls, objective: Objective, loss: Loss) -> Task:
        """Return the task of a model's graph with its loss."""
        graph, terms = objective.graph, objective.terms
        x, y, output = (n.shape[1:] for n in (graph.x, objective.target, graph.outputs[0]))
        head = head_of(loss, math.prod(output[-1:]))
        if head and graph.outputs[0].op in (Function.SIGMOID, "softmax"):
            raise ValueError(
                "This loss takes logits: remove the Sigmoid or softmax at the model's end."
            )
        metric = "accuracy" if head else "psnr" if output == y else None
        comparable = metric == "psnr" and len(x) == len(y) == 3 and x[2] == y[2]
        return cls(head, tuple(terms), metric, len(y) == 3, comparable)

    @property
    def validation_metric(self) -> str | None:
        """The score that validation logs beside the loss."""
        return self.metric if self.head or self.has_images else None

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Return a model's raw outputs as metrics and panels get them: never as logits."""
        return probabilities(outputs, self.head)
