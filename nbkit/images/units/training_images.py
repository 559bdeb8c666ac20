"""The images of a set as a model is trained on them: converted, and for targets also labelled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.images import nodata, origins
from nbkit.images.origins import Origin
from nbkit.images.pixels import as_read, full_scale
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.names import split_page
from nbkit.images.units import labels, mismatch, survey
from nbkit.images.units.conversion import Conversion, StackPixels, stack_around
from nbkit.images.units.statistics import mask_peak
from nbkit.images.units.units import Units

MOST_NOTES = 3


class TrainingImages:
    """The stored pixels of `images`, each brought into the set's units by its `Conversion`.

    Masks become 0 and 1, and listed classes their numbers. Missing data is filled in or,
    `as_targets`, becomes NaN, as do ignored pixels. `notes` gathers warnings, as the threads that
    decode must not print.
    """

    def __init__(
        self, images: ImageSet, units: Units, notes: list[str], as_targets: bool = False
    ) -> None:
        self._as_targets = as_targets
        self._images, self._units, self._notes = images, units, notes
        self._changed: dict[int, bool] = {}
        self._conversions: dict[tuple[Origin, int], Conversion] = {}
        """Those that were fitted to a stack, under its file and each of its pages."""
        self._of_whole: Callable[[], np.ndarray] | None = None
        """If these are parts of large images, gives the `nodata.extremes` of those."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_changed": {}, "_conversions": {}}

    def __getitem__(self, index: int) -> np.ndarray:
        images = self._images
        if (entry := images.entries[index]).unlabelled and self._as_targets:
            return _without_labels((entry.height, entry.width, entry.channels))
        if self._units.dtype is None:
            return _as_float32(images.stored_pixels(index))
        if self._changed.get(index) is False:
            return images.stored_pixels(index)
        if index in self._changed:
            return images.cache.get(self.key(index), lambda: self._converted(index)[1])
        original, pixels = self._converted(index)
        self._changed[index] = pixels is not original
        return pixels if pixels is original else images.cache.get(self.key(index), lambda: pixels)

    def of_part(self, part: ImageSet, planes: Sequence[int]) -> TrainingImages:
        """Return a window or a mosaic of some planes, which is converted as the whole ones are."""
        twin = TrainingImages(part, self._units, self._notes, self._as_targets)
        pairs = zip(part.entries, planes, strict=True)
        twin._conversions = {(e.origin, e.page): self._conversion(index) for e, index in pairs}

        def extremes() -> np.ndarray:
            entries, origin = self._images.entries, part.entries[0].origin
            whole = self._images.sample(
                next(i for i, e in enumerate(entries) if e.origin is origin)
            )
            declared = survey.declared_nodata(part, part.entries[0])
            every = [whole, *map(part.stored_pixels, range(len(part)))]
            ends = [nodata.extremes(pixels, declared) for pixels in every if pixels is not None]
            return nodata.extremes(np.concatenate(ends), declared)

        twin._of_whole = functools.cache(extremes)
        return twin

    def key(self, index: int) -> Hashable:
        """Return what the cache knows this image by."""
        entry = self._images.entries[index]
        return (entry, self._units, self._as_targets) if self._changed.get(index) else entry

    def gaps(self, index: int) -> np.ndarray | None:
        """Return where an image holds no data, or None if it has data everywhere."""
        entry, pixels = self._images.entries[index], self._images.stored_pixels(index)
        pixels = survey.conversion_of(self._images, entry, self._units).in_order(pixels)
        return nodata.find(
            pixels, survey.declared_nodata(self._images, entry), None, self._of_whole
        )

    def _converted(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an image as it is stored and as it is trained on, which may be the same array."""
        entry, units = self._images.entries[index], self._units
        pixels = original = self._images.stored_pixels(index)
        declared = survey.declared_nodata(self._images, entry)
        # A mask's background is often declared as no data.
        declared = None if (units.mask and declared == 0) or declared in units.classes else declared
        conversion, ignored = self._conversion(index), None
        missing = nodata.find(
            pixels, declared, units.ignore if self._as_targets else None, self._of_whole
        )
        if self._as_targets and missing is not None:
            pixels, ignored, missing = np.where(missing, 0, pixels), missing, None
        if units.classes:
            pixels = labels.class_numbers(pixels, ignored, units, entry.name)
        if missing is not None and self._of_whole:
            pixels, missing = conversion.filled(pixels, missing, nodata.FILL_REACH), None
        pixels = conversion.apply(pixels, missing)
        if units.range_of_crops != units.range:
            pixels = units.range.apply(as_read(pixels).astype(np.float64, copy=False))
        pixels = _as_float32(pixels)
        if units.mask:
            pixels = self._as_mask(pixels, entry.name)
        if ignored is not None:
            pixels = to_float(pixels)
            pixels[conversion.in_order(ignored)] = np.nan
        return original, pixels

    def _conversion(self, index: int) -> Conversion:
        """Return the conversion of the stack that an image is in."""
        images, units, entry = self._images, self._units, self._images.entries[index]
        if (known := self._conversions.get((entry.origin, entry.page))) is not None:
            return known
        conversion = survey.conversion_of(images, entry, units)
        if not units.may_differ_from(survey.stored_type(images, entry)) and units.exposure is None:
            return conversion
        page, pages = images.page_of(entry), images.pages_of(entry)
        if len(stack := stack_around(page, pages)) > 1 or images.has_windows(entry):
            measured = StackPixels.of_pages(entry.origin, stack)
        else:
            measured = survey.as_stack(images, entry, images.stored_pixels(index))
        if not units.allows_pieces and page.stack.height * page.stack.width <= origins.MOST_PIXELS:
            measured.read_mosaic = None
        conversion, members = conversion.fitted(measured), set(stack)
        numbers = [entry.page, *(n for n, page in enumerate(pages) if page in members)]
        self._conversions.update({(entry.origin, number): conversion for number in numbers})
        if units.may_differ_from(measured.dtype):
            warning = mismatch.of_range(units, conversion.sample_of(measured), conversion.divisor)
            if warning:
                self._note(f"{split_page(entry.name)[0]} {warning}")
        return conversion

    def _note(self, text: str) -> None:
        if len(self._notes) < MOST_NOTES and text not in self._notes:
            self._notes.append(text)

    def _as_mask(self, pixels: np.ndarray, name: str) -> np.ndarray:
        """Return a mask that is read as 0 and 1, or raise if it has other values that are not."""
        peak = mask_peak(pixels)
        if peak and peak != full_scale(pixels.dtype):
            return (pixels > 0) * np.uint8(255)
        if peak is None and self._images.mode != "labels":
            problem = f"The targets are masks of two values, but {name} has others"
            fix = "Repair it, or read class numbers with target_mode='labels'."
            if self._units.version > 1 and not 0.5 < np.median(to_float(pixels[pixels != 0])) <= 1:
                raise ValueError(f"{problem}. {fix}")
            self._note(f"{problem}, and is taken as a picture. {fix}")
        return pixels


@functools.lru_cache(64)
def _without_labels(shape: tuple[int, ...]) -> np.ndarray:
    """Return a target of NaN that takes no memory. Being one object, it is uploaded only once."""
    return np.broadcast_to(np.float32(np.nan), shape)


def _as_float32(pixels: np.ndarray) -> np.ndarray:
    """Return stored pixels in a type that crops can be cut from."""
    if pixels.dtype != np.float64:
        return pixels
    with np.errstate(over="ignore"):  # The least float64 often stands for no data.
        return pixels.astype(np.float32)
