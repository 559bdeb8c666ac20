"""Finds the objects in predicted maps, block by block.

Each block is divided into basins, which are whole objects but for those that the block cuts. Only
a few numbers are kept of each, and they are joined once all blocks are done. So an object may span
any number of blocks, and no pixel's label depends on where those meet.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.images.boxes import Box, widened, within
from nbkit.images.objects import grid
from nbkit.images.objects.basins import TOP, Saddles, divided, reduced

PLATEAU = 0.85
"""Depths above this count as equal."""
MARGIN = 8
"""A block is divided with so many pixels around it. That leaves few basins of an object it cuts."""
_NOWHERE = np.iinfo(np.int64).max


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


def levels_of(maps: np.ndarray, foreground: float) -> np.ndarray:
    """Return both maps as the watershed takes them: in 16 bits, and 0 only in the background.

    Sums of these are exact in any order, and they take little room once compressed.
    """
    levels, inside = np.zeros(maps.shape, np.uint16), maps[..., 0] > foreground
    for channel, top in enumerate([1, PLATEAU]):
        scaled = np.rint(maps[..., channel][inside] * np.float32(TOP / top))
        levels[..., channel][inside] = scaled.clip(1, TOP)
    return levels


class Basins(NamedTuple):
    """What is kept of each basin, under its number. That of the background is 0."""

    peaks: np.ndarray
    sizes: np.ndarray
    probabilities: np.ndarray
    """The sum of their levels."""
    starts: np.ndarray
    """The flat index of the first pixel in the whole image."""

    @classmethod
    def of(cls, basins: np.ndarray, levels: np.ndarray, box: Box, shape: Sequence[int]) -> Basins:
        """Describe the basins in a box of an image. A number that it lacks has the size 0."""
        pixels = np.flatnonzero(basins)
        probabilities, depths = levels.reshape(-1, 2)[pixels].T
        each = cls(depths, np.ones_like(pixels), probabilities.astype(np.int64), pixels)
        own = each.grouped(basins.flat[pixels])
        at = np.unravel_index(own.starts * (own.sizes > 0), basins.shape)
        spots = tuple(indices + span.start for indices, span in zip(at, box, strict=True))
        return own._replace(starts=np.ravel_multi_index(spots, shape))

    def grouped(self, groups: np.ndarray) -> Basins:
        """Return the same for some groups of the basins, given each basin's group."""
        count = int(groups.max(initial=0)) + 1
        return Basins(
            reduced(np.maximum, self.peaks, groups, count),
            reduced(np.add, self.sizes, groups, count),
            reduced(np.add, self.probabilities, groups, count),
            reduced(np.minimum, self.starts, groups, count, _NOWHERE),
        )

    def are_objects(self, thresholds: Thresholds) -> np.ndarray:
        """Return which basins would be kept, if no other were joined to them."""
        foreground, _, confidence, size = thresholds
        least_mean = np.rint(TOP * (foreground + confidence * (1 - foreground)))
        return (self.sizes >= max(size, 1)) & (self.probabilities >= self.sizes * least_mean)

    def objects(self, saddles: Saddles, thresholds: Thresholds) -> np.ndarray:
        """Return each basin's object, or 0. Objects count from 1, in the order of `starts`."""
        groups = saddles.shallow_joined(self.peaks, thresholds.split)
        groups = saddles.between(groups).joined(
            self.grouped(groups).sizes, np.add, lambda _, size: size < thresholds.least_size
        )[groups]
        joined = self.grouped(groups)
        kept = np.flatnonzero(joined.are_objects(thresholds))
        numbers = np.zeros(len(joined.sizes), np.int32)
        numbers[kept[np.argsort(joined.starts[kept])]] = np.arange(1, len(kept) + 1)
        return numbers[groups]


class Watershed:
    """Finds the objects of one image or volume, whose `grid.blocks` it is given in their order."""

    def __init__(self, shape: Sequence[int], thresholds: Thresholds) -> None:
        self._shape, self._thresholds = shape, thresholds
        self._basins, self._saddles, self._count = list[Basins](), list[Saddles](), 0
        self._faces: dict[tuple[int, ...], np.ndarray] = {}
        """The basins in the last layer of a block, under the axis and the next block's corner."""

    def window(self, block: Box) -> Box:
        """Return the box of the maps that is needed for a block."""
        return widened(block, MARGIN, self._shape)

    def basins(self, block: Box, levels: np.ndarray) -> np.ndarray:
        """Return the basin of each pixel of a block, given the `levels_of` its `window`."""
        shape, thresholds, window = self._shape, self._thresholds, self.window(block)
        depth, core = np.ascontiguousarray(levels[..., 1]), within(block, window)
        basins = divided(depth, window, shape, thresholds.split)[core]
        own = Basins.of(basins, levels[core], block, shape)
        saddles = Saddles.of(basins, depth[core], block, shape)
        # Most saddles part two objects whatever other blocks hold, and many basins are specks.
        is_deep = saddles.levels / np.minimum(*own.peaks[[*saddles[:2]]]) < min(thresholds.split, 1)
        is_large = np.minimum(*own.sizes[[*saddles[:2]]]) >= thresholds.least_size
        saddles, is_kept = saddles.chosen(~(is_deep & is_large)), own.are_objects(thresholds)
        for needed in *saddles[:2], *(basins[layer] for layer in grid.cuts(block, shape)):
            is_kept[needed] = True
        is_kept[0] = not self._basins  # The first block brings the entry of the background.
        numbers = (self._count - 1 + np.cumsum(is_kept)).astype(np.int32) * is_kept
        self._count += int(is_kept.sum())
        self._basins.append(Basins(*(column[is_kept] for column in own)))
        self._saddles.append(saddles.between(numbers))
        self._join_faces(basins := numbers[basins], block, depth, window)
        return basins

    def _join_faces(self, basins: np.ndarray, block: Box, depth: np.ndarray, window: Box) -> None:
        """Note the saddles to the blocks before this one, and keep its faces for those after it."""
        corner = [span.start for span in block]
        for axis, span in enumerate(block):
            if span.start:
                both = np.stack([self._faces.pop((axis, *corner)), basins.take(0, axis)], axis)
                box = *block[:axis], slice(span.start - 1, span.start + 1), *block[axis + 1 :]
                across = Saddles.of(both, depth[within(box, window)], box, self._shape)
                self._saddles.append(across.chosen(across.places % len(block) == axis))
            if span.stop < self._shape[axis]:
                beyond = *corner[:axis], span.stop, *corner[axis + 1 :]
                self._faces[axis, *beyond] = basins.take(-1, axis)

    def objects(self) -> np.ndarray:
        """Return the object of each basin, once all blocks are done. It can be called once."""
        basins = Basins(*map(np.concatenate, zip(*self._basins, strict=True)))
        saddles = Saddles.merged(self._saddles)
        del self._basins, self._saddles
        return basins.objects(saddles, self._thresholds)


def labels_of(maps: np.ndarray, thresholds: Thresholds | None = None) -> np.ndarray:
    """Return the int32 label image for the maps of a whole image or volume.

    Example:
        >>> depth = np.array([[0, 0.9, 0.8, 0.9, 0.1, 0.6]])
        >>> labels_of(np.stack([depth > 0, depth], axis=-1)).tolist()
        [[0, 1, 1, 1, 1, 2]]
    """
    chosen, labels = thresholds or Thresholds(), np.empty(maps.shape[:-1], np.int32)
    found = Watershed(labels.shape, chosen)
    for block in grid.blocks(labels.shape):
        labels[block] = found.basins(block, levels_of(maps[found.window(block)], chosen.foreground))
    return found.objects()[labels]
