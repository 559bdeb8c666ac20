"""Makes a model's parameters, each layer's when `forward` first calls it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.base import code, random
from nbkit.graph.node import placeholder
from nbkit.graph.trace import Trace
from nbkit.nn.model import Model
from nbkit.nn.parameter import Parameter
from nbkit.nn.tracing import Graph

SAMPLES = 2
"""The size of the batch that is traced where only one sample's shape is known."""


def build(model: Model, shape: Shape, seed: int | None) -> None:
    """Make all parameters anew. With no seed, nbkit's own layers get zeros, to be overwritten."""
    layers = [place.layer for place in model._walk()]
    for layer in layers:
        layer._check_structure()
    layers[0]._check_repeats()
    for layer in layers:
        layer._unbuild()
    try:
        complete(model, shape, seed)
    except BaseException:
        for layer in layers:  # Nothing stays half built.
            layer._unbuild()
        raise


def complete(model: Model, shape: Shape, seed: int | None) -> None:
    """Make the parameters of the layers that have none yet."""
    draws = itertools.count()

    def uniform(size: Shape) -> np.ndarray:
        count = int(np.prod(size))
        numbers = random.uniform(seed or 0, random.Purpose.WEIGHTS, next(draws), count)
        return 2 * numbers.reshape(size) - 1

    def zeros(size: Shape) -> np.ndarray:
        return np.zeros(size, np.float32)

    def make(trace: Trace, layer: Any, given: Shape) -> None:
        fill = zeros if seed is None and code.is_ours(type(layer)) else uniform
        for name, value in layer.make_params(given, fill).items():
            layer.params[name] = value if isinstance(value, Parameter) else Parameter(value)
        layer._statistics, layer.input_shape = layer._make_statistics(given), given
        for parameter in (layer.params | layer._statistics).values():
            trace.parameters.setdefault(parameter, placeholder(parameter.value.shape))

    layers = [place.layer for place in model._walk()]
    for layer in layers:
        layer.params |= layer._attribute_parameters()
    for training in True, False:  # Some layers may be called in only one of the two.
        if any(layer.input_shape is None for layer in layers):
            Graph(model, (SAMPLES, *shape), training, build=make)
    for layer in layers:
        layer._is_unused = layer.input_shape is None
