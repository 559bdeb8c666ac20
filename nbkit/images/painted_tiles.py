"""The pixels that the strokes on one image cover, kept only for the tiles that they touch."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.images import boxes
from nbkit.images.boxes import Window
from nbkit.images.strokes import UNLABELLED, Stroke, paint

SIDE = 128
KEPT_TILES = 4096
"""Of the latest, so that a new stroke redraws only the tiles that it touches."""
SPOTS = 32
"""So many pixels stand for each stroke in each tile."""
UNTOUCHED = -2
"""What a tile holds where no stroke has painted or erased."""

Cell = tuple[int, ...]


class PaintedTile(NamedTuple):
    """A square of `SIDE` pixels, and what is left in it of each stroke that has not erased."""

    values: np.ndarray
    strokes: np.ndarray
    """The positions of those strokes among the ones that were drawn."""
    areas: np.ndarray
    spots: np.ndarray
    """Evenly spread pixels of each, as (stroke, spot, 2), in the image's rows and columns."""


class PaintedTiles:
    """The strokes on the `region` of an image, oldest first."""

    def __init__(self, strokes: Sequence[Stroke], region: Window) -> None:
        self.strokes, self._region, self._tiles = strokes, region, dict[Cell, PaintedTile]()
        self.cells = defaultdict[Cell, list[int]](list)
        """The positions of the strokes that may touch each tile."""
        for position, stroke in enumerate(strokes):
            box = boxes.overlap(stroke.box([span.stop for span in region]), region)
            for cell in itertools.product(*boxes.cell_ranges(box, (SIDE, SIDE))):
                self.cells[cell].append(position)

    def tile(self, cell: Cell) -> PaintedTile:
        """Return one of the `cells`."""
        if cell not in self._tiles:
            ends = tuple((span.start, span.stop) for span in self._region)
            strokes = tuple(self.strokes[position] for position in self.cells[cell])
            self._tiles[cell] = _drawn(strokes, cell, ends)
        return self._tiles[cell]

    def lay_over(self, mask: np.ndarray, corner: Sequence[int], erased: float = UNLABELLED) -> None:
        """Put the strokes into a box of a mask whose first pixel is at (y, x) = `corner`."""
        box = tuple(slice(at, at + side) for at, side in zip(corner, mask.shape, strict=True))
        for cell in itertools.product(*boxes.cell_ranges(box, (SIDE, SIDE))):
            if cell in self.cells:
                own = tuple(slice(SIDE * at, SIDE * (at + 1)) for at in cell)
                shared = boxes.overlap(own, box)
                values = self.tile(cell).values[boxes.within(shared, own)]
                part = mask[boxes.within(shared, box)]
                np.copyto(part, values, where=values >= 0)
                part[values == UNLABELLED] = erased


@functools.lru_cache(KEPT_TILES)
def _drawn(
    strokes: tuple[Stroke, ...], cell: Cell, ends: tuple[tuple[int, int], ...]
) -> PaintedTile:
    corner = np.multiply(cell, SIDE)
    starts, stops = (np.transpose(ends) - corner).clip(0, SIDE)
    owners = np.full((SIDE, SIDE), -1, np.int32)
    numbered = (stroke._replace(value=position) for position, stroke in enumerate(strokes))
    paint(owners[*map(slice, starts, stops)], numbered, (corner + starts).tolist())
    classes = [UNLABELLED if stroke.value is None else stroke.value for stroke in strokes]
    values = np.array([*classes, UNTOUCHED], np.int16)[owners]
    pixels = np.flatnonzero(values >= 0)
    pixels = pixels[owners.ravel()[pixels].argsort(kind="stable")]
    left, firsts, areas = np.unique(owners.ravel()[pixels], return_index=True, return_counts=True)
    chosen = pixels[firsts[:, None] + (2 * np.arange(SPOTS) + 1) * areas[:, None] // (2 * SPOTS)]
    return PaintedTile(values, left, areas, np.stack(np.divmod(chosen, SIDE), axis=-1) + corner)
