"""The numbers that training makes small: the loss of each phase of a step, as a graph."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nbkit.backend import BFLOAT16, FLOAT32, Buffer, DType, Plan, Shape
from nbkit.backend.elementwise import Function
from nbkit.batches import Batches
from nbkit.batches.layout import BatchLayout
from nbkit.functional.tensor import Operand, Tensor, node
from nbkit.graph.gradients import differentiate
from nbkit.graph.lowering import lower
from nbkit.graph.node import Node, in_order, placeholder, reshape, where
from nbkit.graph.partition import Partition
from nbkit.graph.precision import in_bfloat16
from nbkit.graph.receptive_field import sources
from nbkit.graph.trace import Term
from nbkit.nn.layer_base import LayerBase
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep, term_name
from nbkit.nn.parameter import Parameter
from nbkit.nn.tracing import Build, ModelTrace, call, outputs_of

LossWeights = tuple[tuple[str, float], ...]
"""Names of the loss's terms, each with a weight that replaces its own."""


class OwnRows(NamedTuple):
    """The `rows` of a batch, whose other rows other ranks work on."""

    rows: range
    all_reduce: Callable[[Buffer], Buffer]
    """Records the sum of a buffer over the ranks, and returns the buffer of the result."""


class PhaseBuffers(NamedTuple):
    """Where a phase of a step finds its random keys, and leaves the values of its loss."""

    group: str | None
    """The optimizer's group that it trains, or None for all."""
    keys: Sequence[Buffer]
    """A random key for each of the batches whose gradients are averaged."""
    values: Sequence[Buffer]
    """For the loss, and then for each of its terms."""
    halted: Buffer
    dtype: DType = FLOAT32
    """Of the activations."""


class PhaseGraph(NamedTuple):
    total: Node
    terms: dict[str, Node]
    """Those that are logged."""
    weights: dict[str, float | None]
    """Of the terms that the total is a weighted sum of."""
    statistics: dict[Parameter, Node]
    """The running statistics' new values."""


