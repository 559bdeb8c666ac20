"""Chooses the thresholds with which a model's maps best give some true objects."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from nbkit.images.boxes import whole_box
from nbkit.images.objects.basins import Saddles, divided
from nbkit.images.objects.matching import Counts, Overlaps
from nbkit.images.objects.watershed import Basins, Thresholds, levels_of

FOREGROUNDS = tuple(n / 20 for n in range(4, 17))
SPLITS = 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95
CONFIDENCES = 0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8
SIZE_SHARES = 0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2
"""The least sizes that are tried, as shares of the median true object's."""
USUAL_SHARE = 0.01
STEP_COST = 0.4
"""A step away from a usual threshold must save so many wrong objects, as few may be held out."""

Example = tuple[np.ndarray, np.ndarray]
"""Predicted maps, and the true labels."""


def _foreground(examples: Sequence[Example], objects: int) -> float:
    """Return a threshold with about the fewest wrong pixels, as far as so many objects can tell."""
    wrong = np.zeros(len(FOREGROUNDS))
    for maps, true in examples:
        inside, outside = maps[..., 0][true > 0], maps[..., 0][true == 0]
        wrong += [np.sum(inside <= level) + np.sum(outside > level) for level in FOREGROUNDS]
    good = np.compress(wrong <= wrong.min() * (1 + 0.5 / max(objects, 1) ** 0.5), FOREGROUNDS)
    return float(good[np.abs(good - Thresholds().foreground).argmin()])


def _described(levels: np.ndarray, true: np.ndarray) -> tuple[Basins, Saddles, Overlaps]:
    """Return all that is needed of an example to count its objects with any of the `SPLITS`."""
    depth, place = np.ascontiguousarray(levels[..., 1]), (whole_box(true.shape), true.shape)
    basins = divided(depth, *place, max(SPLITS))
    saddles = Saddles.of(basins, depth, *place)
    return Basins.of(basins, levels, *place), saddles, Overlaps.of(basins, true)


def tuned(examples: Sequence[Example]) -> tuple[Thresholds, Counts]:
    """Return the thresholds for some examples, and what those give there.

    The foreground's goes by the pixels, so that sizes come out right. The others are chosen in
    turn, for the fewest missed and false objects.
    """
    sizes = [size for _, true in examples for size in np.unique_counts(true[true > 0]).counts]
    foreground = _foreground(examples, len(sizes))
    described = [_described(levels_of(maps, foreground), true) for maps, true in examples]
    median = float(np.median(sizes or [0]))

    least_sizes = [round(share * median) for share in SIZE_SHARES]

    def at(place: tuple[int, ...]) -> Thresholds:
        return Thresholds(
            foreground, SPLITS[place[0]], CONFIDENCES[place[1]], least_sizes[place[2]]
        )

    @functools.cache
    def counts(thresholds: Thresholds) -> Counts:
        each = (
            overlaps._replace(found=basins.objects(saddles, thresholds)[overlaps.found]).matches()
            for basins, saddles, overlaps in described
        )
        return functools.reduce(Counts.plus, (matches.counts for matches in each), Counts())

    def cost(place: tuple[int, ...]) -> float:
        matched, found, true, _ = counts(at(place))
        return found + true - 2 * matched + STEP_COST * np.abs(np.subtract(place, usual)).sum()

    def descended(place: tuple[int, ...]) -> tuple[int, ...]:
        for axis, choices in [*enumerate([SPLITS, CONFIDENCES, SIZE_SHARES])] * 2:
            others = ((*place[:axis], n, *place[axis + 1 :]) for n in range(len(choices)))
            place = min(others, key=cost)
        return place

    split, confidence = Thresholds()[1:3]
    usual = SPLITS.index(split), CONFIDENCES.index(confidence), SIZE_SHARES.index(USUAL_SHARE)
    # If the usual confidence drops every object, no other threshold makes a difference there.
    best = min(map(descended, [usual, (usual[0], 0, usual[2])]), key=cost)
    return at(best), counts(at(best))
