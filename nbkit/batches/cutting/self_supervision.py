"""Targets for learning to denoise from noisy images alone.

The input is the pixels on a lattice. Its target is interpolated, at the same places, from the
pixels between. If each pixel's noise is independent and has a mean of zero, the input tells nothing
of the target's noise, so the least squared error is that of the clean signal (the principle of
Noise2Noise). Neighbor2Neighbor takes one neighbour as the target, which lies a pixel away. This
interpolation is centred, and less noisy.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.windows import to_float
from nbkit.base import checks

STRIDE = 2
"""A crop's window is about so many times as wide as the crop."""


class Lattice(NamedTuple):
    """The pixels of a window that a crop takes, and how their targets are made from the rest."""

    down: tuple[int, int]
    """The rows and columns of the window from one of the crop's rows to its next."""
    across: tuple[int, int]
    kernel: tuple[tuple[float, ...], ...]

    def first_column(self, height: int) -> int:
        """Return where a crop of this height starts in its window's first row."""
        return -self.down[1] * (height - 1)

    def taken(self, windows: np.ndarray) -> np.ndarray:
        """Return the crops in windows whose last three axes are rows, columns and channels."""
        height, width = (-(-side // STRIDE) for side in windows.shape[-3:-1])
        rows, columns = np.tensordot(
            np.array([self.down, self.across]).T, np.indices((height, width)), 1
        )
        return windows[..., rows, columns + self.first_column(height), :]

    def interpolated(self, pixels: np.ndarray) -> np.ndarray:
        """Return each of some stored pixels as its neighbours give it, or NaN if one is NaN."""
        from scipy import ndimage

        values = to_float(pixels)
        result = ndimage.convolve(
            values, np.array(self.kernel, np.float32)[..., None], mode="mirror"
        )
        result[np.isnan(values)] = np.nan
        return result


def _diagonal_kernel() -> np.ndarray:
    """Return weights that are halfway between linear and cubic, along both diagonals."""
    kernel, weights = np.zeros((7, 7)), np.array([-1, 17, 17, -1]) / 32
    down, across = np.indices((4, 4))
    kernel[down + across, 3 + across - down] = np.outer(weights, weights)
    return kernel


SQUARE = Lattice(
    (2, 0), (0, 2), tuple(map(tuple, np.array([[-1, 3, -1], [3, 0, 3], [-1, 3, -1]]) / 8))
)
"""Every second pixel of every second row. The kernel is halfway between the mean of the four
nearest, which blurs, and the weights that are exact for any edge along a row or a column."""
DIAGONAL = Lattice((1, -1), (1, 1), tuple(map(tuple, _diagonal_kernel())))
"""The black squares of a chessboard, turned by 45°, for square crops. They show the scene 1.4 times
smaller than a model later meets it, and not twice. That makes a better denoiser for smooth scenes,
as through a microscope, but one that erases lines of a single pixel."""
LATTICES: dict[bool | str, Lattice | None] = {False: None, True: SQUARE, "diagonal": DIAGONAL}
"""For each value of `self_supervised`."""


def checked(label: str, value: Any) -> bool | str:
    """Return True, False or "diagonal"."""
    if isinstance(value, str) and value != "diagonal":
        raise ValueError(f"{label} must be True, False or 'diagonal', but got {value!r}.")
    return value if isinstance(value, str) else checks.flag(label, value)


def span(size: Shape, lattice: Lattice | None) -> Shape:
    """Return the sides of the window that a crop is taken from."""
    return tuple((side - 1) * STRIDE + 1 for side in size) if lattice else size
