"""Activations. After a convolution they cost nothing: the plan fuses them into it."""

from __future__ import annotations

from nbkit.backend import Buffer, ops
from nbkit.base.arguments import argument
from nbkit.nn.layer import Layer
from nbkit.nn.recording import Backward, Recording


class _Activation(Layer):
    def _activation(self) -> ops.Activation:
        raise NotImplementedError

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        plan, activation = recording.plan, self._activation()
        y = plan.buffer(x.shape)
        plan.add(ops.Activate(x, y, activation))

        def backward(dy: Buffer, wanted: bool) -> Buffer | None:
            if not wanted:
                return None
            dx = plan.buffer(x.shape)
            plan.add(ops.Gate(dy, y, dx, activation))
            return dx

        return y, backward


class ReLU(_Activation):
    """max(x, 0)"""

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.LEAKY, 0.0)


class LeakyReLU(_Activation):
    """x above zero, and `slope * x` below."""

    slope: float = argument(default=0.01, at_least=0)

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.LEAKY, self.slope)


class Tanh(_Activation):
    """tanh(x)"""

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.TANH)


class Sigmoid(_Activation):
    """1 / (1 + exp(-x))"""

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.SIGMOID)
