"""What training makes small."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from nbkit.backend import Array, Buffer, Plan, Shape, get_device, ops
from nbkit.base import checks
from nbkit.base.arguments import Configurable, argument, from_config
from nbkit.nn import array_code


class Loss(Configurable):
    """The base of every loss. For one of your own, write `forward` and `backward` on whole batches.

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

    def _head(self) -> str | None:
        """What turns the output into probabilities, if this loss takes logits."""
        return None

    def _term_names(self) -> list[str]:
        """The parts of a sum, each of which is logged."""
        return []

    def _check_shapes(self, output: Shape, target: Shape) -> None:
        if output == target or array_code.is_used_by(self):
            return
        fix = "The model must enlarge its input by the data's scale: check strides and padding."
        if output[:-1] == target[:-1]:
            fix = f"Give the last layer out_channels={target[-1]}, or change the images' mode."
        raise ValueError(
            f"The model's output has shape {output}, but the targets have {target}. {fix}"
        )

    def _check_targets(self, targets: np.ndarray, outputs: int) -> None:
        """Raise for values that make no sense to this loss, with that many output channels."""

    def _record(
        self, plan: Plan, output: Buffer, target: Buffer, values: Sequence[Buffer]
    ) -> Buffer:
        """Add operations that write the loss and its terms. Return the output's gradient."""
        return array_code.record_loss(self, plan, output, target, values[0])

    def __call__(self, output: Any, target: Any) -> float:
        """The mean loss of a batch of NumPy arrays."""
        arrays = [np.ascontiguousarray(array, np.float32) for array in (output, target)]
        self._check_shapes(arrays[0].shape[1:], arrays[1].shape[1:])
        plan, values = Plan(), np.zeros((1 + len(self._term_names()), 1), np.float32)
        self._record(plan, Buffer.of(arrays[0]), Buffer.of(arrays[1]), list(map(Buffer.of, values)))
        plan.compile(get_device("reference")).run()
        return float(values[0, 0])


class _Distance(Loss):
    _distance: ClassVar[ops.Distance]

    def _record(
        self, plan: Plan, output: Buffer, target: Buffer, values: Sequence[Buffer]
    ) -> Buffer:
        gradient = plan.buffer(output.shape)
        plan.add(ops.Loss(output, target, values[0], gradient, self._distance))
        return gradient


class MSE(_Distance):
    """The mean squared error."""

    _distance = ops.Distance.SQUARED


class L1(_Distance):
    """The mean absolute error."""

    _distance = ops.Distance.ABSOLUTE


class Charbonnier(_Distance):
    """The mean of sqrt(error² + 0.001²): L1 with a smooth bottom."""

    _distance = ops.Distance.CHARBONNIER


class BinaryCrossEntropy(_Distance):
    """The binary cross-entropy of logits, as `torch.nn.BCEWithLogitsLoss`."""

    _distance = ops.Distance.BINARY

    def _head(self) -> str:
        return "sigmoid"

    def _check_targets(self, targets: np.ndarray, outputs: int) -> None:
        if targets.min() < 0 or targets.max() > 1:
            raise ValueError(
                f"loss='bce' needs targets from 0 to 1, but they reach from {targets.min():g} to "
                f"{targets.max():g}. Read black-and-white masks with mode='L'."
            )


class CrossEntropy(Loss):
    """The cross-entropy of logits along the channels, as `torch.nn.CrossEntropyLoss`.

    A target is a class number, or a probability for each class.
    """

    def _head(self) -> str:
        return "softmax"

    def _check_shapes(self, output: Shape, target: Shape) -> None:
        if output[-1] < 2:
            raise ValueError(
                "loss='cross_entropy' needs an output for each class. For one, use 'bce'."
            )
        super()._check_shapes(output, (*target[:-1], output[-1]) if target[-1] == 1 else target)

    def _check_targets(self, targets: np.ndarray, outputs: int) -> None:
        wrong = targets[(targets % 1 != 0) | (targets < 0) | (targets >= outputs)]
        if targets.shape[-1] == 1 and wrong.size:
            raise ValueError(
                f"With {outputs} outputs targets must be class numbers from 0 to {outputs - 1}, "
                f"but one is {wrong[0]:g}. Read masks with mode='labels', and give arrays as int."
            )

    def _record(
        self, plan: Plan, output: Buffer, target: Buffer, values: Sequence[Buffer]
    ) -> Buffer:
        gradient = plan.buffer(output.shape)
        plan.add(ops.SoftmaxLoss(output, target, values[0], gradient))
        return gradient


def _terms(label: str, value: Any) -> tuple[tuple[Loss, float], ...]:
    terms = tuple(
        (to_loss(loss), checks.number("loss: each weight", weight, at_least=0))
        for loss, weight in value
    )
    if not terms or any(loss._term_names() for loss, _ in terms):
        raise ValueError("A sum of losses maps each to its weight, as in {'mse': 1, 'l1': 0.1}.")
    return terms


class WeightedSum(Loss):
    terms: Sequence[tuple[Loss, float]] = argument(check=_terms)

    def _head(self) -> str | None:
        return next((head for loss, _ in self.terms if (head := loss._head())), None)

    def _term_names(self) -> list[str]:
        short = {cls: name for name, cls in NAMES.items()}
        names = [short.get(type(loss), type(loss).__name__) for loss, _ in self.terms]
        return [
            f"{name} {names[:i].count(name) + 1}".removesuffix(" 1") for i, name in enumerate(names)
        ]

    def _check_shapes(self, output: Shape, target: Shape) -> None:
        for loss, _ in self.terms:
            loss._check_shapes(output, target)

    def _check_targets(self, targets: np.ndarray, outputs: int) -> None:
        for loss, _ in self.terms:
            loss._check_targets(targets, outputs)

    def _record(
        self, plan: Plan, output: Buffer, target: Buffer, values: Sequence[Buffer]
    ) -> Buffer:
        total, gradient = values[0], plan.buffer(output.shape)
        for index, ((loss, weight), value) in enumerate(zip(self.terms, values[1:], strict=True)):
            part = loss._record(plan, output, target, [value])
            for whole, term in (total, value), (gradient, part):  # The first term starts the sum.
                plan.add(ops.Mix(whole if index else term, term, whole, float(index > 0), weight))
        return gradient


NAMES: dict[str, type[Loss]] = {
    "mse": MSE,
    "l1": L1,
    "charbonnier": Charbonnier,
    "bce": BinaryCrossEntropy,
    "cross_entropy": CrossEntropy,
}


def to_loss(loss: Any) -> Loss:
    if isinstance(loss, str):
        return NAMES[checks.choice("loss", loss.lower(), NAMES)]()
    if isinstance(loss, Mapping) and "type" not in loss:
        return WeightedSum(list(loss.items()))
    return from_config(Loss, loss, "loss")
