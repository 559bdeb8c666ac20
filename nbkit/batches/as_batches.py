"""Turns what a user gives a run, as its data or as held-out data, into `Batches`."""

from __future__ import annotations

from typing import Any

from nbkit.batches.batches import Batches
from nbkit.batches.datasets.data_loader import taken_apart
from nbkit.batches.datasets.dataset import DatasetBatches, is_data_loader, is_dataset
from nbkit.batches.layout import BatchLayout


def as_batches(data: Any, batch_size: Any) -> Batches:
    """Return what a user gave a run as its data, or raise."""
    if isinstance(data, Batches):
        if batch_size not in (None, data.batch_size):
            raise TypeError(
                f"batch_size is only for a Dataset. Give it to {type(data).__name__} itself."
            )
        return data
    if not is_dataset(data, "data"):
        raise TypeError(
            "data must be nk.Crops(images, size, batch_size), nk.Arrays(x, batch_size=...) or a "
            f"PyTorch Dataset or DataLoader, but got {type(data).__name__}."
        )
    if is_data_loader(data):
        dataset, size, loading = taken_apart(data, "data", is_held_out=False)
        if batch_size not in (None, size):
            raise TypeError(
                f"batch_size is {batch_size!r}, but the DataLoader's is {size}. Leave it out."
            )
        return DatasetBatches(dataset, size, data.num_workers, loading)
    if batch_size is None:
        raise TypeError("A run on a Dataset needs batch_size=, as in Run(..., batch_size=16).")
    return DatasetBatches(data, batch_size)


def as_held_out(held_out: Any, training: Batches, label: str) -> Batches:
    """Return the training data's task on other data. `label` names the argument in errors."""
    if is_dataset(held_out, label):
        batches = _held_out_dataset(held_out, training, label)
        batches = batches.in_units(*training.preprocessing.units)
    else:
        batches = training.applied_to(held_out, label)
    batches = batches.stored_like(training)
    own, other = training.layout, batches.layout
    if not (own.is_plain and other.is_plain) and _kinds(own) != _kinds(other):
        raise ValueError(
            f"{label} must have the training data's fields, in the same order and of the same "
            f"types. Those are {own.listed()}, but it has {other.listed()}."
        )
    return batches


def _held_out_dataset(held_out: Any, training: Batches, label: str) -> Batches:
    if not is_data_loader(held_out):
        return DatasetBatches(held_out, training.batch_size, workers=1)
    dataset, size, loading = taken_apart(held_out, label, is_held_out=True)
    batches = DatasetBatches(dataset, size, held_out.num_workers or 1, loading)
    batches.held_out_batch_size = size
    return batches


def _kinds(layout: BatchLayout) -> list[tuple[Any, ...]]:
    """Return what must be the same for a step function to take two layouts' batches alike."""
    return [
        (field.name, len(field.shape), field.name == "y" or field.form) for field in layout.fields
    ]