class Objective:
    """The `phases` of a step, for batches whose fields have some `shapes`.

    A loss that is no `TrainingStep` is the one phase `loss(model(x), y)`. `weights` replace those
    of some terms, and one that is a buffer may change between steps. Only with `may_ignore` are
    targets that are NaN looked for, and left out. `build` and `held` are as in `Trace`.
    """

    def __init__(
        self,
        model: LayerBase,
        loss: Loss,
        layout: BatchLayout,
        shapes: Sequence[Shape],
        training: bool,
        *,
        weights: Mapping[str, float | Buffer] | None = None,
        may_ignore: bool = False,
        build: Build | None = None,
        held: frozenset[str] = frozenset(),
    ) -> None:
        self._model, self._loss, self._layout = model, loss, layout
        self._weights, self._may_ignore = weights or {}, may_ignore
        self.fields = list(map(placeholder, shapes))
        self.trace = ModelTrace(model, training, build, held)
        self._variables: dict[Node, Buffer] = {}
        self._output: Node | None = None
        self.phases = {group: self._traced(group) for group in loss.phase_groups()}

    def _leaves(self) -> list[Tensor]:
        pairs = zip(self._layout.fields, self.fields, strict=True)
        return [field.as_given(Tensor(leaf)) for field, leaf in pairs]

    def _forward(self) -> Any:
        """Call the model on a batch's inputs."""
        if self._layout.is_plain:
            result = call(self._model, Tensor(self.fields[0]))
        else:
            args, kwargs = self._layout.arguments(self._leaves())
            result = call(self._model, *args, **kwargs)
        self._output = outputs_of(self._model, "forward", result, self.fields[-1].shape)[0]
        return result

    def _own_terms(self, group: str | None) -> tuple[Node | None, dict[str, Term]]:
        """Return a phase's terms without the model's, and the total if they are only logged."""
        if not isinstance(loss := self._loss, TrainingStep):
            output, target = self._forward(), Tensor(self.fields[-1])
            inputs = Tensor(self.fields[0]) if self._layout.is_plain else None
            return None, loss._terms(output, target, self._may_ignore, inputs)
        leaves, nested = self._leaves(), self._layout.batch
        try:
            result = loss.functions[group](self._model, nested(leaves))
        except Exception as error:
            raise loss.failure(group, error, nested([leaf.shape for leaf in leaves])) from error
        total, terms = loss.terms_in(group, result, _number)
        return total, {name: Term(value, value, 1.0) for name, value in terms.items()}

    def _traced(self, group: str | None) -> PhaseGraph:
        trace, loss = self.trace, self._loss
        trace.terms, trace.updates = {}, {}
        with trace.locating_errors():
            total, own = self._own_terms(group)
        added = {term_name(group, name): term for name, term in trace.terms.items()}
        if both := own.keys() & added.keys():
            raise ValueError(f"add_loss cannot use the name {both.pop()!r}, which the loss has.")
        summed = own | added if total is None else added
        parts = [self._weighted(name, term) for name, term in summed.items()]
        first, *others = parts if total is None else [total, *parts]
        if not (added or loss.is_weighted_sum() or isinstance(loss, TrainingStep)):
            own = summed = {}
        return PhaseGraph(
            sum(others, first),
            {name: term.value for name, term in (own | added).items()},
            {name: term.weight for name, term in summed.items()},
            trace.updates,
        )

    def _weighted(self, name: str, term: Term) -> Node:
        if (weight := self._weights.get(name)) is None:
            return term.weighted
        if not isinstance(weight, Buffer):
            return term.value * weight
        self._variables[leaf := placeholder(weight.shape)] = weight
        return term.value * reshape(leaf, ())

    def output(self) -> Node | None:
        """Return the model's output for the inputs of a batch `(x, y)`, if it takes those."""
        if self._output is None and self._layout.has_target:
            self.trace.terms, self.trace.updates = {}, {}
            # The model of a training step may have no `forward`, or one that takes something else.
            with suppress(Exception), self.trace.active():
                self._forward()
        return self._output

    def gradients(
        self, group: str | None, parameters: Collection[Parameter]
    ) -> dict[Parameter, Node]:
        """Return the gradient of each of the parameters that a phase's loss depends on."""
        leaves = self.trace.parameters
        found = differentiate(self.phases[group].total, [leaves[p] for p in parameters])
        return {p: found[leaves[p]] for p in parameters if leaves[p] in found}

    def record(
        self,
        plan: Plan,
        buffers: PhaseBuffers,
        batches: Sequence[Sequence[Buffer]],
        trained: Collection[Parameter],
        part: OwnRows | None = None,
    ) -> dict[Parameter, Buffer]:
        """Add a phase's forward and backward passes, which fill each trained parameter's `grad`.

        They are the means over the `batches`, each of which has a buffer for every field.
        With a `part`, the values and gradients are this rank's terms of sums over the ranks.
        Return, for `record_updates`, the running statistics' last values, and the present values of
        the parameters that get no gradient: as in PyTorch, weight decay leaves those alone.
        """
        phase, gradients = self.phases[buffers.group], self.gradients(buffers.group, trained)
        nodes = [phase.total, *phase.terms.values(), *gradients.values()]
        places = [*buffers.values, *(Buffer.of(p.grad) for p in gradients)]
        idle = {p: self.trace.parameters[p] for p in trained if p not in gradients}
        assigned, fields = phase.statistics | idle, self.fields
        roots = [*nodes, *assigned.values()]
        if part is not None:
            own = {
                leaf: placeholder(given.shape)
                for leaf, given, field in zip(fields, batches[0], self._layout.fields, strict=True)
                if field.has_rows
            }
            split, fields = Partition(roots, own, *part), [own.get(leaf, leaf) for leaf in fields]
            roots = [*map(split.partial, nodes), *map(split.whole, assigned.values())]
        if buffers.dtype == BFLOAT16:
            roots = in_bfloat16(roots, roots[: len(buffers.values)])
        shares = [root * (1 / len(batches)) for root in roots[: len(nodes)]]
        new_values: dict[Parameter, Buffer] = {}
        for index, (batch, key) in enumerate(zip(batches, buffers.keys, strict=True)):
            inputs = (
                self.trace.inputs(key) | dict(zip(fields, batch, strict=True)) | self._variables
            )
            sums = shares
            if index:
                record_updates(plan, new_values, buffers.halted)
                earlier = [placeholder(share.shape) for share in shares]
                inputs.update(zip(earlier, places, strict=True))
                sums = list(map(operator.add, earlier, shares))
            new_values = {p: plan.buffer(p.value.shape) for p in assigned}
            outputs = zip(
                [*sums, *roots[len(nodes) :]], [*places, *new_values.values()], strict=True
            )
            lower(plan, outputs, inputs)
        return new_values


def _number(value: Any) -> Node | None:
    is_number = isinstance(value, Operand | int | float) and node(value).size == 1
    return reshape(node(value), ()) if is_number else None


