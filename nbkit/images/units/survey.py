"""Finds the units of a set of images, by decoding some of them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.images import mosaic, nodata
from nbkit.images.formats.series import FormatError
from nbkit.images.pixels import as_read
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.images.units import census, channel_order, exposure, normalization
from nbkit.images.units.conversion import Conversion, StackPixels
from nbkit.images.units.statistics import ValueSample, mask_peak, spread
from nbkit.images.units.units import UNIT, VERSION, Range, Units

MOST_IMAGES = 64
MOST_PIXELS = 2**27
"""Fewer images are decoded if they are large, except for `normalize=True`."""
TYPICAL_IMAGES = 16


def conversion_of(images: ImageSet, entry: Entry, units: Units) -> Conversion:
    """Return as much of an image's conversion as needs no pixels: the order of its channels."""
    return Conversion(units, entry.channels, _order_of(images, entry, units.names))


def as_stack(images: ImageSet, entry: Entry, pixels: np.ndarray) -> StackPixels:
    """Return an image's stored pixels with what its file says of them."""
    return StackPixels.of_image(pixels, stored_type(images, entry), declared_nodata(images, entry))


def _order_of(images: ImageSet, entry: Entry, names: tuple[str, ...]) -> list[int] | None:
    if not names or len(names) != entry.channels:
        return None
    stack = images.page_of(entry).stack
    try:
        return channel_order.order_for(stack, names, images.axes is not None)
    except ValueError as error:
        raise ValueError(f"{entry.name} does not fit the other images, since {error}.") from None


def check_names(images: ImageSet, names: tuple[str, ...]) -> None:
    """Raise if the channels of some files have other names. The rest are checked when read."""
    for index in spread(len(images), 4 * MOST_IMAGES) if names else ():
        with suppress(OSError, FormatError):  # It is reported when it is used.
            _order_of(images, images.entries[index], names)


def declared_nodata(images: ImageSet, entry: Entry) -> float | None:
    """Return the no-data value of an image's file. Class 0 is data, whatever a tag says."""
    declared = images.page_of(entry).stack.series.nodata
    return None if images.mode == "labels" and declared == 0 else declared


def stored_type(images: ImageSet, entry: Entry) -> np.dtype:
    """Return the type of an image's file. Class numbers count as floats, as they are not scaled."""
    return np.dtype(np.float32) if images.mode == "labels" else images.page_of(entry).stack.dtype


def may_lack_data(images: ImageSet) -> bool:
    """Return whether any file's header allows for pixels that hold no data."""
    for entry in images.entries:
        try:
            stack = images.page_of(entry).stack
        except Exception:  # A file that cannot be opened is reported when it is used.
            return True
        if stack.dtype.kind in "if" or stack.series.nodata is not None:
            return True
    return False


def decoded(images: ImageSet, most: int) -> Iterator[tuple[Entry, np.ndarray]]:
    """Yield the `sample` of evenly spaced images, or of the next where one cannot be read."""
    for first in spread(len(images), min(most, mosaic.PLANES) if images.is_large else most):
        for index in itertools.chain(range(first, len(images)), range(first)):
            if (pixels := images.sample(index)) is not None:
                yield images.entries[index], pixels
                break


def shown(masks: ImageSet, most: int) -> Iterator[tuple[Entry, np.ndarray]]:
    """Yield `decoded` masks or, of large ones, regions that show what is drawn, however rare."""
    if not masks.is_large:
        yield from decoded(masks, most)
        return
    for index, window in census.examples(masks, range(len(masks)), most):
        yield masks.entries[index].within(window), masks.stored_window([index], window)[0]


def _are_masks(images: ImageSet, most: int, ignore: float | None) -> bool:
    for entry, pixels in decoded(images, most):
        missing = nodata.find(pixels, declared_nodata(images, entry), ignore)
        if mask_peak(pixels if missing is None else pixels[~missing]) is None:
            return False
    with suppress(census.TooManyValuesError):  # A mosaic may show none of a few objects.
        values = (table["value"] for table in (census.of(images) if images.is_large else ()))
        return all(mask_peak(each[each != ignore]) is not None for each in values)
    return False


