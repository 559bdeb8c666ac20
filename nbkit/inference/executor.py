"""Where `restore` has its model run: in this thread, unless workers do it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nbkit.inference.predictor import Predictor

A = TypeVar("A")
R = TypeVar("R")


class ExecutorLostError(ConnectionError):
    """Nothing more can be computed, whatever the file."""


class Executor:
    """Calls functions of a model, each as it is submitted.

    `predictor` is the model in this process, which lays out the tiles.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    @property
    def ahead(self) -> int:
        """How many calls are worth submitting before the first of them is waited for."""
        return 0

    def submit(self, function: Callable[[Predictor, A], R], argument: A) -> Callable[[], R]:
        """Start a call, and return the function that waits for its result."""
        result = function(self.predictor, argument)
        return lambda: result

    def __enter__(self) -> Executor:
        return self

    def __exit__(self, *exception: object) -> None:
        """Drop the calls that have not begun."""
