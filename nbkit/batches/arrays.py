"""Endless batches from arrays that are already cut to size."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.windows import to_float
from nbkit.base import checks
from nbkit.batches.batches import FIXED_SEED, Batches
from nbkit.batches.preprocessing import Preprocessing, Transform
from nbkit.batches.rows import Rows
from nbkit.images.pixels import full_scale, looks_channels_first, stored_exactly
from nbkit.images.units import normalization
from nbkit.images.units.statistics import ValueSample, mask_peak, spread
from nbkit.images.units.units import UNIT, VERSION, Units

FITTED_SAMPLES = 64


class Arrays(Rows):
    """Endless batches of the rows of arrays.

    uint8 and uint16 are scaled to 0..1, and masks in `y` become 0 and 1. The arrays are not
    copied, so they may be memory maps. Batches are always full: one pass goes on into the next.
    `x_shape` and `y_shape` are those of one sample. `batch_size`, `steps_per_epoch` and `shuffle`
    can be assigned, for runs made later.

    Args:
        x: The inputs: (samples, height, width, channels), the same without channels, or vectors.
        y: The targets, one for each input. By default, the inputs. A NaN counts in no loss. One
            integer for each sample is a class number.
        batch_size: The number of samples in a batch.
        shuffle: Take the samples in a new order in each pass.
        normalize: What is mapped to 0..1, as for `Crops`.
        transform: A function of `(x, y, rng)` that returns a changed `(x, y)` for each sample.

    Example:
        >>> x = np.zeros((100, 28, 28), np.uint8)
        >>> nk.Arrays(x, batch_size=10).batch(0)[0].shape
        (10, 28, 28, 1)
    """

    _name = "Arrays"
    _fixed_settings = frozenset({"x", "y", "normalize", "transform"})

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int,
        shuffle: bool = True,
        normalize: Any = None,
        transform: Transform | None = None,
        **unknown: Any,
    ) -> None:
        checks.no_other_arguments(Arrays.__init__, unknown)
        self.x = _samples("Arrays: x", x)
        self.y = self.x if y is None else _samples("Arrays: y", y, may_have_gaps=True)
        if len(self.x) != len(self.y):
            raise ValueError(
                f"Arrays: x has {len(self.x)} samples but y has {len(self.y)}. They must match."
            )
        if not isinstance(normalize, Preprocessing):
            for name, array in {"x": self.x, "y": self.y}.items():
                if looks_channels_first(array.shape[1:]):
                    checks.warn(
                        f"Arrays: {name} has the shape {array.shape}, which is read as "
                        f"{array.shape[3]} channels. If it is in PyTorch's order, NCHW, move the "
                        f"channels to the end: {name}.transpose(0, 2, 3, 1)."
                    )
                    break
        super().__init__(len(self.x), batch_size, "Arrays: batch_size")
        self.shuffle = checks.flag("Arrays: shuffle", shuffle)
        self.has_targets = self.y is not self.x
        if self.has_targets and self.y.dtype.kind == "f":
            self._has_gaps = isinstance(self.y, np.memmap) or bool(np.isnan(self.y.min()))
        if isinstance(normalize, Preprocessing):  # That of the training data.
            self._set_preprocessing(*normalize.units, transform)
        else:
            for_x, for_y = normalization.parse("Arrays: normalize", normalize)
            inputs = targets = _fit_units(self.x, for_x, False)
            if self.has_targets or for_y != for_x:
                targets = _fit_units(self.y, for_y, self.has_targets)
            self._set_preprocessing(inputs, targets, transform)

    def _set_preprocessing(
        self, inputs: Units, targets: Units, transform: Transform | None
    ) -> None:
        self.preprocessing = Preprocessing(inputs, targets, 0, transform)
        self._in_doubles = any(side.range_of_crops != side.range for side in (inputs, targets))
        self._divisors = _divisor(self.x, inputs), _divisor(self.y, targets)
        self.dry_run = self.preprocessing.dry_run(_sample_shape(self.x), _sample_shape(self.y))
        self.x_shape, self.y_shape = self.dry_run[:2]

    def _fill_rows(self, n: int, seed: int, first: int, x: np.ndarray, y: np.ndarray) -> None:
        rows = self._shuffler.rows(seed, self.stream_position(n) + first, len(x), self.shuffle)
        if self.preprocessing.transform is not None or self._in_doubles:
            x[...], y[...] = self._rows(rows, seed, n, first)
            return
        for source, out, divisor in zip((self.x, self.y), (x, y), self._divisors, strict=True):
            if source.dtype == np.float32 and source.flags.c_contiguous and divisor is None:
                source.take(rows, axis=0, out=out.reshape(-1, *source.shape[1:]), mode="clip")
            else:
                out[...] = _floats(source[rows], divisor).reshape(out.shape)
        self.preprocessing.apply(x, y, seed, n, first)

    def _rows(
        self, rows: Any, seed: int = FIXED_SEED, position: int = 0, first: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        x, y = (
            _floats(array[rows], divisor, self._in_doubles).reshape(-1, *_sample_shape(array))
            for array, divisor in zip((self.x, self.y), self._divisors, strict=True)
        )
        x, y = self.preprocessing.apply(x, y, seed, position, first)
        return x.astype(np.float32, copy=False), y.astype(np.float32, copy=False)

    def has_classes(self) -> bool:
        if self.y.dtype.kind == "f":
            return self.has_targets and not (self.y % 1 > 0).any()
        return self.preprocessing.targets.mask or not _is_scaled(self.y)

    def in_units(self, inputs: Units, targets: Units) -> Self:
        arrays = copy.copy(self)
        arrays._set_preprocessing(inputs, targets, self.preprocessing.transform)
        return arrays

    def constructor_arguments(self) -> dict[str, Any]:
        own = {"batch_size": self.batch_size, "shuffle": self.shuffle}
        return own | self.preprocessing.settings()

    def _scaled_like(self, training: Batches) -> Arrays:
        """Held-out data gets the training data's scaling and transform, and never its own."""
        given = training.preprocessing
        if Preprocessing(*given.units, 0, given.transform) == self.preprocessing:
            return self
        settings = self.constructor_arguments()
        settings.update(normalize=given, transform=given.transform)
        return Arrays(self.x, self.y if self.has_targets else None, **settings)

    def applied_to(self, held_out: Any, label: str) -> Batches:
        if isinstance(held_out, Arrays):
            return held_out._scaled_like(self)
        if self.y is self.x and isinstance(held_out, np.ndarray):
            return Arrays(held_out, batch_size=self.batch_size)._scaled_like(self)
        raise TypeError(
            f"{label} must be nk.Arrays(x, y, batch_size=...), as the training data is, but got "
            f"{type(held_out).__name__}."
        )

    def whole_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for row in range(len(self.x)):
            x, y = self._rows([row], position=row)
            yield x[0], y[0]


