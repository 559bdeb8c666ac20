"""Turns the values of a label image into one number for each object."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

UNLABELLED = -1
CRUMB_SHARE, CRUMB_REACH = 0.05, 3
"""A piece is a crumb of another of its value if it is under this share of that, and this near."""

Box = tuple[slice, ...]


def boxes(labels: np.ndarray, margin: int) -> Iterator[tuple[int, Box]]:
    """Yield each object's number, and the box that holds it with a margin."""
    from scipy import ndimage

    for number, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            yield number, tuple(slice(max(s.start - margin, 0), s.stop + margin) for s in box)


def numbered(values: np.ndarray) -> np.ndarray:
    """Return int32 labels from 1 up, for integers in which 0 is the background.

    Separate pieces of one value are separate objects, but for the crumbs that a brush leaves.
    Negative values become `UNLABELLED`.

    Example:
        >>> numbered(np.array([[7, 7, 0, 7, 900, -1]])).tolist()
        [[1, 1, 0, 2, 3, -1]]
    """
    from skimage import measure

    pieces = measure.label(np.maximum(values, 0)).astype(np.int32, copy=False)
    sizes = np.bincount(pieces.ravel())
    owners, could_be_crumb = np.arange(len(sizes)), sizes < CRUMB_SHARE * sizes[1:].max(initial=0)
    for number, box in boxes(pieces, CRUMB_REACH):
        if could_be_crumb[number]:
            near, own = pieces[box], values[box]
            alike = near[own == own[near == number][0]]
            if sizes[number] < CRUMB_SHARE * sizes[largest := alike[sizes[alike].argmax()]]:
                owners[number] = largest
    while (owners != owners[owners]).any():
        owners = owners[owners]
    labels = np.unique_inverse(owners).inverse_indices.astype(np.int32)[pieces]
    labels[values < 0] = UNLABELLED
    return labels


def neighbours(rank: int) -> Iterator[tuple[Box, Box]]:
    """Yield for each axis the subscripts of all pixels but the last, and of the next ones."""
    for axis in range(rank):
        before = (slice(None),) * axis
        yield (*before, slice(None, -1)), (*before, slice(1, None))
