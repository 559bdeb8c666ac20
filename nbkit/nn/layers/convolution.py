"""The layers that multiply by a weight: all three are one convolution operation."""

from __future__ import annotations

import contextvars
import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import nbkit.functional as F
from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.base.arguments import argument
from nbkit.functional.products import conv, conv_transpose
from nbkit.functional.shapes import PADDING_MODES
from nbkit.functional.tensor import Operand, node
from nbkit.graph.node import Node, ShapeError
from nbkit.graph.spatial import (
    PerAxis,
    described,
    from_kernel_layout,
    image_sides,
    one_or_each,
    per_axis,
)
from nbkit.graph.trace import current
from nbkit.nn.layer_base import Uniform
from nbkit.nn.layers.weighted import Weighted
from nbkit.nn.parameter import Parameter


class _Linear(Weighted):
    bias: bool = argument(default=True, kw_only=True)
    _stored_if_given: ClassVar[tuple[str, ...]] = ("bias",)
    _decide_weights = "bias", "out_channels", "kernel", "groups", "units"

    def _arguments(self) -> dict[str, Any]:
        """Describe a copy without weights, and outside any trace, where `bias` is the flag."""
        unbuilt = copy.copy(self)
        unbuilt.params = {}
        return contextvars.Context().run(super(_Linear, unbuilt)._arguments)

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Catch PyTorch's order of arguments, which starts with the number of inputs."""
        kind = type(self).__name__
        names = [name for name, declared in self._declared.items() if not declared.kw_only]
        fix = f"The number of inputs is inferred, so leave it out: {kind}({', '.join(names[:2])})."
        repeated = {*names[1 : len(args)], *["kernel_size"] * (len(args) > 1)} & kwargs.keys()
        if len(args) > len(names) or repeated or {"in_channels", "in_features"} & kwargs.keys():
            raise TypeError(f"{kind} got too many arguments. {fix}")
        third = args[2][-1:] if len(args) > 2 and isinstance(args[2], tuple) else args[2:3]
        if third and all(isinstance(value, int) for value in (*args[:2], *third)):
            outputs, kernel, stride = *args[:2], *third
            is_huge = kernel >= 8 and kernel % 2 == 0 and kernel > 2 * stride
            if is_huge or (outputs in (1, 3) and stride in (3, 5, 7) and kernel > 3):
                checks.warn(
                    f"{kind}{args} makes {outputs} channels, with a kernel of {kernel} and a "
                    f"stride of {args[2]}. {fix} If you meant it, write kernel={kernel}, "
                    f"stride={args[2]}."
                )

    def _initial(self, shape: Shape, outputs: int, uniform: Uniform) -> Mapping[str, Parameter]:
        """PyTorch's default: uniform within one over the root of the fan-in."""
        bound = 1 / math.sqrt(math.prod(shape[:-1]))
        weight = Parameter(bound * uniform(shape))
        weight.axes = from_kernel_layout(len(shape))
        if not vars(self)["bias"]:
            return {"weight": weight}
        return {"weight": weight, "bias": Parameter(bound * uniform((outputs,)))}


class _LaterBias(Operand):
    """The bias of a layer that `forward` has not called yet: true, but of no use as a tensor."""

    def __init__(self, layer: _Linear) -> None:
        self._layer = layer

    def __node__(self) -> Node:
        return node(self._layer._parameter("bias"))


def _bias(layer: _Linear) -> Any:
    """The bias, or False if there is none. Until the layer is built, whether it will have one."""
    if "bias" in vars(layer).get("params", ()):
        return layer.params["bias"]
    return vars(layer)["bias"] and (True if current() is None else _LaterBias(layer))


# The name is also that of the argument, which the class has declared by now.
_Linear.bias = property(_bias, lambda layer, value: vars(layer).update(bias=value))  # type: ignore[assignment]


def _padding_mode(label: str, value: Any) -> str:
    return checks.choice(label, value, ["zeros", *PADDING_MODES])


def _padding(label: str, value: Any) -> PerAxis | str:
    if isinstance(value, str):
        if value != "same":
            raise ValueError(f"{label} must be 'same' or a number of pixels, but got {value!r}.")
        return value
    return padding_pixels(label, value)


def padding_pixels(label: str, value: Any) -> PerAxis:
    return one_or_each(label, value, at_least=0)


class _Sliding(_Linear):
    """A layer whose weight has an axis for each spatial axis of the input it was built for."""

    def _per_axis(self, name: str, sample: Shape, at_least: int = 1) -> Shape:
        label, rank = f"{type(self).__name__}: {name}", len(image_sides(self, sample))
        return per_axis(label, getattr(self, name), rank, at_least)

    def _check_channels(self, x: Any) -> None:
        sample, own = x.shape[1:], len(self.weight.shape) - 2
        if len(image_sides(self, sample)) != own:
            raise ShapeError(
                f"{self!r} was built for {described(own)}, but gets a sample of shape {sample}. "
                f"Its weights do not fit {described(len(sample) - 1)}: those need a new model."
            )
        super()._check_channels(x)


