"""Takes the numbers of a probe: digests of what a batch, a step and a prediction come to.

They are always computed in float32 on the CPU, so a run's own device and precision do not matter.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.backend import get_device
from nbkit.base import checks, code, openmp, random
from nbkit.base.arguments import types_in
from nbkit.batches import Batches
from nbkit.inference.predictor import new_predictor
from nbkit.nn import Layer
from nbkit.optim import SGD, MultiOptimizer
from nbkit.run.engine.choice import new_engine
from nbkit.run.recipe import Recipe

Weights = Mapping[str, np.ndarray]
Batch = tuple[np.ndarray, ...]
Digests = dict[str, list[float]]
"""By "<kind>/<name>": the norm of a result, and its products with three fixed random vectors."""

MOST_VALUES = 2**16
"""Of a result, so many evenly spaced values count. The batch has about as many."""
MOST_SAMPLES = 8
ROUNDING = 1e-5
"""The relative change of the weights in a variant, which shows what rounding can do to a result."""


@functools.cache
def _vectors() -> np.ndarray:
    """Return four rows of fixed numbers in -1..1."""
    return 2 * random.uniform(0, random.Purpose.PROBE, 0, 4 * MOST_VALUES).reshape(4, -1) - 1


def _digest(result: Any) -> list[float]:
    flat = np.ravel(result)
    values = flat[:: math.ceil(flat.size / MOST_VALUES) | 1].astype(float)
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    products = (_vectors()[:3, : values.size] * values).sum(axis=1)
    return [float(f"{number:.7g}") for number in (math.sqrt((values**2).sum()), *products)]


@contextmanager
def _if_possible() -> Iterator[None]:
    """Leave out a result that the user's code cannot give. Training will say what is wrong."""
    with checks.collected_warnings(), suppress(Exception), np.errstate(all="ignore"):
        yield


def few_samples(recipe: Recipe) -> int:
    """Return the size of a batch that is quick to probe."""
    count = min(max(MOST_VALUES // math.prod(recipe.data.x_shape), 2), MOST_SAMPLES)
    return min(count, recipe.data.batch_size)


def _in_batches_of(size: int, recipe: Recipe) -> Batches:
    return recipe.data.with_overrides({"batch_size": size}, (), 0)


def first_batch(recipe: Recipe, size: int) -> Batch:
    with _if_possible():
        return _in_batches_of(size, recipe).batch_arrays(0, recipe.seed)
    return ()


def varied(model: Layer, is_start: bool, variant: int) -> Layer:
    """Return a copy of a model, whose weights differ by about `ROUNDING` unless `variant` is 0."""
    model = copy.deepcopy(model)
    model.stop_compiling()
    for place in model.walk_layers():
        for parameter in place.layer.params.values():
            weights = parameter.value.transpose(parameter.axes)
            if is_start and not weights.any():  # Zeros would hide the branch that they close.
                weights[...] = 0.02 * np.resize(_vectors()[3], weights.shape)
            if variant:
                weights *= 1 + ROUNDING * np.resize(_vectors()[variant], weights.shape)
    return model


def of_model(recipe: Recipe, weights: Weights | None, batch: Batch, variant: int = 0) -> Digests:
    """Digest a batch, a step and a prediction, at these weights or else at the starting ones."""
    model = recipe.model if weights is None else recipe.model_with(weights)
    model, digests = varied(model, weights is None, variant), Digests()
    with _if_possible():
        fields = zip(recipe.data.layout.fields, batch, strict=True)
        digests |= {f"batch/{field.name}": _digest(array) for field, array in fields}
        digests |= _of_step(recipe, model, batch)
    if recipe.data.tensor_forms is not None or not recipe.has_graph:
        digests["generator/"] = _of_generator()
    return digests | of_prediction(model)


def _of_step(recipe: Recipe, model: Layer, batch: Batch) -> Digests:
    plain = MultiOptimizer({group: SGD(1e-3) for group in recipe.optimizer.mapping})
    data, device = _in_batches_of(len(batch[0]), recipe), get_device("cpu")
    small = replace(
        recipe, model=model, data=data, optimizer=plain, ema=None, precision="fp32", accumulate=1
    )
    with device.active():
        engine = new_engine(small, device)
        engine.batches[0].load(batch)
        engine.step(0)
        (result,), gradients = engine.results(wait=True), engine.get_gradients()
    terms = dict(zip(recipe.task.terms, result.terms, strict=True))
    digests = {f"loss/{name}": _digest(value) for name, value in {"": result.loss, **terms}.items()}
    return digests | {f"gradient/{key}": _digest(values) for key, values in gradients.items()}


def of_prediction(model: Layer) -> Digests:
    digests = Digests()
    with _if_possible(), (device := get_device("cpu")).active():
        x = np.resize(abs(_vectors()[3]).astype(np.float32), (2, *model.built_input_shape()))
        output = new_predictor(model, device).forward(x)
        # The order of a PyTorch module's axes is settled by the targets, which may not be at hand.
        values = output if model.has_native_graph else np.sort(output, axis=None)
        digests["prediction/"] = _digest(values)
    openmp.release_threads()
    return digests


def _of_generator() -> list[float]:
    """Digest PyTorch's random numbers, which depend on its version and on the processor."""
    import torch

    generator = torch.Generator().manual_seed(0)
    draws = torch.empty(3, 64, dtype=torch.float32, device="cpu")
    draws[0].bernoulli_(0.5, generator=generator)
    draws[1].normal_(generator=generator)
    draws[2].uniform_(generator=generator)
    return _digest(draws.numpy())


def of_optimizers(recipe: Recipe) -> Digests:
    digests = Digests()
    for group, optimizer in recipe.optimizer.mapping.items():
        if not all(map(code.is_ours, types_in(optimizer))):
            rates, optimizer = np.zeros(64), copy.deepcopy(optimizer)
            for index, epoch in enumerate([0.0, *np.geomspace(0.01, 1000, 63).tolist()]):
                with _if_possible():
                    rates[index] = optimizer.rate(epoch)
            digests[f"schedule/{group}"] = _digest(rates)
        if not code.is_ours(optimizer.class_in_use):
            start, *gradients = _vectors()[:, :64].reshape(4, 8, 8).astype(np.float32)
            with _if_possible():
                digests[f"update/{group}"] = _digest(optimizer.trial_updates(start, gradients, 0.1))
    return digests
