"""Brings each training image into the units of its set."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.data import labels, nodata, survey
from nbkit.data.images import Entry, ImageSet
from nbkit.data.origins import Origin
from nbkit.data.pixels import full_scale
from nbkit.data.statistics import Sample, mask_peak
from nbkit.data.units import Units, converted


class Converted:
    """The stored pixels of `images` as a model is trained on them.

    Masks become 0 and 1, listed classes their numbers, and counts in a file of another type than
    the set's are rescaled. Missing data is filled in or, `as_targets`, becomes NaN, as do ignored
    pixels. `notes` gathers warnings, as the threads that decode must not print.
    """

    def __init__(
        self, images: ImageSet, units: Units, notes: list[str], as_targets: bool = False
    ) -> None:
        self._as_targets = as_targets
        self._images, self._units, self._notes = images, units, notes
        self._changed: dict[int, bool] = {}
        self._divisors: dict[Origin, int | None] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_changed": {}, "_divisors": {}}

    def __getitem__(self, index: int) -> np.ndarray:
        images = self._images
        if self._units.dtype is None or self._changed.get(index) is False:
            return images._stored(index)
        if index in self._changed:
            return images._cache.get(self.key(index), lambda: self._convert(index)[1])
        original, pixels = self._convert(index)
        self._changed[index] = pixels is not original
        return pixels if pixels is original else images._cache.get(self.key(index), lambda: pixels)

    def key(self, index: int) -> Hashable:
        """Return what the cache knows this image by."""
        entry = self._images._entries[index]
        return (entry, self._units, self._as_targets) if self._changed.get(index) else entry

    def _convert(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an image as it is stored and as it is trained on, which may be the same array."""
        entry, units = self._images._entries[index], self._units
        pixels = original = self._images._stored(index)
        declared = survey.declared_nodata(self._images, entry)
        # A mask's background is often declared as no data.
        declared = None if (units.mask and declared == 0) or declared in units.classes else declared
        missing = nodata.find(pixels, declared, units.ignore if self._as_targets else None)
        divisor = None if units.mask else self._divisor(entry, pixels)
        ignored = None
        if self._as_targets and missing is not None:
            pixels, ignored, missing = np.where(missing, 0, pixels), missing, None
        if units.classes:
            pixels = labels.class_numbers(pixels, ignored, units.classes, entry.name)
        pixels = converted(pixels, divisor, missing, units.seen[0] if units.seen else 0)
        peak = mask_peak(pixels) if units.mask else 0
        if peak and peak != full_scale(pixels.dtype):
            pixels = (pixels > 0) * np.uint8(255)
        elif peak is None and self._images.mode != "labels" and len(self._notes) < 3:
            self._notes.append(
                f"The targets are masks of two values, but {entry.name} has others, and is taken "
                "as a picture. Repair it, or read class numbers with target_mode='labels'."
            )
        if ignored is not None:
            pixels = to_float(pixels)
            pixels[ignored] = np.nan
        return original, pixels

    def _divisor(self, entry: Entry, pixels: np.ndarray) -> int | None:
        if self._units.seen is None or full_scale(pixels.dtype) == self._units.full:
            return None
        if entry.origin not in self._divisors:
            stack = self._images._page(entry).stack
            pages = entry.origin.pages(self._images.axes, stack.colour is None)
            if len(pages) == 1:
                sample = Sample.of(pixels, stack.dtype, stack.series.nodata)
            else:
                sample = survey.sample_file(entry.origin, pages)
            self._divisors[entry.origin] = divisor = self._units.divisor(sample)
            if len(self._notes) < 3 and (warning := self._units.warning(sample, divisor)):
                self._notes.append(f"{entry.name} {warning}")
        return self._divisors[entry.origin]
