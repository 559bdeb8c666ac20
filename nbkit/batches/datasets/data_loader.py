"""Takes from a PyTorch `DataLoader` what decides its batches, and refuses what cannot replay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import checks, code
from nbkit.batches.shuffler import RowOrder


class Loading(NamedTuple):
    """How a dataset's samples become batches. The defaults are for a dataset given by itself."""

    shuffle: bool = True
    order: RowOrder = RowOrder()
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a batch of a list of samples, if that is more than stacking them."""


def taken_apart(loader: Any, label: str, is_held_out: bool) -> tuple[Any, int, Loading]:
    """Return a loader's dataset, its batch size and the rest. `label` names it in errors."""
    from torch.utils import data

    def refused(what: str, fix: str) -> TypeError:
        return TypeError(f"{label} is a DataLoader with {what}. {fix}.")

    batches, dataset = loader.batch_sampler, loader.dataset
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        fix = "Use a plain DataLoader, and change its batches in a collate_fn"
        raise refused(
            f"an __iter__ of its own, in {type(loader).__name__}, that cannot replay", fix
        )
    if batches is None:
        raise refused("batch_size=None", "Let its dataset give samples, and give it a batch_size")
    if type(batches) is not data.BatchSampler:
        what = f"the batch_sampler {type(batches).__name__}, which cannot go back to a batch"
        raise refused(what, "Give it batch_size=, and shuffle= or a WeightedRandomSampler")
    if loader.worker_init_fn is not None:
        raise refused(
            f"the worker_init_fn {code.name_of(loader.worker_init_fn)}, which a run would not call",
            "Leave it out: a run seeds every generator for each sample, and __getitem__ can open "
            "files when it first needs them",
        )
    sampler: Any = batches.sampler
    order, kind = RowOrder(), type(sampler)
    if kind is data.SubsetRandomSampler:
        dataset = data.Subset(dataset, [int(index) for index in sampler.indices])
    elif kind is data.WeightedRandomSampler:
        weights = _weights(sampler, len(dataset), label)
        order = RowOrder(weights, sampler.replacement, sampler.num_samples)
    elif kind not in (data.RandomSampler, data.SequentialSampler):
        raise refused(
            f"the sampler {kind.__name__}, which cannot go back to an earlier batch",
            "Use shuffle=, a WeightedRandomSampler or a Subset. A run shares out its own batches",
        )
    elif len(sampler.data_source) != len(dataset):
        sizes = f"{len(sampler.data_source):,} samples, but a dataset of {len(dataset):,}"
        raise refused(f"a {kind.__name__} of {sizes}", "To train on a part, use a Subset")
    elif kind is data.RandomSampler and (sampler.replacement or len(sampler) != len(dataset)):
        equal = np.ones(len(dataset)) if sampler.replacement else None
        order = RowOrder(equal, sampler.replacement, len(sampler))
    # Batches of one sample need not be of one shape.
    is_stacked = loader.collate_fn is data.default_collate and batches.batch_size > 1
    collate = None if is_stacked else loader.collate_fn
    if is_held_out:
        if order.samples is not None:
            what = f"a {kind.__name__}, but a score counts each held-out sample once"
            raise refused(what, "Leave the sampler out. To score fewer, use validation_samples=")
        if batches.drop_last and len(dataset) % batches.batch_size:
            checks.warn(f"{label} has drop_last=True, but its last samples are scored too.")
        return dataset, batches.batch_size, Loading(collate=collate)
    if batches.drop_last:
        if len(sampler) < batches.batch_size:
            what = f"drop_last=True and only {len(sampler)} samples, so it has no batch"
            raise refused(what, "Use a smaller batch_size")
        order = order._replace(multiple=batches.batch_size)
    if (loader.generator or getattr(sampler, "generator", None)) is not None:
        checks.warn(f"{label}'s generator is not used: the run's seed= decides the batches.")
    return dataset, batches.batch_size, Loading(kind is not data.SequentialSampler, order, collate)


def _weights(sampler: Any, count: int, label: str) -> np.ndarray:
    weights = np.array(sampler.weights.cpu().numpy(), np.float64)
    if len(weights) != count:
        raise ValueError(
            f"{label}'s WeightedRandomSampler has {len(weights):,} weights for {count:,} samples. "
            "Give one for each sample, such as class_weights[labels]."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(
            f"{label}'s WeightedRandomSampler needs finite weights of at least 0, and one above 0."
        )
    return weights