class Conv(_Sliding):
    """A convolution of images or volumes, as `torch.nn.Conv2d` or `Conv3d`.

    The input tells which, and how many channels come in. `kernel`, `stride`, `padding` and
    `dilation` are each one number, or one for each spatial axis.

    Args:
        out_channels: The number of filters.
        kernel: The side of each filter.
        stride: The distance between the filters' positions.
        padding: Pixels added to each side. "same" is `dilation * (kernel - 1) // 2`, at any stride.
        dilation: The distance between a filter's taps.
        groups: The number of groups of channels that are convolved separately. With as many as
            there are channels, the convolution is depthwise.
        padding_mode: What the padding holds: "zeros", "reflect", "replicate" or "circular".
        bias: Add a trained number to each output channel.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Conv(32, 3, stride=2).output_shape((64, 64, 3))
        (32, 32, 32)
        >>> nk.Conv(32, (1, 3, 3), stride=(1, 2, 2)).output_shape((10, 64, 64, 1))
        (10, 32, 32, 32)
    """

    out_channels: int = argument(at_least=1)
    kernel: PerAxis = argument(check=one_or_each)
    stride: PerAxis = argument(default=1, check=one_or_each)
    padding: PerAxis | str = argument(default="same", check=_padding)
    dilation: PerAxis = argument(default=1, check=one_or_each)
    groups: int = argument(default=1, at_least=1, kw_only=True)
    padding_mode: str = argument(default="zeros", check=_padding_mode, kw_only=True)
    _stored_if_given = "bias", "groups", "padding_mode"

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Parameter]:
        kernel, channels = self._per_axis("kernel", shape), shape[-1]
        if channels % self.groups or self.out_channels % self.groups:
            raise ShapeError(
                f"{self!r} gets {channels} channels, but groups must divide both those and "
                "out_channels."
            )
        weight = *kernel, channels // self.groups, self.out_channels
        return self._initial(weight, self.out_channels, uniform)

    def forward(self, x: Any) -> Any:
        self._check_channels(x)
        kernel, stride, dilation = (
            self._per_axis(name, x.shape[1:]) for name in ("kernel", "stride", "dilation")
        )
        if self.padding == "same":
            padding = tuple(d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True))
        else:
            padding = self._per_axis("padding", x.shape[1:], 0)
        if self.padding_mode != "zeros":
            x = F.pad(x, [n for n in padding[::-1] for _ in range(2)], self.padding_mode)
            padding = (0,) * len(kernel)
        return conv(x, self.weight, self.params.get("bias"), stride, padding, dilation, self.groups)


class ConvTranspose(_Sliding):
    """A transposed convolution, as `torch.nn.ConvTranspose2d` or `ConvTranspose3d`.

    The input tells which, and how many channels come in. `kernel`, `stride` and `padding` are each
    one number, or one for each spatial axis.

    Args:
        out_channels: The number of output channels.
        kernel: The side of each filter.
        stride: How many times larger the output is.
        padding: Pixels taken off each side of the output.
        bias: Add a trained number to each output channel.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.ConvTranspose(3, 4, stride=2, padding=1).output_shape((16, 16, 8))
        (32, 32, 3)
    """

    out_channels: int = argument(at_least=1)
    kernel: PerAxis = argument(check=one_or_each)
    stride: PerAxis = argument(default=1, check=one_or_each)
    padding: PerAxis = argument(default=0, check=padding_pixels)

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Parameter]:
        kernel = self._per_axis("kernel", shape)
        return self._initial((*kernel, self.out_channels, shape[-1]), self.out_channels, uniform)

    def forward(self, x: Any) -> Any:
        self._check_channels(x)
        bias = self.params.get("bias")
        return conv_transpose(x, self.weight, bias, self.stride, self.padding)


class Dense(_Linear):
    """A linear map of the last axis, as `torch.nn.Linear`. On an image it mixes the channels.

    Args:
        units: The number of outputs. The number of inputs is inferred.
        bias: Add a trained number to each output channel.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Dense(10).output_shape((784,))
        (10,)
    """

    units: int = argument(at_least=1)

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Parameter]:
        if not shape:
            raise ShapeError(f"{self!r} takes a batch of vectors or images, not of single numbers.")
        return self._initial((shape[-1], self.units), self.units, uniform)

    def forward(self, x: Any) -> Any:
        self._check_channels(x)
        return F.linear(x, self.weight, self.params.get("bias"))
