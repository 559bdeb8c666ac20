"""Endless batches from a map-style PyTorch `Dataset`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from nbkit.backend.cpu.threads import get_threads
from nbkit.base import checks, random
from nbkit.base.threads import cached_property
from nbkit.batches.arrays import Arrays
from nbkit.batches.batches import FIXED_SEED, Batches, Form, ReadStats, are_equal
from nbkit.batches.datasets.contents import contents_of
from nbkit.batches.preprocessing import DryRun, Preprocessing
from nbkit.batches.rows import Rows
from nbkit.batches.stage_timer import stage
from nbkit.images.pixels import looks_channels_first
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.units.statistics import ValueSample, spread
from nbkit.images.units.units import PER_IMAGE, UNIT, UNKNOWN, Units

SURVEYED_SAMPLES = 8
MOST_WORKERS = 4
"""By default. Each process takes some hundreds of megabytes for PyTorch itself."""


def is_dataset(data: Any, label: str) -> bool:
    """Return whether the data is a map-style dataset. Raise for PyTorch's other kinds."""
    if (module := sys.modules.get("torch.utils.data")) is None:
        return False
    if isinstance(data, module.DataLoader):
        raise TypeError(
            f"{label} is a DataLoader, but a run draws its own batches so that it can repeat them. "
            f"Pass loader.dataset{f', and batch_size={data.batch_size}' * (label == 'data')}."
        )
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
    """Shuffles a dataset anew for each pass, and takes its values as they are."""

    def __init__(self, dataset: Any, batch_size: Any, workers: int | None = None) -> None:
        checks.installed("torch", "A Dataset", "loky")
        self._dataset, self._name = dataset, type(dataset).__name__
        if not hasattr(dataset, "__len__") or not len(dataset):
            raise ValueError(f"{self._name} needs a __len__ that is at least 1.")
        super().__init__(len(dataset), batch_size, "batch_size")
        self.workers = workers or min(get_threads(), MOST_WORKERS)
        indices = spread(self._length, SURVEYED_SAMPLES)
        first, again = (self._read(indices, FIXED_SEED, 0) for _ in range(2))
        self.has_targets = len(first[0]) > 1
        x, y = first[0][0], first[0][-1]
        self._has_gaps = self.has_targets and y.dtype.kind == "f"
        has_channels = y.ndim > 0 and not (
            y.shape == x.shape[1:] and (y.ndim > 1 or y.dtype.kind != "f")
        )
        self.tensor_forms = _form(x, x.ndim > 0), _form(y, has_channels)
        self._given = [part.shape for part in first[0]]
        self.x_shape, self.y_shape = (
            _channels_last(*side).shape for side in zip((x, y), self.tensor_forms, strict=True)
        )
        if x.ndim == 3 and looks_channels_first(self.x_shape):
            checks.warn(
                f"{self._name} gives samples of shape {x.shape}, which is read as {x.shape[0]} "
                "channels. If they come last, move them to the front: x.permute(2, 0, 1)."
            )
        sides = self._stacked(indices, first)
        self._means: list[float] | None = [
            float(np.nan_to_num(side).mean(dtype=float)) for side in sides
        ]
        """Of the surveyed samples, by which the dataset is recognised again."""
        if not are_equal(sides, self._stacked(indices, again)):
            self._means = None
            checks.warn(
                f"{self._name} gives other values each time, though every random generator was "
                "seeded, so this run cannot be replayed exactly. Make generators in __init__, and "
                "keep no count of calls."
            )
        self.preprocessing = Preprocessing(*_fit_units(sides[0], sides[1], self.has_targets))
        self.dry_run = DryRun(self.x_shape, self.y_shape)

    @cached_property
    def _reader(self) -> Any:
        from nbkit.batches.datasets.reader import DatasetReader

        return DatasetReader(self._dataset)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def _read(
        self, indices: Any, seed: int, position: int, first: int = 0
    ) -> list[list[np.ndarray]]:
        seeds = random.bits(seed, random.Purpose.DATASET, position, len(indices), first).tolist()
        with stage("the Dataset"):
            return self._reader.read(list(zip(map(int, indices), seeds, strict=True)), self.workers)

    def _stacked(self, indices: Any, samples: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
        """Return the inputs and the targets with their channels last, or name a sample at fault."""
        for index, sample in zip(indices, samples, strict=True):
            if (shapes := [part.shape for part in sample]) != self._given:
                raise ValueError(
                    f"{self._name}[{index}] has the shapes {shapes}, but the first sample has "
                    f"{self._given}. Crop or resize all samples to one size."
                )
            for side, part in enumerate(sample):  # A NaN in a target is a pixel to ignore.
                if np.isinf(part).any() if side else not np.isfinite(part).all():
                    raise ValueError(f"{self._name}[{index}] has NaN or infinite values.")
                if part.dtype.kind in "iu" and max(int(part.max()), -int(part.min())) > 2**24:
                    raise ValueError(
                        f"{self._name}[{index}] has whole numbers above {2**24:,}, which batches "
                        "of float32 cannot hold exactly."
                    )
        return [
            np.array([_channels_last(sample[side], form) for sample in samples], np.float32)
            for side, form in zip((0, -1), self.tensor_forms or (), strict=True)
        ]

    def _rows(
        self, indices: Any, seed: int = FIXED_SEED, position: int = 0, first: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        x, y = self._stacked(indices, self._read(indices, seed, position, first))
        return self.preprocessing.apply(x, y, seed, position, first)

    def _fill_rows(self, n: int, seed: int, first: int, x: np.ndarray, y: np.ndarray) -> None:
        indices = self._shuffler.rows(seed, self.stream_position(n) + first, len(x))
        x[...], y[...] = self._rows(indices, seed, n, first)

    def _changed(self, settings: Mapping[str, Any], excluded: Collection[int], offset: int) -> Self:
        twin = super()._changed(settings, excluded, offset)
        vars(twin)["_reader"] = self._reader
        return twin

    def constructor_arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size}

    def _description(self) -> dict[str, Any]:
        shapes = {"x_shape": self.x_shape, "y_shape": self.y_shape}
        samples = {"means": self._means, "held": contents_of(self._dataset)}
        return {"type": "Dataset", "length": self._length, **shapes, **samples}

    def applied_to(self, held_out: Any, label: str) -> Batches:
        if isinstance(held_out, Arrays | DatasetBatches):
            return held_out
        raise TypeError(
            f"{label} must be a Dataset, as the training data is, not {type(held_out).__name__}."
        )

    def in_units(self, inputs: Units, targets: Units) -> Self:
        twin = copy.copy(self)
        twin.preprocessing = Preprocessing(inputs, targets)
        return twin

    def whole_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, self._length, self.batch_size):
            indices = range(self._length)[start : start + self.batch_size]
            yield from zip(*self._rows(indices, first=start), strict=True)

    def read_stats(self) -> ReadStats:
        return ReadStats(self.workers if self._reader.is_parallel else 1)


def _form(values: np.ndarray, has_channels: bool) -> Form:
    return Form("float32" if values.dtype.kind == "f" else values.dtype.name, has_channels)


def _channels_last(values: np.ndarray, form: Form) -> np.ndarray:
    return np.moveaxis(values, 0, -1) if form.has_channels else values[..., None]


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
