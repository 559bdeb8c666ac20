"""Takes an array of any size in small pieces, in the order in which a file holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nbkit.images.boxes import Box
from nbkit.images.writing.result import ResultStack

MOST_VALUES = 2**21


class Pieces(NamedTuple):
    """An array that is read a box at a time."""

    shape: tuple[int, ...]
    read: Callable[[Box], np.ndarray]
    samples: int = 1
    """How many values `read` may handle for each that it gives."""

    @classmethod
    def of(cls, result: ResultStack, axes: str, shape: tuple[int, ...]) -> Pieces:
        """Return the array of one of a result's layouts."""
        is_last = axes[-1] in "SC"
        return cls(shape, result.array(axes, shape).__getitem__, 1 if is_last else result.samples)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Pieces:
        return self._replace(read=lambda box: function(self.read(box)))

    def box(self, at: tuple[int, ...], *spans: tuple[int, int]) -> np.ndarray:
        """Return `array[at]`, with its first axes cut to some starts and lengths."""
        given = [*((index, 1) for index in at), *spans]
        given += [(0, side) for side in self.shape[len(given) :]]
        ends = zip(given, self.shape, strict=True)
        values = self.read(tuple(slice(a, min(a + n, side)) for (a, n), side in ends))
        return values.reshape(values.shape[len(at) :])

    def bands(self, at: tuple[int, ...] = (), multiple: int = 1) -> Iterator[np.ndarray]:
        """Yield `array[at]` in C order. A `multiple` keeps that many of its first axis together."""
        length, *rest = self.shape[len(at) :]
        step = MOST_VALUES // self.samples // math.prod(rest)
        if not step and rest and multiple == 1:
            for index in range(length):
                yield from self.bands((*at, index))
            return
        step = max(step // multiple, 1) * multiple
        for start in range(0, length, step):
            yield self.box(at, (start, step))

    def tiles(self, row_axis: int, rows: int, columns: int) -> Iterator[np.ndarray]:
        """Yield the tiles of each page, row by row. Those at the edges are smaller."""
        height, width, *samples = self.shape[row_axis:]
        step = max(MOST_VALUES // math.prod((rows, columns, self.samples, *samples)), 1) * columns
        for at in np.ndindex(self.shape[:row_axis]):
            for top in range(0, height, rows):
                for left in range(0, width, step):
                    some = self.box(at, (top, rows), (left, step))
                    yield from (some[:, i : i + columns] for i in range(0, some.shape[1], columns))
