"""Endless batches from arrays that are already cut to size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.windows import to_float
from nbkit.base import checks, random
from nbkit.data.finishing import UNIT, Finishing, Range, Transform, ranges, spread
from nbkit.data.source import FIXED_SEED, Batches, Examples

VALIDATION_SAMPLES = 1024
VALIDATION_VALUES = 2**21


class Arrays(Batches):
    """Batches of the rows of `x` and `y`, which defaults to `x`.

    Samples are images, with or without a channel axis, or vectors. uint8 and uint16 are scaled to
    0..1. The arrays are not copied, so they may be memory maps. Batches are always full: the last
    of one pass goes on into the next. `normalize` and `transform` are as for `Crops`.
    """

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
        self.y = self.x if y is None else _samples("Arrays: y", y)
        if len(self.x) != len(self.y):
            raise ValueError(
                f"Arrays: x has {len(self.x)} samples but y has {len(self.y)}. They must match."
            )
        self.batch_size = checks.integer("Arrays: batch_size", batch_size, at_least=1)
        self.shuffle = checks.flag("Arrays: shuffle", shuffle)
        self._finishing = Finishing(
            *ranges("Arrays: normalize", normalize, self._fit), 0, transform
        )
        self.x_shape, self.y_shape = self._finishing.shapes(
            _sample_shape(self.x), _sample_shape(self.y)
        )
        self.steps_per_epoch = math.ceil(len(self.x) / self.batch_size)

    @functools.cached_property
    def _order(self) -> Callable[..., np.ndarray]:
        return functools.lru_cache(4)(random.permutation)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_order"}

    def _fit(self) -> tuple[Range, Range]:
        rows = spread(len(self.x)) if isinstance(self.x, np.memmap) else slice(None)
        x, y = (Range.of([_floats(array[rows])]) for array in (self.x, self.y))
        labels = self.y is not self.x and self.y.dtype.kind in "iu" and not _is_scaled(self.y)
        return x, UNIT if labels else y

    def _settings(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "shuffle": self.shuffle} | self._finishing.settings()

    def _scaled_like(self, training: Batches) -> Arrays:
        """Held-out data gets the training data's scaling and transform, and never its own."""
        settings = self._settings() | training._finishing.settings()
        return (
            self
            if settings == self._settings()
            else Arrays(self.x, None if self.y is self.x else self.y, **settings)
        )

    def _fill_rows(self, n: int, seed: int, first: int, x: np.ndarray, y: np.ndarray) -> None:
        passes, rows = np.divmod(n * self.batch_size + first + np.arange(len(x)), len(self.x))
        if self.shuffle:
            for number in range(passes[0], passes[-1] + 1):
                order = self._order(seed, random.Purpose.ORDER, number, len(self.x))
                rows[passes == number] = order[rows[passes == number]]
        if self._finishing.transform is not None:
            x[...], y[...] = self._rows(rows, seed, n, first)
            return
        for source, out in (self.x, x), (self.y, y):
            if source.dtype == np.float32 and source.flags.c_contiguous:  # Straight into the slot.
                source.take(rows, axis=0, out=out.reshape(-1, *source.shape[1:]), mode="clip")
            else:
                out[...] = _floats(source[rows]).reshape(out.shape)
        self._finishing.apply(x, y, seed, n, first)

    def _rows(
        self, rows: Any, seed: int = FIXED_SEED, position: int = 0, first: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        x, y = (_floats(a[rows]).reshape(-1, *_sample_shape(a)) for a in (self.x, self.y))
        return self._finishing.apply(x, y, seed, position, first)

    def _applied_to(self, held_out: Any, label: str) -> Batches:
        if isinstance(held_out, Arrays):
            return held_out._scaled_like(self)
        if self.y is self.x and isinstance(held_out, np.ndarray):
            return Arrays(held_out, batch_size=self.batch_size)._scaled_like(self)
        raise TypeError(
            f"{label} must be nk.Arrays(x, y, batch_size=...), as the training data is, but got "
            f"{type(held_out).__name__}."
        )

    def _examples(self) -> Examples:
        fitting = max(VALIDATION_VALUES // math.prod(self.x_shape), self.batch_size)
        return self._previews(min(fitting, VALIDATION_SAMPLES), None)

    def _previews(self, count: int, side: int | None, multiple: int = 1) -> Examples:
        count = min(count, len(self.x))
        rows = np.arange(count) * len(self.x) // count
        return Examples(*self._rows(rows), tuple(f"sample {row}" for row in rows))

    def _whole(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for row in range(len(self.x)):
            x, y = self._rows([row], position=row)
            yield x[0], y[0]

    def __repr__(self) -> str:
        return (
            f"<Arrays: batches of {self.batch_size} × {self.x_shape} → {self.y_shape} from "
            f"{len(self.x)} samples>"
        )


def _is_scaled(values: np.ndarray) -> bool:
    """One integer for each sample is a class number, whatever its type."""
    return values.dtype.kind == "u" and values.itemsize <= 2 and values.ndim > 1


def _floats(values: np.ndarray) -> np.ndarray:
    return to_float(np.asarray(values)) if _is_scaled(values) else np.array(values, np.float32)


def _samples(label: str, values: Any) -> np.ndarray:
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
        finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
        if not finite.all():
            raise ValueError(
                f"{label} has NaN or infinite values, first in sample {finite.argmin()}. "
                "Replace or remove them."
            )
    return array


def _sample_shape(array: np.ndarray) -> Shape:
    return (*array.shape[1:], 1) if array.ndim in (1, 3) else array.shape[1:]
