"""Chooses the rows of arrays and datasets for each batch, from the seed and its place alone."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import random
from nbkit.base.random import Purpose


class RowOrder(NamedTuple):
    """How rows are taken in each pass, if not all once: as a `DataLoader`'s sampler takes them."""

    weights: np.ndarray | None = None
    """To which the rows' chances are proportional."""
    replacement: bool = False
    """Whether rows with `weights` may come again in one pass."""
    samples: int | None = None
    """The number of rows in an epoch. By default, all."""
    multiple: int = 1
    """The end of a pass is dropped, so that its length is a multiple of this."""


class Shuffler:
    """Goes through `count` rows, but for the `excluded` ones, again and again."""

    def __init__(self, count: int, excluded: Collection[int], order: RowOrder) -> None:
        self._given, self._count = (count, excluded, order), count - len(excluded)
        self.order, self._weights = order, order.weights
        self._kept = np.delete(np.arange(count), list(excluded)) if excluded else None
        available = self._count
        if self._weights is not None:
            self._weights = self._weights if self._kept is None else self._weights[self._kept]
            if not (available := int(np.count_nonzero(self._weights))):
                raise ValueError("No sample with a weight above 0 is left to train on.")
        samples = order.samples or self._count
        self.epoch_rows = samples - samples % order.multiple or samples
        size = samples if order.replacement else min(samples, available)
        self._pass_rows = size - size % order.multiple or size
        self._pass = functools.lru_cache(4)(self._draw_pass)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shuffler, self._given

    def without(self, excluded: Collection[int]) -> Shuffler:
        return Shuffler(self._given[0], excluded, self.order)

    def rows(self, seed: int, first: int, count: int, shuffle: bool = True) -> np.ndarray:
        """Return `count` rows from place `first` on. `shuffle` gives each pass its own order."""
        passes, rows = np.divmod(first + np.arange(count), self._pass_rows)
        for number in range(passes[0], passes[-1] + 1) if shuffle else ():
            rows[passes == number] = self._pass(seed, number)[rows[passes == number]]
        return rows if self._kept is None else self._kept[rows]

    def _draw_pass(self, seed: int, number: int) -> np.ndarray:
        if (weights := self._weights) is None:
            return random.permutation(seed, Purpose.ORDER, number, self._count)
        if self.order.replacement:
            ends = weights.cumsum()
            places = random.uniform(seed, Purpose.ORDER, number, self._pass_rows) * ends[-1]
            return np.searchsorted(ends, places, "right")
        # Each row arrives after an exponential wait, at a rate of its weight.
        possible = np.flatnonzero(weights)
        waits = -np.log1p(-random.uniform(seed, Purpose.ORDER, number, len(possible)))
        return possible[np.argsort(waits / weights[possible], kind="stable")]
