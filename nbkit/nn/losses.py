"""What training makes small."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from nbkit.backend import Buffer, Plan, Shape, get_device, ops
from nbkit.base import checks
from nbkit.base.arguments import Configurable, from_config


class Loss(Configurable):
    def check_shapes(self, output: Shape, target: Shape) -> None:
        if output == target:
            return
        if output[:-1] == target[:-1]:
            fix = f"Give the last layer out_channels={target[-1]}, or change the images' mode."
        else:
            fix = "The model must enlarge its input by the data's scale: check strides and padding."
        raise ValueError(
            f"The model's output has shape {output}, but the targets have {target}. {fix}"
        )

    def record(self, plan: Plan, output: Buffer, target: Buffer, value: Buffer) -> Buffer:
        """Adds what writes the batch's mean loss to `value`. Gives the output's gradient."""
        raise NotImplementedError

    def __call__(self, output: Any, target: Any) -> float:
        """The mean loss of a batch of NumPy arrays."""
        arrays = [np.ascontiguousarray(array, np.float32) for array in (output, target)]
        self.check_shapes(arrays[0].shape[1:], arrays[1].shape[1:])
        plan, value = Plan(), np.zeros(1, np.float32)
        self.record(plan, *map(Buffer.of, (*arrays, value)))
        plan.compile(get_device("reference")).run()
        return float(value[0])


class _Distance(Loss):
    distance: ClassVar[ops.Distance]

    def record(self, plan: Plan, output: Buffer, target: Buffer, value: Buffer) -> Buffer:
        gradient = plan.buffer(output.shape)
        plan.add(ops.Loss(output, target, value, gradient, self.distance))
        return gradient


class MSE(_Distance):
    """The mean squared error."""

    distance = ops.Distance.SQUARED


class L1(_Distance):
    """The mean absolute error."""

    distance = ops.Distance.ABSOLUTE


NAMES: dict[str, type[Loss]] = {"mse": MSE, "l1": L1}


def to_loss(loss: Any) -> Loss:
    if isinstance(loss, str):
        return NAMES[checks.choice("loss", loss.lower(), NAMES)]()
    return from_config(Loss, loss, "loss")
