"""Endless batches from a map-style PyTorch `Dataset`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.cpu.threads import get_threads
from nbkit.base import checks, code, random
from nbkit.base.threads import cached_property
from nbkit.batches.arrays import Arrays
from nbkit.batches.batches import FIXED_SEED, Batches, Examples, ReadStats, are_equal
from nbkit.batches.datasets.contents import contents_of
from nbkit.batches.datasets.data_loader import Loading
from nbkit.batches.datasets.samples import channels_last, layout_of, with_token_targets
from nbkit.batches.layout import (
    LARGEST_EXACT,
    BatchArrays,
    BatchLayout,
    Field,
    Path,
    leaves,
    with_leaves,
    written,
)
from nbkit.batches.preprocessing import DryRun, Preprocessing
from nbkit.batches.rows import Rows
from nbkit.batches.stage_timer import stage
from nbkit.images import digests
from nbkit.images.pixels import looks_channels_first
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.units.statistics import ValueSample, spread
from nbkit.images.units.units import PER_IMAGE, UNIT, UNKNOWN, Units

SURVEYED_SAMPLES = 8
MOST_WORKERS = 4
"""By default. Each process takes some hundreds of megabytes for PyTorch itself."""


def is_data_loader(data: Any) -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(data, module.DataLoader)


def is_dataset(data: Any, label: str) -> bool:
    """Return whether the data is a map-style dataset, or a loader of one. Raise for a stream."""
    if (module := sys.modules.get("torch.utils.data")) is None:
        return False
    if is_data_loader(data):
        is_dataset(data.dataset, f"{label}'s dataset")
        return True
    if isinstance(data, module.IterableDataset):
        raise TypeError(
            f"{label} is an IterableDataset, which cannot go back to an earlier batch. Give it "
            "__len__ and __getitem__ as a Dataset or, if it fits in memory, pass list(dataset)."
        )
    if isinstance(data, list):
        return bool(data) and (
            isinstance(data[0], tuple | Mapping) or hasattr(data[0], "requires_grad")
        )
    is_other = isinstance(data, ImageSet | str | bytes | tuple | Mapping) or hasattr(data, "dtype")
    return hasattr(data, "__getitem__") and not is_other


class DatasetBatches(Rows):
    """Takes a dataset's samples as they are. By default it shuffles them anew for each pass."""

    _given: dict[Path, Shape]
    """The shape of each array in the first sample."""

    def __init__(
        self, dataset: Any, batch_size: Any, workers: int = 0, loading: Loading | None = None
    ) -> None:
        checks.installed("torch", "A Dataset", "loky")
        self.dataset, self._name = dataset, type(dataset).__name__
        self._loading = loading = loading or Loading()
        if not hasattr(dataset, "__len__") or not len(dataset):
            raise ValueError(f"{self._name} needs a __len__ that is at least 1.")
        super().__init__(len(dataset), batch_size, "batch_size", loading.order)
        self.workers = workers or min(get_threads(), MOST_WORKERS)
        self._surveyed = spread(self._length, SURVEYED_SAMPLES)
        if loading.collate:  # It may take no other number of samples than a batch has.
            self._surveyed = np.resize(spread(self._length, batch_size), batch_size).tolist()
        self._find_layout()
        first, again = (self._stored(self._surveyed, FIXED_SEED, 0) for _ in range(2))
        self._means: list[float] | None = [_mean(array) for array in first]
        """Of the surveyed samples, by which the dataset is recognised again."""
        if not are_equal(first, again):
            self._means = None
            checks.warn(
                f"{self._name}{' or its collate_fn' * bool(loading.collate)} gives other values "
                "each time, though every random generator was seeded, so this run cannot be "
                "replayed exactly. Make generators in __init__, and keep no count of calls."
            )
        # Of many fields, the first image tells how the dataset scales the values in files.
        x = next((a for a in first if a.ndim in (4, 5) and not self.layout.is_plain), first[0])
        y = first[-1] if self.layout.has_target else x
        x, y = (np.asarray(side, np.float32) for side in (x, y))
        self.preprocessing = Preprocessing(*_fit_units(x, y, self.has_targets))
        self.dry_run = DryRun(self.x_shape, self.y_shape)

    def _first_batch(self) -> tuple[Any, list[Path]]:
        """Return the surveyed samples as a batch, and its arrays that have no row for each."""
        if not self._loading.collate:
            samples = self._samples(self._surveyed, FIXED_SEED, 0)
            self._given = {path: array.shape for path, array in leaves(samples[0]).items()}
            return with_leaves(samples[0], self._stacked(self._surveyed, samples)), []
        batch = self._collated(self._surveyed, FIXED_SEED, 0)
        self._given = {path: array.shape[1:] for path, array in leaves(batch).items()}
        by_size = {self.batch_size: leaves(batch)}
        with suppress(RuntimeError):  # Another size shows which first axes are the samples'.
            more = [*self._surveyed, *self._surveyed[:1] * 2]
            by_size[len(more)] = leaves(self._collated(more, FIXED_SEED, 0))
        if len({len(found) for found in by_size.values()}) > 1:
            raise ValueError(
                f"The collate_fn {code.name_of(self._loading.collate)} gives a list with an item "
                "for each sample, but a batch must have the same arrays whatever its size. Stack, "
                "pad or concatenate the items, and split them again in the training step."
            )
        return batch, [
            path
            for path in self._given
            if any(np.shape(found.get(path, 0))[:1] != (size,) for size, found in by_size.items())
        ]

    def _find_layout(self) -> None:
        batch, rowless = self._first_batch()
        if not self._given:
            raise ValueError(f"{self._name}'s samples hold no array.")
        self._own_layout = replace(layout_of(batch, rowless), varies=bool(self._loading.collate))
        self._set_layout(layout := self._own_layout)
        self.has_targets = layout.has_target and len(self._given) > 1
        self._has_gaps = self.has_targets and layout.fields[-1].form.dtype == "float32"
        for field, shape in zip(layout.fields, self._given.values(), strict=False):
            if field.name != "y" and field.form.has_channels and looks_channels_first(field.shape):
                checks.warn(
                    f"{self._name} gives samples of shape {shape}, which is read as {shape[0]} "
                    f"channels. If they come last, move them to the front: {field.name}.permute"
                    f"{(len(shape) - 1, *range(len(shape) - 1))}."
                )

    def _set_layout(self, layout: BatchLayout) -> None:
        super()._set_layout(layout)
        self.tensor_forms = layout.fields[0].form, layout.fields[-1].form

    def stored_for(self, is_torch: bool, has_loss: bool) -> Self:
        twin, layout = super().stored_for(is_torch, has_loss), self._own_layout
        if not is_torch:
            layout = replace(layout.with_floats(range(len(layout.fields))), varies=False)
        elif self.preprocessing.ranges != (UNIT, UNIT):  # It is scaled as some training data is.
            layout = layout.with_floats([0, -1])
        elif has_loss and layout.has_target:
            layout = layout.with_floats([-1])
        if is_torch and self.has_targets:
            layout = with_token_targets(layout)
        twin._set_layout(layout)
        if layout != self._own_layout:  # What does not fit is likely to show in a few samples.
            twin._stored(self._surveyed, FIXED_SEED, 0)
            if self._loading.collate:
                twin._stored(np.arange(self.batch_size) % self._length, FIXED_SEED, 1)
        return twin

    @cached_property
    def _reader(self) -> Any:
        from nbkit.batches.datasets.reader import DatasetReader

        return DatasetReader(self.dataset, self._loading.collate)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def _samples(self, indices: Any, seed: int, position: int, first: int = 0) -> list[Any]:
        with stage("the Dataset"):
            return self._reader.read(_request(indices, seed, position, first)[0], self.workers)

    def _collated(
        self, indices: Any, seed: int, position: int, first: int = 0, ahead: Sequence[Any] = ()
    ) -> Any:
        request = _request(indices, seed, position, first)
        with stage("the Dataset"):
            return self._reader.read_batch(request, self.workers, ahead)

    def _stacked(self, indices: Any, samples: Sequence[Any]) -> list[np.ndarray]:
        """Return each array of the samples as one, or name a sample that is unlike the first."""
        samples = list(map(leaves, samples))
        for index, sample in zip(indices, samples, strict=True):
            if (shapes := {path: array.shape for path, array in sample.items()}) != self._given:
                is_alike = shapes.keys() == self._given.keys()
                raise ValueError(
                    f"{self._name}[{index}] has the shapes {_listed(shapes)}, but the first sample "
                    f"has {_listed(self._given)}. "
                    + (
                        "Crop or resize all samples to one size, or pad them in a DataLoader's "
                        "collate_fn."
                        if is_alike
                        else "Give every sample the same parts."
                    )
                )
        return [np.array([sample[path] for sample in samples]) for path in self._given]

    def _stored(
        self, indices: Any, seed: int, position: int, first: int = 0, ahead: Sequence[Any] = ()
    ) -> BatchArrays:
        """Return some samples as the fields store them, or name a sample at fault."""
        if self._loading.collate:
            found = leaves(self._collated(indices, seed, position, first, ahead))
            if found.keys() != self._given.keys():
                now, before = ([written("batch", p) for p in ps] for ps in (found, self._given))
                raise ValueError(
                    f"The collate_fn must give the same parts in every batch. It gave {before} at "
                    f"first, and now gives {now}."
                )
            arrays = [found[path] for path in self._given]
        else:
            arrays = self._stacked(indices, self._samples(indices, seed, position, first))
        fields = self.layout.fields
        arrays *= len(fields) // len(arrays)  # The inputs may be their own targets.
        return tuple(self._field(*pair, indices) for pair in zip(fields, arrays, strict=True))

    def _field(self, field: Field, values: np.ndarray, indices: Any) -> np.ndarray:
        def label(is_wrong: np.ndarray) -> str:
            if self._loading.collate:
                return f"The batch of {self._name}{list(map(int, indices))!s:.80}"
            return f"{self._name}[{indices[is_wrong.reshape(len(indices), -1).any(1).argmax()]}]"

        if field.name in ("x", "y"):  # A NaN in a target is a value to ignore.
            wrong = ~np.isfinite(values) if field.name == "x" else np.isinf(values)
            if wrong.any():
                raise ValueError(f"{label(wrong)} has NaN or infinite values.")
        is_torch = self._run_kind is None or self._run_kind[0]
        if is_torch and field.form.dtype not in ("float32", values.dtype.name):
            wrong = np.nan_to_num(values).astype(field.form.dtype) != values
            if wrong.any():
                raise ValueError(
                    f"{label(wrong)} has {values.dtype} values in {field.name}, but the first "
                    f"samples' are {field.form.dtype}. Give them one type."
                )
        if values.dtype.kind in "iu" and not field.holds(values):
            raise field.rounding_error(label(abs(values) > LARGEST_EXACT))
        expected = field.batch_shape(len(indices))
        is_ranked = values.ndim + (not field.form.has_channels) == len(expected)
        shape = channels_last(values, field.form).shape if is_ranked else ()
        if shape != expected and not (self.layout.varies and is_ranked):
            raise ValueError(
                f"A batch of {self._name} gives {field.name} the shape {values.shape}, unlike the "
                "first. Only the lengths of axes may change, and only for a PyTorch module: "
                "nbkit's own models need every batch padded to one shape."
            )
        return np.array(channels_last(values, field.form), field.dtype, order="C")

    def _rows(
        self, indices: Any, seed: int = FIXED_SEED, position: int = 0, first: int = 0
    ) -> BatchArrays:
        return self._prepared(self._stored(indices, seed, position, first))

    def _prepared(self, arrays: BatchArrays) -> BatchArrays:
        """Held-out samples of a plain layout get the scaling of the data that is trained on."""
        if self.layout.is_plain:
            return self.preprocessing.apply(arrays[0], arrays[1], FIXED_SEED, 0)
        return arrays

    def preview_examples(self, count: int, side: int | None, multiple: int = 1) -> Examples:
        """A `collate_fn` may not take more than a batch, as where each image has its own size."""
        count = min(count, self.batch_size) if self._loading.collate else count
        return super().preview_examples(count, side, multiple)

    def _indices(self, n: int, seed: int, rows: range) -> np.ndarray:
        start = self.stream_position(n) + rows.start
        return self._shuffler.rows(seed, start, len(rows), self._loading.shuffle)

    def batch_arrays(self, n: int, seed: int) -> BatchArrays:
        return self._rows(self._indices(n, seed, range(self.batch_size)), seed, n)

    def varying_rows(self, n: int, seed: int, rows: range) -> BatchArrays:
        """A `collate_fn` needs the whole batch, and idle processes begin the batches after it."""
        whole, later = range(self.batch_size), range(n + 1, n + self.workers)
        ahead = [_request(self._indices(m, seed, whole), seed, m, 0) for m in later]
        arrays = self._prepared(self._stored(self._indices(n, seed, whole), seed, n, 0, ahead))
        return tuple(
            array[rows.start : rows.stop] if field.has_rows else array
            for field, array in zip(self.layout.fields, arrays, strict=True)
        )

    def _fill_rows(self, n: int, seed: int, first: int, *out: np.ndarray) -> None:
        rows = range(first, first + self.layout.rows_in(out, self.batch_size))
        if self._loading.collate:
            arrays = self.varying_rows(n, seed, rows)
        else:
            arrays = self._rows(self._indices(n, seed, rows), seed, n, first)
        for array, values in zip(out, arrays, strict=True):
            array[...] = values

    def _changed(self, settings: Mapping[str, Any], excluded: Collection[int], offset: int) -> Self:
        twin = super()._changed(settings, excluded, offset)
        vars(twin)["_reader"] = self._reader
        return twin

    def constructor_arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size}

    def loader_arguments(self) -> dict[str, Any] | None:
        """Return those of a `DataLoader` that gives these batches, or None if none is needed."""
        from torch.utils import data

        (shuffle, order, collate), is_held_out = self._loading, bool(self.held_out_batch_size)
        sampler: Any = None
        if order.weights is not None:
            weights: Any = order.weights
            sampler = data.WeightedRandomSampler(weights, order.samples or 0, order.replacement)
        elif order.samples is not None:
            sampler = data.RandomSampler(self.dataset, num_samples=order.samples)
        if shuffle and not (sampler or collate or order.multiple > 1 or is_held_out):
            return None
        given = {
            "batch_size": self.batch_size,
            "shuffle": shuffle and not (sampler or is_held_out),
            "sampler": sampler,
            "drop_last": order.multiple > 1,
            "collate_fn": collate is not data.default_collate and collate,
        }
        return {name: value for name, value in given.items() if value}

    def _description(self) -> dict[str, Any]:
        (shuffle, order, collate), layout = self._loading, self._own_layout
        shapes = {"x_shape": layout.fields[0].shape, "y_shape": layout.fields[-1].shape}
        samples = {"means": self._means, "held": contents_of(self.dataset)}
        unusual = {
            "fields": None if layout.is_plain else layout.listed(),
            "shuffle": None if shuffle else False,
            "drop_last": order.multiple > 1 or None,
            "num_samples": order.samples,
            "replacement": order.replacement or None,
            "weights": None if order.weights is None else digests.of_array(order.weights),
            "collate_fn": collate and code.name_of(collate),
        }
        settings = {name: value for name, value in unusual.items() if value is not None}
        return {"type": "Dataset", "length": self._length, **shapes, **samples, **settings}

    def applied_to(self, held_out: Any, label: str) -> Batches:
        if isinstance(held_out, Arrays | DatasetBatches):
            return held_out
        raise TypeError(
            f"{label} must be a Dataset or a DataLoader, as the training data is, not "
            f"{type(held_out).__name__}."
        )

    def in_units(self, inputs: Units, targets: Units) -> Self:
        twin = copy.copy(self)
        twin.preprocessing = Preprocessing(inputs, targets)
        return twin

    def whole_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows = self.scored_rows().tolist()
        for start in range(0, len(rows), self.batch_size):
            arrays = self._rows(rows[start : start + self.batch_size], first=start)
            yield from zip(arrays[0], arrays[-1], strict=True)

    def read_stats(self) -> ReadStats:
        return ReadStats(self.workers if self._reader.is_parallel else 1)


