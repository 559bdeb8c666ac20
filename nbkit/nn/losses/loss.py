"""The base of every loss, which turns an output and its targets into named terms."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import nbkit.functional as F
from nbkit.backend import Array, Shape
from nbkit.base.arguments import Configurable
from nbkit.functional.tensor import Tensor, node, traced
from nbkit.graph.node import reshape
from nbkit.graph.trace import Term, current
from nbkit.nn import array_code
from nbkit.nn.losses import ignoring


class LossBase(Configurable):
    """The internal members of `Loss`, under names that a user's subclass is unlikely to take."""

    def logit_head(self, outputs: int) -> str | None:
        """Return what turns so many channels into probabilities, if this loss takes logits."""
        return None

    def _name(self) -> str:
        return type(self).__name__

    def phase_groups(self) -> Sequence[str | None]:
        """Return the optimizer's group that each phase of a step trains. None stands for all."""
        return [None]

    def is_weighted_sum(self) -> bool:
        return False

    def check_sample_shapes(self, output: Shape, target: Shape) -> None:
        """Raise if one sample's output and target do not suit this loss."""

    def check_target_values(self, targets: np.ndarray, outputs: int) -> None:
        """Raise for values that make no sense to this loss, with that many output channels."""

    def traced_value(self, output: Any, target: Tensor, head: str | None) -> Any:
        """Return the loss as a tensor. `head` is that of the whole sum which this is a term of."""
        return array_code.loss_value(self, node(first(output)), node(target))

    def traced_value_ignoring(self, output: Any, target: Tensor, head: str | None) -> Any:
        """As `traced_value`, without the targets that are NaN."""
        if first(output).shape[:-1] != target.shape[:-1]:  # No output is known to belong to them.
            return self.traced_value(output, target, head)
        counted = target == target
        if first(output).shape != target.shape:
            counted = ignoring.whole_pixels(counted)
        output, target = ignoring.made_right(output, counted, head), F.where(counted, target, 0)
        value, factor = node(self.traced_value(output, target, head)), ignoring.rescaling(counted)
        if constant := self._ignored_value(output, target, head):
            has_any = F.minimum(F.sum(counted), 1)
            return (value * node(factor) - node(constant * (factor - 1))) * node(has_any)
        return value * node(factor)

    def _ignored_value(self, output: Any, target: Tensor, head: str | None) -> float | None:
        """Return what this loss gives for the pixels that were `made_right`, if anything."""
        if not isinstance(output, Tensor):
            return None

        @traced
        def value(x: np.ndarray, y: np.ndarray) -> Any:
            return reshape(node(self.traced_value(Tensor(node(x)), Tensor(node(y)), head)), ())

        def terms(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
            return {"": contextvars.Context().run(value, x, y)}  # Outside the present trace.

        return ignoring.ignored_values(terms, output.shape[1:], target.shape[1:], head).get("")

    def traced_term(
        self, inputs: Tensor | None, output: Any, target: Tensor, head: str | None, may_ignore: bool
    ) -> Any:
        """Return the loss in a step, which also has the model's `inputs` if they are one array."""
        compute = self.traced_value_ignoring if may_ignore else self.traced_value
        return compute(output, target, head)

    def _terms(
        self, output: Any, target: Tensor, may_ignore: bool = False, inputs: Tensor | None = None
    ) -> dict[str, Term]:
        """Return the parts of the loss by name, given a model's output or its tuple of them."""
        shape = first(output).shape[1:]
        self.check_sample_shapes(shape, target.shape[1:])
        head, terms = self.logit_head(shape[-1] if shape else 1), {}
        for name, (loss, weight) in zip(term_names(self), self.weighted_parts(), strict=True):
            value = reshape(node(loss.traced_term(inputs, output, target, head, may_ignore)), ())
            terms[name] = Term(value, value * weight, weight)
        return terms

    def weighted_parts(self) -> Sequence[tuple[LossBase, float]]:
        return [(self, 1.0)]

    def ignored_class_numbers(self) -> tuple[int, ...]:
        """Return the class numbers that PyTorch's losses in this one are told to ignore."""
        functions = (getattr(part, "function", None) for part, _ in self.weighted_parts())
        indices = (getattr(function, "ignore_index", None) for function in functions)
        return tuple(index for index in indices if index is not None)


class Loss(LossBase):
    """The base of every loss. Subclass it to write `forward` and `backward` as array code.

    A plain function of `(output, target)` is simpler and quicker, wherever `nbkit.functional` has
    what you need.

    Example:
        >>> class Quartic(nk.Loss):
        ...     def forward(self, output, target):
        ...         return ((output - target) ** 4).mean()
        ...     def backward(self, output, target):
        ...         return 4 * (output - target) ** 3 / output.size
        >>> nk.Run(model, data, nk.Adam(), loss=Quartic()).fit(steps=5)
    """

    def forward(self, output: Array, target: Array) -> Array:
        """Return one number: the batch's mean loss.

        Args:
            output, target: The model's outputs and their targets, as arrays on the run's device.

        Example:
            >>> class Mean(nk.Loss):
            ...     def forward(self, output, target):
            ...         return (output - target).mean()
        """
        raise NotImplementedError(f"{type(self).__name__} needs forward(self, output, target).")

    def backward(self, output: Array, target: Array) -> Array:
        """Return the gradient of the batch's mean loss with respect to the output.

        Args:
            output, target: As for `forward`.

        Example:
            >>> class Mean(nk.Loss):
            ...     def backward(self, output, target):
            ...         return np.ones_like(output) / output.size
        """
        raise NotImplementedError(f"{type(self).__name__} needs backward(self, output, target).")

    def __call__(self, output: Any, target: Any) -> Any:
        """The mean loss of a batch: a number for NumPy arrays, and a tensor for tensors."""

        has_gaps = isinstance(target, np.ndarray) and bool(np.isnan(target).any())

        @traced
        def total() -> Any:
            terms = self._terms(Tensor(node(output)), Tensor(node(target)), has_gaps).values()
            return functools.reduce(lambda a, b: a + b, (term.weighted for term in terms))

        return total() if current() else float(total())


def term_names(loss: LossBase) -> list[str]:
    """Return a name for each part of a loss. One that comes again is numbered."""
    names = [part._name() for part, _ in loss.weighted_parts()]
    return [f"{n} {names[: i + 1].count(n)}".removesuffix(" 1") for i, n in enumerate(names)]


def first(output: Any) -> Tensor:
    """Return a model's output, or the first of several."""
    return output[0] if isinstance(output, tuple | list) else output
