"""Crops at any angle around a pixel, so that a few strokes show a structure in every direction."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape


class Pose(NamedTuple):
    """How a crop lies on a plane."""

    spot: np.ndarray
    """A row and a column of the plane."""
    within: np.ndarray
    """Those of the crop that show it."""
    tangent: float
    """Of half the angle, from -1 to 1. It needs no sine, which machines round differently."""


def rotated(window: np.ndarray, corner: Shape, pose: Pose, sides: Shape) -> np.ndarray:
    """Return the nearest pixels for a crop, from a window of a plane that starts at `corner`.

    Beyond its edges the window is mirrored. Its last axes are the rows, columns and channels.
    """
    square = pose.tangent * pose.tangent
    cosine, sine = (1 - square) / (1 + square), 2 * pose.tangent / (1 + square)
    down, across = (np.arange(side) - at for side, at in zip(sides, pose.within, strict=True))
    offsets = cosine * down[:, None] - sine * across, sine * down[:, None] + cosine * across
    places = []
    for offset, at, side in zip(offsets, pose.spot - corner, window.shape[-3:-1], strict=True):
        place = (np.rint(offset).astype(int) + at) % (2 * side)
        places.append(np.minimum(place, 2 * side - 1 - place))
    return window[..., places[0], places[1], :]