def _request(indices: Any, seed: int, position: int, first: int) -> tuple[Any, int]:
    """Return each index with the seed of its sample, and the seed of a `collate_fn`."""
    seeds = random.bits(seed, random.Purpose.DATASET, position, len(indices), first).tolist()
    batch_seed = random.bits(seed, random.Purpose.COLLATE, position, 1, first).item()
    return tuple(zip(map(int, indices), seeds, strict=True)), batch_seed


def _listed(shapes: Mapping[Path, Shape]) -> str:
    return ", ".join(f"{written('', path)} {shape}".lstrip() for path, shape in shapes.items())


def _mean(values: np.ndarray) -> float:
    return float(np.nan_to_num(values, posinf=0, neginf=0).mean(dtype=float)) if values.size else 0


def _fit_units(x: np.ndarray, y: np.ndarray, has_targets: bool) -> tuple[Units, Units]:
    """Return the units of both sides. Noisy copies of the targets were scaled as those were."""
    inputs, targets = _units(x, False), _units(y, has_targets)
    if inputs.full_count == UNKNOWN and targets.full_count and x.shape == y.shape:
        clean, noisy = (side[~np.isnan(y)] for side in (y, x))
        gain, offset = np.polyfit(clean, noisy, 1)
        if abs(gain - 1) < 0.05 and abs(offset) < 0.05 * clean.std():
            return replace(inputs, full_count=targets.full_count), targets
    return inputs, targets


