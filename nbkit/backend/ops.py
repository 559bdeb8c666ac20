"""The operations that a plan is made of. `reference/` says what each one computes.

Images are (count, *sides, channels), with one to three sides. A convolution's weight is (*kernel,
image channels / groups, feature channels), where the *image* is what the kernel slides over and the
*features* are what that gives. A transposed convolution goes from features to image with the same
weight, so each direction is the other's gradient, and three operations serve both layers.

All element-wise work, with its copies and sums, is one operation, in elementwise.py.

Buffers are float32 unless an operation says that they may be bfloat16. Arithmetic is float32
either way, and a result is rounded once, to the nearest value and on a tie to the even one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import NamedTuple

from nbkit.backend.buffer import Buffer


# The values of the next two enumerations, and the order of Settings, are those of arithmetic.h.
class ActivationKind(IntEnum):
    LEAKY = 0
    TANH = 1
    SIGMOID = 2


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

    curve: ActivationKind = ActivationKind.LEAKY
    slope: float = 1.0


IDENTITY = Activation()


class Window(NamedTuple):
    """How a kernel slides along one axis. `padding` is added on each side."""

    stride: int = 1
    padding: int = 0
    dilation: int = 1


Windows = tuple[Window, ...]
"""One for each side of an image."""


@dataclass(frozen=True)
class Op:
    layer: str = field(default="", kw_only=True)
    """The layer that it works for, and the next field its purpose, for profiles."""
    label: str = field(default="", kw_only=True)

    @property
    def is_weight_gradient(self) -> bool:
        """Whether it is one, or part of what a device has made of one."""
        return WeightGradient.__name__ in (type(self).__name__, self.label)

    def buffers(self) -> list[Buffer]:
        values = (getattr(self, field.name) for field in fields(self))
        return [value for value in values if isinstance(value, Buffer)]

    def outputs(self) -> list[Buffer]:
        """Return the buffers that it may write."""
        return [out] if (out := getattr(self, "out", None)) else self.buffers()


@dataclass(frozen=True)
class Convolve(Op):
    """out = activation(convolution(x) + bias + addend) * gate_activation's derivative at `gate`.

    A grouped convolution has no `addend`. `x` and `weight` may both be bfloat16, and so may each of
    `out`, `gate` and `addend`.
    """

    x: Buffer
    weight: Buffer
    out: Buffer
    windows: Windows
    transposed: bool = False
    bias: Buffer | None = None
    activation: Activation = IDENTITY
    gate: Buffer | None = None
    gate_activation: Activation = IDENTITY
    addend: Buffer | None = None

    @property
    def groups(self) -> int:
        return (self.out if self.transposed else self.x).shape[-1] // self.weight.shape[-2]


@dataclass(frozen=True)
class WeightGradient(Op):
    """Correlates an image with features, one of which is a gradient.

    Without groups it may also give a bias's gradient: the `sums` of each channel of the features
    or, with `sums_image`, of the image. The image and the features may both be bfloat16.
    """

    image: Buffer
    features: Buffer
    out: Buffer
    windows: Windows
    sums: Buffer | None = None
    sums_image: bool = False

    def outputs(self) -> list[Buffer]:
        return [self.out, *filter(None, [self.sums])]

    @property
    def groups(self) -> int:
        return self.image.shape[-1] // self.out.shape[-2]


@dataclass(frozen=True)
class Matmul(Op):
    """A stack of matrix products: (count, m, k) times (count, k, n).

    The factors may both be bfloat16, and so may `out`.
    """

    a: Buffer
    b: Buffer
    out: Buffer


@dataclass(frozen=True)
class _Attending(Op):
    """The operands of attention, whose matrix of scores is never stored.

    `query`, `key`, `value` and `y` are (batch, length, heads, width), and may all be bfloat16. The
    scores are scale * query · key + mask, and `mask` is (batch, heads, queries, keys), with 1 for
    any of the first three. With `causal`, query i sees only the keys up to i.

    `log_sums` is (batch, heads, queries): the logarithm of each softmax's denominator. A query
    that sees no key has +inf there, and zeros in `y`.
    """

    query: Buffer
    key: Buffer
    value: Buffer
    mask: Buffer | None
    y: Buffer
    log_sums: Buffer
    scale: float
    causal: bool


@dataclass(frozen=True)
class Attention(_Attending):
    """Writes `log_sums`, and y = softmax(scores) · value."""

    def outputs(self) -> list[Buffer]:
        return [self.y, self.log_sums]


@dataclass(frozen=True)
class AttentionGradient(_Attending):
    """Writes the gradients of the three operands. They and `dy` have the operands' type."""

    dy: Buffer
    d_query: Buffer
    d_key: Buffer
    d_value: Buffer

    def outputs(self) -> list[Buffer]:
        return [self.d_query, self.d_key, self.d_value]


@dataclass(frozen=True)
class MaxPool(Op):
    """The largest value under each position of a `kernel`, or NaN if one is NaN.

    Its buffers may all be bfloat16, and so may those of its gradient.
    """

    x: Buffer
    out: Buffer
    kernel: tuple[int, ...]
    windows: Windows


@dataclass(frozen=True)
class MaxPoolGradient(Op):
    """Adds each of `dy` where `x` first equals the pooled `y` in that window, in memory order."""

    x: Buffer
    y: Buffer
    dy: Buffer
    out: Buffer
    kernel: tuple[int, ...]
    windows: Windows


@dataclass(frozen=True)
class Gather(Op):
    """out[:, i] = the sum over j of weights[i, j] * x[:, indices[i, j]], for three axes.

    An index that is not a row of `x` gives NaN. `transposed` gives the gradient instead: it adds
    weights[i, j] * x[:, i] to out[:, indices[i, j]], in the order of i and j.
    """

    x: Buffer
    indices: Buffer
    weights: Buffer | None
    out: Buffer
    transposed: bool = False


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
