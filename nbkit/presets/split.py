"""Divides a preset's images into those that it trains on and those that score it."""

from __future__ import annotations

import functools
import operator
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from nbkit.base import random
from nbkit.images import ImageSet, mosaic
from nbkit.images.sets.indexed import Entry
from nbkit.images.units import census
from nbkit.images.volumes import Volume
from nbkit.presets import scenes, strip
from nbkit.presets.scenes import Group

SHARE, MOST = 0.1, 32
END_SHARE, END_SLICES = 0.15, 4
"""Of a single volume this share is held out, and if that is under a quarter, so many slices."""
LARGE_SLICES = 16
"""Of a large volume, at least so many are."""
_COLOUR = "colour in the inputs", "colour in the targets"


def by_scenes(
    images: ImageSet,
    classes: Mapping[Entry, frozenset[int]] | None = None,
    along: str | None = None,
    count: Callable[[ImageSet], list[np.ndarray]] = census.of,
    least: int = 0,
) -> tuple[ImageSet, ImageSet | None]:
    """Return the training and the held-out images: whole scenes, or the end of the only one.

    Training gets every class, and colour where that is mixed with grey. The held-out part gets
    every class that training can spare a scene of. `classes` has those of each image. `along`
    is the axis of the volumes, which are held out whole unless there is only one. Of a single large
    image a strip of at least `least` pixels is held out, by what `count` finds in any masks.
    """
    found, needs = scenes.find(images), _needs(images, classes)
    if len(found) > 1:
        order = random.permutation(0, random.Purpose.SPLIT, 0, len(found))
        # A series that is most of the set is needed for training.
        found = sorted((found[i] for i in order), key=lambda group: len(group) > 0.75 * len(images))
    else:
        found = scenes.copies(images, along)[::-1]
    if along:  # A plane or a thin stack among deep ones would say little about those.
        deep = {index for volume in _deep_volumes(images, along) for index in volume}
        found = [group for group in found if not deep.isdisjoint(group)]
    held = [functools.reduce(operator.or_, map(needs.__getitem__, group)) for group in found]
    chosen = _choose(held, min(max(round(SHARE * len(found)), 1), MOST))
    sides = {(entry.height, entry.width) for entry in images.entries}
    if not chosen and images.is_large and len(sides) == 1 and mosaic.is_large(1, *sides.pop(), 1):
        tables = count(images.targets) if classes and images.targets is not None else None
        return strip.parts(images, tables, frozenset[int]().union(*(classes or {}).values()), least)
    if along and not chosen:
        return parts(images, _end_of_volumes(images, needs, along))
    return parts(images, sorted(index for place in chosen for index in found[place]))


def _deep_volumes(images: ImageSet, along: str) -> list[Volume]:
    """Return those that are at least a quarter as deep as the volume of the median slice."""
    volumes = images.volumes(along)
    usual = statistics.median(len(volume) for volume in volumes for _ in volume)
    return [volume for volume in volumes if len(volume) >= max(usual / 4, min(usual, 2))]


def _end_of_volumes(images: ImageSet, needs: list[frozenset[Hashable]], along: str) -> Group:
    """Return the last slices of the volumes, or the first if that is better for the classes.

    The share is of the slices that show more than one class, if any do. Where few are labelled,
    the cut lies midway between two of those. Of a large volume fewer are held out, if those have
    as many classes.
    """
    drawn, options = set(images.labelled().entries), list[tuple[tuple[int, bool], Group]]()
    volumes = _deep_volumes(images, along)
    most = max(strip.PIXELS // (images.entries[0].height * images.entries[0].width), LARGE_SLICES)
    for step in -1, 1:
        depths = {i: depth for v in volumes for depth, i in enumerate(v[::step])}
        labelled = [index for index in depths if images.entries[index] in drawn]
        rich = sorted({depths[index] for index in labelled if len(needs[index]) > 2})
        if len(rich := rich if rich[1:] else sorted(set(map(depths.__getitem__, labelled)))) < 2:
            break
        usual = max(round(END_SHARE * len(rich)), min(END_SLICES, len(rich) // 4), 1)
        for count in (min(usual, most), usual) if images.is_large else (usual,):
            cut = (rich[count - 1] + rich[count]) / 2
            held, kept = (
                frozenset[Hashable]().union(
                    *(needs[i] for i in labelled if (depths[i] < cut) == side)
                )
                for side in (True, False)
            )
            if held <= kept:
                rank = len(held), images.is_large and count <= most
                options.append((rank, sorted(i for i, depth in depths.items() if depth < cut)))
    return max(options, key=operator.itemgetter(0), default=(None, []))[1]


def _needs(
    images: ImageSet, classes: Mapping[Entry, frozenset[int]] | None
) -> list[frozenset[Hashable]]:
    """Return what each image has that training must not lack, such as a class or colour."""
    needs = [frozenset[Hashable](["an image"])] * len(images)
    if classes:
        drawn = set(images.labelled().entries)
        needs = [
            needs[0] | classes[entry] if entry in drawn else needs[0] for entry in images.entries
        ]
    for need, side in zip(_COLOUR, filter(None, [images, images.targets]), strict=False):
        depths = [entry.channels for entry in side.entries]
        if (deepest := max(depths)) > min(depths):
            needs = [n | {need} if d == deepest else n for n, d in zip(needs, depths, strict=True)]
    return needs


def _choose(held: Sequence[frozenset[Hashable]], count: int) -> list[int]:
    """Return the earliest groups that hold each class and number `count`, as far as possible."""
    left, chosen = Counter(need for needs in held for need in needs), list[int]()

    def take(wanted: Hashable | None) -> bool:
        for place, needs in enumerate(held):
            is_spare = place not in chosen and all(left[need] > 1 for need in needs)
            if is_spare and (wanted is None or wanted in needs):
                chosen.append(place)
                left.subtract(needs)
                return True
        return False

    for _, value in sorted((n, need) for need, n in left.items() if isinstance(need, int)):
        if not any(value in held[place] for place in chosen):
            take(value)
    while len(chosen) < count and take(None):
        pass
    return chosen


def parts(images: ImageSet, held: Group) -> tuple[ImageSet, ImageSet | None]:
    """Return the set without and with only the images at `held`, as a script would put it best."""
    if not held:
        return images, None
    entries = images.entries
    if (files := len({entry.origin for entry in entries})) > 1:
        train, held_out = images.split(min(SHARE, MOST / files))
        if held_out.entries == tuple(entries[index] for index in held):
            return train, held_out
    if held[0] == len(images) - len(held):
        return images[: -len(held)], images[-len(held) :]
    return images[sorted(set(range(len(images))).difference(held))], images[held]
