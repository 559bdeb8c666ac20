"""What a layer is given when it adds itself to a plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from nbkit.backend import Buffer, Plan, ops

Backward = Callable[[Buffer, bool], Buffer | None]
"""Takes the output's gradient, and whether the input's is wanted. Gives that, if so.

It records the gradients of the layer's parameters either way.
"""


@dataclass(frozen=True)
class Part:
    """The `rows` of a batch of `batch_size`, whose other rows other ranks work on."""

    rows: range
    batch_size: int
    total: Callable[[Sequence[Buffer], float], object]
    """Adds what replaces each buffer with its sum over the ranks, times a factor."""

    @property
    def share(self) -> float:
        return len(self.rows) / self.batch_size


@dataclass(frozen=True)
class Recording:
    plan: Plan
    training: bool = False
    key: Buffer | None = None
    """Two random numbers that change with each training step."""
    part: Part | None = None
    salts: Iterator[int] = field(default_factory=itertools.count)
    """One for each layer that uses the key."""
    afterwards: list[ops.Mix] = field(default_factory=list)
    """Changes to running statistics, which are made only if the step turns out finite."""


def chain(backwards: Sequence[Backward], learns: Sequence[bool]) -> Backward:
    """The backward pass of a chain. It stops where nothing earlier has anything to learn."""

    def backward(dy: Buffer, wanted: bool) -> Buffer | None:
        gradient: Buffer | None = dy
        for index in reversed(range(len(backwards))):
            if gradient is not None:
                gradient = backwards[index](gradient, wanted or any(learns[:index]))
        return gradient

    return backward
