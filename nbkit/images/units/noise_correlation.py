"""Measures how an image's noise is correlated, and how strong it is, from the noisy image alone.

The measure is the spectrum of the flattest patches. A scene adds little to a row's low frequencies
in the part of the spectrum that is of high frequency down the columns, and the other way round.
So those two parts tell the correlation along each axis, and smooth texture does not pass for it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SIDE, MOST_PATCHES, FEWEST_PATCHES = 16, 2048, 64
LEAST_CORRELATION, LEAST_STRIPES = 0.15, 0.05
"""Below these, neighbours' noise is as good as independent."""
FLAT_SHARES, DOUBTS = (0.2, 0.6), (1.5, 1)
"""Where few patches are flat, even those hold texture, so the limits are that many times higher."""
TINY = 1e-12

_K = np.arange(SIDE)
DCT = np.cos(np.pi * np.outer(_K, _K + 0.5) / SIDE) * np.sqrt((2 - (_K == 0)) / SIDE)[:, None]
"""The orthonormal cosine transform of a patch is `DCT @ patch @ DCT.T`."""
_BAND = np.maximum.outer(_K, _K)
_FINE, _COARSE = _BAND >= SIDE // 4, (_BAND > 0) & (_BAND < SIDE // 2)


class ChannelNoise(NamedTuple):
    """The noise of one channel. Its variance grows in line with the brightness."""

    spectrum: np.ndarray
    """The variance of each coefficient of a patch's `DCT`, with a mean of 1."""
    dark: float
    dark_variance: float
    gain: float
    down: float
    """The correlation between a pixel's noise and that of the one below it."""
    across: float
    stripes: float
    """The share of the variance that runs the whole length of a patch's rows or columns."""

    @property
    def correlation(self) -> float:
        """That of neighbours, along the axis where it is strongest."""
        return max(self.down, self.across, key=abs)

    def variance(self, brightness: np.ndarray) -> np.ndarray:
        return self.dark_variance + self.gain * np.maximum(brightness - self.dark, 0)


class CorrelatedNoise(NamedTuple):
    """The noise of those channels of an image or a stack in which neighbouring pixels share it."""

    channels: dict[int, ChannelNoise]
    between_channels: np.ndarray
    """The matrix of the correlations between them."""
    between_planes: float
    """The share of the variance that the planes have in common, as a camera's fixed pattern."""

    @property
    def correlation(self) -> float:
        return max((noise.correlation for noise in self.channels.values()), key=abs)

    @property
    def stripes(self) -> float:
        return max(noise.stripes for noise in self.channels.values())


def measure(planes: list[np.ndarray], is_mosaic: bool = False) -> CorrelatedNoise | None:
    """Return the noise of a stack's consecutive planes, each (height, width, channels).

    It is None if neighbours share no noise, or if the planes are too small or too even to tell.
    Pixels that are NaN are left out. In a photo with hardly any noise, it is the finest grain.
    """
    channels, samples = {}, []
    for channel, patches in enumerate(_patches(planes, is_mosaic)):
        if patches and (noise := _noise_of(patches)):
            channels[channel] = noise
            fine = np.zeros((patches.total, _FINE.sum()))  # It stays 0 unless the patch is flat.
            fine[patches.used[patches.flat]] = patches.coefficients[patches.flat][:, _FINE]
            samples.append(fine.reshape(len(planes), -1))
    if not channels:
        return None
    every = np.array(samples)
    between_planes = _correlations(np.array([every[:, 1:].ravel(), every[:, :-1].ravel()]))[0, 1]
    between_channels = _correlations(every.reshape(len(every), -1))
    return CorrelatedNoise(channels, between_channels, float(np.clip(between_planes, 0, 1)))


