"""All that a run's result depends on, apart from its edits."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

from nbkit.base import checks
from nbkit.data import Batches
from nbkit.nn import Layer, Loss
from nbkit.nn.losses import to_loss
from nbkit.optim import MultiOptimizer
from nbkit.optim.multi import as_multi


@dataclass(frozen=True)
class Recipe:
    """Nothing changes these objects: `model` has the weights of step 0."""

    model: Layer
    data: Batches
    optimizer: MultiOptimizer
    loss: Loss
    validation: Batches | None
    seed: int

    @classmethod
    def checked(
        cls, model: Any, data: Any, optimizer: Any, loss: Any, validation: Any, seed: Any
    ) -> Recipe:
        """Copies what a user gave, and raises now for whatever would fail later."""
        if not isinstance(model, Layer):
            raise TypeError(
                f"model must be an nbkit layer, such as nk.Sequential(...), but got {model!r}."
            )
        if not isinstance(data, Batches):
            raise TypeError(
                "data must be nk.Crops(images, size, batch_size) or nk.Arrays(x, batch_size=...), "
                f"but got {type(data).__name__}."
            )
        seed = checks.seed("seed", seed)
        model, loss = copy.deepcopy(model), copy.deepcopy(to_loss(loss))
        if not model.built:
            _build(model, data, seed)
        if not model.parameters():
            raise ValueError("model has no parameters to train. Add a Conv or Dense layer.")
        loss.check_shapes(model.output_shape(data.x_shape), data.y_shape)
        if validation is not None:
            validation = data.applied_to(validation, "validation")
            try:
                loss.check_shapes(model.output_shape(validation.x_shape), validation.y_shape)
            except ValueError as error:
                raise ValueError(f"validation does not fit the model. {error}") from None
        multi = as_multi(optimizer)
        groups = {name: copy.deepcopy(multi.mapping[name]) for name in multi.assign(model)}
        return cls(model, data, MultiOptimizer(groups), loss, validation, seed)


def _build(model: Layer, data: Batches, seed: int) -> None:
    """Parts that have weights already, such as a trained encoder, keep them."""
    kept = [(place.layer, place.layer.params) for place in model.walk() if place.layer.params]
    model.output_shape(data.x_shape)
    model.build(data.x_shape, seed)
    for layer, params in kept:
        layer.params = params
