"""The geometry of a convolution or a stack of products, as the tables that product.cu walks.

A row of a table is (offset in the image, line, column, offset elsewhere). The first three of a
*row* and a *step* add up to one value of the image. The last is where a row's results go, or where
a step's weights are. In a volume, a pixel's line has its plane in the high bits and its row in the
low ones, with room for all the rows that a kernel can reach beyond the plane's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import Buffer, Shape
from nbkit.backend.cuda.sources import COLUMNS

TILE_ROWS, TILE_DEPTH = 64, 32
MULTIPROCESSORS = 132
"""An H100's. Fixed, so that the order of a sum is the same on every card."""


class Tables(NamedTuple):
    jobs: np.ndarray
    rows: np.ndarray
    steps: np.ndarray
    bounds: tuple[int, ...]
    """The image's lines, the mask of a line's row, and the image's rows and columns."""


class _Image:
    """A batch of images, whose rows a kernel overshoots by at most `reach` at either end."""

    def __init__(self, shape: Shape, reach: int = 0) -> None:
        self.shape = shape
        planes, rows, columns = (1, 1, 1, *shape[1:-1])[-3:]
        self._pitch = 1 << (rows + reach).bit_length()
        self._bounds = planes * self._pitch, self._pitch - 1, rows, columns

    @classmethod
    def under(cls, image: Buffer, weight: Buffer, windows: ops.Windows) -> _Image:
        axes = zip(weight.shape, windows, strict=False)
        return cls(image.shape, max(side * w.dilation + w.padding for side, w in axes))

    def table(self, n: Any, pixel: Sequence[Any], channel: Any, last: Any) -> np.ndarray:
        plane, row, column = (0, 0, 0, *pixel)[-3:]
        offset = _offset(self.shape, n, *pixel, channel)
        columns = np.broadcast_arrays(offset, plane * self._pitch + row, column, last)
        return np.stack(columns, axis=-1, dtype=np.int32).reshape(-1, 4)

    def joined(self, parts: list[tuple[np.ndarray, np.ndarray]]) -> Tables:
        """Return the tables with a job for each pair of rows and steps."""
        rows, steps = zip(*parts, strict=True)
        sizes = np.array([(len(r), len(s)) for r, s in parts])
        starts = sizes.cumsum(axis=0) - sizes
        jobs = np.stack([starts[:, 0], sizes[:, 0], starts[:, 1], sizes[:, 1]], axis=1)
        return Tables(jobs, np.concatenate(rows), np.concatenate(steps), self._bounds)


def _offset(shape: Shape, *indices: Any) -> Any:
    """Return the place in C order of indices, which may lie outside the shape."""
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices))


def _pixels_and_taps(
    image: _Image, features: Shape, weight: Shape, windows: ops.Windows
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tables of pixels and of taps. A row ends with its index times the channels."""
    n, *pixel = np.ix_(*map(np.arange, features[:-1]))
    corner = [at * w.stride - w.padding for at, w in zip(pixel, windows, strict=True)]
    *tap, c = np.ix_(*map(np.arange, weight[:-1]))
    shift = [at * w.dilation for at, w in zip(tap, windows, strict=True)]
    return (
        image.table(n, corner, 0, _offset(features, n, *pixel)),
        image.table(0, shift, c, _offset(weight, *tap, c)),
    )


def forward(op: ops.Convolve) -> Tables:
    image = _Image.under(op.x, op.weight, op.windows)
    return image.joined([_pixels_and_taps(image, op.out.shape, op.weight.shape, op.windows)])


def transposed(op: ops.Convolve) -> Tables:
    """A job for each phase of the stride, with only the taps that reach it."""

    def phases(axis: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each one's outputs, its taps, and how far from `output // stride` those read."""
        found, size = [], op.out.shape[1 + axis]
        stride, padding, dilation = op.windows[axis]
        for phase in range(min(stride, size)):
            shifts = phase + padding - dilation * np.arange(op.weight.shape[axis])
            (taps,) = np.nonzero(shifts % stride == 0)
            found.append((np.arange(phase, size, stride), taps, shifts[taps] // stride))
        return found

    image, parts = _Image.under(op.x, op.weight, op.windows), []
    channels = np.arange(op.x.shape[-1])
    for phase in itertools.product(*map(phases, range(len(op.windows)))):
        outputs, taps, shifts = zip(*phase, strict=True)
        n, *pixel = np.ix_(np.arange(op.out.shape[0]), *outputs)
        below = [at // w.stride for at, w in zip(pixel, op.windows, strict=True)]
        rows = image.table(n, below, 0, _offset(op.out.shape, n, *pixel))
        (*tap, c), (*shift, _) = np.ix_(*taps, channels), np.ix_(*shifts, channels)
        parts.append((rows, image.table(0, shift, c, _offset(op.weight.shape, *tap, 0, c))))
    return image.joined(parts)


def weight_gradient(op: ops.WeightGradient) -> Tables:
    """The rows are the taps, and the steps the pixels."""
    image = _Image.under(op.image, op.out, op.windows)
    pixels, taps = _pixels_and_taps(image, op.features.shape, op.out.shape, op.windows)
    return image.joined([(taps, pixels)])


def matmul(op: ops.Matmul) -> Tables:
    """A job for each matrix of the stack. A row of the left factor is an image of one pixel."""
    (count, height, depth), width = op.a.shape, op.out.shape[2]
    image, row = _Image((count * height, depth)), np.arange(count * height)
    steps = image.table(0, (), np.arange(depth), 0)
    rows = image.table(row, (), 0, row * width).reshape(count, height, 4)
    return image.joined([(own, steps) for own in rows])


def tiling(tables: Tables, columns: int) -> tuple[int, int]:
    """Return a tile's columns and the slices of each sum, so that all multiprocessors have work.

    Tiles are as wide as that allows. A slice is about two tiles deep, or more.
    """
    rows, steps = tables.jobs[:, 1], int(tables.jobs[:, 3].max())
    down, most = int((-(-rows // TILE_ROWS)).sum()), max(-(-steps // (2 * TILE_DEPTH)), 1)
    for width in reversed([width for width in COLUMNS if width < 2 * columns] or COLUMNS[:1]):
        tiles = down * -(-columns // width)
        slices = 1 if tiles >= MULTIPROCESSORS else min(2 * MULTIPROCESSORS // tiles, most)
        if tiles * slices >= MULTIPROCESSORS:
            break
    return width, slices
