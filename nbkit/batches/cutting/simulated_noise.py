"""Pairs for learning to denoise images in which neighbouring pixels share their noise.

A target that is made from an input's neighbours would have its noise. So the target is a first
estimate of the scene, from a Wiener filter for the measured noise, and the input is that estimate
with new noise of the same spectrum and strength. A network learns from all such pairs, and on the
real images it does better than the filter.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Hashable
from contextlib import suppress

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.base import random
from nbkit.batches.cutting.self_supervision import Lattice
from nbkit.batches.cutting.volumes import Volumes
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import UnreadableImageError
from nbkit.images.units import noise_correlation
from nbkit.images.units.noise_correlation import DCT, SIDE, ChannelNoise, CorrelatedNoise
from nbkit.images.units.statistics import spread
from nbkit.images.units.training_images import TrainingImages

MEASURED_PLANES, FILTERED_PLANES = 6, 4
THRESHOLD = 3.0
"""The filter's first pass keeps the coefficients that pass so many deviations of their noise."""
SPOT_WIDTH = 1.5
SHIFTS = [(i, j) for i, j in itertools.product(range(0, SIDE, 4), repeat=2) if (i + j) % 8 == 0]
"""Of the grid of patches. The second pass takes the shifts between these."""


class SimulatedPairs:
    """Measures the noise of each image or volume of a set once, and makes the pairs for it.

    `inputs` has gaps filled in, and in `targets` they are NaN.
    """

    def __init__(
        self,
        images: ImageSet,
        inputs: TrainingImages,
        targets: TrainingImages,
        volumes: Volumes,
        is_large: bool = False,
    ) -> None:
        self._images, self._inputs, self._targets, self._volumes = images, inputs, targets, volumes
        self._is_large = is_large
        self.known: dict[int, tuple[CorrelatedNoise | None, int]] = {}
        """By a volume's first plane: its noise, and a seed that follows from its pixels."""

    def sampled_noise(self) -> dict[str, CorrelatedNoise | None]:
        """Return any noise that neighbours share, for some of the images or volumes by name."""
        every, name = self._volumes.planes, self._volumes.name
        largest = max(entry.height * entry.width for entry in self._images.entries)
        most = noise_correlation.sample_size(largest * min(len(every[0]), MEASURED_PLANES))
        return {name(every[n]): self.measured(every[n][0])[0] for n in spread(len(every), most)}

    def measured(self, index: int) -> tuple[CorrelatedNoise | None, int]:
        """Return what is `known` of the volume that a plane is in."""
        volume = self._volumes.of(index)
        if volume[0] not in self.known:
            middle = volume[max(len(volume) - MEASURED_PLANES, 0) // 2 :][:MEASURED_PLANES]
            if self._is_large:
                mosaics = self._targets.of_part(self._images.sampled(middle), middle)
                planes = [to_float(mosaics[at]) for at in range(len(middle))]
            else:
                planes = [to_float(self._targets[i]) for i in self._readable(middle)]
            noise = noise_correlation.measure(planes, self._is_large) if planes else None
            self.known[volume[0]] = noise, zlib.crc32(planes[0].tobytes()) if noise else 0
        return self.known[volume[0]]

    def _readable(self, planes: list[int]) -> list[int]:
        found = []
        for index in planes:
            with suppress(UnreadableImageError):  # The crop that needs it reports it.
                self._inputs[index]
                found.append(index)
        return found

    def pair(
        self, index: int, lattice: Lattice, units: Hashable
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return a readable plane's input and target, or None if its noise is independent."""
        noise, seed = self.measured(index)
        if noise is None:
            return None
        volume, entries = self._volumes.of(index), self._images.entries
        first = int(self._volumes.positions[index]) // FILTERED_PLANES * FILTERED_PLANES
        planes = volume[first : first + FILTERED_PLANES]
        key = "simulated", entries[volume[0]], len(volume), first, lattice.down, units
        pairs = self._images.cache.get(
            key, lambda: self._pairs(planes, noise, seed, first, lattice)
        )
        source, target = pairs[planes.index(index)]
        return source, target

    def _pairs(
        self, planes: list[int], noise: CorrelatedNoise, seed: int, first: int, lattice: Lattice
    ) -> np.ndarray:
        """Return inputs and targets as (planes, 2, height, width, channels).

        A channel with independent noise keeps its own pixels, and its target is interpolated.
        """
        readable = self._readable(planes)
        x = np.stack([to_float(self._inputs[index]) for index in readable])
        y = np.stack([lattice.interpolated(self._targets[index]) for index in readable])
        white = _white_noise(x.shape[:-1], noise, seed, first)
        for new, (channel, own) in zip(white, noise.channels.items(), strict=True):
            real = x[..., channel]
            scene = estimated_scene(real, own, noise.between_planes)
            noisy = scene + np.sqrt(own.variance(scene)) * _correlated(new, own.spectrum, lattice)
            x[..., channel] = noisy.clip(real.min(), real.max())  # As the camera may have.
            y[..., channel] = np.where(np.isnan(y[..., channel]), np.nan, scene)
        pairs = np.zeros((len(planes), 2, *x.shape[1:]), np.float32)
        pairs[np.isin(planes, readable)] = np.stack([x, y], axis=1)
        return pairs


def estimated_scene(planes: np.ndarray, noise: ChannelNoise, between_planes: float) -> np.ndarray:
    """Return the `wiener_filter` of some planes, with the small spots that it loses."""
    scene = wiener_filter(planes, noise, between_planes)
    if len(planes) > 1:  # Or what is in one plane alone would be spread over the others.
        spots = _lost_spots(planes, scene, noise, 4)
        scene = spots + wiener_filter(planes - spots, noise, between_planes)
    return scene + _lost_spots(planes, scene, noise, 4.5)


def _lost_spots(
    planes: np.ndarray, scene: np.ndarray, noise: ChannelNoise, least: float
) -> np.ndarray:
    """Return what an estimate lacks, in the places where that is `least` deviations or more."""
    from scipy import ndimage

    rest = planes - scene
    scaled = rest / np.sqrt(noise.variance(scene))
    strength = np.abs(ndimage.gaussian_filter(scaled, SPOT_WIDTH, axes=(1, 2)))
    deviation = np.median(strength) / 0.6745
    near = ndimage.maximum_filter(strength > least * deviation, (1, 5, 5))
    return ndimage.gaussian_filter(rest * near, SPOT_WIDTH / 2, axes=(1, 2))


def wiener_filter(planes: np.ndarray, noise: ChannelNoise, between_planes: float) -> np.ndarray:
    """Return an estimate of the scene in a few consecutive planes of one channel.

    It works on the cosine transforms of overlapping patches, each through all the planes. A first
    pass drops the small coefficients, and its result gives the gains of the second.
    """
    from scipy import fft

    count, height, width = planes.shape
    unit = np.float32(np.sqrt(noise.dark_variance))  # Squares then stay in the range of float32.
    padding = (0, 0), (SIDE, SIDE + -height % SIDE), (SIDE, SIDE + -width % SIDE)
    through = np.full((count, 1, 1, 1, 1), 1 - between_planes)
    through[0] += count * between_planes
    spectrum, cosines = np.float32(through * noise.spectrum), DCT.astype(np.float32)
    taper = np.float32(np.outer(*[np.hanning(SIDE + 2)[1:-1]] * 2))

    def prepared(values: np.ndarray) -> np.ndarray:
        return fft.dct(np.pad(values / unit, padding, "reflect"), axis=0, norm="ortho")

    def patches(values: np.ndarray, top: int, left: int) -> np.ndarray:
        part = values[:, top : top - SIDE, left : left - SIDE]
        return part.reshape(len(part), -1, SIDE, part.shape[2] // SIDE, SIDE).swapaxes(2, 3)

    noisy, guide, estimate = prepared(planes), None, planes
    for offset in 0, 4:
        total, weights = np.zeros_like(noisy), np.zeros_like(noisy[:1])
        for top, left in ((top, (left + offset) % SIDE) for top, left in SHIFTS):
            found = cosines @ patches(noisy, top, left) @ cosines.T
            means = found[:1, ..., :1, :1] * (unit / SIDE / count**0.5)
            variances = noise.variance(means) / noise.dark_variance * spectrum + 1e-12
            if guide is None:
                gains = (np.square(found) > THRESHOLD**2 * variances).astype(np.float32)
            else:
                powers = np.square(cosines @ patches(guide, top, left) @ cosines.T)
                gains = powers / (powers + variances)
            gains[0, ..., 0, 0] = 1
            weight = taper / (np.square(gains) * variances).sum(axis=(0, 3, 4), keepdims=True)
            patches(total, top, left)[...] += weight * (cosines.T @ (gains * found) @ cosines)
            patches(weights, top, left)[...] += weight
        inside = np.s_[:, SIDE : SIDE + height, SIDE : SIDE + width]
        estimate = unit * fft.idct(total[inside] / weights[inside], axis=0, norm="ortho")
        guide = prepared(estimate)
    return estimate


def _white_noise(
    shape: tuple[int, ...], noise: CorrelatedNoise, seed: int, first: int
) -> np.ndarray:
    """Return (channels, *shape) normal numbers, shared between channels and planes as measured."""
    depth, size = len(noise.channels), shape[1] * shape[2]
    fixed, *own = (
        random.normal(seed, random.Purpose.NOISE, position, depth * size).reshape(depth, size)
        for position in (0, *range(first + 1, first + 1 + shape[0]))
    )
    white = noise.between_planes**0.5 * fixed + (1 - noise.between_planes) ** 0.5 * np.array(own)
    values, vectors = np.linalg.eigh(noise.between_channels)
    root = np.float32(vectors * np.sqrt(values.clip(0)) @ vectors.T)
    return np.einsum("ij,pjn->ipn", root, white).reshape(depth, *shape)


def _correlated(white: np.ndarray, spectrum: np.ndarray, lattice: Lattice) -> np.ndarray:
    """Return planes of noise that has `spectrum` among the pixels that one crop takes."""
    from scipy import fft, ndimage

    sides = white.shape[1:]
    rows, columns = fft.fftfreq(sides[0])[:, None], fft.rfftfreq(sides[1])
    cycles = np.array([a * rows + b * columns for a, b in (lattice.down, lattice.across)])
    places = 2 * SIDE * np.abs(cycles - np.rint(cycles))
    powers = ndimage.map_coordinates(spectrum, places, np.float32, order=1, mode="nearest")
    return fft.irfft2(np.sqrt(powers / powers.mean()) * fft.rfft2(white), sides)
