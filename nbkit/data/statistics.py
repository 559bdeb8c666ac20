"""The range of the values in images, measured so that hot pixels and missing data do not set it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.data import nodata
from nbkit.data.pixels import full_scale

MOST_PIXELS = 2**15
"""About as many are taken from each image."""
PERCENTILES = 1, 99.8
OUTLIER_SHARE, OUTLIER_GAP = 0.02, 10
"""Outliers are at most this share at either end, and this many ranges of the rest away from it."""


def spread(count: int, most: int) -> list[int]:
    """Return at most `most` evenly spaced indices below `count`."""
    used = min(count, most)
    return [index * count // used for index in range(used)]


@dataclass(frozen=True, eq=False)
class Sample:
    """Values from one or more images, as floats in which uint8 and uint16 span 0..1."""

    dtype: np.dtype
    """The type that the files store."""
    full: int
    """The count that a value of 1.0 stands for."""
    channels: tuple[np.ndarray, ...]
    """Some of each channel's values, without the missing ones."""
    low: float
    """The least of all values, as `high` is the greatest."""
    high: float
    has_gaps: bool = False
    """Whether any pixel holds no data."""

    @classmethod
    def of(cls, pixels: np.ndarray, dtype: np.dtype, declared: float | None = None) -> Sample:
        """Sample stored pixels, from a file of type `dtype` with the no-data value `declared`."""
        missing = nodata.find(pixels, declared)
        step = math.isqrt(pixels.shape[0] * pixels.shape[1] // MOST_PIXELS) | 1  # Odd, for mosaics.
        planes = np.moveaxis(to_float(pixels[::step, ::step]), 2, 0)
        if missing is None:
            valid, channels = pixels, [plane.ravel() for plane in planes]
        else:
            kept = np.moveaxis(~missing[::step, ::step], 2, 0)
            valid, channels = pixels[~missing], [p[k] for p, k in zip(planes, kept, strict=True)]
        ends = to_float(np.array([valid.min(), valid.max()])) if valid.size else (np.inf, -np.inf)
        low, high = map(float, ends)
        return cls(dtype, full_scale(pixels.dtype), tuple(channels), low, high, missing is not None)

    @classmethod
    def joined(cls, samples: Sequence[Sample]) -> Sample:
        """Pool samples that are in the same units. Unless their channels agree, pool those too."""
        sides = [sample.channels for sample in samples]
        if len(set(map(len, sides))) > 1:
            sides = [(np.concatenate(side),) for side in sides]
        return replace(
            samples[0],
            channels=tuple(map(np.concatenate, zip(*sides, strict=True))),
            low=min(sample.low for sample in samples),
            high=max(sample.high for sample in samples),
            has_gaps=any(sample.has_gaps for sample in samples),
        )

    def divided(self, divisor: int | None) -> Sample:
        """Return the sample of the counts divided by `divisor`, or with None this one."""
        if divisor is None:
            return self
        factor = self.full / divisor
        channels = tuple(values * factor for values in self.channels)
        low, high = self.low * factor, self.high * factor
        return replace(self, full=divisor, channels=channels, low=low, high=high)

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    @functools.cached_property
    def _inliers(self) -> list[np.ndarray]:
        return [without_outliers(np.sort(values)) for values in self.channels]

    @functools.cached_property
    def extent(self) -> tuple[float, float]:
        """The least and the greatest value, apart from outliers."""
        ends = [float(values[end]) for values in self._inliers if values.size for end in (0, -1)]
        if ends and min(ends) < max(ends):
            return min(ends), max(ends)
        return (0.0, 0.0) if self.is_empty else (self.low, self.high)

    def percentiles(self) -> list[tuple[float, float]]:
        """Return the range that holds nearly all of each channel. It is empty if that is flat."""
        ranges = []
        for values in self._inliers:
            low, high = np.percentile(values, PERCENTILES) if values.size else self.extent
            if low == high and values.size:  # A few objects on an even background.
                low, high = values[0], values[-1]
            ranges.append((float(low), float(high)))
        return ranges

    @property
    def is_whole(self) -> bool:
        """Whether all values are whole numbers."""
        return all((values == np.rint(values)).all() for values in self.channels)


def without_outliers(ordered: np.ndarray) -> np.ndarray:
    """Return sorted values, less the few at either end that a wide gap parts from the rest."""
    tail = math.ceil(OUTLIER_SHARE * len(ordered))
    if len(ordered) < 16 or not (span := float(ordered[-1 - tail]) - float(ordered[tail])):
        return ordered
    gaps = np.flatnonzero(np.diff(ordered.astype(np.float64)) > OUTLIER_GAP * span) + 1
    start = max(gaps[gaps <= tail], default=0)
    return ordered[start : min(gaps[gaps > tail], default=len(ordered))]


def mask_peak(values: np.ndarray) -> float | None:
    """Return the value that stands for "yes", or 0 if none does, or None if this is no mask.

    A mask holds only zero and one of 1, 255 and 65535.
    """
    peak = float(values.max(initial=0))
    is_mask = peak in (0, 1, 255, 65535) and ((values == 0) | (values == peak)).all()
    return peak if is_mask else None
