"""What other packages may use of the internal members of layers and losses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from nbkit.backend import Shape
from nbkit.nn import building
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer import Layer, Place
from nbkit.nn.losses import Loss
from nbkit.nn.parameter import Parameter


def walk(model: Layer) -> Iterator[Place]:
    """Yield the model and every layer inside it."""
    return model._walk()


def built_shape(model: Layer) -> Shape:
    """Return the sample shape that the model was built for, or raise if it has no weights yet."""
    return model._check_built()


def attribute_parameters(layer: Layer) -> dict[str, Parameter]:
    """Return the parameters that are a module's attributes, by name."""
    return layer._attribute_parameters()


def state_views(model: Layer) -> dict[str, np.ndarray]:
    """Return `state_dict` without copying the weights. Do not write to the arrays."""
    parameters = model.parameters().items()
    return {key: np.asarray(p.value.transpose(p.axes), p.dtype) for key, p in parameters}


def get_encoding(model: Layer) -> Encoding:
    return model._encoding


def set_encoding(model: Layer, encoding: Encoding) -> None:
    model._encoding = encoding


def build_missing(model: Layer, shape: Shape, seed: int) -> None:
    """Build a model, keeping the weights of parts that have some, such as a trained encoder."""
    built = [place.layer for place in model._walk() if place.layer.params]
    kept = [(layer, layer.params, layer._statistics) for layer in built]
    if kept:
        model.output_shape(shape)
    model.build(shape, seed)
    for layer, params, statistics in kept:
        layer.params, layer._statistics = params | layer._attribute_parameters(), statistics


def head_of(loss: Loss, outputs: int) -> str | None:
    """Return what turns so many output channels into probabilities, if a loss takes logits."""
    return loss._head(outputs)


def check_targets(loss: Loss, outputs: int, targets: np.ndarray) -> None:
    """Raise for target values that make no sense to the loss, given that many output channels."""
    loss._check_targets(targets, outputs)


def build_from(model: Layer, shape: Shape, state: Mapping[str, np.ndarray]) -> None:
    """Build a model with stored weights, without first drawing random ones."""
    if type(model).build is Layer.build:
        building.build(model, tuple(shape), None)
    else:
        model.build(shape)
    model.load_state_dict(state)
