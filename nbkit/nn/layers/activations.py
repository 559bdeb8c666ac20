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
    """The rectifier: `max(x, 0)`.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.ReLU().build((2,))([-1.0, 2.0]).tolist() == [0, 2]
        True
    """

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.LEAKY, 0.0)


class LeakyReLU(_Activation):
    """A rectifier that lets some through below zero: `x if x > 0 else slope * x`.

    Args:
        slope: The factor below zero.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.LeakyReLU(0.5).build((2,))([-1.0, 2.0]).tolist()
        [-0.5, 2.0]
    """

    slope: float = argument(default=0.01, at_least=0)

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.LEAKY, self.slope)


class Tanh(_Activation):
    """The hyperbolic tangent.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Tanh().build((2,))([0.0, 20.0]).tolist()
        [0.0, 1.0]
    """

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.TANH)


class Sigmoid(_Activation):
    """The logistic function: `1 / (1 + exp(-x))`.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Sigmoid().build((1,))([0.0]).tolist()
        [0.5]
    """

    def _activation(self) -> ops.Activation:
        return ops.Activation(ops.Curve.SIGMOID)
