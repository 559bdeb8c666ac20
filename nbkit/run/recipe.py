"""All that a run's result depends on, apart from its edits."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbkit.base import checks, threads
from nbkit.data import Batches
from nbkit.data.access import DataView
from nbkit.nn import Layer, Loss, access, attributes
from nbkit.nn.diagnosis import warn_of_mistakes
from nbkit.nn.encoding import Encoding
from nbkit.nn.losses import to_loss
from nbkit.nn.objective import Objective
from nbkit.nn.tracing import Graph
from nbkit.optim import MultiOptimizer
from nbkit.optim.access import parameters_by_group
from nbkit.optim.multi import as_multi
from nbkit.run.task import Task


def objective_of(
    model: Layer, loss: Loss, data: Batches, batch_size: int, training: bool = True
) -> Objective:
    """Trace a model and its loss for batches of some data, or raise if they do not fit."""
    graph = Graph(model, (batch_size, *data.x_shape), training)
    return Objective(graph, loss, (batch_size, *data.y_shape))


@dataclass(frozen=True)
class Recipe:
    """A run's own copies of its arguments, which never change. `model` has step 0's weights."""

    model: Layer
    data: DataView
    optimizer: MultiOptimizer
    loss: Loss
    task: Task
    validation: DataView | None
    seed: int
    validate_every: int = 100
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def model_with(self, weights: Mapping[str, np.ndarray]) -> Layer:
        model = copy.deepcopy(self.model)
        model.load_state_dict(weights)
        return model

    def in_units(self, encoding: Encoding) -> Recipe:
        """Return the recipe with a stored run's units, so that it makes that run's batches."""
        model, units = copy.copy(self.model), (encoding.inputs, encoding.targets)
        access.set_encoding(model, encoding)
        validation = self.validation and self.validation.in_units(*units)
        return replace(self, model=model, data=self.data.in_units(*units), validation=validation)

    def measured(self, every: Any, metrics: Any) -> Recipe:
        """Return the recipe with the settings for validation, which affect no weight."""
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
        """Return the keys that every validation adds to the history."""
        names = filter(None, ("loss", self.task.validation_metric, *self.metrics))
        return [f"validation/{name}" for name in names if self.validation is not None]

    @threads.cached_property
    def _output_channels(self) -> int:
        return math.prod(self.model.output_shape(self.data.x_shape)[-1:])

    @threads.cached_property
    def assignments(self) -> list[attributes.Assignment]:
        """What the model's modules hold that their constructors would not give them again."""
        return attributes.remade(self.model)[1]

    def check_targets(self, targets: np.ndarray) -> None:
        access.check_targets(self.loss, self._output_channels, targets)

    @classmethod
    def checked(
        cls, model: Any, data: Any, optimizer: Any, loss: Any, validation: Any, seed: Any
    ) -> Recipe:
        """Return a recipe with copies of a user's arguments. Raise for what would fail later."""
        if not isinstance(model, Layer):
            raise TypeError(
                f"model must be an nbkit layer, such as nk.Sequential(...) or an nk.Module, but "
                f"got {model!r}."
            )
        if not isinstance(data, Batches):
            raise TypeError(
                "data must be nk.Crops(images, size, batch_size) or nk.Arrays(x, batch_size=...), "
                f"but got {type(data).__name__}."
            )
        seed = checks.seed("seed", seed)
        view = DataView(copy.copy(data))  # Its settings are now the run's own. Pixels are shared.
        model, loss = copy.deepcopy(model), copy.deepcopy(to_loss(loss))
        if not model.built:
            access.build_missing(model, data.x_shape, seed)
        if not model.parameters():
            raise ValueError("model has no parameters to train. Add a Conv or Dense layer.")
        objective = objective_of(model, loss, data, data.batch_size)
        task = Task.of(objective, loss)
        access.set_encoding(model, Encoding.of(view, task.head))
        if validation is not None:
            validation = DataView(copy.copy(view.applied_to(validation, "validation").batches))
            try:
                objective_of(model, loss, validation.batches, data.batch_size, training=False)
            except ValueError as error:
                raise ValueError(f"validation does not fit the model. {error}") from None
        multi = as_multi(optimizer)
        groups = {n: copy.deepcopy(multi.mapping[n]) for n in parameters_by_group(multi, model)}
        warn_of_mistakes(model, loss, objective)
        return cls(model, view, MultiOptimizer(groups), loss, task, validation, seed)
