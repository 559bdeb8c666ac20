"""All that a run's result depends on, apart from its edits."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbkit.backend import BFLOAT16, FLOAT32, Device, DType, Shape
from nbkit.base import checks, threads
from nbkit.batches import Batches
from nbkit.batches.as_batches import as_held_out
from nbkit.batches.held_out import HeldOut, shared_samples
from nbkit.batches.label_set import LabelSet
from nbkit.images.objects.watershed import Thresholds
from nbkit.interop.torch.user_model import is_torch_module, model_to_train
from nbkit.nn import Layer, Loss, attributes
from nbkit.nn.diagnosis import check_phases, warn_of_mistakes
from nbkit.nn.encoding import Encoding
from nbkit.nn.losses import to_loss
from nbkit.nn.losses.training_step import DEFAULT_LOSS, TrainingStep
from nbkit.nn.objective import OutputSpec, output_spec
from nbkit.optim import MultiOptimizer, Optimizer
from nbkit.optim.multi import as_multi, parameters_by_group
from nbkit.run import user_metrics
from nbkit.run.monitor import Monitor
from nbkit.run.task import Task

PRECISIONS = "fp32", "bf16"
MOST_ACCUMULATED = 1024
VALIDATE_EVERY = 100
"""The default number of steps between validations. For a large set it is a multiple of this."""


def validation_interval(
    held_out: Batches, batch_size: int, samples: int | None = None, share: float = 0.1
) -> int:
    """Return the fewest steps between validations that keep those to a `share` of the work.

    A validated batch counts as a whole step: it needs no gradients, but is scored on the host.
    """
    batches = HeldOut(held_out, batch_size, samples).batch_count
    return math.ceil(round(batches * (1 / share - 1), 6))


@dataclass(frozen=True)
class Recipe:
    """A run's own copies of its arguments, which never change. `model` has step 0's weights."""

    model: Layer
    data: Batches
    optimizer: MultiOptimizer
    loss: Loss
    """Or the `TrainingStep` that takes its place."""
    task: Task
    validation: Batches | None
    seed: int
    validate_every: int = VALIDATE_EVERY
    metrics: Mapping[str, Any] = field(default_factory=dict)
    metric_names: tuple[str, ...] = ()
    """Of the scores that the `metrics` give, of which one may give several."""
    monitor: Monitor = field(default_factory=Monitor)
    ema: float | None = None
    """The decay of the weights' moving average, if the run keeps one."""
    precision: str = "fp32"
    """Or "bf16", for training steps in bfloat16 on the devices that have it."""
    validation_samples: int | None = None
    """The size of the random subset of the held-out samples that is scored, if not all are."""
    accumulate: int = 1
    """The number of batches whose mean gradient makes one update."""
    gradient_clip_norm: float | None = None
    """The largest norm of all the gradients that one update uses, if there is a limit."""
    is_held_out: bool = False
    """Whether there is validation data, and none of it is trained on."""
    unscored: tuple[int, ...] = ()
    """In a copy for scoring, the positions of the held-out images that have been excluded."""

    def dtype_on(self, device: Device) -> DType:
        """Return the type of a training step's activations on a device."""
        return BFLOAT16 if self.precision == "bf16" and device.has_bfloat16 else FLOAT32

    def arithmetic_on(self, device: Device) -> str:
        """Describe the rounding of a training step. Where it is the same, so are the results."""
        is_half = self.dtype_on(device) == BFLOAT16
        return device.arithmetic + f", in {device.bfloat16_arithmetic}" * is_half

    @property
    def has_graph(self) -> bool:
        """Whether nbkit computes the model itself. If not, it is a PyTorch module."""
        return self.model.has_native_graph

    @property
    def has_training_step(self) -> bool:
        return isinstance(self.loss, TrainingStep)

    @property
    def predicts(self) -> bool:
        """Whether the model gives a prediction for one array of inputs, as `predict` needs."""
        return self.task.has_output and self.data.layout.is_plain

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.data.steps_per_epoch / self.accumulate)

    @property
    def is_classifier(self) -> bool:
        """Whether the model gives one class to each sample."""
        return self.task.has_output and self.task.is_classifier

    def model_with(
        self, weights: Mapping[str, np.ndarray], scores: Mapping[str, float] | None = None
    ) -> Layer:
        """Return a copy of the model with some weights, and any thresholds among their `scores`."""
        model = copy.deepcopy(self.model)
        model.load_state_dict(weights)
        if thresholds := Thresholds.of_scores(scores or {}):
            model.image_encoding = replace(model.image_encoding, thresholds=thresholds)
        return model

    def in_units(self, encoding: Encoding) -> Recipe:
        """Return the recipe with a stored run's units, so that it makes that run's batches."""
        model, units = copy.copy(self.model), (encoding.inputs, encoding.targets)
        model.image_encoding = encoding
        validation = self.validation and self.validation.in_units(*units)
        return replace(self, model=model, data=self.data.in_units(*units), validation=validation)

    def with_options(
        self, validate_every: Any, validation_samples: Any, metrics: Any, ema: Any, precision: Any
    ) -> Recipe:
        """Return the recipe with the rest of a user's arguments, or raise if one is wrong."""
        if validation_samples is not None:
            if self.validation is None:
                raise ValueError(
                    "validation_samples is of held-out data: give the run validation=."
                )
            validation_samples = checks.integer(
                "validation_samples", validation_samples, at_least=1
            )
        if validate_every is None:
            held_out, size = self.validation, self.data.batch_size
            fewest = validation_interval(held_out, size, validation_samples) if held_out else 1
            validate_every = math.ceil(fewest / VALIDATE_EVERY) * VALIDATE_EVERY
        return replace(
            self,
            validate_every=checks.integer("validate_every", validate_every, at_least=1),
            validation_samples=validation_samples,
            ema=None if ema is None else checks.number("ema", ema, above=0, below=1),
            precision=checks.choice("precision", precision, PRECISIONS),
        )._with_metrics(metrics)

    def with_accumulate(self, count: Any) -> Recipe:
        count = checks.integer("accumulate", count, at_least=1, at_most=MOST_ACCUMULATED)
        return replace(self, accumulate=count)

    def _with_metrics(self, metrics: Any) -> Recipe:
        if metrics and not self.task.has_output:
            raise ValueError(
                "metrics compare model(x) with y, but this run's batches are not (x, y), or its "
                "model does not take their x. Have the training step return the score beside the "
                "loss, as in {'loss': loss, 'accuracy': accuracy}, which validation also logs."
            )
        metrics, held_out = user_metrics.checked(metrics, self.task), self.validation
        if not metrics:
            return self
        if held_out is None:
            raise ValueError("metrics are measured on held-out data: give the run validation=.")
        names = user_metrics.tried_names(
            metrics, self.task, not self.has_graph, lambda: next(iter(HeldOut(held_out, 8, 8))).y
        )
        return replace(self, metrics=metrics, metric_names=names)

    def with_monitor(self, monitor: Any) -> Recipe:
        return replace(self, monitor=Monitor.checked(monitor, self.validation_keys(), self.metrics))

    def with_updates(self, gradient_clip_norm: Any) -> Recipe:
        """Return the recipe with a limit on the gradients, or raise if it cannot update a group."""
        for group, optimizer in self.optimizer.mapping.items():
            self.check_optimizer(group, optimizer)
        if gradient_clip_norm is None:
            return self
        limit = checks.number("gradient_clip_norm", gradient_clip_norm, above=0)
        return replace(self, gradient_clip_norm=limit)

    def check_optimizer(
        self, group: str, optimizer: Optimizer, earlier: Optimizer | None = None
    ) -> None:
        """Raise if an optimizer cannot train a group, or go on from the state of an `earlier`."""
        optimizer.check_model(self.model, self._trained_shapes[group], earlier)
        if self.ema is not None and optimizer.averages_weights:
            raise ValueError(
                f"{optimizer!r} has averaged weights of its own for evaluation, so the run cannot "
                "also have ema=. Leave one of them out."
            )

    @threads.cached_property
    def _trained_shapes(self) -> dict[str, dict[str, Shape]]:
        """The shapes of each group's parameters, by their keys."""
        keys = {parameter: key for key, parameter in reversed(self.model.parameters().items())}
        groups = parameters_by_group(self.optimizer, self.model)
        return {name: {keys[p]: p.shape for p in members} for name, members in groups.items()}

    def metric_totals(self) -> user_metrics.MetricTotals:
        """Return what measures the `metrics` on one set."""
        return user_metrics.MetricTotals(self.metrics, self.task, not self.has_graph)

    def validation_keys(self) -> list[str]:
        """Return the keys that every validation adds to the history."""
        terms = [f"loss/{name}" for name in self.task.terms if self.has_training_step]
        names = dict.fromkeys(["loss", *terms, *self.task.validation_metrics, *self.metric_names])
        return [f"validation/{name}" for name in names if self.validation is not None]

    @threads.cached_property
    def validates_on_windows(self) -> bool:
        """Whether a validation leaves out parts of large images."""
        sizes = self.data.batch_size, self.validation_samples
        return self.validation is not None and HeldOut(self.validation, *sizes).leaves_out_windows

    @threads.cached_property
    def label_set(self) -> LabelSet | None:
        """The images that can be painted on, or None if the run has no classes for pixels."""
        return LabelSet.of(self.data, self.validation)

    @threads.cached_property
    def assignments(self) -> list[attributes.Assignment]:
        """What the model's modules hold that their constructors would not give them again."""
        return attributes.remade(self.model)[1]

    @threads.cached_property
    def trained_bytes(self) -> int:
        """The size of the weights that the optimizers update."""
        groups = parameters_by_group(self.optimizer, self.model).values()
        return sum(parameter.value.nbytes for group in groups for parameter in group)

    def check_targets(self, targets: np.ndarray) -> None:
        self.loss.check_target_values(targets, self.task.channels)

    @classmethod
    def checked(
        cls, model: Any, data: Batches, optimizer: Any, loss: Any, validation: Any, seed: Any
    ) -> Recipe:
        """Return a recipe with copies of a user's arguments. Raise for what would fail later."""
        seed, is_chosen = checks.seed("seed", seed), loss is not None
        loss = copy.deepcopy(to_loss(loss if is_chosen else DEFAULT_LOSS))
        has_loss = not isinstance(loss, TrainingStep)
        if has_loss and not data.layout.has_target:
            raise ValueError(
                f"loss= compares model(x) with y, so it needs batches of (x, y) with one array as "
                f"y, but these are {data.layout}. Pass training_step=, a function of "
                "(model, batch), or give the targets apart, as in nk.Arrays(x, y)."
            )
        is_torch = is_torch_module(model) or not getattr(model, "has_native_graph", True)
        data = data.stored_for(is_torch, has_loss)  # Its settings are now the run's own.
        model = model_to_train(model, loss, data, seed)
        if not model.all_trained_params():
            raise ValueError("model has no parameters to train. Add a Conv or Dense layer.")
        outline = (
            output_spec(model, loss, data, True) if is_chosen else _by_default(model, loss, data)
        )
        task = Task.of(outline, data, loss.ignored_class_numbers())
        # Exports and converted modules would take the softmax over a module's second axis.
        model.image_encoding = Encoding.of(data, None if outline.has_classes_last else task.head)
        if data.preprocessing.targets.labels and model.input_shape:
            model.input_shape = data.x_shape  # `predict` resizes images to it.
        if validation is not None:
            validation = copy.copy(as_held_out(validation, data, "validation"))
            try:
                scored = output_spec(model, loss, validation, training=False)
            except ValueError as error:
                raise ValueError(f"validation does not fit the model. {error}") from None
            if scored.changes_inputs and task.metric:
                checks.warn(
                    "training_step calls the model on something else than the batch's x, also in "
                    f"validation, so the run has no {task.metric} and no predictions. If the step "
                    "prepares x, as by scaling it, move that into forward or the data. If it "
                    "augments x, do so only if model.training."
                )
                task = Task.of(outline._replace(output=None), data, ())
        multi = as_multi(optimizer)
        members = parameters_by_group(multi, model)
        groups = {name: copy.deepcopy(multi.mapping[name]) for name in members}
        check_phases(loss, outline, members)
        warn_of_mistakes(model, loss, data, outline, members)
        recipe = cls(model, data, MultiOptimizer(groups), loss, task, validation, seed)
        return replace(recipe, is_held_out=validation is not None and _are_apart(data, validation))