def sample_size(pixels: int) -> int:
    """Return how many images of a set to measure, if the largest has so many pixels."""
    return min(max(2**24 // pixels, 2), 16)


def sharpness(image: np.ndarray, is_mosaic: bool = False) -> float:
    """Return the power of detail about a pixel wide, as a share of the noise's, or else NaN.

    Those frequencies are compared with the highest of all, in all patches and in the flat ones.
    """
    lines = (_BAND > SIDE // 2) & (np.minimum.outer(_K, _K) < SIDE // 4)
    highest = np.minimum.outer(_K, _K) > SIDE // 2
    found = []
    for patches in filter(None, _patches([image[..., :4]], is_mosaic)):
        every, flat = np.square(patches.coefficients).mean(axis=0), patches.spectrum
        ratios = [power[lines].sum() / power[highest].sum() for power in (every, flat)]
        found.append(float(ratios[0] / ratios[1] - 1))
    return max(found, default=math.nan)


class _Patches(NamedTuple):
    """The patches of one channel."""

    total: int
    used: np.ndarray
    """The numbers of those that have data everywhere, and more than one value."""
    coefficients: np.ndarray
    """Of their `DCT`, over the root of the `line` at their brightness."""
    flat: np.ndarray
    spectrum: np.ndarray
    """The mean power of the flat ones."""
    line: tuple[float, float, float]


def _patches(planes: list[np.ndarray], is_mosaic: bool) -> Iterator[_Patches | None]:
    """Yield an even sample of each channel's patches, or None if there are too few."""
    height, width, depth = planes[0].shape
    if min(height, width) < SIDE:
        return
    pixels = len(planes) * height * width
    step = max(math.isqrt(pixels // MOST_PATCHES), SIDE // (2 if pixels > 2**14 else 4))
    if is_mosaic:  # No patch may lie across two of its windows.
        step = max(round(step / SIDE), 1) * SIDE
    windows = [sliding_window_view(plane, (SIDE, SIDE), (0, 1))[::step, ::step] for plane in planes]
    for channel in range(depth):
        every = np.array([w[:, :, channel] for w in windows], np.float64).reshape(-1, SIDE, SIDE)
        used = np.flatnonzero(np.isfinite(every).all(axis=(1, 2)))
        used = used[np.ptp(every[used], axis=(1, 2)) > 0]
        if len(used) < FEWEST_PATCHES:
            yield None
            continue
        coefficients = DCT @ every[used] @ DCT.T
        means, powers = coefficients[:, 0, 0] / SIDE, np.square(coefficients)
        powers += TINY * powers[:, _BAND > 0].mean()
        spectrum = shares = np.ones((SIDE, SIDE))
        for _ in range(3):
            # A patch's noise is told from the frequencies at which it has most of the power.
            ratios, weights = (powers / spectrum)[:, _FINE], shares[_FINE] ** 4
            line = dark, base, gain = _lower_line(means, (ratios * weights).sum(axis=1))
            variances = (base + gain * np.maximum(means - dark, 0))[:, None, None]
            scaled = powers / variances
            detail = (scaled[:, _COARSE] / spectrum[_COARSE]).mean(axis=1)
            flat = detail < 1.7 * np.quantile(detail, 0.1)  # Nearly all patches of pure noise are.
            spectrum = scaled[flat].mean(axis=0)
            shares = np.minimum(spectrum / scaled.mean(axis=0), 1)
        yield _Patches(len(every), used, coefficients / np.sqrt(variances), flat, spectrum, line)


def _noise_of(patches: _Patches) -> ChannelNoise | None:
    """Return the noise in some patches, if neighbours share it."""
    spectrum, (dark, base, gain) = patches.spectrum, patches.line
    profiles = spectrum[:, SIDE // 2 :].sum(axis=1), spectrum[SIDE // 2 :].sum(axis=0)
    down, across = (float(DCT[1] @ p / p.sum() * math.sqrt(SIDE / 2)) for p in profiles)
    stripes = max(float((p[0] - max(p[1:3])) / p.sum()) for p in profiles)
    doubt = np.interp(patches.flat.mean(), FLAT_SHARES, DOUBTS)
    correlation = max(down / doubt, across / doubt, -down, -across)  # No texture's is negative.
    if correlation < LEAST_CORRELATION and stripes / doubt < LEAST_STRIPES:
        return None
    # Even flat patches hold some of the scene at the lowest frequencies of both axes.
    fine = np.s_[SIDE // 4 :]
    product = np.outer(spectrum[:, fine].sum(axis=1), spectrum[fine].sum(axis=0))
    spectrum = np.where(_FINE, spectrum, np.minimum(spectrum, product / spectrum[fine, fine].sum()))
    total = float(spectrum.mean())
    return ChannelNoise(spectrum / total, dark, base * total, gain * total, down, across, stripes)


def _lower_line(means: np.ndarray, powers: np.ndarray) -> tuple[float, float, float]:
    """Return a dark level, the power there and its slope, for a line with 30% of the points below.

    The rest are patches in which detail adds to the noise.
    """
    dark, bright = np.quantile(means, [0.02, 0.98]).tolist()
    slopes = np.append(0, np.geomspace(0.1, 1000, 25)) / (bright - dark or 1)
    logs = np.log(powers)
    rest = logs - np.log1p(slopes[:, None] * np.maximum(means - dark, 0))
    bases = np.quantile(rest, 0.3, axis=1)
    rest -= bases[:, None]
    best = np.maximum(0.3 * rest, -0.7 * rest).sum(axis=1).argmin()
    return dark, math.exp(bases[best]), math.exp(bases[best]) * float(slopes[best])


def _correlations(samples: np.ndarray) -> np.ndarray:
    """Return the correlation of each two rows, over the places where neither is 0."""
    squares = np.square(samples) @ (samples != 0).T
    return samples @ samples.T / np.sqrt(squares * squares.T + TINY)
