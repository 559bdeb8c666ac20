"""Layers that behave differently while they train."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nbkit.backend import Buffer, Shape, ops
from nbkit.base.arguments import argument
from nbkit.nn.layer import Layer, ShapeError, Uniform
from nbkit.nn.parameter import Parameter
from nbkit.nn.recording import Backward, Recording


class BatchNorm(Layer):
    """Normalises each channel, as `torch.nn.BatchNorm2d`, or `BatchNorm1d` for vectors.

    Training uses the whole batch's statistics, also where workers share the batch. Validation
    and prediction use their running means.

    Args:
        momentum: The weight of each batch in the running statistics.
        eps: Added to the variance.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> list(nk.BatchNorm().build((8, 8, 3)).params)
        ['weight', 'bias']
    """

    momentum: float = argument(default=0.1, above=0, at_most=1)
    eps: float = argument(default=1e-5, above=0)

    def output_shape(self, shape: Shape) -> Shape:
        if self.input_shape is not None and shape[-1] != self.input_shape[-1]:
            raise ShapeError(
                f"{self!r} was built for {self.input_shape[-1]} channels, not {shape[-1]}."
            )
        return shape

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, np.ndarray]:
        return {"weight": np.ones(shape[-1]), "bias": np.zeros(shape[-1])}

    def _make_statistics(self, shape: Shape) -> dict[str, Parameter]:
        return {
            "running_mean": Parameter(np.zeros(shape[-1])),
            "running_var": Parameter(np.ones(shape[-1])),
            "num_batches_tracked": Parameter(0, dtype=np.int64),
        }

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        plan, part, channels = recording.plan, recording.part, x.shape[-1:]
        weight, bias = (Buffer.of(parameter.value) for parameter in self.params.values())
        mean, variance, batches = (Buffer.of(kept.value) for kept in self._statistics.values())
        if recording.training:
            samples = part.batch_size if part else x.shape[0]
            count, new = samples * math.prod(x.shape[1:-1]), self.momentum
            if count < 2:
                raise ShapeError("BatchNorm needs two values for each channel: raise batch_size.")
            running_mean, running_variance = mean, variance
            mean, variance = plan.buffer(channels), plan.buffer(channels)
            for statistic, centre in (mean, None), (variance, mean):
                plan.add(ops.ChannelSum(x, statistic, 1 / count, centre=centre))
                if part:
                    part.total([statistic], 1.0)
            unbiased = new * count / (count - 1)
            recording.afterwards.append(ops.Mix(running_mean, mean, running_mean, 1 - new, new))
            recording.afterwards.append(
                ops.Mix(running_variance, variance, running_variance, 1 - new, unbiased)
            )
            recording.afterwards.append(ops.Mix(batches, batches, batches, 1.0, 0.0, 1.0))
        y = plan.buffer(x.shape)
        plan.add(ops.Normalize(x, mean, variance, weight, bias, y, self.eps))

        def backward(dy: Buffer, wanted: bool) -> Buffer:
            dweight, dbias = (Buffer.of(parameter.grad) for parameter in self.params.values())
            product, dx = plan.buffer(channels), plan.buffer(x.shape)
            plan.add(ops.ChannelSum(dy, dbias))
            plan.add(ops.ChannelSum(x, product, centre=mean, other=dy))
            if part:  # Scaled, as the next operation takes means over this rank's rows alone.
                part.total([dbias, product], part.share)
            plan.add(
                ops.NormalizeGradient(
                    x, dy, mean, variance, weight, dbias, product, dx, dweight, self.eps
                )
            )
            return dx

        return y, backward


class Dropout(Layer):
    """While training, zeroes some of the values and scales up the rest, as `torch.nn.Dropout`.

    Which values depends only on the seed, the step and the sample, on every back end.

    Args:
        rate: The share of the values that is zeroed.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Sequential(nk.Dense(64), nk.Dropout(0.2), nk.Dense(10)).output_shape((20,))
        (10,)
    """

    rate: float = argument(default=0.5, at_least=0, below=1)

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        key, salt = recording.key, next(recording.salts)
        first = recording.part.rows.start if recording.part else 0

        def drop(values: Buffer, wanted: bool = True) -> Buffer:
            if not recording.training or not wanted:
                return values
            assert key is not None
            out = recording.plan.buffer(values.shape)
            origin = first * math.prod(values.shape[1:])
            recording.plan.add(ops.Drop(values, key, out, self.rate, salt, origin))
            return out

        return drop(x), drop
