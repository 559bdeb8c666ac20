"""Matches found objects with true ones, and scores the result."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from nbkit.images.objects.numbering import UNLABELLED

LEAST_IOU = 0.5


class Kind(enum.IntEnum):
    """What became of an object."""

    NONE = 0
    """The background, a number that no object has, or a found object that cannot be judged."""
    MATCHED = 1
    MISSED = 2
    FALSE = 3
    MERGED = 4
    """A found object that holds most of several true ones, or one of those that has no match."""
    SPLIT = 5
    """A true object that holds most of several found ones, or one of those that has no match."""


class Counts(NamedTuple):
    """Numbers of objects. Those of several images add up with `plus`."""

    matched: int = 0
    found: int = 0
    true: int = 0
    iou: float = 0.0
    """The sum over the matched pairs."""

    def plus(self, other: Counts) -> Counts:
        return Counts._make(own + more for own, more in zip(self, other, strict=True))

    def scores(self) -> dict[str, float]:
        """Return the scores. One whose divisor is zero is NaN."""
        ratios = {
            "f1": (2 * self.matched, self.found + self.true),
            "precision": (self.matched, self.found),
            "recall": (self.matched, self.true),
            "mean_iou": (self.iou, self.matched),
        }
        return {
            name: top / bottom if bottom else math.nan for name, (top, bottom) in ratios.items()
        }


class Matches(NamedTuple):
    found: np.ndarray
    """The `Kind` of each found object, under its number."""
    true: np.ndarray
    pairs: np.ndarray
    """A row of the found and the true number for each match."""
    counts: Counts


class Overlaps(NamedTuple):
    """How many pixels have a found and a true number. A pair may be listed more than once."""

    found: np.ndarray
    true: np.ndarray
    pixels: np.ndarray

    @classmethod
    def of(cls, found: np.ndarray, true: np.ndarray) -> Overlaps:
        """Count the pixels of two label images, by their runs, of which there are far fewer."""
        found, true = found.ravel(), true.ravel()
        starts = np.flatnonzero(np.r_[True, (found[1:] != found[:-1]) | (true[1:] != true[:-1])])
        runs = found[starts], true[starts], np.diff(starts, append=len(found))
        return cls(*(column[(runs[0] > 0) | (runs[1] > 0)] for column in runs)).summed()

    def summed(self) -> Overlaps:
        """Return the same with each pair listed once."""
        base = int(self.true.max(initial=0)) + 1 - UNLABELLED
        keys, places = np.unique_inverse(self.found * np.int64(base) + (self.true - UNLABELLED))
        pixels = np.bincount(places, self.pixels).astype(np.int64)
        return Overlaps(keys // base, keys % base + UNLABELLED, pixels)

    def matches(self) -> Matches:
        """Pair the objects one to one, wherever their intersection is half their union or more.

        Unlabelled pixels are left out, as is a found object without a match that is mostly on them.
        """
        found, true, pixels = self.summed()
        whole = np.bincount(found, pixels, 1)
        found, true, pixels = (side[true != UNLABELLED] for side in (found, true, pixels))
        sizes = np.bincount(found, pixels, len(whole)), np.bincount(true, pixels, 1)
        found, true, pixels = (side[(found > 0) & (true > 0)] for side in (found, true, pixels))
        iou = pixels / (sizes[0][found] + sizes[1][true] - pixels)
        chosen = np.flatnonzero(iou >= LEAST_IOU)
        for side in found, true:  # An object that is cut exactly in half has two candidates.
            chosen = chosen[np.unique(side[chosen], return_index=True)[1]]
        kinds = np.where(2 * sizes[0] > whole, Kind.FALSE, 0), (sizes[1] > 0) * Kind.MISSED
        kinds[0][0] = kinds[1][0] = Kind.NONE
        is_judged = kinds[0] > 0
        is_judged[found[chosen]] = True
        splits = _parts(true, 2 * pixels > sizes[0][found]) & is_judged[found]
        merges = _parts(found, 2 * pixels > sizes[1][true]) & is_judged[found]
        for which, kind in (splits, Kind.SPLIT), (merges, Kind.MERGED), (chosen, Kind.MATCHED):
            kinds[0][found[which]] = kinds[1][true[which]] = kind
        numbers = (int(np.count_nonzero(side)) for side in kinds)
        counts = Counts(len(chosen), next(numbers), next(numbers), float(iou[chosen].sum()))
        return Matches(*kinds, np.stack([found[chosen], true[chosen]], axis=1), counts)


def _parts(holders: np.ndarray, is_held: np.ndarray) -> np.ndarray:
    """Return which overlaps are of an object that holds most of this and of some other one."""
    return is_held & (np.bincount(holders, is_held)[holders] > 1)


def match(found: np.ndarray, true: np.ndarray) -> Matches:
    """Match the objects of two label images of one shape. `true` may hold `UNLABELLED`.

    Example:
        >>> matches = match(np.array([[1, 1, 1, 0, 2]]), np.array([[1, 1, 0, 2, 0]]))
        >>> [Kind(kind).name for kind in matches.found], matches.counts.scores()["f1"]
        (['NONE', 'MATCHED', 'FALSE'], 0.5)
    """
    return Overlaps.of(found, true).matches()
