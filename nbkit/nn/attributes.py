"""What a module holds that its constructor would not give it again.

A checkpoint or a script makes a model by calling its constructor. What was assigned afterwards, or
drawn at random in the constructor, is stored beside that call.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from operator import eq
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import checks, code
from nbkit.base.arguments import from_config, from_stored, only_types, to_stored, types_in
from nbkit.nn import building
from nbkit.nn.layer import Layer
from nbkit.nn.layer_base import LayerBase, makes_weights
from nbkit.nn.module import Module
from nbkit.nn.parameter import Parameter
from nbkit.nn.tracing import Graph


class Assignment(NamedTuple):
    path: str
    name: str
    value: Any


def own_types(model: Layer) -> list[Any]:
    """Return the user's classes and functions that a model's layers and attributes are made of."""
    layers = [place.layer for place in model.walk_layers()]
    held = [value for layer in layers for value in _attributes(layer).values()]
    found = [
        *types_in(model),
        *map(type, layers),
        *model.held_user_types(),
        *(t for t in held if isinstance(t, FunctionType | type)),
    ]
    return [kind for kind in dict.fromkeys(found) if not code.is_ours(kind)]


def _attributes(layer: LayerBase) -> dict[str, Any]:
    return layer._attributes() if isinstance(layer, Module) else {}


def _text(value: Any) -> str | None:
    """Return a value as JSON, or None if it cannot be stored. Parameters count by their shapes."""

    def shape(item: Any) -> Any:
        if isinstance(item, Parameter):
            return {"type": "Parameter", "shape": item.shape}
        raise TypeError

    try:
        return json.dumps(to_stored(value), default=shape)
    except (TypeError, ValueError):
        return None


def remade(model: Layer) -> tuple[Layer, list[Assignment]]:
    """Return a model as its description gives it, unbuilt, and the assignments that it needed."""
    if not any(_attributes(place.layer) for place in model.walk_layers()):
        return _unbuilt(model) if model.has_native_graph else model, []
    types = {code.name_of(kind): kind for kind in own_types(model)}
    with only_types(types):
        twin, needed, unstored = construct(model.config()), [], []
        twins = {place.path: place.layer for place in twin.walk_layers()}
        for path, layer, _ in model.walk_layers():
            for name, value in _attributes(layer).items() if path in twins else ():
                text = _text(value)
                unstored += [f"{path}.{name}".lstrip(".")] * (text is None)
                if text is not None and text != _text(getattr(twins[path], name, NotImplemented)):
                    needed.append(Assignment(path, name, value))
                    setattr(twins[path], name, _restored(json.loads(text)))
                    twins = {place.path: place.layer for place in twin.walk_layers()}
    if (difference := _shared(model) ^ _shared(twin)) or twins.keys() != _paths(model):
        where = min(difference)[1] if difference else min(twins.keys() ^ _paths(model))
        raise TypeError(
            f"{type(model).__name__} cannot be stored, as its constructor's arguments do not "
            f"describe its {where}. Make and share layers and parameters inside __init__."
        )
    if unstored and not _computes_alike(model, twin):
        checks.warn(
            f"Once loaded, this {type(model).__name__} will compute something else, as its "
            f"{', '.join(unstored)} cannot be stored, and is not what its constructor makes. Keep "
            "settings in attributes that are numbers, text, lists, dicts or plain functions."
        )
    return _unbuilt(twin), needed


def _unbuilt(model: Layer) -> Layer:
    """Return a copy that has no weights but the parameters that are attributes."""
    made = (place.layer for place in model.walk_layers() if makes_weights(place.layer))
    model = copy.deepcopy(model, {id(layer.params): {} for layer in made})
    for place in model.walk_layers():
        place.layer.unbuild()
    return model


def construct(config: Mapping[str, Any]) -> Layer:
    """Return a new model. A constructor may take in layers from outside, so those are copied."""
    return copy.deepcopy(from_config(Layer, config, "model"))


def _computes_alike(model: Layer, twin: Layer) -> bool:
    if building.layer_shapes(model) is not None:  # Only the run's probe can call such a model.
        return True
    shape = building.SAMPLES, *model.built_input_shape()
    building.build(twin := copy.deepcopy(twin), shape[1:], None)
    pair = copy.deepcopy(model), twin
    return all(eq(*(Graph(m, shape, mode).signature() for m in pair)) for mode in (True, False))


def _paths(model: Layer) -> set[str]:
    return {place.path for place in model.walk_layers()}


def _shared(model: Layer) -> set[tuple[str, str]]:
    """Return the pairs of keys under which a model holds the same weights."""

    def items() -> Iterator[tuple[str, Any]]:
        for place in model.walk_layers():
            if makes_weights(place.layer):
                yield place.path, place.layer
            yield from ((place.key(k), p) for k, p in place.layer.attribute_parameters().items())

    first: dict[int, str] = {}
    pairs = {
        (first.setdefault(id(item), key), key) for key, item in sorted(items(), key=lambda i: i[0])
    }
    return {(a, b) for a, b in pairs if a != b}


def to_json(assignments: list[Assignment]) -> list[list[Any]]:
    return [[path, name, json.loads(_text(value) or "")] for path, name, value in assignments]


def _restored(stored: Any) -> Any:
    if isinstance(stored, Mapping) and stored.get("type") == "Parameter":
        return Parameter(np.zeros(stored["shape"]))
    if isinstance(stored, Mapping) and stored.get("type") == "tuple":
        return tuple(_restored(stored["items"]))
    if isinstance(stored, Mapping) and "type" not in stored:
        return {key: _restored(item) for key, item in stored.items()}
    return (
        list(map(_restored, stored))
        if isinstance(stored, list)
        else from_stored(Layer, stored, "model")
    )


def assign(model: Layer, stored: list[list[Any]]) -> None:
    """Make the assignments that `to_json` described."""
    for path, name, value in stored:
        layer = next((place.layer for place in model.walk_layers() if place.path == path), None)
        if layer is None or name.startswith("__") or callable(getattr(Module, name, None)):
            raise ValueError(f"The file assigns to {path}.{name}, which the model does not have.")
        setattr(layer, name, _restored(value))
