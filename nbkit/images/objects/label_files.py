"""Reads label images, however they were saved."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.images import mask_colours, nodata
from nbkit.images.objects.grid import Box
from nbkit.images.objects.numbering import UNLABELLED, numbered
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.units import labels, survey

_WHITE = 255
_FILLS = 255, 65535


def values_of(masks: ImageSet, index: int, ignore: float | None) -> np.ndarray:
    """Return a plane's values as integers: 0 for the background, and negative if unlabelled.

    In a colour picture the background is black or clear, or if it has neither, white. A plane
    that is damaged, or filled with 255 or 65535, is unlabelled.
    """
    entry = masks.entries[index]
    if entry.unlabelled or (pixels := masks.readable_pixels(index)) is None:
        return np.full((entry.height, entry.width), UNLABELLED)
    if labels.is_jpeg(entry.name):
        raise ValueError(
            f"The label image {entry.name} is a JPEG, which has changed the objects' numbers. Save "
            "the labels again as PNG or TIFF."
        )
    missing = nodata.find(pixels, survey.declared_nodata(masks, entry), ignore)
    values = (pixels if missing is None else np.where(missing, UNLABELLED, pixels))[..., 0]
    if (fractions := values[values % 1 != 0]).size:
        raise ValueError(
            f"The label image {entry.name} holds {fractions[0]:g}, but an object's number is "
            "whole. Save the labels as integers, and resize them only by nearest neighbour."
        )
    stack, values = masks.page_of(entry).stack, values.astype(np.int64)
    if stack.dtype == np.uint8 and (stack.channels == 3 or values.max() > _WHITE):
        values[values == mask_colours.BLACK_PAINT] = 0
        if values.all():
            values[values == _WHITE] = 0
    is_filled = values.flat[0] in _FILLS and (values == values.flat[0]).all()
    return np.full_like(values, UNLABELLED) if is_filled else values


def read(masks: ImageSet, planes: Sequence[int], ignore: float | None, box: Box = ()) -> np.ndarray:
    """Return the `numbered` objects in a box of a volume's planes, as (planes, rows, columns)."""
    return numbered(np.stack([_compact(values_of(masks, index, ignore)[box]) for index in planes]))


def _compact(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(-1 - np.abs(values).max()))