def _units(batch: np.ndarray, may_be_masks: bool) -> Units:
    sample = ValueSample.of(batch.reshape(-1, *(1, *batch.shape[1:])[-2:]), batch.dtype)
    kind = {1: "grey", 3: "colour"}.get(batch.shape[-1], "measured")
    is_image = batch.ndim > 2
    is_mask = may_be_masks and is_image and np.unique(batch[~np.isnan(batch)]).tolist() == [0, 1]
    seen = (0.0, 1.0) if is_mask else sample.extent
    # Only images have files. Whole numbers are taken to be their counts, unless some are negative.
    is_scaled = batch.ndim > 3 and not (sample.is_whole and sample.high > 1 and sample.low >= 0)
    full_count = (sample.full_count() or UNKNOWN) if is_scaled else None
    if full_count == UNKNOWN and any(map(_has_own_divisor, batch)):
        full_count = PER_IMAGE
    return Units(UNIT, "float32", seen, kind, is_mask, full_count=full_count)


def _has_own_divisor(image: np.ndarray) -> bool:
    """Return whether an image holds shares that are whole numbers over one below 255."""
    values = np.unique(image[~np.isnan(image)]).astype(np.float64)
    if len(values) < 8 or values[0] < 0 or values[-1] > 1:
        return False
    divisor = round(1 / max(np.diff(values).min(), 1 / 255))
    return divisor < 255 and np.allclose(values * divisor, np.rint(values * divisor), 0, 1e-3)