def objective_of(
    model: LayerBase,
    loss: Loss,
    data: Batches,
    training: bool = True,
    batch_size: int | None = None,
    **options: Any,
) -> Objective:
    """Trace a model and its loss for batches of some data, or raise if they do not fit."""
    shapes = data.layout.shapes(batch_size or data.batch_size)
    return Objective(
        model, loss, data.layout, shapes, training, may_ignore=data.may_ignore, **options
    )


class OutputSpec(NamedTuple):
    """What a model and its loss make of some data."""

    output: Shape | None
    """Of one sample. None if the batches are not `(x, y)`, or the model does not take their x."""
    head: str | None
    """The function that turns logits into probabilities: "sigmoid", "softmax" or none."""
    phases: Mapping[str | None, tuple[str, ...]]
    """The names of the terms that each phase logs, by its group."""
    weights: Mapping[str, float | None]
    """Of the terms that a total is a weighted sum of."""
    reached: Mapping[str | None, Collection[Parameter]]
    """The parameters that each phase's loss has a gradient for. It is known in training."""
    objective: Objective | None = None
    """If the model has a graph."""
    ignored: tuple[int, ...] = ()
    """Class numbers that a cross-entropy in the loss was seen to leave out."""
    changes_inputs: bool = False
    """Whether a training step calls the model, but never on arrays of the batch as they are."""
    has_classes_last: bool = False
    """Whether a PyTorch module gives its logits along the last axis, and not the second."""


@functools.singledispatch
def output_spec(model: LayerBase, loss: Loss, data: Batches, training: bool) -> OutputSpec:
    """Return what a model and its loss make of some data, or raise if they do not fit."""
    objective = objective_of(model, loss, data, training)
    calls = [{*map(_values, given)} <= {*objective.fields} for given in objective.trace.calls]
    phases, output, head = objective.phases, objective.output(), None
    if output is not None:
        head = loss.logit_head(math.prod(output.shape[1:][-1:]))
        head = head or fitting_head(_head_in(objective, loss), output.shape[1:], data.y_shape)
        if head and output.op in (Function.SIGMOID, "softmax"):
            raise ValueError(
                "This loss takes logits: remove the Sigmoid or softmax at the model's end."
            )
    trained = model.all_trained_params() * training
    return OutputSpec(
        None if output is None else output.shape[1:],
        head,
        {group: tuple(phase.terms) for group, phase in phases.items()},
        {name: weight for phase in phases.values() for name, weight in phase.weights.items()},
        {group: objective.gradients(group, trained).keys() for group in phases},
        objective,
        changes_inputs=isinstance(loss, TrainingStep) and bool(calls) and not any(calls),
    )


def _values(each: Node) -> Node:
    return _values(each.inputs[0]) if each.op == "reshape" else each


def _head_in(objective: Objective, loss: Loss) -> str | None:
    """Return the head of a cross-entropy, or of a step's softmax, that gets the model's output."""
    outputs = {_values(output) for path, output in objective.trace.outputs if not path}
    for each in in_order([phase.total for phase in objective.phases.values()], sources):
        if each.inputs and _values(each.inputs[0]) in outputs:
            if each.op == "cross_entropy":
                return each.attrs["head"]
            if each.op in ("softmax", "log_softmax") and isinstance(loss, TrainingStep):
                return "softmax"
    return None


def fitting_head(head: str | None, output: Shape, target: Shape) -> str | None:
    """Return a head that was seen in a user's code, if the targets can be its classes."""
    are_numbers = head == "softmax" and target == (*output[:-1], 1)
    return head if are_numbers or target == output else None


def record_updates(plan: Plan, new_values: dict[Parameter, Buffer], halted: Buffer) -> None:
    """Add what gives parameters the values from `Objective.record`, unless the step has halted."""
    pairs = ((Buffer.of(parameter.value), new) for parameter, new in new_values.items())
    record_choices(plan, halted, [(value, value, new) for value, new in pairs])


def record_choices(plan: Plan, flag: Buffer, choices: Sequence[Sequence[Buffer]]) -> None:
    """Add `out = a if flag else b` for each `(out, a, b)`."""
    inputs: dict[Node, Buffer] = {}

    def given(buffer: Buffer) -> Node:
        inputs[leaf := placeholder((buffer.size,))] = buffer
        return leaf

    test = given(flag)
    lower(plan, [(where(test, given(a), given(b)), out) for out, a, b in choices], inputs)