def _are_two_valued(images: ImageSet) -> bool:
    """Return whether the pictures all hold black and one other colour, as palette masks do."""
    colours = set()
    for _, pixels in decoded(images, 8):
        if pixels.dtype != np.uint8:
            return False
        lit = pixels.any(axis=2)
        colour = pixels[np.unravel_index(lit.argmax(), lit.shape)]
        if lit.all() or (pixels[lit] != colour).any():
            return False
        colours |= {colour.tobytes()} if lit.any() else set()
    return len(colours) == 1


def _are_grey(images: ImageSet) -> bool:
    return all((pixels == pixels[..., :1]).all() for _, pixels in decoded(images, 16))


def _pooled(images: ImageSet, most: int, given: Units) -> ValueSample | None:
    """Sample the set, in the units of its first image."""
    samples = [
        ValueSample.of(
            pixels, stored_type(images, entry), declared_nodata(images, entry), given.ignore
        ).in_order(_order_of(images, entry, given.names))
        for entry, pixels in decoded(images, most)
    ]
    if not samples:
        return None
    first = samples[0]
    alike = ValueSample.joined([sample for sample in samples if sample.full == first.full])
    floats = [sample for sample in samples if sample.dtype.kind == first.dtype.kind == "f"]
    full_count = ValueSample.joined(floats).full_count() if 0 < len(floats) < len(samples) else None
    units = Units(dtype=alike.dtype.name, seen=alike.extent, full_count=full_count)
    return ValueSample.joined([sample.divided(units.divisor(sample)) for sample in samples])


