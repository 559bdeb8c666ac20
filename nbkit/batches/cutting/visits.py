"""Chooses the crops of large images, so that each piece that is decoded serves many of them.

A *visit* draws a pixel, and stands for the cell of a fixed grid that it is in. A crop takes one of
the latest visits, and lies around a pixel of its cell. So pixels are drawn as often as without
visits, and the result depends on neither the files' chunks nor the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.base import random
from nbkit.base.random import Purpose
from nbkit.batches.cutting.large_anchors import LargeAnchors
from nbkit.batches.cutting.large_pairs import Piece
from nbkit.batches.cutting.sampler import BLOCK, Sampler
from nbkit.batches.cutting.volumes import Volumes

FLAT_CELL, DEEP_CELL = (1, 256, 256), (8, 48, 48)
OPEN_VALUES, FEWEST_OPEN, MOST_OPEN = 2**24, 8, 128
"""Crops are drawn from as many visits as have about so many values in their pieces."""
COVERINGS, FEWEST_CROPS = 2, 32
"""A visit gives enough crops to cover its piece so many times."""


class VisitSampler(Sampler):
    """Draws windows of `span` for crops of `size`, each with the piece that it lies in.

    `values` is the number of floats that an input pixel takes with its target.
    """

    anchors: LargeAnchors | None

    def __init__(
        self,
        volumes: Volumes,
        sizes: Sequence[tuple[int, int]],
        size: Shape,
        values: int,
        areas: Sequence[int],
        span: Shape,
        anchors: LargeAnchors | None = None,
        excluded: Collection[int] = (),
    ) -> None:
        super().__init__(areas, span, anchors, excluded)
        self._own = volumes, sizes, size, values
        self._volumes, self._span = volumes, np.array((1, *span)[-3:])
        self._cell = np.array(DEEP_CELL if volumes.along else FLAT_CELL)
        depths = np.array(list(map(len, volumes.planes)))[volumes.numbers]
        self._shapes = np.column_stack([depths, sizes])
        pixels = int(np.minimum(self._cell + 3 * self._span // 2, self._shapes.max(axis=0)).prod())
        self._open = int(np.clip(OPEN_VALUES // (pixels * values), FEWEST_OPEN, MOST_OPEN))
        self._crops = max(COVERINGS * pixels // math.prod(size), FEWEST_CROPS)
        self.nbytes = 5 * self._open * pixels * values
        """The pieces of the open visits, as float32, and a quarter more."""
        self._is_kept = np.isin(np.arange(len(areas)), self._kept)
        if anchors is not None:
            planes = anchors.planes
            cells = np.column_stack([volumes.positions[planes], anchors.spots]) // self._cell
            grid = len(volumes.planes), *(self._shapes.max(axis=0) // self._cell + 1)
            numbers = np.ravel_multi_index((volumes.numbers[planes], *cells.T), grid)
            order = numbers.argsort(kind="stable")
            self._order = order = order[self._is_kept[planes[order]]]
            self._cells, self._ends = numbers[order], np.append(0, anchors.weights[order].cumsum())
        self._piece = functools.lru_cache(4 * MOST_OPEN)(self._piece_of)

    def __reduce__(self) -> tuple[Any, ...]:
        return VisitSampler, (*self._own, *self._given)

    def without(self, excluded: Collection[int]) -> VisitSampler:
        return (
            VisitSampler(*self._own, *self._given[:2], self.anchors, excluded) if excluded else self
        )

    def _draw_block(self, seed: int, block: int) -> tuple[np.ndarray, ...]:
        numbers = random.uniform(seed, Purpose.WINDOWS, block, 8 * BLOCK).reshape(8, BLOCK)
        which, turn, within, offsets = numbers[0], numbers[1], numbers[2:5].T, numbers[5:].T
        visits = (block * BLOCK + np.arange(BLOCK)) // self._crops + (which * self._open).astype(
            int
        )
        first = int(visits.min())
        words = random.bits(seed, Purpose.ORDER, 0, 3 * (visits.max() + 1 - first), 3 * first)
        of_visits = random.to_uniform(words).reshape(-1, 3)[visits - first]
        pixels_of = self._anywhere if self.anchors is None else self._on_anchors
        images, spots = pixels_of(of_visits, within)
        offsets = 0.25 + offsets / 2  # The pixel lies in the middle half, which keeps pieces small.
        room = self._shapes[images, 1:] - self._span[1:]
        corners = (spots - (offsets[:, 1:] * self._span[1:]).astype(int)).clip(0, room)
        down, across = ((corners + 0.5) / (room + 1)).T
        cells = np.column_stack([self._volumes.positions[images], spots]) // self._cell
        places = np.column_stack([self._volumes.numbers[images], cells]).tolist()
        pieces = np.fromiter((self._piece(*place) for place in places), object, BLOCK)
        return images, down, across, (self._turns * turn).astype(int), offsets[:, 0], pieces

    def _anywhere(self, visits: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a plane and a pixel for each crop, from its visit's random numbers and its own."""
        visited = self._kept[
            self._weights.cumsum().searchsorted(visits[:, 0] * self._total, "right")
        ]
        shapes, volumes = self._shapes[visited], self._volumes
        drawn = np.column_stack([volumes.positions[visited], visits[:, 1:] * shapes[:, 1:]])
        starts = drawn.astype(int) // self._cell * self._cell
        spots = starts + (within * np.minimum(self._cell, shapes - starts)).astype(int)
        images = np.array([volumes.of(i)[z] for i, z in zip(visited, spots[:, 0], strict=True)])
        return np.where(self._is_kept[images], images, visited), spots[:, 1:]

    def _on_anchors(self, visits: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.anchors is not None
        ends, cells = self._ends, self._cells
        visited = cells[ends[1:-1].searchsorted(visits[:, 0] * ends[-1], "right")]
        first, stop = cells.searchsorted(visited), cells.searchsorted(visited, "right")
        places = ends.searchsorted(ends[first] + within[:, 0] * (ends[stop] - ends[first]), "right")
        chosen = self._order[(places - 1).clip(first, stop - 1)]
        return self.anchors.planes[chosen], self.anchors.spots[chosen]

    def _piece_of(self, number: int, *cell: int) -> Piece:
        """Return the box that holds all the crops around the pixels of a volume's cell."""
        planes, span = self._volumes.planes[number], self._span
        shape, start = self._shapes[planes[0]], self._cell * cell
        room = np.maximum(shape - span, 0)
        first = (start - 3 * span // 4).clip(0, room).tolist()
        stop = np.minimum((start + self._cell - 1 - span // 4).clip(0, room) + span, shape).tolist()
        return Piece(tuple(planes[first[0] : stop[0]]), *map(range, first[1:], stop[1:]))
