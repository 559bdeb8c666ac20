"""Layers that move values without changing them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from nbkit.backend import Buffer, Plan, Shape, ops
from nbkit.backend.ops import Layout
from nbkit.base import checks
from nbkit.base.arguments import argument
from nbkit.nn.layer import Layer, ShapeError, image_shape
from nbkit.nn.receptive_field import ReceptiveField
from nbkit.nn.recording import Backward, Recording, chain


def gather(
    plan: Plan, x: Buffer, block: Shape, source: Layout, shape: Shape
) -> tuple[Buffer, Backward]:
    """Record reading a `block` of `x`, each element at most once, into an output of `shape`."""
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
    """Record `x.reshape(axes).transpose(order).reshape(shape)`."""
    strides = Layout.dense(axes).strides
    source = Layout(tuple(strides[axis] for axis in order))
    return gather(plan, x, tuple(axes[axis] for axis in order), source, shape)


class PixelShuffle(Layer):
    """Turns each `factor`² channels into a square of pixels, as `torch.nn.PixelShuffle`.

    Args:
        factor: How many times larger each side becomes.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.PixelShuffle(2).output_shape((8, 8, 12))
        (16, 16, 3)
    """

    factor: int = argument(at_least=1)

    def output_shape(self, shape: Shape) -> Shape:
        height, width, channels = image_shape(self, shape)
        if channels % self.factor**2:
            raise ShapeError(
                f"{self!r} needs a multiple of {self.factor**2} channels, but gets {channels}. "
                "Change out_channels in the layer before it."
            )
        return height * self.factor, width * self.factor, channels // self.factor**2

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        n, height, width, _ = x.shape
        shape = self.output_shape(x.shape[1:])
        axes = n * height, width, shape[2], self.factor, self.factor
        return permute(recording.plan, x, axes, (0, 3, 1, 4, 2), (n, *shape))

    def _receptive_field(self) -> ReceptiveField:
        return ReceptiveField(Fraction(self.factor), 1, Fraction(1))


class Upsample(Layer):
    """Repeats each pixel `factor` times down and across, as `torch.nn.Upsample` by default.

    Args:
        factor: How many times larger each side becomes.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Upsample(2).output_shape((8, 8, 3))
        (16, 16, 3)
    """

    factor: int = argument(at_least=1)

    def output_shape(self, shape: Shape) -> Shape:
        height, width, channels = image_shape(self, shape)
        return height * self.factor, width * self.factor, channels

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        plan, f, (n, height, width, c) = recording.plan, self.factor, x.shape
        y, block = plan.buffer((n, *self.output_shape(x.shape[1:]))), (n * height, f, width, f, c)
        plan.add(ops.Copy(x, y, block, Layout((width * c, 0, c, 0, 1)), Layout.dense(block)))

        def backward(dy: Buffer, wanted: bool) -> Buffer | None:
            if not wanted:
                return None
            dx, pixels = plan.buffer(x.shape), (n * height, width, c)
            row, down, column, across, _ = Layout.dense(block).strides
            for i, j in itertools.product(range(f), repeat=2):
                source = Layout((row, column, 1), i * down + j * across)
                plan.add(ops.Copy(dy, dx, pixels, source, Layout.dense(pixels), add=i + j > 0))
            return dx

        return y, backward

    def _receptive_field(self) -> ReceptiveField:
        return ReceptiveField(Fraction(self.factor), 1, Fraction(1))


class Flatten(Layer):
    """An image as a vector, channel by channel as in PyTorch, so that Dense weights carry over.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Flatten().output_shape((4, 4, 3))
        (48,)
    """

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        n, channels = x.shape[0], x.shape[-1]
        axes = n, x.size // n // channels, channels
        return permute(recording.plan, x, axes, (0, 2, 1), (n, x.size // n))

    def _receptive_field(self) -> None:
        return None


def _image_shape(label: str, value: Any) -> Shape:
    sides = checks.sequence(label, value, "(8, 8, 16)")
    if len(sides) != 3:
        raise ValueError(f"{label} must be (height, width, channels), but got {value!r}.")
    return tuple(checks.integer(f"{label}: each side", side, at_least=1) for side in sides)


class Reshape(Layer):
    """Rearranges a sample into an image, taking and placing the values in PyTorch's order.

    Args:
        shape: The image's `(height, width, channels)`.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Reshape((4, 4, 3)).output_shape((48,))
        (4, 4, 3)
    """

    shape: Shape = argument(check=_image_shape)

    def output_shape(self, shape: Shape) -> Shape:
        if math.prod(shape) != math.prod(self.shape):
            raise ShapeError(
                f"{self!r} needs {math.prod(self.shape)} values, but gets {math.prod(shape)} "
                f"(shape {shape}). Change the layer before it."
            )
        return self.shape

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        (height, width, channels), n = self.shape, x.shape[0]
        flat, unflatten = Flatten()._record(recording, x)
        axes = n, channels, height * width
        y, backward = permute(recording.plan, flat, axes, (0, 2, 1), (n, *self.shape))
        return y, chain([unflatten, backward], [False, False])

    def _receptive_field(self) -> None:
        return None


def trim(plan: Plan, x: Buffer, height: int, width: int) -> tuple[Buffer, Backward]:
    """Record keeping the top left of each image."""
    shape = x.shape[0], height, width, x.shape[3]
    if shape == x.shape:
        return x, lambda dy, wanted: dy
    return gather(plan, x, shape, Layout.dense(x.shape), shape)


def join(plan: Plan, parts: list[Buffer]) -> tuple[Buffer, Callable[[Buffer, int], Buffer]]:
    """Record joining along the channels. Also return what records taking one part's gradient."""
    starts = [0, *itertools.accumulate(part.shape[-1] for part in parts)]
    y = plan.buffer((*parts[0].shape[:-1], starts[-1]))
    blocks = [(part.size // part.shape[-1], part.shape[-1]) for part in parts]
    places = [Layout((starts[-1], 1), start) for start in starts]
    for part, block, place in zip(parts, blocks, places, strict=False):
        plan.add(ops.Copy(part, y, block, Layout.dense(block), place))

    def share(dy: Buffer, index: int) -> Buffer:
        return gather(plan, dy, blocks[index], places[index], parts[index].shape)[0]

    return y, share


def add(plan: Plan, x: Buffer | None, y: Buffer | None) -> Buffer | None:
    """Record a sum. None, a gradient that nothing wants, stays None."""
    if x is None or y is None:
        return None
    out = plan.buffer(x.shape)
    plan.add(ops.Mix(x, y, out))
    return out


def unchanged(x: Buffer) -> tuple[Buffer, Backward]:
    """Return the output and the backward pass of a branch that does nothing."""
    return x, lambda dy, wanted: dy if wanted else None


def add_branches(
    plan: Plan, first: tuple[Buffer, Backward], second: tuple[Buffer, Backward]
) -> tuple[Buffer, Backward]:
    """Record the sum of two recorded branches that have the same input."""
    y = add(plan, first[0], second[0])
    assert y is not None
    return y, lambda dy, wanted: add(plan, first[1](dy, wanted), second[1](dy, wanted))
