"""Tries a PyTorch module and its loss on a few samples, to learn their habits and find mistakes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from nbkit.base import checks
from nbkit.batches import Batches
from nbkit.batches.layout import Form
from nbkit.interop.torch import copying, diagnosis, tree
from nbkit.interop.torch.losses import HeadFinder, LossValue
from nbkit.interop.torch.randomness import Seeded, python_states, seeded_python
from nbkit.interop.torch.runner import Runner, prediction_of
from nbkit.interop.torch.step import Fields, TorchStep
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.nn.objective import OutputSpec, fitting_head
from nbkit.nn.parameter import Parameter
from nbkit.nn.tracing import users_line

TRIAL_SAMPLES = 2
"""The size of the batch with which a new run tries its module and its loss."""


def tried(
    model: Any, loss: Loss, data: Batches, training: bool, originals: set[int] | None
) -> OutputSpec:
    """Return what a `TorchModel` and its loss make of some data, or raise if they do not fit.

    For training data, this also settles the model's habits, and how the loss gets targets. In a new
    run, `originals` are the ids of the parameters that the model's were copied from.
    """

    def on(fields: Fields) -> OutputSpec:
        trial = _Trial(model, loss, data, training, originals)
        if isinstance(loss, TrainingStep):
            return trial.of_step(loss, fields)
        return trial.of_loss(fields)

    # A step, or a collate_fn, may take batches of only one size.
    if isinstance(loss, TrainingStep) or data.layout.varies:
        if data.batch_size > TRIAL_SAMPLES:
            with suppress(Exception):
                return on(_first_batch(data, TRIAL_SAMPLES))
        return on(_first_batch(data, data.batch_size))
    if not data.layout.is_plain:
        return on(_first_batch(data, TRIAL_SAMPLES))
    sides = data.preview_examples(TRIAL_SAMPLES, None)[:2]
    return on([torch.tensor(np.resize(side, (TRIAL_SAMPLES, *side.shape[1:]))) for side in sides])


def _first_batch(data: Batches, size: int) -> Fields:
    arrays = data.with_overrides({"batch_size": size}, (), 0).batch_arrays(0, 0)
    return list(map(torch.tensor, arrays))


class _Trial:
    def __init__(
        self, model: Any, loss: Loss, data: Batches, training: bool, originals: set[int] | None
    ) -> None:
        self._model, self._loss, self._data = model, loss, data
        self._training, self._originals = training, originals
        self._runner: Runner = model.runner()
        self._module, self._habits = self._runner.module, self._runner.habits
        if not training:
            self._module.eval()
        self._parameters = dict(self._module.named_parameters())
        self._trained = [each for each in self._parameters.values() if each.requires_grad]
        self._step, self._seeded = TorchStep(loss, data.layout, self._runner), Seeded(0)
        self._draws_in_backward = False

    @contextmanager
    def _watching(self) -> Iterator[None]:
        habits, seeded = self._habits, self._seeded
        with torch.enable_grad(), copying.bypass_compiler(self._module), seeded_python(0), seeded:
            before = python_states()
            yield
            habits.draws_in_python |= python_states() != before
        if self._training:
            forward = "forward" if seeded.draws else "nowhere"
            habits.draws = "backward" if self._draws_in_backward else forward
            pairs = zip(self._module.parameters(), self._model.module.parameters(), strict=False)
            habits.changes_parameters = not all(torch.equal(*pair) for pair in pairs)

    def _prediction(self, output: Any, y: torch.Tensor) -> torch.Tensor:
        """Return the prediction in an output, with its channels last."""
        if self._training:
            data, runner = self._data, self._runner
            form = Form() if data.layout.is_plain else data.layout.fields[-1].form
            form = data.tensor_forms[1] if data.tensor_forms else form
            axes = [axis for axis in (1, -1) if _may_be_classes(y, prediction_of(output), axis)]
            if self._loss.logit_head(2) == "softmax" and y.ndim > 2:  # One of nbkit's losses.
                self._habits.has_classes_last = axes == [-1]
                if axes == [1, -1] and y.ndim == 3:
                    checks.warn(
                        f"The module gives {y.shape[1]} by {y.shape[1]} logits for each sample, "
                        "which the loss takes as classes by positions. If the classes come last, "
                        "pass loss=lambda logits, y: cross_entropy(logits.transpose(1, 2), y)."
                    )
            if (1 in axes or (axes and not form.has_channels)) and data.has_classes():
                form = Form("int64", has_channels=False)
            self._model.target_rank = y.ndim
            self._model.forms = runner.forms = runner.forms[0], form
        return self._runner.channels_last(output, y.ndim)

    def _head(self, finder: HeadFinder, output: Any, y: torch.Tensor) -> str | None:
        """Return the head that a loss was seen to take, and note if it is over the last axis."""
        if finder.axis == -1 and self._training:
            self._habits.has_classes_last = _may_be_classes(y, prediction_of(output), -1)
        return finder.head if finder.axis == self._runner.channel_axis else None

    def of_loss(self, fields: Fields) -> OutputSpec:
        data, function, y = self._data, self._step.of_output, fields[-1].nan_to_num()
        with self._watching():
            try:
                output = self._step.output(fields)
            except (RuntimeError, TypeError) as error:
                given = f"the batch {data.layout}"
                if data.layout.is_plain:
                    x = self._runner.as_given(fields[0], self._runner.forms[0])
                    given = f"a batch of shape {tuple(x.shape)}"
                is_rounded = data.layout.is_plain and not data.tensor_forms and "Long" in str(error)
                fix = ". To keep integers, pass them in a tuple: nk.Arrays((x,), y)." * is_rounded
                raise ValueError(f"{self._model!r} cannot take {given}: {error}{fix}") from error
            self._prediction(output, y)
            with HeadFinder([prediction_of(output)]) as finder:
                total, terms, weights = function(output, y)
            seen, found = self._head(finder, output, y), self._runner.channels_last(output, y.ndim)
            if self._training and not total.requires_grad:
                raise ValueError(
                    "The loss does not depend on any parameter that has requires_grad. Compute it "
                    "with PyTorch's functions, and without .item() or .detach()."
                )
            reached = self._backward(total)
            self._habits.weighs_classes = finder.weighs_classes
            head = self._loss.logit_head(found.shape[-1]) or seen
            if self._training and data.may_ignore:
                self._habits.ignored_values = function.ignored_values(output, y, head)
        shape, names = tuple(found.shape[1:]), tuple(terms)
        return self._with_findings(
            OutputSpec(shape, head, {None: names}, weights, {None: reached}), finder
        )

    def _with_findings(self, spec: OutputSpec, finder: HeadFinder) -> OutputSpec:
        return spec._replace(ignored=finder.ignored, has_classes_last=self._habits.has_classes_last)

    def of_step(self, step: TrainingStep, fields: Fields) -> OutputSpec:
        phases, reached, weights, predictions = {}, {}, dict[str, float](), list[torch.Tensor]()
        finder, calls = HeadFinder(predictions), list[bool]()
        own = [leaf.flatten().nan_to_num() for leaf in self._step.leaves(fields)]

        def note_inputs(module: Any, *arguments: Any) -> None:
            given = (t.flatten().nan_to_num() for t in tree_leaves(arguments) if torch.is_tensor(t))
            calls.append(all(any(torch.equal(t, leaf) for leaf in own) for t in given))

        def note(module: Any, inputs: Any, output: Any) -> None:
            with suppress(TypeError):
                predictions.append(prediction_of(output))

        with (
            self._watching(),
            self._module.register_forward_pre_hook(note_inputs, prepend=True, with_kwargs=True),
            self._module.register_forward_hook(note),
        ):
            for group in step.functions:
                with finder:
                    value = self._phase(step, group, fields)
                phases[group], reached[group] = tuple(value.terms), self._backward(value.total)
                weights |= value.weights
        seen = self._head(finder, predictions[0], fields[-1].nan_to_num()) if finder.head else None
        shape = self._output_shape(fields)
        if self._training:
            self._habits.has_output = shape is not None
        head = None if shape is None else fitting_head(seen, shape, self._data.y_shape)
        changes = bool(calls) and not any(calls)
        spec = OutputSpec(shape, head, phases, weights, reached, changes_inputs=changes)
        return self._with_findings(spec, finder)

    def _phase(self, step: TrainingStep, group: str | None, fields: Fields) -> LossValue:
        self._module.zero_grad()
        for parameter in self._trained:  # An earlier phase may have turned it off.
            parameter.requires_grad_()
        try:
            value = self._step(group, fields, {})
        except Exception as error:
            if not users_line(error):  # It is about what the function returned.
                raise
            shapes = [tuple(leaf.shape) for leaf in self._step.leaves(fields)]
            raise step.failure(group, error, self._data.layout.batch(shapes)) from error
        if any(parameter.grad is not None for parameter in self._module.parameters()):
            raise step.mistake(
                group,
                "calls backward(), which the run does itself, as it does the update. Only return "
                "the loss. For a gradient inside the step, use torch.autograd.grad.",
            )
        return value

    def _output_shape(self, fields: Fields) -> tuple[int, ...] | None:
        """The module of a training step may have no `forward`, or one that takes something else."""

        def shape() -> tuple[int, ...] | None:
            rows, *sides = self._prediction(self._step.output(fields), fields[-1]).shape
            return tuple(sides) if rows == len(fields[-1]) else None

        with suppress(Exception):
            return self._runner.evaluate(shape) if self._data.layout.has_target else None
        return None

    def _backward(self, total: torch.Tensor) -> list[Parameter]:
        """In training, return the model's parameters that get a gradient from a loss."""
        if not (self._training and total.requires_grad):
            return []
        diagnosis.check_same_parameters(self._module, self._parameters)
        if self._originals is not None:
            diagnosis.check_all_are_trained(
                total, self._module, self._originals, self._runner.losses, self._loss
            )
        forward = self._seeded.draws
        total.backward()
        self._draws_in_backward |= self._seeded.draws > forward
        own, tensors = self._model.parameters(), tree.tensors(self._module).items()
        return [own[k] for k, t in tensors if k in own and t.is_leaf and t.grad is not None]


def _may_be_classes(target: torch.Tensor, output: torch.Tensor, axis: int) -> bool:
    """Return whether targets are one whole number where an output has several along an axis."""
    if output.ndim < 2 or output.shape[axis] == 1:
        return False
    places = output.movedim(axis, -1).shape[:-1]
    return target.shape == (*places, 1) and bool((target % 1 == 0).all())
