"""What happens to samples after they are cut: scaling, noise, and the user's own transform."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.base import random

FITTED_IMAGES = 64
Transform = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[Any, Any]]


class Range(NamedTuple):
    """The values that become 0 and 1. The map is linear, and clips nothing."""

    low: float
    high: float

    def apply(self, values: np.ndarray) -> np.ndarray:
        """In place, as `undo` is."""
        if self != UNIT:
            values -= self.low
            values /= self.high - self.low
        return values

    def undo(self, values: np.ndarray) -> np.ndarray:
        if self != UNIT:
            values *= self.high - self.low
            values += self.low
        return values

    @classmethod
    def of(cls, arrays: Iterable[np.ndarray]) -> Range:
        lows, highs = zip(*((float(a.min()), float(a.max())) for a in arrays), strict=True)
        low, high = min(lows), max(highs)
        return cls(low, high if high > low else low + 1)


UNIT = Range(0.0, 1.0)


def ranges(
    label: str, normalize: Any, fit: Callable[[], tuple[Range, Range]]
) -> tuple[Range, Range]:
    """Those of the inputs and the targets, from what the user passed as `normalize`."""
    if normalize is None or isinstance(normalize, bool):
        return fit() if normalize else (UNIT, UNIT)
    try:
        both = np.broadcast_to(np.asarray(normalize, float), (2, 2)).tolist()
    except (ValueError, TypeError):
        both = None
    if both is None or not all(np.isfinite(high - low) and low < high for low, high in both):
        raise ValueError(f"{label} must be True or (low, high), but got {normalize!r}.")
    return Range(*both[0]), Range(*both[1])


@dataclass(frozen=True)
class Finishing:
    inputs: Range = UNIT
    targets: Range = UNIT
    noise: float = 0.0
    transform: Transform | None = None

    def __post_init__(self) -> None:
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"transform must be a function of (x, y, rng), not {self.transform!r}.")

    def settings(self) -> dict[str, Any]:
        scaled = (self.inputs, self.targets) != (UNIT, UNIT)
        normalize = [list(self.inputs), list(self.targets)] if scaled else None
        return {"normalize": normalize, "transform": self.transform}

    def apply(
        self, x: np.ndarray, y: np.ndarray, seed: int, position: int, first: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Changes a batch's rows from `first` on in place, or with a transform gives new ones."""
        self.inputs.apply(x)
        self.targets.apply(y)
        if self.noise:
            noise = random.normal(seed, random.Purpose.NOISE, position, x.size, first * x[0].size)
            noise *= self.noise
            x += noise.reshape(x.shape)
        if self.transform is None:
            return x, y
        pairs = []
        for sample, pair in enumerate(zip(x, y, strict=True), first):
            result = self.transform(*pair, random.generator(seed, position, sample))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    "transform must end with `return x, y`, giving both for one sample."
                )
            pairs.append(result)
        xs, ys = (np.array(side, np.float32) for side in zip(*pairs, strict=True))
        return xs, ys

    def shapes(self, x: Shape, y: Shape) -> tuple[Shape, Shape]:
        """Of a finished sample. Trying a transform now also brings out its errors."""
        if self.transform is None:
            return x, y
        xs, ys = (np.full((1, *shape), 0.5, np.float32) for shape in (x, y))
        xs, ys = self.apply(xs, ys, 0, 0)
        return xs.shape[1:], ys.shape[1:]


def spread(count: int) -> list[int]:
    """The evenly spaced indices on which a scaling is fitted."""
    used = min(count, FITTED_IMAGES)
    return [index * count // used for index in range(used)]


def range_hint(name: str, pixels: np.ndarray) -> str | None:
    """A warning for stored pixels that are far from filling 0..1."""
    if pixels.dtype == np.uint8:
        return None
    low, high = (
        float(v) / (65535 if pixels.dtype == np.uint16 else 1) for v in (pixels.min(), pixels.max())
    )
    if low < -1 or high > 2 or 0 < high - low < 1 / 15:
        return (
            f"{name} has values from {low:.3g} to {high:.3g}, and networks and pictures expect "
            "0 to 1. Pass normalize=True to Crops, which is undone on output."
        )
    return None
