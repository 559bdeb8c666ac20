"""The operations that a plan is made of. `reference/` says what each one computes.

Images are NHWC. A convolution's weight is (kernel, kernel, image channels, feature channels),
where the *image* is what the kernel slides over and the *features* are what that gives. A
transposed convolution goes from features to image with the same weight, so each direction is
the other's gradient, and three operations serve both layers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import NamedTuple

from nbkit.backend.buffer import Buffer, Shape


# The values of the next three enumerations, and the order of Settings, are those of arithmetic.h.
class Curve(IntEnum):
    LEAKY = 0
    TANH = 1
    SIGMOID = 2


class Distance(IntEnum):
    SQUARED = 0
    ABSOLUTE = 1
    CHARBONNIER = 2
    BINARY = 3


class Rule(IntEnum):
    MOMENTUM = 0
    SGD = 1
    ADAM = 2
    RMSPROP = 3
    ADAGRAD = 4


class Settings(NamedTuple):
    """The numbers that an update reads from a buffer, so that they can change between steps."""

    active: float = 1.0
    rate: float = 0.0
    momentum: float = 0.0
    nesterov: float = 0.0
    wdecay: float = 0.0
    l1: float = 0.0
    clip_norm: float = float("inf")
    clip_value: float = float("inf")
    clip_param: float = float("inf")
    square_share: float = 0.0  # Of the new squared gradient in its running mean: 1 - beta2.
    eps: float = 0.0
    mean_correction: float = 1.0
    root_correction: float = 1.0
    shrink: float = 1.0  # Decoupled decay: what the weights are multiplied by.


class Activation(NamedTuple):
    """A curve whose derivative follows from its output. The default is the identity."""

    curve: Curve = Curve.LEAKY
    slope: float = 1.0


IDENTITY = Activation()


class Window(NamedTuple):
    """How a kernel slides. `padding` is added on each side."""

    stride: int = 1
    padding: int = 0
    dilation: int = 1


class Layout(NamedTuple):
    """Where element (i, j, ...) lies in a buffer: at offset + i * strides[0] + ..., in floats."""

    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, shape: Shape) -> Layout:
        strides = [1]
        for side in shape[:0:-1]:
            strides.insert(0, strides[0] * side)
        return cls(tuple(strides))


@dataclass(frozen=True)
class Op:
    def buffers(self) -> list[Buffer]:
        values = (getattr(self, field.name) for field in fields(self))
        return [value for value in values if isinstance(value, Buffer)]


@dataclass(frozen=True)
class Convolve(Op):
    """out = activation(convolution(x) + bias) * gate_activation's derivative at `gate`."""

    x: Buffer
    weight: Buffer
    out: Buffer
    window: Window
    transposed: bool = False
    bias: Buffer | None = None
    activation: Activation = IDENTITY
    gate: Buffer | None = None
    gate_activation: Activation = IDENTITY


@dataclass(frozen=True)
class WeightGradient(Op):
    """Correlates an image with features, one of which is a gradient."""

    image: Buffer
    features: Buffer
    out: Buffer
    window: Window


@dataclass(frozen=True)
class ChannelSum(Op):
    """The sum over every axis but the last, times `scale`.

    With a `centre` it sums (x - centre) * other, or without `other` the square of (x - centre).
    """

    x: Buffer
    out: Buffer
    scale: float = 1.0
    centre: Buffer | None = None
    other: Buffer | None = None


@dataclass(frozen=True)
class Normalize(Op):
    """out = (x - mean) / sqrt(variance + eps) * weight + bias, by channel."""

    x: Buffer
    mean: Buffer
    variance: Buffer
    weight: Buffer
    bias: Buffer
    out: Buffer
    eps: float


@dataclass(frozen=True)
class NormalizeGradient(Op):
    """The gradients of Normalize, where the mean and the variance are those of `x` itself.

    `dy_sum` is the ChannelSum of `dy`, and `dy_product` that of (x - mean) * dy.
    """

    x: Buffer
    dy: Buffer
    mean: Buffer
    variance: Buffer
    weight: Buffer
    dy_sum: Buffer
    dy_product: Buffer
    out: Buffer
    weight_gradient: Buffer
    eps: float


@dataclass(frozen=True)
class Mix(Op):
    """out = a * x + b * y + c, unless `halted`. `out` may be `x`."""

    x: Buffer
    y: Buffer
    out: Buffer
    a: float = 1.0
    b: float = 1.0
    c: float = 0.0
    halted: Buffer | None = None


@dataclass(frozen=True)
class Drop(Op):
    """Zeroes a share `rate` of `x` and scales up the rest.

    Which is a hash of each element's place, of `salt`, and of the two 24-bit numbers in `key`.
    """

    x: Buffer
    key: Buffer
    out: Buffer
    rate: float
    salt: int
    origin: int = 0
    """The place of the first element, where `x` is a part of a batch."""

    @property
    def threshold(self) -> int:
        """An element is kept if 24 bits of its hash are at least this."""
        return round(self.rate * 2**24)


@dataclass(frozen=True)
class Activate(Op):
    x: Buffer
    out: Buffer
    activation: Activation


@dataclass(frozen=True)
class Gate(Op):
    """An activation's backward pass: out = x * its derivative where it gave `gate`."""

    x: Buffer
    gate: Buffer
    out: Buffer
    activation: Activation


@dataclass(frozen=True)
class Copy(Op):
    """Copies a block of up to six axes. Shuffles, crops and joins are all this."""

    x: Buffer
    out: Buffer
    shape: Shape
    source: Layout
    target: Layout
    add: bool = False
    """Whether to add to what `out` holds."""


@dataclass(frozen=True)
class Zero(Op):
    out: Buffer


@dataclass(frozen=True)
class Loss(Op):
    """The mean distance between `x` and `target`, and its gradient with respect to `x`."""

    x: Buffer
    target: Buffer
    out: Buffer
    gradient: Buffer
    distance: Distance


@dataclass(frozen=True)
class SoftmaxLoss(Op):
    """The mean cross-entropy of the softmax over the last axis, and its gradient.

    `target` holds a probability for each class, or else one class number for each pixel.
    """

    x: Buffer
    target: Buffer
    out: Buffer
    gradient: Buffer


@dataclass(frozen=True)
class SquaredNorm(Op):
    x: Buffer
    out: Buffer


@dataclass(frozen=True)
class Guard(Op):
    """Sets `halted` to 1 if any of `x` is not finite.

    Nothing in a plan clears it, so steps that were already queued on a GPU change nothing.
    """

    x: Buffer
    halted: Buffer


@dataclass(frozen=True)
class Update(Op):
    """One optimizer's clipping, decay and step. Does nothing when halted or not active.

    `state` has a row for each running quantity of the rule, and `squared_norm` is that of `grad`.
    """

    value: Buffer
    grad: Buffer
    state: Buffer
    settings: Buffer
    squared_norm: Buffer
    halted: Buffer
    rule: Rule


@dataclass(frozen=True)
class Call(Op):
    """Python steps in: `function` gets the arrays of `arguments`. This ends a segment."""

    function: Callable[..., None]
    arguments: tuple[Buffer, ...]

    def buffers(self) -> list[Buffer]:
        return list(self.arguments)
