"""Chooses the `Conversion` of a new image for a trained model, and says if it does not suit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nbkit.images.axes import Stack
from nbkit.images.formats.voxels import are_unlike
from nbkit.images.origins import Origin, Page
from nbkit.images.units import channel_order, mismatch
from nbkit.images.units.conversion import Conversion, StackPixels, stack_around
from nbkit.inference.read import InputFile
from nbkit.nn.encoding import Encoding

Fitted = tuple[Conversion, str | None]
"""A conversion, and any warning about the images that it is for."""


def for_model(encoding: Encoding, channels: int | None) -> Conversion:
    """Return the conversion to a model's channels or, with None, for it to take them one by one."""
    units = encoding.inputs
    return Conversion(units if encoding.converts else replace(units, seen=None), channels)


def from_header(encoding: Encoding, channels: int, stack: Stack, by_position: bool) -> Conversion:
    """Return as much of a conversion as needs no pixels, or raise if the channels do not fit.

    With `by_position`, they may have other names than those of the training files.
    """
    order = channel_order.order_for(stack, encoding.inputs.names, by_position)
    as_colour = (stack.channels, channels) == (1, 3) and encoding.inputs.kind != "measured"
    fits = stack.channels == channels or as_colour
    is_labelling = encoding.targets.labels or encoding.targets.are_objects
    needs_all = channels != 1 or (is_labelling and stack.colour is None)
    if not fits and needs_all:
        raise ValueError(
            f"it has {stack.channels} channel{'s' * (stack.channels > 1)} (axes {stack.axes}), but "
            f"the model takes {channels}: if its axes are others, pass axes=, and otherwise train "
            "on files with the same channels"
        )
    one_by_one = not fits and (stack.colour is None or encoding.suits_each_colour)
    return for_model(encoding, None if one_by_one else channels)._replace(order=order)


def fitted(encoding: Encoding, conversion: Conversion, images: StackPixels) -> Fitted:
    """Complete a conversion from the images' values, and compare those with the training's."""
    units = conversion.units
    mismatch.check_known(units, images)
    conversion = conversion.fitted(images)
    if conversion.levels is not None:
        return conversion, mismatch.of_exposure(units, conversion.levels)
    any_value_suits = images.dtype.name == units.dtype == "uint8" and units.seen == (0, 1)
    if units.seen is None or any_value_suits:
        return conversion, None
    sample, divisor = conversion.sample_of(images), conversion.divisor
    margin = 4 * encoding.noise * float(np.max(units.range.width))
    warning = mismatch.of_range(units, sample, divisor, margin)
    return conversion, warning or mismatch.of_median(units, sample, divisor)


def voxel_warning(encoding: Encoding, stack: Stack) -> str | None:
    """Return a warning if a stack's calibration differs much from that of the training files."""
    trained, own = encoding.voxel_size, stack.voxel_size
    if trained is None or own is None or (own := own.in_unit(trained.unit)) is None:
        return None
    has_slices = encoding.volume_axis == "Z" and "Z" in dict(stack.separate_axes)
    first = 0 if has_slices and own.z and trained.z else 1
    sides = own[:3][first:], trained[:3][first:]
    if not are_unlike(*sides):
        return None
    found, usual = (" × ".join(f"{side:.3g}" for side in each) for each in sides)
    return (
        f"has {'pixels' if first else 'voxels'} of {found} {own.unit}, and the training images had "
        f"{usual} {own.unit}, so the result may not be reliable. Resample it, or train on its like."
    )


def joined(*warnings: str | None) -> str | None:
    """Return the warnings about one file as one, which can follow its name."""
    return " It ".join(filter(None, warnings)) or None


class StackConversions:
    """Fits one conversion to each stack as a whole, however little of it is asked for."""

    def __init__(self, encoding: Encoding, by_position: bool) -> None:
        self._encoding, self._by_position = encoding, by_position
        self._known: dict[Page, Fitted] = {}

    def of(self, origin: Origin, page: Page, pages: Sequence[Page], channels: int) -> Fitted:
        """Return that of one among a file's `pages`, for a model of so many input channels."""
        if page not in self._known:
            stack = stack_around(page, pages) or [page]
            conversion = from_header(self._encoding, channels, page.stack, self._by_position)
            pixels = StackPixels.of_pages(origin, stack)
            conversion, warning = fitted(self._encoding, conversion, pixels)
            warning = joined(warning, voxel_warning(self._encoding, page.stack))
            self._known.update(dict.fromkeys([page, *stack], (conversion, warning)))
        return self._known[page]


class FileConversions:
    """Chooses the conversions of one file's stacks, for a model of so many input channels."""

    def __init__(self, encoding: Encoding, file: InputFile, channels: int) -> None:
        self._encoding, self._file, self._channels = encoding, file, channels
        self._stacks = StackConversions(encoding, by_position=file.axes is not None)

    def of(self, page: Page, header_only: bool = False) -> Fitted:
        """Return that of a page's stack or, with `header_only`, as much as needs no pixels."""
        encoding, file, channels = self._encoding, self._file, self._channels
        if file.labels:
            return for_model(encoding, channels), None
        try:
            conversion = from_header(encoding, channels, page.stack, file.axes is not None)
        except ValueError as error:
            if len(file.origin.series) < 2 or not (name := page.stack.series.name):
                raise
            raise ValueError(f"in {name!r}, {error}{self._selection()}") from None
        if header_only:
            return conversion, None
        return self._stacks.of(file.origin, page, file.pages, channels)

    def _selection(self) -> str:
        """Return how to restore only the file's series that do fit, if it has any."""
        for stack in dict.fromkeys(page.stack for page in self._file.pages):
            with suppress(ValueError):
                from_header(self._encoding, self._channels, stack, self._file.axes is not None)
                path = f"{self._file.name}/{stack.series.name}"
                return f". To restore only the series that fit, name them, as in {path!r}"
        return ""