def _is_scaled(values: np.ndarray) -> bool:
    """One integer for each sample is a class number, whatever its type."""
    return values.dtype.kind == "u" and values.itemsize <= 2 and values.ndim > 1


def _floats(values: np.ndarray, divisor: int | None = None, doubles: bool = False) -> np.ndarray:
    if doubles and values.itemsize > 2:
        return np.array(values, np.float64) / (divisor or 1)
    if divisor is not None:
        return np.array(values, np.float32) / np.float32(divisor)
    return to_float(np.asarray(values)) if _is_scaled(values) else np.array(values, np.float32)


def _fitted_rows(array: np.ndarray) -> np.ndarray:
    """Return the rows that exact statistics are taken from: all, unless they are on a disk."""
    return array[spread(len(array), FITTED_SAMPLES)] if isinstance(array, np.memmap) else array


def _sample(array: np.ndarray) -> ValueSample:
    rows = array[spread(len(array), FITTED_SAMPLES if array.ndim > 2 else 2**14)]
    pixels = rows.reshape(-1, *(1, *_sample_shape(array))[-2:])  # The images one under another.
    scaled = _is_scaled(array) or full_scale(array.dtype) == 1
    dtype = array.dtype if scaled else np.dtype(np.float32)
    return ValueSample.of(stored_exactly(pixels.astype(dtype, copy=False), "Arrays"), dtype)


def _mask_peak(array: np.ndarray) -> float | None:
    """Return what `mask_peak` does for images, and for vectors of 0 and 1."""
    if array.ndim == 1 or mask_peak(array[:1]) is None:
        return None
    peak = mask_peak(_fitted_rows(array))
    return peak if array.ndim > 2 or peak == 1 else None


def _fit_units(array: np.ndarray, choice: Any, are_targets: bool) -> Units:
    sample, channels = _sample(array), _sample_shape(array)[-1]
    is_grey = all(np.array_equal(values, sample.channels[0]) for values in sample.channels)
    kind = "grey" if is_grey else "colour" if channels == 3 else "measured"
    units = Units(UNIT, sample.dtype.name, sample.extent, kind, version=VERSION)
    units = replace(units, full_count=sample.full_count())
    if are_targets and _mask_peak(array) is not None:
        return replace(units, seen=(0.0, 1.0), mask=True)
    if are_targets and array.dtype.kind in "iu" and not _is_scaled(array):  # Class numbers.
        choice = None if normalization.is_fitted(choice) else choice
    if choice is True:
        rows = _fitted_rows(array)
        ends = np.array([[np.nanmin(rows), np.nanmax(rows)]], sample.dtype)
        low, high = (ends if sample.channels[0].dtype == np.float64 else _floats(ends))[0].tolist()
        sample = replace(sample, low=low, high=high)
    scaling = normalization.resolve("Arrays: normalize", choice, sample, units.full, channels)
    return replace(units, range=scaling)


def _divisor(array: np.ndarray, units: Units) -> int | None:
    """Return what the array's counts are divided by to be in `units`, or None to read them."""
    if units.dtype is None or array.ndim == 1:
        return None
    if units.mask:
        peak = _mask_peak(array)
        return int(peak) if peak and peak != full_scale(array.dtype) else None
    return None if full_scale(array.dtype) == units.full else units.divisor(_sample(array))


def _samples(label: str, values: Any, may_have_gaps: bool = False) -> np.ndarray:
    try:
        array = values if isinstance(values, np.memmap) else np.asarray(values)
    except ValueError:
        raise ValueError(
            f"{label} has samples of different shapes. For images of mixed sizes, use nk.Crops."
        ) from None
    if array.dtype.kind not in "buif" or not 1 <= array.ndim <= 4 or array.size == 0:
        raise ValueError(
            f"{label} must be numbers shaped (samples, height, width, channels) or (samples, "
            f"features), but is {array.dtype} of shape {array.shape}."
        )
    if array.dtype.kind == "f" and not isinstance(array, np.memmap):
        wrong = np.isinf(array) if may_have_gaps else ~np.isfinite(array)
        if (rows := wrong.reshape(len(array), -1).any(axis=1)).any():
            raise ValueError(
                f"{label} has {'NaN or ' * (not may_have_gaps)}infinite values, first in sample "
                f"{rows.argmax()}. Replace or remove them."
            )
        if may_have_gaps and np.isnan(array).all():
            raise ValueError(f"{label} holds only NaN, so there is nothing to learn from.")
    return array


def _sample_shape(array: np.ndarray) -> Shape:
    return (*array.shape[1:], 1) if array.ndim in (1, 3) else array.shape[1:]
