"""Masks of class numbers: which values they hold, and the class that each value stands for."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.data import nodata, survey
from nbkit.data.formats.series import Decoding
from nbkit.data.images import ImageSet, UnreadableImageError

MOST_CLASSES = 256
COMPARED_PALETTES = 32


def checked_classes(label: str, classes: Any) -> tuple[int, ...]:
    values = tuple(
        checks.integer(f"{label}: each value", value, at_least=-(2**24), at_most=2**24)
        for value in checks.sequence(label, classes, "[0, 128, 255]")
    )
    if not 2 <= len(set(values)) == len(values) <= MOST_CLASSES:
        raise ValueError(
            f"{label} must list 2 to {MOST_CLASSES} different values, but got {classes!r:.80}."
        )
    return values


def count_values(masks: ImageSet) -> list[Counter[int]]:
    """Return for each mask how many pixels hold each value. One that cannot be read has none."""
    counts = []
    for index, name in enumerate(masks.names):
        try:
            pixels = masks._stored(index)
        except UnreadableImageError:
            if masks.strict:
                raise
            counts.append(Counter[int]())
            continue
        missing = nodata.find(pixels, survey.declared_nodata(masks, masks._entries[index]))
        values, pixel_counts = np.unique_counts(pixels if missing is None else pixels[~missing])
        if (fractions := values[values % 1 != 0]).size:
            raise ValueError(
                f"The mask {name} holds {fractions[0]:g}, but a class is a whole number. Save the "
                "masks as integers, and without smoothing."
            )
        counts.append(Counter(dict(zip(map(int, values), pixel_counts.tolist(), strict=True))))
    return counts


def class_numbers(
    pixels: np.ndarray, missing: np.ndarray | None, classes: tuple[int, ...], name: str
) -> np.ndarray:
    """Return the position in `classes` of each pixel's value. Those `missing` may have any."""
    order = np.argsort(classes)
    values = np.array(classes, np.float32)[order]
    places = values.searchsorted(pixels).clip(max=len(values) - 1)
    strangers = values[places] != pixels
    if missing is not None:
        strangers &= ~missing
    if strangers.any():
        raise ValueError(
            f"The mask {name} has the value {pixels[strangers][0]:g}, which is not one of the "
            f"classes {list(classes)}. Repair it or, if it means unlabelled, pass it as ignore=."
        )
    return order.astype(np.float32)[places]


def palette_conflict(masks: ImageSet) -> tuple[str, str] | None:
    """Return two of some masks that show one colour for different numbers, if there are such."""
    seen: dict[bytes, tuple[set[float], str]] = {}
    for entry, numbers in survey.decoded(masks, COMPARED_PALETTES):
        page = masks._page(entry)
        if page.stack.colour is None or page.stack.channels != 3:
            continue
        colours = entry.origin.pixels(page, Decoding.ON_WHITE).reshape(numbers.size, -1)
        own = defaultdict[bytes, set[float]](set)
        for value, first in zip(*np.unique(numbers, return_index=True), strict=True):
            own[colours[first].tobytes()].add(float(value))
        for colour, values in own.items():
            earlier, name = seen.setdefault(colour, (values, entry.name))
            if not earlier & values:
                return name, entry.name
    return None
