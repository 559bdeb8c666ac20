"""Finds how the whole numbers in a trace follow from the sizes of its tensors.

A trace is for one shape. To hold for others, it is made at several, and each number that differs
between them is replaced by a formula in the sides of earlier tensors.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from nbkit.backend import Shape

MOST_STRIDE = 64
MULTIPLES = 1, 2, 4, 8, 16, 32, 64, 128
"""What the sides of a model's images commonly have to be multiples of."""

Side = tuple[int, int]
"""The number of a tensor, and one of its axes."""


class SizeDependentError(ValueError):
    """Traces at several sizes differ in a way that no formula describes."""


class Formula(NamedTuple):
    """(`times` × the product of `sides` + `plus`) // `over`."""

    sides: Sequence[Side]
    times: int = 1
    plus: int = 0
    over: int = 1

    def evaluate(self, side: Callable[[int, int], Any]) -> Any:
        """Return the number, given a function from a tensor's number and an axis to its size."""
        value = functools.reduce(operator.mul, itertools.starmap(side, self.sides))
        value = value * self.times if self.times != 1 else value
        value = value + self.plus if self.plus else value
        return value // self.over if self.over != 1 else value


class Sizes:
    """The sides of the tensors so far, each with its value in every trace."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Side] = {}

    def add(self, tensor: int, shapes: Sequence[Shape]) -> None:
        for axis, values in enumerate(zip(*shapes, strict=True)):
            if len(set(values)) > 1:
                self._known.setdefault(values, (tensor, axis))

    def formula(self, values: Sequence[int]) -> int | Formula:
        """Return the one number that all traces have, or else the formula that gives each's."""
        if len(set(values)) == 1:
            return values[0]
        if (side := self._known.get(tuple(values))) is not None:
            return Formula([side])
        for count in 1, 2, 3, 4:
            for factors in itertools.combinations_with_replacement(self._known, count):
                products = list(map(math.prod, zip(*factors, strict=True)))
                if (line := _line(products, values)) is not None:
                    return Formula([self._known[factor] for factor in factors], *line)
        raise SizeDependentError("it computes a number from the input's size")


def _line(xs: Sequence[int], ys: Sequence[int]) -> tuple[int, int, int] | None:
    """Return `times`, `plus` and `over` of the line through all points, if there is one."""
    (x0, y0), *_, (x1, y1) = sorted(zip(xs, ys, strict=True))
    times, over = Fraction(y1 - y0, x1 - x0 or 1).as_integer_ratio()
    plus = y0 * over - times * x0
    fits = all(times * x + plus == y * over for x, y in zip(xs, ys, strict=True))
    return (times, plus, over) if fits else None


def same(values: Sequence[Any], what: str) -> Any:
    """Return the value that all traces have, or raise."""
    if any(value != values[0] for value in values):
        raise SizeDependentError(f"{what} depends on the input's size")
    return values[0]


def batch_shapes(sample: Shape, steps: Shape = (), stride: int = MOST_STRIDE) -> list[Shape]:
    """Return shapes to trace at. With `steps`, each spatial side grows by multiples of its own.

    All sizes vary independently, so that no formula fits by chance. They still do after the
    model has shrunk them by its `stride`.
    """
    if not steps:
        return [(count, *sample) for count in (2, 3, 5)]
    units = [(stride // step | 1) * step for step in steps]
    growth = [(1, 2, 4), (0, 0, 0), (4, 1, 3), (2, 3, 1), (3, 7, 2), (6, 4, 5)]
    return [
        (count, *grown(sample, map(operator.mul, each, units)))
        for count, each in zip((3, 2, 2, 4, 3, 2), growth, strict=True)
    ]


def least_steps(rank: int, step: int, is_taken: Callable[[Shape], bool]) -> Shape:
    """Return a step for each spatial axis, given one that a model takes along all of them.

    Only those of volumes are searched, whose coarse axis is commonly halved less often.
    """
    steps = (step,) * rank
    for axis in range(rank) if rank > 2 else ():
        while steps[axis] > 1:
            if not is_taken(smaller := (*steps[:axis], steps[axis] // 2, *steps[axis + 1 :])):
                break
            steps = smaller
    return steps


def grown(sample: Shape, amounts: Iterable[int]) -> Shape:
    """Return a sample's shape with the first of some amounts added to its spatial sides."""
    return *map(operator.add, sample[:-1], amounts), sample[-1]
