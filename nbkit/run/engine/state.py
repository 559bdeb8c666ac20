"""What an engine hands out: its state between two steps, and the result of a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbkit.base.threads import cached_property
from nbkit.optim import Optimizer
from nbkit.run.engine.overrides import Overrides


@dataclass(frozen=True)
class Group:
    """An optimizer in use. `count` is its number of updates since its state was zero."""

    optimizer: Optimizer
    count: int = 0
    frozen: bool = False


@dataclass(frozen=True)
class State:
    """All that training changes, in PyTorch's layouts. Nothing writes to these arrays."""

    weights: dict[str, np.ndarray]
    moments: dict[str, np.ndarray]
    """The optimizers' state, under "<weight's key>/<state's name>". A `TorchOptimizer`'s is two
    arrays under its group's name."""
    groups: dict[str, Group]
    overrides: Overrides = field(default_factory=Overrides)
    averages: dict[str, np.ndarray] = field(default_factory=dict)
    """The trained parameters' moving averages, or what a `TorchOptimizer`'s `eval` makes them."""

    def get_weights(self, averaged: bool) -> dict[str, np.ndarray]:
        return self.weights | self.averages if averaged else self.weights

    @cached_property
    def nbytes(self) -> int:
        parts = self.weights, self.moments, self.averages
        return sum(array.nbytes for part in parts for array in part.values())


class StepResult(NamedTuple):
    """A finished step. If it is not `finite`, it changed nothing."""

    finite: bool
    loss: float
    rates: list[float]
    squared_norms: list[float]
    terms: list[float]
