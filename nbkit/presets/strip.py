"""Holds out a strip of a single large image, where that shows something."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np

from nbkit.images import ImageSet, nodata
from nbkit.images.pixels import as_read
from nbkit.images.units import census, survey

SHARE, MOST_SHARE = 0.15, 0.3
"""The first share of what an image shows is held out, and up to the second to get every class."""
PIXELS = 2**26
"""Of a larger image about so many are held out, so that scoring them takes a minute or so."""


def parts(
    images: ImageSet, tables: list[np.ndarray] | None, classes: Collection[int], least: int
) -> tuple[ImageSet, ImageSet | None]:
    """Return the training and the held-out region of some planes of one size.

    `tables` are the census of any masks. Training keeps at least half of each class, and the strip
    gets as many classes as it can. An empty margin beyond the strip is in neither. Both are at
    least `least` pixels wide.
    """
    entry, step = images.entries[0], census.TILE
    sides, starts = (entry.height, entry.width), (entry.top or 0, entry.left)
    options = []
    for axis, direction in itertools.product((0, 1), (-1, 1)):
        inner = np.arange(step - starts[axis] % step, sides[axis] - step // 2, step)
        edges = np.array([0, *inner[inner >= step // 2], sides[axis]])
        if tables is None:
            amounts = content = _unusual_pixels(images, axis, edges)[None]
        else:
            amounts = _labelled_pixels(images, np.concatenate(tables), classes, axis, edges)
            is_rare = 2 * amounts.sum(axis=1) <= amounts.sum()
            content = amounts[is_rare] if is_rare.any() else amounts
        edges, shares, shown = (
            edges[::direction],
            *(
                each[:, ::direction].cumsum(axis=1) / each.sum(axis=1, keepdims=True)
                for each in (amounts, content)
            ),
        )
        shown = shown.mean(axis=0)
        used = np.flatnonzero(np.diff(shown, prepend=0))
        wanted = min(SHARE, PIXELS / (len(used) * step * sides[1 - axis] * len(images)))
        for last in used[(shown[used] <= MOST_SHARE) & (shares[:, used] <= 0.5).all(axis=0)]:
            rank = np.count_nonzero(shares[:, last]), -abs(np.log(shown[last] / wanted))
            kept, held = (sorted(edges[[last + 1, end]].tolist()) for end in (-1, used[0]))
            if min(np.ptp(kept), np.ptp(held)) >= least:
                options.append((rank, ("rows", "columns")[axis], tuple(kept), tuple(held)))
    if not options:
        return images, None
    _, name, *spans = max(options, key=lambda option: option[0])
    train, held_out = (images.region(**{name: span}) for span in spans)
    return train, held_out


def _labelled_pixels(
    images: ImageSet, table: np.ndarray, classes: Collection[int], axis: int, edges: np.ndarray
) -> np.ndarray:
    """Return for each class its pixels between each two edges."""
    assert images.targets is not None
    if np.isin(list(classes), table["value"]).all() and classes:
        table = table[np.isin(table["value"], list(classes))]
    scale = round(images.targets.entries[0].height / images.entries[0].height)
    places = (table["corner"][:, axis] + table["spots"][:, 0, axis]) // scale
    own = (table["value"] == value for value in np.unique(table["value"]))
    return np.array(
        [np.histogram(places[i], edges, weights=1.0 * table["count"][i])[0] for i in own]
    )


def _unusual_pixels(images: ImageSet, axis: int, edges: np.ndarray) -> np.ndarray:
    """Return about how many pixels between each two edges stand out from the background.

    If hardly any do, all with data count.
    """
    entry, pixels = next(survey.decoded(images, 1))
    missing = nodata.find(pixels, survey.declared_nodata(images, entry))
    has_data = np.ones(pixels.shape[:2], bool) if missing is None else ~missing.any(axis=2)
    grey = as_read(pixels[has_data]).mean(axis=1, dtype=np.float64)
    stands_out = np.zeros_like(has_data)
    if grey.size:
        distances = np.abs(grey - np.median(grey))
        stands_out[has_data] = distances > 8 * np.median(distances)
    along = (stands_out if stands_out.mean() > 1e-3 else has_data).sum(axis=1 - axis)
    ends = np.append(0, (along if along.any() else along + 1).cumsum())
    return np.diff(np.interp(edges / edges[-1] * len(along), np.arange(len(ends)), ends))
