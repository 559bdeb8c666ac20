"""Masks of class numbers: which values they hold, and the class that each value stands for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.images import mask_colours, nodata
from nbkit.images.formats.series import Decoding
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.units import census, survey
from nbkit.images.units.units import Units

MOST_CLASSES = 256
COMPARED_PALETTES = 32
SHADE_GAP, ROUNDING = 32, 16
"""Values this far apart are shades or colours. Lossy formats move a flat area by less than that."""


def checked_classes(label: str, classes: Any) -> tuple[int, ...]:
    values = tuple(
        checks.integer(f"{label}: each value", value, at_least=-(2**24), at_most=2**24)
        for value in map(mask_colours.parsed, checks.sequence(label, classes, "[0, 128, 255]"))
    )
    if not 2 <= len(set(values)) == len(values) <= MOST_CLASSES:
        raise ValueError(
            f"{label} must list 2 to {MOST_CLASSES} different values, but got {classes!r:.80}."
        )
    return values


def checked_names(label: str, names: Any, count: int) -> tuple[str, ...]:
    """Return a name for each of so many classes."""
    names = tuple(checks.sequence(label, names, "['background', 'cell']"))
    are_texts = all(isinstance(name, str) and name.strip() for name in names)
    if not are_texts or not len(set(names)) == len(names) == count:
        raise ValueError(
            f"{label} must give each of the {count} classes a name of its own, as text that is "
            f"not blank, but got {list(names)!r:.80}."
        )
    return tuple(map(str, names))


def count_values(masks: ImageSet) -> list[Counter[int]]:
    """Return for each mask how many pixels hold each value. One that cannot be read has none."""
    counts, tables = [], census.of(masks) if masks.is_large else None
    for index, name in enumerate(masks.names):
        if tables is not None:
            values, places = np.unique_inverse(tables[index]["value"])
            pixel_counts = np.bincount(places, tables[index]["count"]).astype(np.int64)
        elif (pixels := masks.readable_pixels(index)) is not None:
            missing = nodata.find(pixels, survey.declared_nodata(masks, masks.entries[index]))
            values, pixel_counts = np.unique_counts(pixels if missing is None else pixels[~missing])
        else:
            counts.append(Counter[int]())
            continue
        if (fractions := values[values % 1 != 0]).size:
            raise ValueError(
                f"The mask {name} holds {fractions[0]:g}, but a class is a whole number. Save the "
                "masks as integers, and without smoothing."
            )
        counts.append(Counter(dict(zip(map(int, values), pixel_counts.tolist(), strict=True))))
    return counts


def are_in_colour(masks: ImageSet, values: Collection[int]) -> bool:
    """Return whether some of the masks' values stand for colours, or for black paint."""
    if max(values, default=0) < 256:
        return False
    deep = [entry for entry in masks.entries if masks.page_of(entry).stack.dtype != np.uint8]
    for entry in deep[:COMPARED_PALETTES]:
        if masks.has_windows(entry):  # Then it has one channel.
            continue
        samples = entry.origin.pixels(masks.page_of(entry), Decoding.LABELS)[..., :3]
        if samples.shape[2] == 3 and (samples != samples[..., :1]).any():
            return True
    return not deep


def distances(values: Collection[float], others: Collection[float], in_colour: bool) -> np.ndarray:
    """Return how far each value is from each other one: for colours, in the farthest channel."""
    sides = (np.array(list(side), np.float32) for side in (values, others))
    left, right = (mask_colours.rgb(s).astype(np.int16) if in_colour else s[:, None] for s in sides)
    return np.stack([np.abs(left - other).max(axis=1) for other in right], axis=1)


def are_shades(values: Collection[float], in_colour: bool) -> bool:
    """Return whether values are far enough apart to be told after smoothing or compression."""
    values = set(values) - ({mask_colours.BLACK_PAINT} if 0 in values else set())
    close = distances(values, values, in_colour) < SHADE_GAP
    return len(values) > 1 and close.sum() == len(values)


def solid_values(pixels: np.ndarray) -> set[int]:
    """Return the values that fill regions, and are not only in specks, lines and edges."""
    from scipy import ndimage

    plane = np.nan_to_num(pixels[..., 0], nan=-1)
    inside = ndimage.minimum_filter(plane, 3) == ndimage.maximum_filter(plane, 3)
    values, counts = np.unique_counts(plane)
    inner = np.bincount(values.searchsorted(plane[inside]), minlength=len(values))
    return set(map(int, values[(inner >= 16) & (4 * inner >= counts)]))


