"""Layers that move values without changing them."""

from __future__ import annotations

import math
from fractions import Fraction

from nbkit.backend import Buffer, Plan, Shape, ops
from nbkit.backend.ops import Layout
from nbkit.base.arguments import argument
from nbkit.nn.footprint import Footprint
from nbkit.nn.layer import Layer, ShapeError, image_shape
from nbkit.nn.recording import Backward, Recording


def gather(
    plan: Plan, x: Buffer, block: Shape, source: Layout, shape: Shape
) -> tuple[Buffer, Backward]:
    """Records reading a `block` of `x`, each element at most once, into an output of `shape`."""
    y = plan.buffer(shape)
    plan.add(ops.Copy(x, y, block, source, Layout.dense(block)))

    def backward(dy: Buffer, wanted: bool) -> Buffer | None:
        if not wanted:
            return None
        dx = plan.buffer(x.shape)
        if math.prod(block) < x.size:
            plan.add(ops.Zero(dx))
        plan.add(ops.Copy(dy, dx, block, Layout.dense(block), source))
        return dx

    return y, backward


def permute(
    plan: Plan, x: Buffer, axes: Shape, order: Shape, shape: Shape
) -> tuple[Buffer, Backward]:
    """Records `x.reshape(axes).transpose(order).reshape(shape)`."""
    strides = Layout.dense(axes).strides
    source = Layout(tuple(strides[axis] for axis in order))
    return gather(plan, x, tuple(axes[axis] for axis in order), source, shape)


class PixelShuffle(Layer):
    """Turns each `factor`² channels into a square of pixels, as `torch.nn.PixelShuffle`."""

    factor: int = argument(at_least=1)

    def output_shape(self, shape: Shape) -> Shape:
        height, width, channels = image_shape(self, shape)
        if channels % self.factor**2:
            raise ShapeError(
                f"{self!r} needs a multiple of {self.factor**2} channels, but gets {channels}. "
                "Change out_channels in the layer before it."
            )
        return height * self.factor, width * self.factor, channels // self.factor**2

    def record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        n, height, width, _ = x.shape
        shape = self.output_shape(x.shape[1:])
        axes = n * height, width, shape[2], self.factor, self.factor
        return permute(recording.plan, x, axes, (0, 3, 1, 4, 2), (n, *shape))

    def footprint(self) -> Footprint:
        return Footprint(Fraction(self.factor), 1, Fraction(1))
