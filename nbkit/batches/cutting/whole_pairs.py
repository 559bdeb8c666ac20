"""The images and volumes that crops are cut from, in full or in boxes, for scoring and viewing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from nbkit.backend import Shape
from nbkit.base import random
from nbkit.batches.batches import FIXED_SEED
from nbkit.batches.cutting.cutter import Cutter
from nbkit.batches.cutting.image_pairs import ImagePairs
from nbkit.batches.cutting.self_supervision import DIAGONAL
from nbkit.batches.cutting.volumes import tile_starts
from nbkit.batches.preprocessing import Preprocessing
from nbkit.images.boxes import Box
from nbkit.images.objects import label_files
from nbkit.images.objects.numbering import UNLABELLED, numbered

MOST_VOXELS = 2**24
"""A larger volume is scored in parts of whole planes, so that it need not fit in memory."""
LARGE_BOX = {2: (1024, 1024), 3: (32, 256, 256)}
"""The most that a part of a large image, or of a large volume, has along each side."""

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
        """Yield the readable pairs, each in its `boxes`."""
        return self._all_of(self.pairs)

    def boxes(self, number: int) -> list[Box]:
        """Return the parts of an image or a volume: one, unless it might not fit in memory."""
        most = shape = self.shapes[number]
        if self.pairs.is_large:
            most = LARGE_BOX[len(shape)]
        elif self._along:
            most = max(MOST_VOXELS // math.prod(shape[1:]), self._cutter.depth), *shape[1:]
        ends = (
            np.linspace(0, n, -(-n // m) + 1).astype(int) for n, m in zip(shape, most, strict=True)
        )
        spans = ([slice(*pair) for pair in itertools.pairwise(each.tolist())] for each in ends)
        return list(itertools.product(*spans))

    def part(self, number: int, box: Box = ()) -> Pair | None:
        """Return a box of an input and its target, or None if it is unreadable.

        Only the planes in the box are decoded, and of a large image only the box.
        """
        return self._part(self.pairs, number, box)

    def values(self, number: int, box: Box) -> np.ndarray:
        """Return the `label_files.values_of` a box of the label images."""
        planes, within = self._planes(number, box)
        ignore = self._preprocessing.targets.ignore
        values = label_files.values_of(self.pairs.targets, planes, ignore, (within[0], within[1]))
        return values if self._along else values[0]

    def labels(self, number: int, box: Box, target: np.ndarray) -> np.ndarray:
        """Return the files' numbered objects in a box, given the `target` that `part` gives."""
        true = numbered(self.values(number, box))
        true[np.isnan(target[..., 0]).reshape(true.shape)] = UNLABELLED
        return true.reshape(target.shape[:-1])

    def counted(self, number: int) -> list[np.ndarray]:
        """Return `label_files.counted` for the planes of a large image or volume."""
        masks = self.pairs.targets.take(self.pairs.volumes.planes[number])
        return label_files.counted(masks, self._preprocessing.targets.ignore)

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
        for number in range(len(self.shapes)):
            yield from filter(None, (self._part(pairs, number, box) for box in self.boxes(number)))

    def _planes(self, number: int, box: Box) -> tuple[list[int], Box]:
        """Return the planes in a box, and its rows and columns."""
        box = *[slice(None)] * (not self._along), *box, *[slice(None)] * 3
        return self.pairs.volumes.planes[number][box[0]], box[1:3]

    def _part(self, pairs: ImagePairs, number: int, box: Box) -> Pair | None:
        planes, within = self._planes(number, box)
        if (pair := pairs.window(planes, *within)) is None:
            return None
        x, y = (side[None] if self._along else side for side in pair)
        position, noise = planes[0], None
        if pairs.is_large:
            position = pairs.volumes.planes[number][0]
            noise = self._noise(number, box, x.shape[-1]) if self._preprocessing.noise else None
        x, y = self._preprocessing.apply(x, y, FIXED_SEED, position, noise=noise)
        return x[0], y[0]

    def _noise(self, number: int, box: Box, channels: int) -> np.ndarray:
        """Return a box of the normal numbers that the whole input would get."""
        shape, position = self.shapes[number], self.pairs.volumes.planes[number][0]
        *lines, columns = (
            range(n)[s] for n, s in zip(shape, (*box, *[slice(None)] * 3), strict=False)
        )
        firsts = np.ravel_multi_index(np.ix_(*lines, columns[:1]), shape).ravel() * channels
        where, count = (FIXED_SEED, random.Purpose.NOISE, position), len(columns) * channels
        return np.concatenate([random.normal(*where, count, first) for first in firsts.tolist()])
