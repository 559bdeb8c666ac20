"""What happens to samples once they are cut: scaling, channel order, noise and a transform."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.base import checks, random
from nbkit.batches.stage_timer import stage
from nbkit.images.units import exposure, normalization
from nbkit.images.units.units import Range, Units

Transform = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[Any, Any]]
Noise = float | tuple[float, float]


def checked_noise(label: str, noise: Any) -> Noise:
    """Return a standard deviation, or the range from which one is drawn for each sample."""
    if not isinstance(noise, tuple | list):
        return checks.number(label, noise, at_least=0)
    if len(noise) != 2:
        raise ValueError(f"{label} must be a number or (low, high), but got {noise!r}.")
    low = checks.number(f"{label}'s low end", noise[0], at_least=0)
    return low, checks.number(f"{label}'s high end", noise[1], at_least=low)


class DryRun(NamedTuple):
    """What preprocessing made of one made-up sample."""

    x_shape: Shape
    y_shape: Shape
    keeps_units: bool = True
    """False if the transform took the input far out of the range 0..1."""
    makes_grey: bool = False
    """Whether the transform took the colour out of the input."""


@dataclass(frozen=True)
class Preprocessing:
    """The units of a run's inputs and targets, and what is done to each sample."""

    inputs: Units = field(default_factory=Units)
    targets: Units = field(default_factory=Units)
    noise: Noise = 0.0
    transform: Transform | None = None
    noise_power: float = 1.0
    shuffle_channels: bool = False
    is_cut: bool = False
    """Whether the samples are cut from images that `TrainingImages` has prepared as a whole."""

    def __post_init__(self) -> None:
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"transform must be a function of (x, y, rng), not {self.transform!r}.")

    def settings(self) -> dict[str, Any]:
        normalize = normalization.as_argument(self.inputs, self.targets)
        return {"normalize": normalize, "transform": self.transform}

    @property
    def units(self) -> tuple[Units, Units]:
        return self.inputs, self.targets

    @property
    def ranges(self) -> tuple[Range, Range]:
        """Those that `apply` normalises the inputs and the targets by."""
        if self.is_cut:
            return self.inputs.range_of_crops, self.targets.range_of_crops
        return self.inputs.range, self.targets.range

    def apply(
        self,
        x: np.ndarray,
        y: np.ndarray,
        seed: int,
        position: int,
        first: int = 0,
        augment: float = 0,
        noise: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Change a batch's rows from `first` on in place, or with a transform return new ones.

        `augment` is how much of the usual change of gain and offset they get, from 0 to 1.
        `noise` takes the place of the standard normal numbers that would be drawn.
        """
        if self.inputs.exposure is not None and not self.is_cut:
            for image in x:
                planes = image.reshape(-1, *image.shape[-3:])
                levels = exposure.Levels.of((plane, None) for plane in planes)
                image[...] = self.inputs.matched(image, levels)
        for scaling, side in zip(self.ranges, (x, y), strict=True):
            scaling.apply(side)
        where = seed, [position], range(first, first + len(x))
        if augment and self.inputs.exposure is not None:
            changes = exposure.changes(*where, augment)[0]
            gains, offsets = changes.T.reshape(2, -1, *[1] * (x.ndim - 1))
            x *= gains
            x += offsets
        if self.shuffle_channels:
            for row, order in enumerate(self.channel_orders(*where, x.shape[-1])[0]):
                x[row], y[row] = x[row].take(order, -1), y[row].take(order, -1)
        if self.noise:
            if noise is None:
                noise = random.normal(
                    seed, random.Purpose.NOISE, position, x.size, first * x[0].size
                )
            noise = noise.reshape(len(x), -1)
            noise *= self.noise_levels(*where).T
            x += noise.reshape(x.shape)
        if self.transform is None:
            return x, y
        pairs = []
        for sample, pair in enumerate(zip(x, y, strict=True), first):
            with stage("the transform"):
                result = self.transform(*pair, random.generator(seed, position, sample))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    "transform must end with `return x, y`, giving both for one sample."
                )
            pairs.append(result)
        xs, ys = (np.array(side, np.float32) for side in zip(*pairs, strict=True))
        return xs, ys

    def noise_levels(self, seed: int, positions: list[int], rows: range) -> np.ndarray:
        """Return the standard deviations for some rows of some batches, as (batch, row)."""
        if not isinstance(self.noise, tuple):
            return np.full((len(positions), len(rows)), self.noise, np.float32)
        (low, high), purpose = self.noise, random.Purpose.NOISE_LEVEL
        words = [random.bits(seed, purpose, at, len(rows), rows.start) for at in positions]
        shares = random.to_uniform(np.array(words))
        return (low + (high - low) * shares**self.noise_power).astype(np.float32)

    def channel_orders(
        self, seed: int, positions: list[int], rows: range, depth: int
    ) -> np.ndarray:
        """Return the shuffled channels likewise, as (batch, row, channel)."""
        purpose, stretch = random.Purpose.CHANNELS, (len(rows) * depth, rows.start * depth)
        keys = np.array([random.bits(seed, purpose, at, *stretch) for at in positions])
        return keys.reshape(len(positions), -1, depth).argsort(kind="stable")

    def dry_run(self, x: Shape, y: Shape) -> DryRun:
        """Apply the transform to a made-up sample of these shapes, which brings out its errors."""
        if self.transform is None:
            return DryRun(x, y)
        xs, ys = (np.full((1, *s), np.linspace(0.5, 0.4, s[-1]), np.float32) for s in (x, y))
        xs, ys = Preprocessing(transform=self.transform).apply(xs, ys, 0, 0)
        for units, before, after in (self.inputs, x, xs), (self.targets, y, ys):
            if (units.range.per_channel or units.exposure) and after.shape[-1] != before[-1]:
                raise ValueError(
                    "The transform changes the number of channels, so a range for each channel "
                    "could not be applied in predict. Use normalize=True or (low, high)."
                )
        grey = x[-1] == 3 and bool((xs == xs[..., :1]).all())
        return DryRun(xs.shape[1:], ys.shape[1:], bool((np.abs(xs) < 4).all()), grey)
