"""What is gathered while a `forward` runs on symbolic tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbkit.backend import Shape
from nbkit.graph.node import Node, constant, placeholder

_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace | None:
    return _current.get()


class Term(NamedTuple):
    """A part of the loss: its value as it is logged, and as it is added."""

    value: Node
    weighted: Node
    weight: float | None
    """None for a sum of values that have different weights."""

    def plus(self, other: Term) -> Term:
        weight = self.weight if self.weight == other.weight else None
        return Term(self.value + other.value, self.weighted + other.weighted, weight)


class Trace:
    """The state of one run of a `forward`. Layers and parameters are `nn`'s, and opaque here."""

    def __init__(self, training: bool = False) -> None:
        self.training = training
        self.key = placeholder((2,))
        """Two random numbers that change with each training step."""
        self.is_random = False
        self.detaches = False
        """Whether no gradient is to flow through the tensors that are made now."""
        self.held = frozenset[str]()
        """The paths of the layers that use their running statistics even in training."""
        self.paths: dict[int, str] = {}
        """Where each of the model's layers is in it, by the layer's id."""
        self.parameters: dict[Any, Node] = {}
        """A placeholder for each of the model's parameters and running statistics."""
        self.values_read = set[Any]()
        """The parameters whose present `value` was looked at."""
        self.takes_others = True
        """Whether any other parameter is taken as a constant. If not, using one is a mistake."""
        self.build: Callable[[Trace, Any, Shape], None] | None = None
        """Makes the parameters of a layer that is called for the first time."""
        self.updates: dict[Any, Node] = {}
        """The running statistics' values after this step."""
        self.terms: dict[str, Term] = {}
        self.outputs: list[tuple[str, Node]] = []
        """What each call of a layer gave, under its path, and what was watched, under its name."""
        self.calls: list[list[Node]] = []
        """The tensors that each call of the whole model was given."""
        self._salts = itertools.count()

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def uniform(self, shape: Shape) -> Node:
        """Return random numbers in [0, 1) that depend on the key and on each one's place."""
        self.is_random = True
        return Node("uniform", (self.key,), shape, salt=next(self._salts))

    def value_of(self, parameter: Any) -> Node:
        """Return the node for a parameter's `value`."""
        if parameter in self.parameters:
            return self.updates.get(parameter, self.parameters[parameter])
        if self.takes_others:
            return constant(parameter.value)
        raise ValueError(
            f"{parameter!r} is not part of the model that is trained, which is the run's own copy. "
            "Make it in the model's __init__, keep it in an attribute or in a list or dict there, "
            "and use it through self. For a loss on weights, call self.add_loss in forward."
        )
