"""Takes the gain and the offset out of each image, for `normalize="per-image"`.

An image's own percentiles are mapped onto those of a typical training image. In an empty field
they span only noise, so the range is never narrower than a floor that follows from the noise.
interop/export/exposure.py repeats this arithmetic for exported models.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.base import random
from nbkit.images.pixels import as_read

LOW, MIDDLE, HIGH = 10, 500, 998
"""The percentiles that are used, in thousandths."""
GRID_SIDE = 256
"""From this side on, only some of an image's cells are looked at."""
FLOOR = 0.5
"""The least width of an image with the typical noise, as a share of the typical width."""
NOISE_RATIOS = 1 / 8, 3.0
"""The floor follows an image's noise between these multiples of the typical noise."""
LEAST_NOISE = 1e-3
"""Training images without noise count as having this share of their width."""
SATURATED = 0.03
"""An image may be saturated on this share of its area, and on twice that of a training image."""
MOST_GAIN, MOST_OFFSET = 1.6, 0.15
"""How far training changes a normalised crop, either way."""


class Levels(NamedTuple):
    """The percentiles and the noise of an image or a stack, with a value for each channel."""

    low: np.ndarray
    middle: np.ndarray
    high: np.ndarray
    noise: np.ndarray
    saturated: np.ndarray
    """The share of the cells that hold only the greatest value."""

    @classmethod
    def of(cls, images: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> Levels:
        """Measure stored pixels, each given with where it holds no data.

        Images of one value, with which stacks are padded, count only if all are such.
        """
        found = [_cells(pixels, missing) for pixels, missing in images]
        cells = np.concatenate([c for c in found if (c != c[:, :, :1]).any()] or found, axis=2)
        return cls(*np.array([_levels(channel) for channel in cells], np.float64).T)


def grid_step(side: int) -> int:
    """Return the distance between the cells along a side. It is odd, for sensors' mosaics."""
    return side // GRID_SIDE * 2 + 1


def _cells(pixels: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    """Return cells of 2×2 pixels as (channel, corner, cell), with NaN for missing data."""
    rows, columns = (
        [(np.arange(0, side, grid_step(side)) + shift) % side for shift in (0, 1)]
        for side in pixels.shape[:2]
    )
    corners = []
    for down in rows:
        for across in columns:
            values = as_read(pixels[down].take(across, axis=1))
            if missing is not None:
                holes = missing[down].take(across, axis=1)
                values[holes if holes.shape == values.shape else holes.any(axis=2)] = np.nan
            corners.append(values.reshape(-1, pixels.shape[2]).T)
    return np.stack(corners, axis=1)


def _levels(cells: np.ndarray) -> list[float]:
    """Return one channel's `Levels`. Only whole cells count as dark or bright, not hot pixels."""
    if (holes := np.isnan(cells).any(axis=0)).all():
        return [0.0] * 5
    a, b, c, d = cells = cells[:, ~holes] if holes.any() else cells
    series = cells.max(axis=0), a, cells.min(axis=0), np.abs((a - b) - (c - d))
    places = [(len(a) - 1) * share // 1000 for share in (LOW, MIDDLE, HIGH, MIDDLE)]
    levels = [np.partition(values, at)[at] for values, at in zip(series, places, strict=True)]
    return [*levels, np.mean(series[2] == cells.max()) if np.ptp(cells) else 0]


class Exposure(NamedTuple):
    """A typical training image. Each field has a share for each channel."""

    noise: tuple[float, ...]
    background: tuple[float, ...]
    """Where its median lies: near 0 for bright objects, and near 1 for dark ones."""
    saturated: tuple[float, ...] = ()
    """The most of any training image that was looked at."""

    def ends(self, levels: Levels, typical_width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of an image that become 0 and 1."""
        ratio = np.clip(levels.noise / np.multiply(typical_width, self.noise), *NOISE_RATIOS)
        lack = np.maximum(FLOOR * typical_width * ratio - (levels.high - levels.low), 0)
        below = lack * self.background
        return levels.low - below, levels.high + (lack - below)

    def is_too_faint(self, levels: Levels, typical_width: np.ndarray) -> bool:
        """Return whether an image shows more than noise, but far less than the least floor."""
        width, least = levels.high - levels.low, FLOOR * typical_width * NOISE_RATIOS[0]
        is_quiet = levels.noise < np.multiply(typical_width, self.noise) * NOISE_RATIOS[0]
        return bool((is_quiet & (5 * levels.noise < width) & (2 * width < least)).all())

    def is_saturated(self, levels: Levels, typical_width: np.ndarray) -> bool:
        """Return whether far more of an image is at its greatest value than in training.

        An even, empty field is too, but without reaching the top of its type.
        """
        is_even = levels.high - levels.low < FLOOR * typical_width * NOISE_RATIOS[0]
        is_common = levels.saturated > SATURATED + 2 * np.array(self.saturated or 1)
        return bool((is_common & (~is_even | (levels.high == 1))).any())


def typical(images: Sequence[Levels]) -> tuple[np.ndarray, np.ndarray, Exposure]:
    """Return the low and the high end of a typical one of the training images, and its exposure."""
    low, middle, high, noise, saturated = np.array(images).swapaxes(0, 1)
    width = np.median(high - low, axis=0)
    width = np.where(width > 0, width, max(width.max(), 0) or np.abs(high).max() or 1)
    shares = (np.median(values, axis=0) / width for values in (noise, middle - low))
    noise, background = map(np.clip, shares, (LEAST_NOISE, 0), (None, 1))
    start = np.median(low, axis=0)
    fields = (tuple(each.tolist()) for each in (noise, background, saturated.max(axis=0)))
    return start, start + width, Exposure(*fields)


def changes(seed: int, positions: list[int], rows: range, strength: float = 1) -> np.ndarray:
    """Return a gain and an offset for some rows of some batches, as (batch, row, 2)."""
    purpose, stretch = random.Purpose.EXPOSURE, (2 * len(rows), 2 * rows.start)
    words = np.array([random.bits(seed, purpose, at, *stretch) for at in positions])
    first, second = np.moveaxis(2 * random.to_uniform(words).reshape(-1, len(rows), 2) - 1, 2, 0)
    first, second = strength * first, strength * second
    gain = 1 + (MOST_GAIN - 1) * np.abs(first)  # No power, which machines round differently.
    return np.stack([np.where(first < 0, 1 / gain, gain), MOST_OFFSET * second], 2).astype("f")
