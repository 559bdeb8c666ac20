"""All that a run's result depends on, apart from its edits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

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
    validate_every: int = 100
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def model_with(self, weights: Mapping[str, np.ndarray]) -> Layer:
        model = copy.deepcopy(self.model)
        model.load_state_dict(weights)
        return model

    def measured(self, every: Any, metrics: Any) -> Recipe:
        """With the user's settings for validation, which affect no weight."""
        metrics = {} if metrics is None else metrics
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in metrics.items()
        ):
            raise TypeError(
                f"metrics must map names to functions of (output, target), not {metrics!r}."
            )
        if taken := {"loss", "psnr", "ssim"} & set(metrics):
            raise ValueError(f"metrics cannot use the name {taken.pop()!r}, which is built in.")
        if metrics and self.validation is None:
            raise ValueError("metrics are measured on held-out data: give the run validation=.")
        every = checks.integer("validate_every", every, at_least=1)
        return replace(self, validate_every=every, metrics=dict(metrics))

    def validation_keys(self) -> list[str]:
        if self.validation is None:
            return []
        names = ["loss", *["psnr"] * (len(self.validation.y_shape) == 3), *self.metrics]
        return [f"validation/{name}" for name in names]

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
