"""Endless batches from arrays that are already cut to size."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.windows import to_float
from nbkit.base import checks, random
from nbkit.batches.batches import FIXED_SEED, Batches
from nbkit.batches.layout import (
    BatchArrays,
    BatchLayout,
    Field,
    Form,
    Path,
    leaves,
    with_leaves,
    written,
)
from nbkit.batches.preprocessing import DryRun, Preprocessing, Transform
from nbkit.batches.rows import Rows
from nbkit.batches.stage_timer import stage
from nbkit.images.pixels import full_scale, looks_channels_first, stored_exactly
from nbkit.images.units import normalization
from nbkit.images.units.statistics import ValueSample, mask_peak, spread
from nbkit.images.units.units import UNIT, VERSION, Units

FITTED_SAMPLES, FITTED_VOLUMES = 64, 8
FEW_CLASSES = 32
"""An 8- or 16-bit image with no larger value is likelier to hold class numbers."""


class Arrays(Rows):
    """Endless batches of the rows of arrays.

    uint8 and uint16 are scaled to 0..1, and masks in `y` become 0 and 1. The arrays are not
    copied, so they may be memory maps. Batches are always full: one pass goes on into the next.
    `x_shape` and `y_shape` are those of one sample. `batch_size`, `steps_per_epoch` and `shuffle`
    can be assigned, for runs made later.

    Args:
        x: The inputs: (samples, height, width, channels), the same without channels, vectors,
            or volumes as (samples, z, y, x, channels).
            Or a tuple or dict of arrays with a row for each sample, which may be nested. Of those,
            only uint8 and uint16 images are scaled, and the rest arrive as they are.
        y: The targets, one for each input. A NaN counts in no loss. One integer for each sample is
            a class number. By default they are the inputs, and a tuple or dict is the whole batch.
        batch_size: The number of samples in a batch.
        shuffle: Take the samples in a new order in each pass.
        normalize: What is mapped to 0..1, as for `Crops`.
        transform: A function of `(x, y, rng)` that returns a changed `(x, y)` for each sample.

    Example:
        >>> x = np.zeros((100, 28, 28), np.uint8)
        >>> nk.Arrays(x, batch_size=10).batch(0)[0].shape
        (10, 28, 28, 1)
        >>> data = nk.Arrays({"image": x, "label": np.arange(100)}, batch_size=3, shuffle=False)
        >>> data.batch(1)["label"]
        array([3, 4, 5])
    """

    _name = "Arrays"
    _fixed_settings = frozenset({"x", "y", "normalize", "transform"})
    _has_only_floats = True
    _own_layout: BatchLayout | None = None
    """That of tuples and dicts, before a run has chosen how they are stored."""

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
        self._is_plain = not isinstance(x, tuple | Mapping)
        self.x: Any = _samples("Arrays: x", x) if self._is_plain else _structured_samples(x)
        self.y: Any = self.x if self._is_plain else None
        if y is not None:
            self.y = _samples("Arrays: y", y, may_have_gaps=True)
            first = next(iter(leaves(self.x).values()))
            if first.ndim == 5 and self.y.shape == first.shape[:-1]:  # The masks of volumes.
                self.y = self.y[..., None]
        named = leaves({"x": self.x} if self.y is None else {"x": self.x, "y": self.y})
        columns = {written(path[0], path[1:]): array for path, array in named.items()}
        self._columns = list(columns.values())
        _check_lengths(columns)
        if not isinstance(normalize, Preprocessing):
            _warn_of_channels_first(columns)
            if normalize is not None and not self._is_plain:
                raise ValueError(
                    "Arrays: normalize is for an x that is one array. Scale the arrays of a tuple "
                    "or dict beforehand, or in a transform."
                )
        super().__init__(len(self._columns[0]), batch_size, "Arrays: batch_size")
        self.shuffle = checks.flag("Arrays: shuffle", shuffle)
        self.has_targets = self.y is not self.x and self.y is not None
        if self.has_targets and self.y.dtype.kind == "f":
            self._has_gaps = isinstance(self.y, np.memmap) or bool(np.isnan(self.y.min()))
        if isinstance(normalize, Preprocessing):  # That of the training data.
            self._set_preprocessing(*normalize.units, transform)
        else:
            for_x, for_y = normalization.parse("Arrays: normalize", normalize)
            inputs = targets = _fit_units(self.x, for_x, False) if self._is_plain else Units()
            if self.has_targets or for_y != for_x:
                targets = _fit_units(self.y, for_y, self.has_targets)
            self._set_preprocessing(inputs, targets, transform)

    def _set_preprocessing(
        self, inputs: Units, targets: Units, transform: Transform | None
    ) -> None:
        self.preprocessing = Preprocessing(inputs, targets, 0, transform)
        self._in_doubles = any(side.range_of_crops != side.range for side in (inputs, targets))
        if self._is_plain:
            self._divisors = [_divisor(self.x, inputs), _divisor(self.y, targets)]
            self.dry_run = self.preprocessing.dry_run(*map(_sample_shape, self._columns))
            self.x_shape, self.y_shape = self.dry_run[:2]
            return
        self._divisors = [_image_divisor(array) for array in leaves(self.x).values()]
        self._divisors += [_divisor(self.y, targets)] if self.has_targets else []
        if self._own_layout is None:
            self._own_layout = self._first_layout()
            self._set_layout(self._own_layout)
            self.dry_run = DryRun(self.x_shape, self.y_shape)

    def _nested(self, arrays: Sequence[np.ndarray]) -> tuple[Any, Any]:
        """Return x and y, with one of some arrays in the place of each of their own."""
        rest = iter(arrays)
        return with_leaves(self.x, rest), next(rest, None)

    def _has_token_targets(self) -> bool:
        """Return whether y has a class for each integer in the first array of a tuple or dict."""
        x, y = self._columns[0], self._columns[-1]
        are_whole = {x.dtype.kind, y.dtype.kind} <= {"i", "u"} and not _is_scaled(y)
        is_sequence = y.ndim == 2 and x.shape == y.shape and y.shape[1] > 1
        return are_whole and is_sequence and not self.preprocessing.targets.mask

    def _first_layout(self) -> BatchLayout:
        def field(name: str, path: Path, sample: np.ndarray) -> Field:
            if name == "y" and self._has_token_targets():
                return Field(name, (*sample.shape, 1), Form(has_channels=False))
            if name == "y":
                return Field(name, sample.shape)
            is_image = sample.ndim in (3, 4)
            shape = sample.shape if is_image else (*sample.shape, 1)
            return Field.exact(name, shape, Form.of(sample, is_image))

        x, y = self._nested([batch[0] for batch in self._structured_rows([0], FIXED_SEED, 0, 0)])
        return BatchLayout.of((x, y) if self.has_targets else x, self.has_targets, field)

    def stored_for(self, is_torch: bool, has_loss: bool) -> Self:
        twin = super().stored_for(is_torch, has_loss)
        twin._layout = self._own_layout
        fields = list(twin.layout.fields)
        if not has_loss and self.preprocessing.transform is None:  # Labels arrive as they are.
            for side in (0,) * self._is_plain + (-1,) * self.has_targets:
                fields[side] = twin._field_as_given(side)
        layout = replace(twin.layout, fields=tuple(fields))
        twin._set_layout(layout if is_torch else layout.with_floats(range(len(fields))))
        twin._has_only_floats = all(field.form.dtype == "float32" for field in fields)
        for field, array in zip(twin.layout.fields, self._columns, strict=True):
            is_known = field.form.dtype != "float32" and not isinstance(array, np.memmap)
            if is_known and not field.holds(array):
                raise field.rounding_error("Arrays")
        return twin

    def _field_as_given(self, side: int) -> Field:
        """Return the plain x or the y for a step function, which gets integers as integers."""
        field, array = self.layout.fields[side], self._columns[side]
        is_changed = self._divisors[side] or self.preprocessing.ranges[side] != UNIT
        is_whole = array.dtype.kind in "iu" and not (is_changed or _is_scaled(array))
        if is_whole and (side or array.ndim < 3):
            has_channels = array.ndim in (2, 4, 5) and field.form.has_channels
            return Field.exact(field.name, field.shape, Form.of(array, has_channels))
        return field._replace(form=Form(has_channels=not side or array.ndim > 1))

    def _fill_rows(self, n: int, seed: int, first: int, *out: np.ndarray) -> None:
        rows = self._shuffler.rows(seed, self.stream_position(n) + first, len(out[0]), self.shuffle)
        is_direct = self.preprocessing.transform is None and not self._in_doubles
        if not (is_direct and self._is_plain and self._has_only_floats):
            for array, values in zip(out, self._rows(rows, seed, n, first), strict=True):
                array[...] = values
            return
        for source, array, divisor in zip(self._columns, out, self._divisors, strict=True):
            if source.dtype == np.float32 and source.flags.c_contiguous and divisor is None:
                source.take(rows, axis=0, out=array.reshape(-1, *source.shape[1:]), mode="clip")
            else:
                array[...] = _floats(source[rows], divisor).reshape(array.shape)
        self.preprocessing.apply(out[0], out[-1], seed, n, first)

    def _rows(
        self, rows: Any, seed: int = FIXED_SEED, position: int = 0, first: int = 0
    ) -> BatchArrays:
        fields = self.layout.fields
        if self._is_plain:
            x, y = (self._side(side, rows) for side in (0, -1))
            arrays = list(self.preprocessing.apply(x, y, seed, position, first))
        else:
            arrays = self._structured_rows(rows, seed, position, first)
        for field, array in zip(fields, arrays, strict=True):
            if not field.holds(array):
                raise field.rounding_error("Arrays")
        return tuple(
            array.astype(field.dtype, copy=False).reshape(field.batch_shape(len(array)))
            for field, array in zip(fields, arrays, strict=True)
        )

    def _side(self, side: int, rows: Any) -> np.ndarray:
        """Return some rows of the plain x or of y, with an axis for channels."""
        array = self._columns[side]
        values = np.asarray(array[rows])
        if self._layout is None or self._layout.fields[side].form.dtype == "float32":
            values = _floats(values, self._divisors[side], self._in_doubles)
        return values.reshape(-1, *_sample_shape(array))

    def _structured_rows(self, rows: Any, seed: int, position: int, first: int) -> list[np.ndarray]:
        """Return some rows of each array, with the images scaled and any transform applied."""
        arrays = [
            np.asarray(array[rows])
            if divisor is None
            else _floats(array[rows], divisor).reshape(-1, *_sample_shape(array))
            for array, divisor in zip(leaves(self.x).values(), self._divisors, strict=False)
        ]
        arrays += [self._side(-1, rows)] if self.has_targets else []
        if (transform := self.preprocessing.transform) is None:
            return arrays
        samples, paths = [], list(leaves(self._nested(arrays)))
        for row, sample in enumerate(zip(*arrays, strict=True), first):
            with stage("the transform"):
                result = transform(*self._nested(sample), random.generator(seed, position, row))
            if (found := leaves(result)).keys() != set(paths):
                raise TypeError(
                    "transform must end with `return x, y`, where x has the keys or the length "
                    "that it came with. Without targets, y is None."
                )
            samples.append([found[path] for path in paths[: len(arrays)]])
        return [np.array(column) for column in zip(*samples, strict=True)]

    def has_classes(self) -> bool:
        if self.y is None:
            return False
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
        if self._is_plain != training.layout.is_plain:  # The caller says how the two differ.
            return self
        if Preprocessing(*given.units, 0, given.transform) == self.preprocessing:
            return self
        settings = self.constructor_arguments()
        settings.update(normalize=given, transform=given.transform)
        return Arrays(self.x, self.y if self.has_targets else None, **settings)

    def applied_to(self, held_out: Any, label: str) -> Batches:
        if isinstance(held_out, Arrays):
            return held_out._scaled_like(self)
        kind = np.ndarray if self._is_plain else tuple | Mapping
        if not self.has_targets and isinstance(held_out, kind):
            return Arrays(held_out, batch_size=self.batch_size)._scaled_like(self)
        raise TypeError(
            f"{label} must be nk.Arrays(x, y, batch_size=...), as the training data is, but got "
            f"{type(held_out).__name__}."
        )

    def whole_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for row in self.scored_rows().tolist():
            arrays = self._rows([row], position=row)
            yield arrays[0][0], arrays[-1][0]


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
    return array[spread(len(array), _most_fitted(array))] if isinstance(array, np.memmap) else array


def _most_fitted(array: np.ndarray) -> int:
    return FITTED_VOLUMES if array.ndim == 5 else FITTED_SAMPLES


def _sample(array: np.ndarray) -> ValueSample:
    rows = array[spread(len(array), _most_fitted(array) if array.ndim > 2 else 2**14)]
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


def _is_image(array: np.ndarray) -> bool:
    return _is_scaled(array) and array.ndim in (3, 4, 5)


def _image_divisor(array: np.ndarray) -> int | None:
    """Return what an array in a tuple or dict is divided by, if it holds images."""
    if not _is_image(array):
        return None
    return 1 if _mask_peak(array) == 1 else full_scale(array.dtype)


def _check_lengths(columns: Mapping[str, np.ndarray]) -> None:
    (first, length), *others = ((name, len(array)) for name, array in columns.items())
    for name, other in others:
        if other != length:
            raise ValueError(
                f"Arrays: {first} has {length} samples but {name} has {other}. They must match."
            )


def _warn_of_channels_first(columns: Mapping[str, np.ndarray]) -> None:
    for name, array in columns.items():
        if looks_channels_first(array.shape[1:]):
            checks.warn(
                f"Arrays: {name} has the shape {array.shape}, which is read as "
                f"{array.shape[-1]} channels. If it is in PyTorch's order, NCHW, move the "
                f"channels to the end: {name}.transpose{(0, *range(2, array.ndim), 1)}."
            )
            return


def _as_array(label: str, values: Any) -> np.ndarray:
    try:
        return values if isinstance(values, np.memmap) else np.asarray(values)
    except ValueError:
        raise ValueError(
            f"{label} has samples of different shapes. For images of mixed sizes, use nk.Crops. "
            "Several arrays go in a tuple or a dict, and not in a list."
        ) from None


def _structured_samples(x: Any) -> Any:
    """Return tuples and dicts like those given, of arrays with a row for each sample."""
    if not (given := leaves(x)):
        raise ValueError("Arrays: x holds no array.")
    arrays = []
    for path, values in given.items():
        label = f"Arrays: {written('x', path)}"
        arrays.append(array := _as_array(label, values))
        if array.dtype.kind not in "buif" or not array.ndim or not array.size:
            raise ValueError(
                f"{label} must be numbers with a row for each sample, but is {array.dtype} of "
                f"shape {array.shape}."
            )
        if _is_image(array) and 1 < _fitted_rows(array).max() < FEW_CLASSES:
            checks.warn(
                f"{label} is {array.dtype}, so it is scaled to 0..1 as an image. If it holds class "
                "numbers, pass it as .astype(np.int64)."
            )
    return with_leaves(x, arrays)


def _samples(label: str, values: Any, may_have_gaps: bool = False) -> np.ndarray:
    is_several = isinstance(values, tuple) and len(set(map(np.shape, values))) > 1
    if is_several or isinstance(values, Mapping):
        raise TypeError(f"{label} must be one array. Put several in x, as a tuple or a dict.")
    array = _as_array(label, values)
    if array.dtype.kind not in "buif" or not 1 <= array.ndim <= 5 or array.size == 0:
        raise ValueError(
            f"{label} must be numbers shaped (samples, height, width, channels), (samples, z, y, "
            f"x, channels) or (samples, features), but is {array.dtype} of shape {array.shape}."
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