def _by_default(model: Layer, loss: Loss, data: Batches) -> OutputSpec:
    """Return `output_spec` for the default loss. For class numbers, say which loss to pass."""
    are_whole = data.has_classes() or data.layout.fields[-1].form.dtype != "float32"
    are_classes = data.y_shape[-1:] == (1,) and are_whole
    try:
        outline = output_spec(model, loss, data, True)
    except ValueError as error:
        try:
            outputs = (
                are_classes and output_spec(model, to_loss("cross_entropy"), data, True).output
            )
        except ValueError:
            outputs = False
        if not outputs:
            raise error from None
        raise ValueError(
            f"The targets are class numbers, and the model has {outputs[-1]} outputs. Pass "
            "loss='cross_entropy', as the default loss, 'mse', is for values."
        ) from None
    if are_classes and data.y_shape == (1,):
        targets = np.concatenate([batch.y for batch in HeldOut(data, data.batch_size, 32)])
        if np.isin(targets, (0, 1)).all():
            checks.warn(
                "The targets are 0 and 1, and the default loss is 'mse'. If they are two classes, "
                "pass loss='bce'. If they are values, pass loss='mse'."
            )
    return outline


def _are_apart(training: Batches, held_out: Batches) -> bool:
    """Return whether no held-out sample is trained on. Warn unless all are, which must be meant."""
    names, count = shared_samples(training, held_out)
    if 0 < len(names) < count:
        more = f" and {len(names) - 3:,} more" * (len(names) > 3)
        checks.warn(
            f"validation has {len(names):,} of its {count:,} samples in common with the training "
            f"data: {', '.join(names[:3])}{more}. Its scores will look too good. Keep the two "
            "apart, as train, held_out = images.split(0.1) does."
        )
    return not names
