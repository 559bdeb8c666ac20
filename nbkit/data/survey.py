"""Finds the units of a set of images, by decoding some of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.data import nodata, normalization
from nbkit.data.formats.series import Decoding
from nbkit.data.images import Entry, ImageSet, UnreadableImageError
from nbkit.data.origins import Origin, Page
from nbkit.data.statistics import Sample, mask_peak, spread
from nbkit.data.units import UNIT, Units

MOST_IMAGES = 64
MOST_PIXELS = 2**27
"""Fewer images are decoded if they are large, except for `normalize=True`."""
PAGES_OF_A_FILE = 8


def sample_file(origin: Origin, pages: Sequence[Page]) -> Sample:
    """Sample a few images of one file. Its units are told from them all, as some may be blank."""

    def sample(page: Page) -> Sample:
        pixels = origin.pixels(page, Decoding.ON_WHITE)
        return Sample.of(pixels, page.stack.dtype, page.stack.series.nodata)

    def is_blank(found: Sample) -> bool:
        return found.is_empty or found.low == found.high == 0

    samples = [sample(pages[index]) for index in spread(len(pages), PAGES_OF_A_FILE)]
    if len(pages) > len(samples) and all(map(is_blank, samples)):
        samples += itertools.islice(itertools.filterfalse(is_blank, map(sample, pages)), 1)
    return Sample.joined(samples)


def declared_nodata(images: ImageSet, entry: Entry) -> float | None:
    """Return the no-data value of an image's file. Class 0 is data, whatever a tag says."""
    declared = images._page(entry).stack.series.nodata
    return None if images.mode == "labels" and declared == 0 else declared


def stored_type(images: ImageSet, entry: Entry) -> np.dtype:
    """Return the type of an image's file. Class numbers count as floats, as they are not scaled."""
    return np.dtype(np.float32) if images.mode == "labels" else images._page(entry).stack.dtype


def may_lack_data(images: ImageSet) -> bool:
    """Return whether any file's header allows for pixels that hold no data."""
    for entry in images._entries:
        try:
            stack = images._page(entry).stack
        except Exception:  # A file that cannot be opened is reported when it is used.
            return True
        if stack.dtype.kind in "if" or stack.series.nodata is not None:
            return True
    return False


def decoded(images: ImageSet, most: int) -> Iterator[tuple[Entry, np.ndarray]]:
    """Yield evenly spaced images, with the next one in the place of any that cannot be read."""
    for first in spread(len(images), most):
        for index in itertools.chain(range(first, len(images)), range(first)):
            try:
                pixels = images._stored(index)
            except UnreadableImageError:
                if images.strict:
                    raise
            else:
                yield images._entries[index], pixels
                break


def _are_masks(images: ImageSet, most: int, ignore: float | None) -> bool:
    for entry, pixels in decoded(images, most):
        missing = nodata.find(pixels, declared_nodata(images, entry), ignore)
        if mask_peak(pixels if missing is None else pixels[~missing]) is None:
            return False
    return True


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


def _pooled(images: ImageSet, most: int, ignore: float | None) -> Sample | None:
    """Sample the set, in the units of its first image."""
    samples = [
        Sample.of(pixels, stored_type(images, entry), declared_nodata(images, entry), ignore)
        for entry, pixels in decoded(images, most)
    ]
    if not samples:
        return None
    alike = Sample.joined([sample for sample in samples if sample.full == samples[0].full])
    units = Units(dtype=alike.dtype.name, seen=alike.extent)
    return Sample.joined([sample.divided(units.divisor(sample)) for sample in samples])


def fit_units(
    label: str,
    images: ImageSet,
    choice: Any,
    are_targets: bool = False,
    ignore: float | None = None,
) -> Units:
    """Return the units of a set, normalised by a choice from `normalization.parse`."""
    first, stacks = images._entries[0], []
    for index in spread(len(images), MOST_IMAGES):
        with suppress(Exception):  # A file that cannot be opened is reported when it is used.
            stacks.append((images._entries[index], images._page(images._entries[index]).stack))
    if not stacks:
        return Units()
    kind = "measured" if stacks[0][1].colour is None else "colour"
    # For pairs it matters whether the model learns to add colour, so the pixels are looked at.
    is_paired = kind == "colour" and (are_targets or images.targets is not None)
    if first.channels == 1 or (is_paired and _are_grey(images)):
        kind = "grey"
    dtype = stored_type(images, stacks[0][0])
    units = Units(UNIT, dtype.name, (0.0, 1.0), kind, ignore=ignore)
    size = max(entry.height * entry.width * entry.channels for entry in images._entries)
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
    if sample := _pooled(images, most, ignore) if needed else None:
        units = replace(units, dtype=sample.dtype.name, seen=sample.extent)
    scaling = normalization.resolve(label, choice, sample, units.full, first.channels)
    return replace(units, range=scaling)
