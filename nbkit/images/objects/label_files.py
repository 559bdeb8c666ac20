"""Reads label images, however they were saved."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.images import mask_colours, nodata
from nbkit.images.boxes import Window
from nbkit.images.objects.numbering import UNLABELLED, numbered
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.units import census, labels, survey

_WHITE = 255
_FILLS = 255, 65535
_WHOLE = slice(None), slice(None)


def values_of(
    masks: ImageSet, planes: Sequence[int], ignore: float | None, window: Window = _WHOLE
) -> np.ndarray:
    """Return a window of a volume's planes as integers: 0 for the background, below if unlabelled.

    In a colour picture the background is black or clear, or if it has neither, white. A plane
    that is filled with 255 or 65535 is unlabelled, and so is a damaged one, unless it is large.
    """
    drawn = [index for index in planes if not masks.entries[index].unlabelled]
    held = masks.within(drawn, window) if drawn else masks
    decoded = held.stored_pixels if masks.is_large else held.readable_pixels
    read = {
        index: _meant(masks, index, pixels, ignore)
        for at, index in enumerate(drawn)
        if (pixels := decoded(at)) is not None
    }
    size = masks.entries[planes[0]].within(window)
    unlabelled = np.broadcast_to(np.int8(UNLABELLED), (size.height, size.width))
    return np.stack([read.get(index, unlabelled) for index in planes])


def read(
    masks: ImageSet, planes: Sequence[int], ignore: float | None, window: Window = _WHOLE
) -> np.ndarray:
    """Return the `numbered` objects in a window of some planes, as (planes, rows, columns)."""
    return numbered(values_of(masks, planes, ignore, window))


def counted(masks: ImageSet, ignore: float | None) -> list[np.ndarray]:
    """Return the `census` of large label images, in which all objects have the value 1."""

    def signs(planes: Sequence[int], window: Window) -> np.ndarray:
        values = values_of(masks, planes, ignore, window)
        return np.where(values < 0, np.float32(np.nan), values > 0)

    return census.of(masks, signs, ("objects", ignore))


def spots(tables: Sequence[np.ndarray], shares: np.ndarray) -> np.ndarray:
    """Return pixels of a volume's objects, or if it has none, labelled ones, given it `counted`.

    Each is a row of its plane, row and column, and lies about at a share (0 to 1) of all of them.
    """
    table, planes = np.concatenate(tables), np.arange(len(tables)).repeat(list(map(len, tables)))
    if not len(rows := np.flatnonzero(table["value"] == table["value"].max(initial=0))):
        return np.empty((0, 3), int)
    ends = table["count"][rows].cumsum()
    rows = rows[ends.searchsorted(shares * ends[-1])]
    return np.column_stack([planes[rows], table["corner"][rows] + table["spots"][rows, 0]])


def _meant(masks: ImageSet, index: int, pixels: np.ndarray, ignore: float | None) -> np.ndarray:
    """Return the values of a window. The rest of its plane tells what 255 or 65535 means."""
    values, stack = (
        _integers(masks, index, pixels, ignore),
        masks.page_of(masks.entries[index]).stack,
    )
    is_filled = values.flat[0] in _FILLS and (values == values.flat[0]).all()
    if not (is_filled or (stack.dtype == np.uint8 and values.all() and _WHITE in values)):
        return values
    sample = masks.sample(index)
    plane = values if sample is None else _integers(masks, index, sample, ignore)
    if stack.dtype == np.uint8 and (stack.channels == 3 or plane.max() > _WHITE) and plane.all():
        return np.where(values == _WHITE, 0, values)
    is_filled = is_filled and (plane == values.flat[0]).all()
    return np.full_like(values, UNLABELLED) if is_filled else values


def _integers(masks: ImageSet, index: int, pixels: np.ndarray, ignore: float | None) -> np.ndarray:
    """Return stored pixels of a label image in the narrowest signed type that holds them."""
    entry = masks.entries[index]
    if labels.is_jpeg(entry.name):
        raise ValueError(
            f"The label image {entry.name} is a JPEG, which has changed the objects' numbers. Save "
            "the labels again as PNG or TIFF."
        )
    missing = nodata.find(pixels, survey.declared_nodata(masks, entry), ignore)
    values = (pixels if missing is None else np.where(missing, UNLABELLED, pixels))[..., 0]
    if (fractions := values[values != np.floor(values)]).size:
        raise ValueError(
            f"The label image {entry.name} holds {fractions[0]:g}, but an object's number is "
            "whole. Save the labels as integers, and resize them only by nearest neighbour."
        )
    values = values.astype(np.min_scalar_type(-1 - int(min(np.abs(values).max(), 2**62))))
    if masks.page_of(entry).stack.dtype == np.uint8:
        values[values == mask_colours.BLACK_PAINT] = 0
    return values
