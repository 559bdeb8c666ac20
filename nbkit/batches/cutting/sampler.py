"""Chooses the image and the window of every crop, from the seed and the crop's number alone.

An image is chosen in proportion to its area. A set too large for memory is walked in a shuffled
order, anew on each pass, and a crop is drawn from a moving window on that walk: each image is
decoded once a visit, and serves many crops while it is in the window.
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
from nbkit.batches.cutting.anchors import Anchors
from nbkit.batches.cutting.large_pairs import Piece

VERSION = 1
"""Stored with a run. Any change to what this module draws needs a new one."""

WINDOW_PIXELS = 2**26
"""Fixed, so that batches do not depend on the cache. As 8-bit RGB it is 200 MB."""
FEWEST_IN_WINDOW = 16
WINDOW_VOXELS, FEWEST_SLABS = 2**27, 4
"""The same for volumes, where a visit to a plane decodes those around it too."""
MOST_CROPS_A_VISIT = 1024
"""For an image of average size. It keeps the window moving through a set of large photos."""
BLOCK = 1024
"""Crops are drawn this many at a time, as a call to NumPy costs more than a draw."""

Draw = tuple[int, float, float, int, float, *tuple[Piece, ...]]
"""An image's index, how far down and across it the window lies (0 to 1), a turn, and how deep the
image lies in a crop of a volume (0 to 1). That of a large image may add the piece to cut from."""


class Sampler:
    """Draws windows of `size` anywhere or, given `anchors`, on labelled pixels.

    The areas are those of planes. A `size` of three sides is that of a slab around the drawn plane.
    """

    nbytes = 0
    """The memory for the pieces that its draws name."""

    def __init__(
        self,
        areas: Sequence[int],
        size: Shape,
        anchors: Anchors | None = None,
        excluded: Collection[int] = (),
    ) -> None:
        self._given = areas, size, anchors, excluded
        self._size, self.anchors = size[-2:], anchors
        crop_area, depth = math.prod(size[-2:]), math.prod(size[:-2])
        self._turns = 8 if len(size) == 2 else 48
        unlabelled = anchors.unlabelled if anchors else ()
        self._kept = np.delete(np.arange(len(areas)), [*excluded, *unlabelled])
        if not self._kept.size:
            raise ValueError("No image with a labelled pixel is left to draw crops from.")
        areas = [areas[index] for index in self._kept.tolist()]
        area = np.asarray(areas, np.float64)
        mean = sum(areas) / len(areas)
        # Crops of volumes are few and slow to train on, so the window has to move on sooner.
        least = max(crop_area, mean * depth / MOST_CROPS_A_VISIT)
        self._weights = np.maximum(np.rint(area / least), 1)
        self._total = int(self._weights.sum())
        in_window = max(WINDOW_PIXELS / mean, FEWEST_IN_WINDOW)
        if depth > 1:
            in_window = max(WINDOW_VOXELS / mean / depth, FEWEST_SLABS)
            in_window = len(areas) if sum(areas) <= WINDOW_VOXELS else in_window
        self._window = self._total * in_window / len(areas)
        self._block = functools.lru_cache(8)(self._draw_block)
        self._walk = functools.lru_cache(4)(self._shuffle)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, self._given

    def without(self, excluded: Collection[int]) -> Sampler:
        return Sampler(*self._given[:3], excluded) if excluded else self

    def draws(self, seed: int, first: int, count: int) -> list[Draw]:
        columns = (column.tolist() for column in self.columns(seed, first, count))
        return list(zip(*columns, strict=True))

    def columns(self, seed: int, first: int, count: int) -> list[np.ndarray]:
        """Return the same draws as an array for each field."""
        block, start = divmod(first, BLOCK)
        blocks = [self._block(seed, block + i) for i in range(-(-(start + count) // BLOCK))]
        joined = blocks[0] if len(blocks) == 1 else map(np.concatenate, zip(*blocks, strict=True))
        return [column[start : start + count] for column in joined]

    def _draw_block(self, seed: int, block: int) -> tuple[np.ndarray, ...]:
        numbers = random.uniform(seed, Purpose.WINDOWS, block, 5 * BLOCK)
        which, down, across, turn, deep = numbers.reshape(5, BLOCK)
        if self._window >= self._total:
            images = np.searchsorted(self._weights.cumsum(), which * self._total, "right")
        else:
            places = block * BLOCK + np.arange(BLOCK) + (which * self._window).astype(np.int64)
            passes, within = np.divmod(places, self._total)
            images = np.empty(BLOCK, np.int64)
            for number in np.unique(passes).tolist():
                order, ends = self._walk(seed, number)
                here = passes == number
                images[here] = order[np.searchsorted(ends, within[here], "right")]
        images = self._kept[images]
        if self.anchors is not None:
            which = random.uniform(seed, Purpose.ANCHORS, block, BLOCK)
            places = np.stack([down, across], axis=1)
            down, across = self.anchors.windows(images, which, places, self._size).T
        return images, down, across, (self._turns * turn).astype(int), deep

    def _shuffle(self, seed: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        order = random.permutation(seed, Purpose.ORDER, number, len(self._weights))
        return order, self._weights[order].cumsum()