def class_numbers(
    pixels: np.ndarray, missing: np.ndarray | None, units: Units, name: str
) -> np.ndarray:
    """Return the position in `units.classes` of each pixel's value, or NaN if it has no label.

    Among shades or colours, the pixels that smoothing, JPEG or a slip of the brush has left go to
    the class that they belong with. Any other value raises.
    """
    listed = [*units.classes, *([] if units.ignore is None else [units.ignore])]
    if missing is not None:
        pixels = np.where(missing, np.float32(listed[-1]), pixels)
    if not np.isin(pixels, listed).all():
        # Lossy formats tint black and white, whose numbers are then those of colours.
        in_colour = units.in_colour or (sorted(listed) == [0, 255] and pixels.max() > 65535)
        if are_shades(listed, in_colour):
            pixels = _without_artefacts(pixels, listed, in_colour, is_jpeg(name))
    order = np.argsort(listed)
    values = np.array(listed, np.float32)[order]
    places = values[:-1].searchsorted(pixels)
    if (strangers := pixels[values.take(places) != pixels]).size:
        raise unlisted(strangers[0], units, name)
    return np.where(order < len(units.classes), order, np.nan).astype(np.float32).take(places)


def unlisted(value: float, units: Units, name: str) -> ValueError:
    """Return the error for a value in the mask `name` that is none of the classes."""
    shown = mask_colours.names([int(value)], True)[0] if units.in_colour else f"{value:g}"
    named = " If it is a class, give each name its value, as in classes={'wall': 0, 'cell': 255}."
    message = (
        f"The mask {name} has the value {shown}, which is not one of the classes "
        f"[{', '.join(mask_colours.names(units.classes, units.in_colour))}]. Repair it, or if it "
        "means unlabelled, pass it as ignore=."
    )
    return ValueError(message + named * bool(units.names))


def is_jpeg(name: str) -> bool:
    return name.lower().endswith((".jpg", ".jpeg", ".jpe", ".jfif"))


def _without_artefacts(
    pixels: np.ndarray, listed: list[float], in_colour: bool, is_lossy: bool
) -> np.ndarray:
    """Return a mask with a listed value for each pixel that is near one, or in no region."""
    from scipy import ndimage

    values, inverse = np.unique_inverse(pixels)
    apart, gaps = (distances(side, listed, in_colour) for side in (values, listed))
    least = apart.min(axis=1)
    is_foreign = 2 * least > gaps.max() + 1
    shares = np.bincount(inverse.ravel()) / inverse.size
    is_foreign |= shares > 0.05  # Edges are thin.
    if not is_lossy and (least >= ROUNDING).any():
        is_foreign |= np.isin(values, list(solid_values(pixels)))
        is_foreign |= shares[least >= ROUNDING].sum() > 0.5
    is_kept = np.isin(values, listed) | (is_foreign & (least >= ROUNDING))
    result = np.where(is_kept, values, np.array(listed, np.float32)[apart.argmin(axis=1)])[inverse]
    if len(listed) == 2 or is_lossy:
        return result
    # A blend of two classes may be nearest to a third. It is then not beside that class.
    is_settled, is_blend = (least < ROUNDING)[inverse], (~is_kept & (least >= ROUNDING))[inverse]
    for value in listed:
        is_own = result == value
        is_settled |= is_own & ndimage.maximum_filter(is_own & (least < ROUNDING)[inverse], 5)
    return nodata.filled(result, is_blend & ~is_settled, listed[0])


def palette_conflict(masks: ImageSet) -> tuple[str, str] | None:
    """Return two of some masks that show one colour for different numbers, if there are such."""
    seen: dict[bytes, tuple[set[float], str]] = {}
    for entry, numbers in survey.shown(masks, COMPARED_PALETTES):
        page = masks.page_of(entry)
        if page.stack.colour is None or page.stack.channels != 3:
            continue
        colours = entry.origin.box([page], entry.window_in(page.stack), Decoding.ON_WHITE)[0]
        colours = colours[:: -1 if entry.flipped else 1].reshape(numbers.size, -1)
        own = defaultdict[bytes, set[float]](set)
        for value, first in zip(*np.unique(numbers, return_index=True), strict=True):
            own[colours[first].tobytes()].add(float(value))
        for colour, values in own.items():
            earlier, name = seen.setdefault(colour, (values, entry.name))
            if not earlier & values:
                return name, entry.name
    return None
