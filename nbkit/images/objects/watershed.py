"""Finds the objects in predicted maps, block by block.

A watershed divides each block's foreground into *basins*, one for each peak of the depth. Basins
that meet at a high enough *saddle* are then joined, also across blocks. That second step needs
only a few numbers for each basin, so an object may span any number of blocks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbkit.images.objects.numbering import neighbours

BLOCK_PIXELS = 2**21
PLATEAU = 0.85
"""Depths above this count as equal, which leaves most objects one basin."""


class Thresholds(NamedTuple):
    """What turns a model's maps into objects."""

    foreground: float = 0.5
    """A pixel belongs to an object if its probability is above this."""
    split: float = 0.5
    """Two peaks are two objects if the depth between them falls below this share of the lower."""
    least_confidence: float = 0.6
    """An object is dropped unless its mean probability lies this far from `foreground` to 1."""
    least_size: int = 0
    """A part with fewer pixels is added to a neighbour, or else dropped."""

    def as_scores(self) -> dict[str, float]:
        """Return the entries under which a validation logs the thresholds."""
        return {f"threshold/{name}": float(value) for name, value in self._asdict().items()}

    @classmethod
    def of_scores(cls, scores: Mapping[str, float]) -> Thresholds | None:
        """Return the thresholds that a validation logged, if it did."""
        if "threshold/split" not in scores:
            return None
        found = (round(float(scores[key]), 4) for key in cls().as_scores())
        foreground, split, confidence, size = found
        return cls(foreground, split, confidence, round(size))


class Basins:
    """The basins of one image or volume, numbered from 1, and the saddles between them."""

    def __init__(self, shape: tuple[int, ...], foreground: float) -> None:
        self.count = 0
        self._shape, self._foreground = shape, foreground
        self._peaks, self._sizes = [np.zeros(1, np.float32)], [np.zeros(1, np.int64)]
        self._probabilities: list[np.ndarray] = [np.zeros(1)]
        """The sum over each basin."""
        self._pairs, self._saddles = [np.zeros((0, 2), np.int64)], [np.zeros(0, np.float32)]
        self._faces: dict[tuple[int, tuple[int, ...]], tuple[np.ndarray, np.ndarray]] = {}
        """The last basins and depths of blocks, under an axis and the next block's corner."""

    def add(self, maps: np.ndarray, corner: tuple[int, ...] | None = None) -> np.ndarray:
        """Return the basin of each pixel of a block. Blocks lie on a grid, and come in order."""
        from skimage import measure, segmentation
        from skimage.morphology import local_maxima

        inside = maps[..., 0] > self._foreground
        depth = np.where(inside, np.minimum(maps[..., 1], np.float32(PLATEAU)), np.float32(-1))
        # A block that is flat has no local maximum.
        tops = local_maxima(depth, connectivity=1) | (depth == depth.max())
        markers, count = measure.label(tops & inside, return_num=True, connectivity=1)
        own = segmentation.watershed(-depth, markers, mask=inside)
        peaks = np.zeros(count + 1, np.float32)
        peaks[markers[tops]] = depth[tops]
        self._peaks.append(peaks[1:])
        self._sizes.append(np.bincount(own.ravel(), minlength=count + 1)[1:])
        self._probabilities.append(np.bincount(own[inside], maps[..., 0][inside], count + 1)[1:])
        basins = np.where(inside, own + np.int64(self.count), 0)
        self.count += count
        corner = corner or (0,) * depth.ndim
        for axis, (first, second) in enumerate(neighbours(depth.ndim)):
            self._note_saddles(basins[first], depth[first], basins[second], depth[second])
            if (face := self._faces.pop((axis, corner), None)) is not None:
                self._note_saddles(*face, basins.take(0, axis), depth.take(0, axis))
            beyond = (*corner[:axis], corner[axis] + depth.shape[axis], *corner[axis + 1 :])
            if beyond[axis] < self._shape[axis]:
                self._faces[axis, beyond] = basins.take(-1, axis), depth.take(-1, axis)
        return basins

    def _note_saddles(
        self, basins: np.ndarray, depth: np.ndarray, others: np.ndarray, other_depth: np.ndarray
    ) -> None:
        """Keep the highest pass between each two basins that lie side by side in these arrays."""
        meet = (basins != others) & (basins > 0) & (others > 0)
        pairs = np.sort(np.stack([basins[meet], others[meet]], axis=1), axis=1)
        heights = np.minimum(depth[meet], other_depth[meet])
        order = np.lexsort((-heights, *pairs.T))
        highest = order[np.diff(pairs[order], axis=0, prepend=0).any(axis=1)]
        self._pairs.append(pairs[highest])
        self._saddles.append(heights[highest])

    @property
    def sizes(self) -> np.ndarray:
        """The number of pixels in each basin, after a 0 for the background."""
        return np.concatenate(self._sizes)

    def objects(self, thresholds: Thresholds) -> np.ndarray:
        """Return for each basin the number of its object, from 1 up, or 0 if it is in none."""
        peaks, sizes = np.concatenate(self._peaks).tolist(), self.sizes.tolist()
        saddles, parents = np.concatenate(self._saddles), list(range(self.count + 1))
        order = np.argsort(-saddles, kind="stable")
        passes = np.concatenate(self._pairs)[order].tolist(), saddles[order].tolist()

        def root(basin: int) -> int:
            while parents[basin] != basin:
                parents[basin] = parents[parents[basin]]
                basin = parents[basin]
            return basin

        for least in 0, thresholds.least_size:  # A part's size is known once it is whole.
            for pair, saddle in zip(*passes, strict=True):
                first, second = sorted(map(root, pair))
                is_shallow = saddle >= thresholds.split * min(peaks[first], peaks[second])
                if first != second and (is_shallow or min(sizes[first], sizes[second]) < least):
                    parents[second], peaks[first] = first, max(peaks[first], peaks[second])
                    sizes[first] += sizes[second]
        roots = np.array(list(map(root, range(self.count + 1))))
        sums = np.bincount(roots, np.concatenate(self._probabilities), len(roots))
        least_mean = self._foreground + thresholds.least_confidence * (1 - self._foreground)
        is_kept = np.greater_equal(sizes, thresholds.least_size)
        is_kept &= sums >= np.multiply(sizes, least_mean)
        roots *= is_kept[roots]
        return np.unique_inverse(roots).inverse_indices


def block_length(shape: tuple[int, ...]) -> int:
    """Return how many rows of an image, or planes of a volume, make one block."""
    return max(BLOCK_PIXELS // math.prod(shape[1:]), 1)


def labels_of(maps: np.ndarray, thresholds: Thresholds | None = None) -> np.ndarray:
    """Return the int32 label image for the maps of a whole image or volume.

    Example:
        >>> depth = np.array([[0, 0.9, 0.8, 0.9, 0.1, 0.6]])
        >>> labels_of(np.stack([depth > 0, depth], axis=-1)).tolist()
        [[0, 1, 1, 1, 1, 2]]
    """
    thresholds = thresholds or Thresholds()
    if maps.ndim > 3 and len(maps) == 1:
        return labels_of(maps[0], thresholds)[None]
    basins = Basins(maps.shape[:-1], thresholds.foreground)
    step, labels = block_length(maps.shape[:-1]), np.empty(maps.shape[:-1], np.int32)
    for start in range(0, len(maps), step):
        corner = start, *[0] * (labels.ndim - 1)
        labels[start : start + step] = basins.add(maps[start : start + step], corner)
    return basins.objects(thresholds).astype(np.int32)[labels]