def fit_units(
    label: str,
    images: ImageSet,
    choice: Any,
    are_targets: bool = False,
    ignore: float | None = None,
) -> Units:
    """Return the units of a set, normalised by a choice from `normalization.parse`."""
    first, stacks = images.entries[0], []
    for index in spread(len(images), MOST_IMAGES):
        with suppress(Exception):  # A file that cannot be opened is reported when it is used.
            stacks.append((images.entries[index], images.page_of(images.entries[index]).stack))
    if not stacks:
        return Units()
    kind = "measured" if stacks[0][1].colour is None else "colour"
    # For pairs it matters whether the model learns to add colour, so the pixels are looked at.
    is_paired = kind == "colour" and (are_targets or images.targets is not None)
    if first.channels == 1 or (is_paired and _are_grey(images)):
        kind = "grey"
    dtype = stored_type(images, stacks[0][0])
    named = (channel_order.names_of(stack) for _, stack in stacks)
    names = next((each for each in named if len(each) == first.channels), ())
    units = Units(UNIT, dtype.name, (0.0, 1.0), kind, ignore=ignore, names=names, version=VERSION)
    size = max(entry.height * entry.width * entry.channels for entry in images.entries)
    most = MOST_IMAGES if choice is True else int(np.clip(MOST_PIXELS // size, 4, MOST_IMAGES))
    if are_targets and _are_masks(images, most, ignore):
        return replace(units, mask=True)
    if are_targets and images.mode == "labels":
        return replace(units, seen=None)
    if are_targets and ignore is None and _are_two_valued(images):
        checks.warn(
            f"The targets, such as {first.name}, have one colour on black. If they are masks, read "
            "them with target_mode='labels', or save them as black and white."
        )
    needed = (
        dtype != np.uint8 or normalization.is_fitted(choice) or normalization.is_in_counts(choice)
    )
    if sample := _pooled(images, most, units) if needed else None:
        units = replace(
            units, dtype=sample.dtype.name, seen=sample.extent, full_count=sample.full_count()
        )
    scaling = normalization.resolve(label, choice, sample, units.full, first.channels)
    return replace(units, range=scaling)


def with_exposure(
    units: Units, images: ImageSet, ignore: float | None, are_objects: bool = False
) -> Units:
    """Return the inputs' units with the range and the exposure of a typical image with objects.

    Without targets, every image counts as one with objects.
    The range takes in the mean of each class, however few pixels that has. Where the labels
    `are_objects`, an empty field gets the level of their background, however little of that shows.
    """
    with_objects, others, seen = list[exposure.Levels](), list[exposure.Levels](), 0
    masks = images.targets
    drawn = _large_examples(images, are_objects) if masks and images.is_large else {}
    order = sorted(enumerate(spread(len(images), MOST_IMAGES)), key=lambda pair: pair[0] % 4)
    for index in drawn or [index for _, index in order]:
        if (pixels := images.sample(index)) is None:
            continue
        entry, pairs = images.entries[index], drawn.get(index)
        mask = masks.readable_pixels(index) if masks and pairs is None else None
        if masks and pairs is None and mask is None:
            continue
        conversion = conversion_of(images, entry, units).fitted(as_stack(images, entry, pixels))
        values, missing = _converted(conversion, pixels, declared_nodata(images, entry))
        levels = exposure.Levels.of([(values, missing)])
        if pairs is not None:
            pixels, mask = (np.concatenate(side) for side in zip(*pairs, strict=True))
            values, _ = _converted(conversion, pixels, declared_nodata(images, entry))
        means = [] if mask is None else _class_means(values, mask, ignore)
        low, high = np.min([levels.low, *means], axis=0), np.max([levels.high, *means], axis=0)
        if are_objects and mask is not None and len(empty := values[mask[..., 0] == 0]):
            levels = levels._replace(middle=np.median(empty, axis=0))
        has_objects = mask is None or len(means) > 1 or mask[mask != ignore].any()
        (with_objects if has_objects else others).append(levels._replace(low=low, high=high))
        seen += pixels.size
        if len(with_objects) >= (TYPICAL_IMAGES if seen < MOST_PIXELS // 8 else 3):
            break
    if not with_objects + others:
        return units
    low, high, typical = exposure.typical(with_objects or others)
    return replace(units, range=Range.of(low, high), exposure=typical)


def _converted(
    conversion: Conversion, pixels: np.ndarray, declared: float | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return an image's values as read, and where it holds no data."""
    missing = nodata.find(pixels, declared)
    values = as_read(conversion.apply(pixels, missing))
    return values, None if missing is None else conversion.in_order(missing)


def _large_examples(
    images: ImageSet, are_objects: bool
) -> dict[int, list[tuple[np.ndarray, np.ndarray]]]:
    """Return for some large images the stored pixels of windows on labels, with their masks."""
    assert images.targets is not None
    masks, found = images.targets, defaultdict[int, list[tuple[np.ndarray, np.ndarray]]](list)
    tables = census.of_signs(masks) if are_objects else census.of(masks)
    for index, window in census.examples(masks, range(len(masks)), TYPICAL_IMAGES, tables):
        scale = max(round(masks.entries[index].height / images.entries[index].height), 1)
        (top, left), side = (part.start // scale for part in window), census.TILE // scale
        (pixels,) = images.stored_window([index], np.s_[top : top + side, left : left + side])
        (mask,) = masks.stored_window([index], window)
        found[index].append((pixels, mask[::scale, ::scale][: len(pixels), : pixels.shape[1]]))
    return found


def _class_means(values: np.ndarray, mask: np.ndarray, ignore: float | None) -> list[np.ndarray]:
    """Return the mean of an image's channels under each value of its mask."""
    scale = max(mask.shape[0] // values.shape[0], 1)
    mask = mask[::scale, ::scale, 0][: values.shape[0], : values.shape[1]]
    drawn = np.isfinite(mask) & (mask != ignore)
    values, mask = values[: mask.shape[0], : mask.shape[1]][drawn], mask[drawn]
    classes = np.searchsorted(np.unique(mask), mask)
    sums = [np.bincount(classes, channel) for channel in values.T]
    return list(np.transpose(sums) / np.bincount(classes)[:, None])
