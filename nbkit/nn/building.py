"""Makes a model's parameters, each layer's when `forward` first calls it."""

from __future__ import annotations

import copy
import itertools
import math
import secrets
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nbkit.backend import Shape
from nbkit.base import code, limits, random
from nbkit.graph.node import ShapeError, placeholder
from nbkit.graph.trace import Trace
from nbkit.nn.layer_base import BuildRecord, LayerBase, makes_weights
from nbkit.nn.parameter import Parameter
from nbkit.nn.tracing import Build, Graph

SAMPLES = 2
"""The size of the batch that is traced where only one sample's shape is known."""

Calls = Callable[[Any, bool, Build], object]
"""Traces a model, in training mode or not, with the function that builds each layer it meets."""


def _checksum(layer: Any) -> int:
    values = (parameter.value for parameter in (layer.params | layer.untrained_params).values())
    return zlib.crc32(repr([zlib.crc32(each.tobytes()) for each in values]).encode())


def _uniform(seed: int, draw: int, size: Shape) -> np.ndarray:
    limits.spend(values=math.prod(size))
    return 2 * random.uniform(seed, random.Purpose.WEIGHTS, draw, math.prod(size)).reshape(size) - 1


def build_around_parts(model: Any, shape: Shape | Calls, seed: int) -> None:
    """Make the parameters, except those of parts that had theirs first, as a trained encoder."""
    layers = list(dict.fromkeys(place.layer for place in model.walk_layers()))
    own_call = model.build_record.call if model.built and model.build_record else None
    kept = {
        layer: vars(layer).copy()
        for layer in layers
        if (layer.build_record.call != own_call if layer.build_record else layer.params)
    }
    values = {p: p.value.copy() for layer in kept for p in layer.attribute_parameters().values()}
    try:
        if any(layer.params for layer in kept):  # Raise if a part does not fit its place.
            for layer in set(layers) - kept.keys():
                layer.unbuild()
            complete(copy.deepcopy(model), shape, None)
        # All are made, so that a layer's weights do not depend on which others were built before.
        build(model, shape, seed)
    except BaseException as error:
        for layer, attributes in kept.items():
            vars(layer).update(attributes)
        is_untouched = all(k.build_record and k.build_record.checksum == _checksum(k) for k in kept)
        if kept and is_untouched and isinstance(error, ShapeError):  # Nothing is lost.
            return build(model, shape, seed)
        raise
    for layer, attributes in kept.items():
        called = {"input_shape": layer.input_shape, "_is_unused": False}
        if layer is model:
            attributes["build_record"] = model.build_record
        vars(layer).update(attributes | called if layer.input_shape is not None else attributes)
        layer.params = layer.params | layer.attribute_parameters()
    for parameter, value in values.items():  # `zero_init` may have changed them.
        parameter.value = value
    _draw_repeats_again([layer for layer in kept if layer.build_record], seed)


def _draw_repeats_again(layers: list[Any], seed: int) -> None:
    """Give other random weights to parts that were built one by one, and so began alike."""
    calls, draws = dict[Any, str](), itertools.count(2**32)
    for layer in layers:
        record = layer.build_record
        for parameter in layer.params.values() if record.draws else ():
            value = parameter.value
            call = calls.setdefault((value.shape, zlib.crc32(value.tobytes())), record.call)
            for draw in record.draws if call != record.call and value.size > 1 else ():
                drawn = _uniform(0, draw, value.shape)
                scale = np.vdot(value, drawn) / np.vdot(drawn, drawn)
                if np.allclose(value, scale * drawn, atol=0):
                    parameter.value = scale * _uniform(seed, next(draws), value.shape)
                    break


def build(model: LayerBase, shape: Shape | Calls, seed: int | None) -> None:
    """Make all parameters anew. With no seed, nbkit's own layers get zeros, to be overwritten."""
    layers = [place.layer for place in model.walk_layers()]
    for layer in layers:
        layer._check_structure()
    layers[0]._check_repeats()
    for layer in layers:
        layer.unbuild()
    try:
        complete(model, shape, seed)
    except BaseException:
        for layer in layers:  # Nothing stays half built.
            layer.unbuild()
        raise


def complete(model: LayerBase, shape: Shape | Calls, seed: int | None) -> None:
    """Make the parameters of the layers that have none yet, for inputs of a shape or by calls."""
    call, draws = secrets.token_hex(8), 0

    def uniform(size: Shape) -> np.ndarray:
        nonlocal draws
        draws += 1
        return _uniform(seed or 0, draws - 1, tuple(np.atleast_1d(size).astype(int).tolist()))

    def zeros(size: Shape) -> np.ndarray:
        limits.spend(values=math.prod(size))
        return np.zeros(size, np.float32)

    def make(trace: Trace, layer: Any, given: Shape) -> None:
        fill, first = zeros if seed is None and code.is_ours(type(layer)) else uniform, draws
        for name, value in layer.make_params(given, fill).items():
            layer.params[name] = value if isinstance(value, Parameter) else Parameter(value)
        layer.build_record = BuildRecord(
            call, range(first, draws if seed == 0 else first), seed is None, 0, not callable(shape)
        )
        layer.untrained_params, layer.input_shape = layer.make_untrained_params(given), given
        for parameter in (layer.params | layer.untrained_params).values():
            trace.parameters.setdefault(parameter, placeholder(parameter.value.shape))

    layers = [place.layer for place in model.walk_layers()]
    for layer in layers:
        layer.params |= layer.attribute_parameters()
    for training in True, False:  # Some layers may be called in only one of the two.
        if all(layer.input_shape is not None for layer in layers):
            break
        if callable(shape):
            shape(model, training, make)
        else:
            Graph(model, (SAMPLES, *shape), training, build=make)
    for layer in layers:
        layer._is_unused = layer.input_shape is None
        layer.build_record = layer.build_record or BuildRecord(call, is_stored=seed is None)
        if layer.build_record.call == call and seed is not None:
            layer.build_record = layer.build_record._replace(checksum=_checksum(layer))


def build_by_calls(model: LayerBase, calls: Calls, shape: Shape, seed: int) -> None:
    """Make the parameters that a model lacks, as a training step or several inputs call for.

    Its `input_shape` becomes that of the one array which it takes, if `shape` or its first call
    shows that, and otherwise `()`.
    """
    if model.built:
        complete(model, calls, seed)
    else:
        build_around_parts(model, calls, seed)
    if not makes_weights(model):
        candidates, model.input_shape, model._is_unused = (shape, model.input_shape), (), False
        for candidate in filter(None, candidates):
            with suppress(Exception):  # It may have no `forward`, or one that takes more.
                Graph(model, (SAMPLES, *candidate))
                model.input_shape = candidate


def layer_shapes(model: LayerBase) -> dict[str, Shape] | None:
    """Return the input shape of each built layer by its path, unless `forward` gives them all."""
    places = list(model.walk_layers())
    if all(record.by_forward for place in places if (record := place.layer.build_record)):
        return None
    return {path: shape for path, layer, _ in places if (shape := layer.input_shape) is not None}


def by_shapes(shapes: Mapping[str, Shape]) -> Calls:
    """Return what builds a model from its `layer_shapes`, and calls none of its code."""

    def calls(model: LayerBase, training: bool, make: Build) -> None:
        for path, layer, _ in model.walk_layers():
            if path in shapes and layer.input_shape is None:
                make(Trace(), layer, tuple(shapes[path]))

    return calls
