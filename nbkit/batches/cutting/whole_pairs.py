"""The images and volumes that crops are cut from, in full or in boxes, for scoring and viewing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from nbkit.backend import Shape
from nbkit.batches.batches import FIXED_SEED
from nbkit.batches.cutting.cutter import Cutter
from nbkit.batches.cutting.image_pairs import ImagePairs
from nbkit.batches.cutting.self_supervision import DIAGONAL
from nbkit.batches.cutting.volumes import tile_starts
from nbkit.batches.preprocessing import Preprocessing
from nbkit.images.objects import label_files
from nbkit.images.objects.numbering import UNLABELLED, Box

MOST_VOXELS = 2**24
"""A larger volume is scored in parts of whole planes, so that it need not fit in memory."""

Pair = tuple[np.ndarray, np.ndarray]


class WholePairs:
    """Each image or volume of some `Crops` with its target, preprocessed as held-out data is."""

    def __init__(self, cutter: Cutter, preprocessing: Preprocessing) -> None:
        self.pairs, self._preprocessing = cutter.pairs.as_recorded(), preprocessing
        self._cutter, self._along = cutter, cutter.pairs.volumes.along
        self.shapes: list[Shape] = [
            (len(planes), *self.pairs.sizes[planes[0]])[0 if self._along else 1 :]
            for planes in self.pairs.volumes.planes
        ]
        """The sides of each input."""

    def __iter__(self) -> Iterator[Pair]:
        """Yield the readable pairs, with a volume of over `MOST_VOXELS` in several parts."""
        return self._all_of(self.pairs)

    def part(self, number: int, box: Box = ()) -> Pair | None:
        """Return a box of an input and its target, or None if it is unreadable.

        Only the planes in the box are decoded.
        """
        return self._part(self.pairs, number, box)

    def labels(self, number: int, box: Box, target: np.ndarray) -> np.ndarray:
        """Return the files' numbered objects in a box, given the `target` that `part` gives."""
        planes, within = self._planes(number, box)
        ignore, unlabelled = self._preprocessing.targets.ignore, np.isnan(target[..., 0])
        true = label_files.read(self.pairs.targets, planes, ignore, within)
        true[unlabelled.reshape(true.shape)] = UNLABELLED
        return true.reshape(unlabelled.shape)

    def self_supervised(self) -> Iterator[Pair]:
        """Yield the largest crops that cover each image, with the pixels that training takes."""
        lattice = self.pairs.lattice
        assert lattice is not None
        for pair in self._all_of(self._cutter.pairs):
            sides = height, width = pair[0].shape[-3:-1]
            if lattice == DIAGONAL:
                height = width = min(sides)
            for top, left in itertools.product(*map(tile_starts, sides, (height, width))):
                box = np.s_[..., top : top + height, left : left + width, :]
                x, y = (np.ascontiguousarray(lattice.taken(side[box])) for side in pair)
                yield x, y

    def _all_of(self, pairs: ImagePairs) -> Iterator[Pair]:
        for number, shape in enumerate(self.shapes):
            boxes: list[Box] = [()]
            if self._along:
                most = max(MOST_VOXELS // math.prod(shape[1:]), self._cutter.depth)
                ends = np.linspace(0, shape[0], -(-shape[0] // most) + 1).astype(int).tolist()
                boxes = [(slice(*pair),) for pair in itertools.pairwise(ends)]
            yield from filter(None, (self._part(pairs, number, box) for box in boxes))

    def _planes(self, number: int, box: Box) -> tuple[list[int], Box]:
        """Return the planes in a box, and its rows and columns."""
        box = *[slice(None)] * (not self._along), *box, *[slice(None)] * 3
        return self.pairs.volumes.planes[number][box[0]], box[1:3]

    def _part(self, pairs: ImagePairs, number: int, box: Box) -> Pair | None:
        planes, within = self._planes(number, box)
        if (pair := pairs.window(planes, *within)) is None:
            return None
        x, y = (side[None] if self._along else side for side in pair)
        x, y = self._preprocessing.apply(x, y, FIXED_SEED, planes[0])
        return x[0], y[0]
