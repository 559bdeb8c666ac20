"""What other packages may use of the internal members of layers and losses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nbkit.backend import Buffer, Shape, ops
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer import Layer, Place
from nbkit.nn.losses import Loss
from nbkit.nn.receptive_field import ReceptiveField
from nbkit.nn.recording import Recording


def walk(model: Layer) -> Iterator[Place]:
    """Yield the model and every layer inside it."""
    return model._walk()


def built_shape(model: Layer) -> Shape:
    """Return the sample shape that the model was built for, or raise if it has no weights yet."""
    return model._check_built()


def receptive_field(model: Layer) -> ReceptiveField | None:
    """Return how the model maps pixels to pixels, or None if it takes only one size."""
    return model._receptive_field()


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
    model.output_shape(shape)
    model.build(shape, seed)
    for layer, params, statistics in kept:
        layer.params, layer._statistics = params, statistics


def describe_loss(loss: Loss, output: Shape, target: Shape) -> tuple[str | None, list[str]]:
    """Return a loss's head and the names of its terms, or raise if the shapes do not suit it."""
    loss._check_shapes(output, target)
    return loss._head(), loss._term_names()


def check_targets(loss: Loss, outputs: int, targets: np.ndarray) -> None:
    """Raise for target values that make no sense to the loss, given that many output channels."""
    loss._check_targets(targets, outputs)


def record_gradients(
    recording: Recording, model: Layer, loss: Loss, x: Buffer, y: Buffer, values: Sequence[Buffer]
) -> None:
    """Add a forward and a backward pass to a plan. The loss and its terms go to `values`."""
    output, backward = model._record(recording, x)
    gradient = loss._record(recording.plan, output, y, values)
    if recording.part is not None:
        for mean in gradient, *values:  # From over these rows, to their part in the batch's mean.
            recording.plan.add(ops.Mix(mean, mean, mean, recording.part.share, 0.0))
    backward(gradient, False)


def build_from(model: Layer, shape: Shape, state: Mapping[str, np.ndarray]) -> None:
    """Build a model with stored weights, without first drawing random ones."""
    if type(model).build is Layer.build:
        model._build(tuple(shape), None)
    else:
        model.build(shape)
    model.load_state_dict(state)
