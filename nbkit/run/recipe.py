"""All that a run's result depends on, apart from its edits."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.data import Batches
from nbkit.nn import Layer, Loss, Sigmoid
from nbkit.nn.encoding import Encoding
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

    def in_units(self, encoding: Encoding) -> Recipe:
        """Return the recipe with a stored run's units, so that it makes that run's batches."""
        model, units = copy.deepcopy(self.model), (encoding.inputs, encoding.targets)
        model._encoding = encoding
        validation = self.validation and self.validation._in_units(*units)
        return replace(self, model=model, data=self.data._in_units(*units), validation=validation)

    def measured(self, every: Any, metrics: Any) -> Recipe:
        """With the user's settings for validation, which affect no weight."""
        metrics = {} if metrics is None else metrics
        if not isinstance(metrics, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in metrics.items()
        ):
            raise TypeError(
                f"metrics must map names to functions of (output, target), not {metrics!r}."
            )
        if taken := {"loss", "psnr", "ssim", "accuracy", "baseline_psnr"} & set(metrics):
            raise ValueError(f"metrics cannot use the name {taken.pop()!r}, which is built in.")
        if metrics and self.validation is None:
            raise ValueError("metrics are measured on held-out data: give the run validation=.")
        every = checks.integer("validate_every", every, at_least=1)
        return replace(self, validate_every=every, metrics=dict(metrics))

    def validation_keys(self) -> list[str]:
        if self.validation is None:
            return []
        usual = (
            ["accuracy"] if self.loss._head() else ["psnr"] * (len(self.validation.y_shape) == 3)
        )
        return [f"validation/{name}" for name in ("loss", *usual, *self.metrics)]

    def target_check(self) -> Callable[[np.ndarray], None]:
        outputs = self.model.output_shape(self.data.x_shape)[-1]
        return functools.partial(self.loss._check_targets, outputs=outputs)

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
        data = copy.copy(data)  # Its settings are now the run's own. The pixels are shared.
        model, loss = copy.deepcopy(model), copy.deepcopy(to_loss(loss))
        if not model.built:
            _build(model, data, seed)
        if not model.parameters():
            raise ValueError("model has no parameters to train. Add a Conv or Dense layer.")
        loss._check_shapes(model.output_shape(data.x_shape), data.y_shape)
        model._encoding = Encoding.of(data, loss._head())
        if loss._head() and isinstance(list(model._walk())[-1].layer, Sigmoid):
            raise ValueError("A cross-entropy takes logits: remove the Sigmoid at the model's end.")
        if validation is not None:
            validation = copy.copy(data._applied_to(validation, "validation"))
            try:
                loss._check_shapes(model.output_shape(validation.x_shape), validation.y_shape)
            except ValueError as error:
                raise ValueError(f"validation does not fit the model. {error}") from None
        multi = as_multi(optimizer)
        groups = {name: copy.deepcopy(multi.mapping[name]) for name in multi._assign(model)}
        return cls(model, data, MultiOptimizer(groups), loss, validation, seed)


def _build(model: Layer, data: Batches, seed: int) -> None:
    """Parts that have weights already, such as a trained encoder, keep them."""
    built = [place.layer for place in model._walk() if place.layer.params]
    kept = [(layer, layer.params, layer._statistics) for layer in built]
    model.output_shape(data.x_shape)
    model.build(data.x_shape, seed)
    for layer, params, statistics in kept:
        layer.params, layer._statistics = params, statistics
