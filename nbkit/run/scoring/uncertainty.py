"""Finds the place where a model for classes is least sure, so that it can be labelled next."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.images.boxes import Window

WINDOW = 256
"""The greatest side of the parts in which images are searched."""
NEIGHBOURHOOD = 33
"""Uncertainty is averaged over a square this wide, or the edge between two classes would win."""
MOST_WINDOWS, SECONDS = 4096, 1.5

ReadWindow = Callable[[int, Window], np.ndarray]
"""Gives values for some rows and columns of the image at a position."""


class UnsurePixel(NamedTuple):
    image: int
    y: int
    x: int


def least_sure(
    sizes: Sequence[tuple[int, int]],
    probabilities: ReadWindow,
    labels: ReadWindow,
    shown: Sequence[UnsurePixel] = (),
    seconds: float = SECONDS,
) -> UnsurePixel | None:
    """Return the pixel around which the two likeliest classes are closest to each other.

    Labelled pixels are chosen only if no others were found, and those near `shown` places never.
    Windows are searched in a random order, which is another for each further shown place, until
    all are done or `seconds` have passed.

    Args:
        sizes: Each image's height and width.
        probabilities: Gives (rows, columns, classes), with NaN where the image has no data.
        labels: Gives (rows, columns), with a negative number where there is no label.
    """
    from scipy import ndimage

    deadline, best, found = time.monotonic() + seconds, (False, -1.0), None
    for image, window in _windows(sizes, np.random.default_rng(len(shown))):
        if found and time.monotonic() > deadline:
            break
        second, first = np.moveaxis(np.sort(probabilities(image, window))[..., -2:], -1, 0)
        uncertainty = 1 - (first - second)
        rows, columns = np.ogrid[window]
        allowed = np.isfinite(uncertainty)
        for place in (place for place in shown if place.image == image):
            allowed &= np.maximum(abs(rows - place.y), abs(columns - place.x)) > NEIGHBOURHOOD
        unlabelled = allowed & (labels(image, window) < 0)
        allowed = unlabelled if (has_unlabelled := bool(unlabelled.any())) else allowed
        uncertainty = np.where(allowed, uncertainty, 0)
        around = ndimage.uniform_filter(uncertainty, NEIGHBOURHOOD, mode="constant")
        scores = np.where(allowed, around * uncertainty, -1)
        y, x = np.unravel_index(scores.argmax(), scores.shape)
        if (rank := (has_unlabelled, float(scores[y, x]))) > best:
            best, found = rank, UnsurePixel(image, int(rows[y, 0]), int(columns[0, x]))
    return found


def _windows(
    sizes: Sequence[tuple[int, int]], generator: np.random.Generator
) -> Iterator[tuple[int, Window]]:
    """Yield windows that cover the images, or a sample of them, in a random order."""
    grids = -(-np.array(sizes, np.int64).reshape(-1, 2) // WINDOW)
    starts = np.cumsum([0, *grids.prod(axis=1)])
    for number in generator.choice(starts[-1], min(starts[-1], MOST_WINDOWS), replace=False):
        image = int(np.searchsorted(starts, number, "right")) - 1
        cell = np.unravel_index(number - starts[image], grids[image])
        rows, columns = (
            slice(int(at * side // count), int((at + 1) * side // count))
            for at, side, count in zip(cell, sizes[image], grids[image], strict=True)
        )
        yield image, (rows, columns)
