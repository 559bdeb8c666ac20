"""Counts every pixel of large masks, tile by tile, and notes some places of each value.

No rare class and no scribble is then missed, and a mask is read only once for all who ask.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import interrupts, progress, random
from nbkit.images import nodata
from nbkit.images.axes import Stack
from nbkit.images.boxes import Window
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry

TILE, SPOTS = 512, 16
BLOCK_PIXELS = 2**22
"""So many are read at once."""
MOST_VALUES = 4096
ROW = np.dtype([("corner", "i4", 2), ("value", "f8"), ("count", "i4"), ("spots", "u2", (SPOTS, 2))])
"""For one value in one tile: the tile's top and left, the number of pixels with the value, and
how far down and across the tile some of them lie, drawn at random."""

Read = Callable[[Sequence[int], Window], Iterable[np.ndarray]]
"""Gives a window of some planes as (rows, columns) each, with NaN where there is no value."""


class TooManyValuesError(ValueError):
    """What was given as masks holds pictures, or numbers single objects."""


class _Counted(NamedTuple):
    """A region of a page, and its table with corners in the page."""

    start: np.ndarray
    stop: np.ndarray
    table: np.ndarray


_counted = weakref.WeakKeyDictionary[Stack, dict[Hashable, list[_Counted]]]()


def of(masks: ImageSet, read: Read | None = None, kind: Hashable = None) -> list[np.ndarray]:
    """Return a table of `ROW` for each mask, in the order of the tiles and then of the values.

    The values are the stored ones of the first channel, or what `read` gives. Counts are kept for
    later calls with the same `kind`, which must differ wherever `read` does.
    """

    def kept(entry: Entry) -> list[_Counted]:
        if entry.unlabelled:
            return []
        stack, position = masks.page_of(entry)
        key = position, entry.flipped, masks.mode, kind
        return _counted.setdefault(stack, {}).setdefault(key, [])

    read = read or functools.partial(_stored, masks)
    entries, alike = masks.entries, defaultdict[Hashable, list[int]](list)
    for index, entry in enumerate(entries):
        if _known(entry, kept(entry)) is None:
            alike[masks.page_of(entry).stack, *np.ravel(_ends(entry))].append(index)
    total = sum(entries[i].height * entries[i].width for planes in alike.values() for i in planes)
    shown: dict[str, Any] = {
        "unit": "pixel",
        "unit_scale": True,
        "desc": "Reading the masks",
        "leave": False,
    }
    with progress.bar(total, delay=2, disable=not interrupts.in_foreground(), **shown) as bar:
        for planes in alike.values():
            for index, table in _count(masks, planes, read, bar.update).items():
                kept(entries[index]).append(_Counted(*_ends(entries[index]), table))
    return [known for entry in entries if (known := _known(entry, kept(entry))) is not None]


def of_signs(masks: ImageSet) -> list[np.ndarray]:
    """Return the tables for label images, in which all objects have the value 1."""
    return of(masks, lambda *box: map(np.sign, _stored(masks, *box)), "signs")


def _stored(masks: ImageSet, planes: Sequence[int], window: Window) -> Iterator[np.ndarray]:
    for index, pixels in zip(planes, masks.stored_window(planes, window), strict=True):
        declared = masks.page_of(masks.entries[index]).stack.series.nodata
        missing = nodata.find(pixels, declared or None)  # Class 0 is data, whatever a tag says.
        yield (pixels if missing is None else np.where(missing, np.nan, pixels))[..., 0]


def _ends(entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    start = np.array([entry.top or 0, entry.left])
    return start, np.add(start, (entry.height, entry.width))


def _known(entry: Entry, counted: list[_Counted]) -> np.ndarray | None:
    """Return the table of an image that is made of whole tiles of a region that was counted."""
    if entry.unlabelled:
        return np.empty(0, ROW)
    start, stop = ends = _ends(entry)
    for region in counted:
        is_whole = ((np.mod(ends, TILE) == 0) | np.equal(ends, region[:2])).all()
        if is_whole and (region.start <= start).all() and (stop <= region.stop).all():
            corners = region.table["corner"]
            table = region.table[((start <= corners) & (corners < stop)).all(axis=1)]
            table["corner"] -= start
            return table
    return None


def _count(
    masks: ImageSet, planes: list[int], read: Read, on_read: Callable[[int], object]
) -> dict[int, np.ndarray]:
    """Count the same region of some planes of a stack, in an order that suits its chunks."""
    entry, found = masks.entries[planes[0]], {index: list[np.ndarray]() for index in planes}
    depth, *chunk = masks.page_of(entry).stack.chunks or (1, TILE, TILE)
    tiles, values = BLOCK_PIXELS // TILE**2, set[float]()
    down, across = (min(math.ceil(side / TILE), tiles) for side in chunk)
    across *= max(tiles // (min(depth, len(planes)) * down * across), 1)
    down = min(down, tiles // across)
    at_once = tiles // (across * down)
    (top, left), (bottom, right) = (end.tolist() for end in _ends(entry))
    blocks = list(
        itertools.product(_spans(top, bottom, down * TILE), _spans(left, right, across * TILE))
    )
    for first, (rows, columns) in itertools.product(range(0, len(planes), depth), blocks):
        window = np.s_[rows[0] - top : rows[1] - top, columns[0] - left : columns[1] - left]
        layer = planes[first : first + depth]
        for some in (layer[at : at + at_once] for at in range(0, len(layer), at_once)):
            interrupts.check()
            for index, plane in zip(some, read(some, window), strict=True):
                for (y, y2), (x, x2) in itertools.product(
                    *(_spans(*s, TILE) for s in (rows, columns))
                ):
                    tile = plane[y - rows[0] : y2 - rows[0], x - columns[0] : x2 - columns[0]]
                    found[index].append(table := _table(tile, y, x, masks.entries[index]))
                    values.update(table["value"].tolist())
                on_read(plane.size)
            if len(values) > MOST_VALUES:
                raise TooManyValuesError(
                    f"The mask {entry.name} holds over {MOST_VALUES:,} different values. If they "
                    "number single objects, use the task 'instances'. Otherwise give all regions "
                    "of one kind the same value, and save the masks without lossy compression."
                )
    tables = {index: np.concatenate(parts) for index, parts in found.items()}
    return {index: t[np.lexsort(t["corner"].T[::-1])] for index, t in tables.items()}


def _spans(start: int, stop: int, step: int) -> list[tuple[int, int]]:
    """Cut a span at the multiples of `step`."""
    return list(itertools.pairwise([start, *range(start // step * step + step, stop, step), stop]))


def _table(tile: np.ndarray, top: int, left: int, entry: Entry) -> np.ndarray:
    """Count one tile, by its runs of equal values, as a mask has far fewer of those than pixels."""
    flat = np.where(np.isnan(tile), np.inf, tile) if np.isnan(tile.max()) else tile
    flat = flat.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    order = flat[starts].argsort(kind="stable")
    starts, lengths = starts[order], np.diff(starts, append=flat.size)[order]
    values, firsts = np.unique(flat[starts], return_index=True)
    if len(values) > 64 and 2 * len(starts) > flat.size:
        raise TooManyValuesError(
            f"The mask {entry.name} holds many different values, which mostly change from one "
            "pixel to the next. If it is a picture, choose the file of the mask."
        )
    before = lengths.cumsum() - lengths
    counts = np.add.reduceat(lengths, firsts)
    place = (entry.page << 40) + (top << 20) + left
    shares = random.uniform(0, random.Purpose.ANCHORS, place, SPOTS)
    ranks = before[firsts, None] + (shares * counts[:, None]).astype(np.intp)
    runs = before.searchsorted(ranks, "right") - 1
    table = np.empty(len(values), ROW)
    table["corner"], table["value"], table["count"] = (top, left), values, counts
    table["spots"] = np.stack(np.divmod(starts[runs] + ranks - before[runs], tile.shape[1]), -1)
    return table[values != np.inf]


def examples(
    masks: ImageSet, planes: Sequence[int], most: int, tables: list[np.ndarray] | None = None
) -> list[tuple[int, Window]]:
    """Return up to `most` windows of a tile's size, each with its plane, that show what is drawn.

    They lie around the values in turn, from the rarest on, and leave out the commonest.
    `tables` are those of the `planes`, by default of their stored values.
    """
    tables = of(masks.take(planes)) if tables is None else tables
    table, owners = np.concatenate(tables), np.repeat(planes, list(map(len, tables)))
    values, numbers = np.unique_inverse(table["value"])
    rarest = np.bincount(numbers, table["count"]).argsort(kind="stable")[: max(len(values) - 1, 1)]
    if len(rarest) > most:
        rarest = rarest[np.arange(most) * len(rarest) // most]
    found = {}
    for number in rarest.tolist():
        rows = np.flatnonzero(numbers == number)
        ends, count = table["count"][rows].cumsum(), most // len(rarest)
        for row in rows[ends.searchsorted((np.arange(count) + 0.5) / count * ends[-1])]:
            entry = masks.entries[index := int(owners[row])]
            middle = table["corner"][row] + np.median(table["spots"][row], axis=0).astype(int)
            room = np.maximum(np.subtract((entry.height, entry.width), TILE), 0)
            top, left = (middle - TILE // 2).clip(0, room).tolist()
            found[index, top, left] = index, np.s_[top : top + TILE, left : left + TILE]
    return list(found.values())
