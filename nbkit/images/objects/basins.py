"""Divides a map of depths into basins, and joins those across the saddles between them.

Every two pixels side by side have a *saddle*, and all saddles have one strict order, which depends
on no block. A *basin* is any group of pixels that are known to be in one object. It is only ever
joined across its highest saddle, as in Borůvka's method for spanning trees. So the objects are the
same in whatever order that is done, and a window can do all of it that needs nothing outside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.images.boxes import Box
from nbkit.images.objects import grid

TOP = 2**16 - 1
"""The highest level of a map. The background has 0."""
_TIE_BITS = 5


def _ties(after: np.ndarray) -> np.ndarray:
    """Return a rank for saddles of equal depths, given the coordinate of their second pixels.

    Those within an aligned square or cube are higher than those that leave it. So a flat area
    becomes one basin in each block, and not one for each line of pixels that crosses the block.
    """
    return 2**_TIE_BITS - 1 - np.bitwise_count(after ^ (after - 1)).astype(np.int32)


def components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Return a group for each of `count` numbers, given pairs that share one. They rise from 0."""
    from scipy import sparse

    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def reduced(
    combine: np.ufunc, values: np.ndarray, groups: np.ndarray, count: int, initial: float = 0
) -> np.ndarray:
    """Return the sum, the greatest or the least of the values in each of `count` groups."""
    totals = np.full(count, initial, values.dtype)
    combine.at(totals, groups, values)
    return totals


class Saddles(NamedTuple):
    """Where basins meet."""

    first: np.ndarray
    second: np.ndarray
    heights: np.ndarray
    """The lower pixel's level, above the other's, above the rank of `_ties`."""
    places: np.ndarray
    """A number for each pair of pixels in the whole image. Of equal heights the least is first."""

    @classmethod
    def of(cls, basins: np.ndarray, depth: np.ndarray, box: Box, shape: Sequence[int]) -> Saddles:
        """Return the highest saddle between each two basins, in a box of an image of `shape`."""
        each, inside = [], basins > 0
        for axis, (first, second) in enumerate(grid.neighbours(depth.ndim)):
            meet = (basins[first] != basins[second]) & inside[first] & inside[second]
            at = np.unravel_index(np.flatnonzero(meet), meet.shape)
            low, high = np.sort([depth[first][at], depth[second][at]], axis=0).astype(np.int64)
            spots = [indices + span.start for indices, span in zip(at, box, strict=True)]
            heights = (low * (TOP + 1) + high) << _TIE_BITS | _ties(spots[axis] + 1)
            places = np.ravel_multi_index(tuple(spots), shape) * depth.ndim + axis
            each.append(cls(basins[first][at], basins[second][at], heights, places))
        return cls.merged(each)

    @classmethod
    def merged(cls, several: Sequence[Saddles]) -> Saddles:
        """Return the highest saddle for each pair, with the highest of all first."""
        every = cls(*map(np.concatenate, zip(*several, strict=True)))
        every = every.chosen(np.lexsort((every.places, -every.heights)))
        pairs = np.minimum(*every[:2]).astype(np.int64) << 32 | np.maximum(*every[:2])
        return every.chosen(np.sort(np.unique(pairs, return_index=True)[1]))

    @property
    def levels(self) -> np.ndarray:
        return (self.heights >> _TIE_BITS) // (TOP + 1)

    def chosen(self, which: np.ndarray) -> Saddles:
        return Saddles(*(column[which] for column in self))

    def between(self, groups: np.ndarray) -> Saddles:
        """Return the saddles between some groups of the basins, given each basin's group."""
        first, second = groups[self.first], groups[self.second]
        return self._replace(first=first, second=second).chosen(first != second)

    def joined(
        self,
        values: np.ndarray,
        combine: np.ufunc,
        is_due: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Return the group of each basin, once none is due to be joined across its highest saddle.

        `is_due` gets the levels of those saddles and the basins' `values`, which groups `combine`.
        """
        groups, saddles = np.arange(len(values), dtype=np.int32), self
        while count := len(saddles.first):
            order = np.arange(count, dtype=np.int32)
            highest = np.minimum(
                *(reduced(np.minimum, order, side, len(values), count) for side in saddles[:2])
            )
            basins = np.flatnonzero(highest < count)
            crossed = highest[basins][is_due(saddles.levels[highest[basins]], values[basins])]
            if not len(crossed):
                break
            new = components(saddles.first[crossed], saddles.second[crossed], len(values))
            groups, saddles = new[groups], saddles.between(new)
            values = reduced(combine, values, new, new.max() + 1)
        return groups

    def shallow_joined(self, peaks: np.ndarray, split: float) -> np.ndarray:
        """Return the group of each basin, once all saddles lie below `split` times both peaks."""
        return self.joined(peaks, np.maximum, lambda level, peak: level / peak >= min(split, 1))


def divided(depth: np.ndarray, window: Box, shape: Sequence[int], split: float) -> np.ndarray:
    """Return a basin for each pixel of a window of an image, as large as the window can tell."""
    from scipy import ndimage

    is_cut = np.zeros(depth.shape, bool)  # The highest saddle of such a pixel may lie outside.
    for layer in grid.cuts(window, shape):
        is_cut[layer] = True
    # No saddle between two such deep pixels parts two objects, so most need no more work.
    is_deep = depth >= max(np.ceil(min(split, 1) * TOP), 1)
    basins, count = ndimage.label(is_deep)
    others = np.flatnonzero((depth > 0) & ~is_deep)
    basins.flat[others] = own = np.arange(count + 1, count + 1 + len(others), dtype=np.int32)
    steps = _uphill(depth, others, window) * ~is_cut.flat[others]
    groups = components(own, basins.flat[others + steps], count + 1 + len(others))
    peaks = np.r_[
        np.full(count + 1, TOP), np.where(is_cut.flat[others], np.inf, depth.flat[others])
    ]
    peaks, basins = reduced(np.maximum, peaks, groups, groups.max() + 1), groups[basins]
    return Saddles.of(basins, depth, window, shape).shallow_joined(peaks, split)[basins]


def _uphill(depth: np.ndarray, pixels: np.ndarray, window: Box) -> np.ndarray:
    """Return how far each flat index is from that across its highest saddle, or 0 at a peak."""
    at, flat = np.unravel_index(pixels, depth.shape), depth.ravel()
    best, steps = flat[pixels].astype(np.int32) << _TIE_BITS, np.zeros(len(pixels), np.intp)
    for sign in -1, 1:  # In the order of the saddles' places.
        for axis, span in enumerate(window):
            ties = _ties(np.arange(span.start, span.stop, dtype=np.int32) + (sign > 0))
            ties[0 if sign < 0 else -1] = -(2**30)
            step = sign * flat.size // int(np.prod(depth.shape[: axis + 1]))
            other = flat.take(pixels + step, mode="clip").astype(np.int32) << _TIE_BITS
            other += ties[at[axis]]
            np.putmask(steps, other > best, step)
            np.maximum(best, other, out=best)
    return steps
