"""Keeps an MRC image aligned with a partner in another format.

nbkit takes an MRC's rows in the order of the file, as mrcfile and NumPy do. Fiji and IMOD show the
first row at the bottom, so a mask that is drawn there and saved as TIFF or PNG is upside down.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.images.formats.series import Series

_COMPARED, _GRID = 8, 64
_CLEAR_RATIO, _CLEAR_SHARE = 4, 0.1
"""The pixels decide if one order explains so many times more of the image, and at least so much."""


def turned_over(
    series: Sequence[tuple[Series, Series]],
    names: Sequence[str],
    pixels: Callable[[int], tuple[np.ndarray, np.ndarray] | None],
) -> list[int]:
    """Return the positions of the pairs whose targets must have their rows reversed.

    Args:
        series: Those of each input and its target.
        names: The targets' names.
        pixels: Reads the input and the target at a position, or gives None if it cannot.
    """
    groups = defaultdict[bool | None, list[int]](list)
    turned = []
    for index, sides in enumerate(series):
        if sides[1].legend:  # Its order is known, and a few strokes may fit the other by chance.
            turned += [index] * (sides[0].is_mrc and bool(sides[1].from_viewer))
        elif len(others := [side for side in sides if not side.is_mrc]) == 1:
            groups[others[0].from_viewer].append(index)
    for from_viewer, indices in groups.items():
        pairs = map(pixels, indices[:: -(-len(indices) // _COMPARED)])
        seen = _by_pixels([pair for pair in pairs if pair is not None])
        if seen is None and from_viewer is None:
            checks.warn(
                f"{names[indices[0]]} is paired as Fiji and IMOD show MRC, with the first row at "
                "the bottom, but neither its tags nor its pixels confirm that. If it was made from "
                "the array, as in napari, save it as .npy or MRC; otherwise as TIFF from Fiji."
            )
        if seen or (seen is None and from_viewer is not False):
            turned += indices
    return turned


def _by_pixels(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool | None:
    """Return whether the targets fit their inputs better upside down, or None if it is unclear."""
    shares = [[_explained(x, y), _explained(x, y[::-1])] for x, y in pairs]
    straight, turned = np.mean(shares or [[0, 0]], axis=0)
    better, worse = max(straight, turned), min(straight, turned)
    return bool(turned > straight) if better > max(_CLEAR_SHARE, _CLEAR_RATIO * worse) else None


def _explained(x: np.ndarray, y: np.ndarray) -> float:
    """Return the squared correlation of two images, each averaged to a coarse grid."""
    size = [min(_GRID, x.shape[axis], y.shape[axis]) for axis in (0, 1)]

    def coarse(pixels: Any) -> np.ndarray:
        values = np.nan_to_num(pixels.mean(axis=2, dtype=np.float64), posinf=0, neginf=0)
        for axis, count in enumerate(size):
            edges = np.linspace(0, values.shape[axis], count + 1).astype(int)
            sums = np.add.reduceat(values, edges[:-1], axis)
            values = sums / np.expand_dims(np.diff(edges), 1 - axis)
        return values.ravel() - values.mean()

    a, b = coarse(x), coarse(y)
    spread = math.sqrt(a @ a) * math.sqrt(b @ b)
    # Unrelated values explain a share of about 1/n by chance.
    return max((a @ b / spread) ** 2 - 9 / a.size, 0) if spread else 0
