"""The layers that multiply by a weight: all three are one convolution operation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, ClassVar

from nbkit.backend import Buffer, Shape, ops
from nbkit.base import checks
from nbkit.base.arguments import argument
from nbkit.nn.layer import Layer, ShapeError, Uniform, image_shape
from nbkit.nn.parameter import Parameter
from nbkit.nn.receptive_field import ReceptiveField
from nbkit.nn.recording import Backward, Recording


class _Weighted(Layer):
    _transposed: ClassVar[bool] = False

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Catch PyTorch's order of arguments, which starts with the number of inputs."""
        kind = type(self).__name__
        names = [name for name, declared in self._declared.items() if not declared.kw_only]
        fix = f"The number of inputs is inferred, so leave it out: {kind}({', '.join(names[:2])})."
        repeated = {*names[1 : len(args)], *["kernel_size"] * (len(args) > 1)} & kwargs.keys()
        if len(args) > len(names) or repeated or {"in_channels", "in_features"} & kwargs.keys():
            raise TypeError(f"{kind} got too many arguments. {fix}")
        if len(args) > 2 and all(isinstance(value, int) for value in args[:3]):
            outputs, kernel, stride = args[:3]
            is_huge = kernel >= 8 and kernel % 2 == 0 and kernel > 2 * stride
            if is_huge or (outputs in (1, 3) and stride in (3, 5, 7) and kernel > 3):
                checks.warn(
                    f"{kind}{args} makes {outputs} channels, with a kernel of {kernel} and a "
                    f"stride of {stride}. {fix} If you meant it, write kernel={kernel}, "
                    f"stride={stride}."
                )

    def _window(self) -> ops.Window:
        return ops.Window()

    def _check_channels(self, shape: Shape) -> None:
        if self.input_shape is not None and shape[-1] != self.input_shape[-1]:
            is_first = len(shape) == 3 and shape[0] == self.input_shape[-1]
            fix = ": move them there with batch.transpose(0, 2, 3, 1)" * is_first
            raise ShapeError(
                f"{self!r} was built for {self.input_shape[-1]} input channels, but gets "
                f"{shape[-1]} (shape {shape}). Channels come last{fix}."
            )

    @staticmethod
    def _initial(weight: Shape, outputs: int, uniform: Uniform) -> Mapping[str, Parameter]:
        """PyTorch's default: uniform within one over the root of the fan-in."""
        bound = 1 / math.sqrt(math.prod(weight[:-1]))
        axes = (3, 2, 0, 1) if len(weight) == 4 else (1, 0)
        return {
            "weight": Parameter(bound * uniform(weight), axes),
            "bias": Parameter(bound * uniform((outputs,))),
        }

    def _record(self, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
        plan, window, transposed = recording.plan, self._window(), self._transposed
        weight, bias = self.params["weight"], self.params["bias"]
        kernel = _as_images(Buffer.of(weight.value), leading=True)
        y = plan.buffer((x.shape[0], *self.output_shape(x.shape[1:])))
        source = _as_images(x)
        plan.add(
            ops.Convolve(source, kernel, _as_images(y), window, transposed, Buffer.of(bias.value))
        )

        def backward(dy: Buffer, wanted: bool) -> Buffer | None:
            dy = _as_images(dy)
            image, features = (dy, source) if transposed else (source, dy)
            plan.add(ops.ChannelSum(dy, Buffer.of(bias.grad)))
            gradient = Buffer.of(weight.grad).reshape(*kernel.shape)
            plan.add(ops.WeightGradient(image, features, gradient, window))
            if not wanted:
                return None
            dx = plan.buffer(x.shape)
            plan.add(ops.Convolve(dy, kernel, _as_images(dx), window, not transposed))
            return dx

        return y, backward


def _as_images(buffer: Buffer, leading: bool = False) -> Buffer:
    """Vectors are images of one pixel, and a matrix is a 1×1 kernel."""
    if len(buffer.shape) == 4:
        return buffer
    rows, columns = buffer.size // buffer.shape[-1], buffer.shape[-1]
    return buffer.reshape(1, 1, rows, columns) if leading else buffer.reshape(rows, 1, 1, columns)


def _padding(label: str, value: Any) -> int | str:
    if isinstance(value, str):
        if value != "same":
            raise ValueError(f"{label} must be 'same' or a number of pixels, but got {value!r}.")
        return value
    return checks.integer(label, value, at_least=0)


class Conv(_Weighted):
    """A 2-D convolution, as `torch.nn.Conv2d`. The number of input channels is inferred.

    Args:
        out_channels: The number of filters.
        kernel: The side of each filter.
        stride: The distance between the filters' positions.
        padding: Zeros added to each side. "same" is `dilation * (kernel - 1) // 2`, at any stride.
        dilation: The distance between a filter's taps.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Conv(32, 3, stride=2).output_shape((64, 64, 3))
        (32, 32, 32)
    """

    out_channels: int = argument(at_least=1)
    kernel: int = argument(at_least=1)
    stride: int = argument(default=1, at_least=1)
    padding: int | str = argument(default="same", check=_padding)
    dilation: int = argument(default=1, at_least=1)

    def _span(self) -> int:
        return self.dilation * (self.kernel - 1)

    def _window(self) -> ops.Window:
        padding = self._span() // 2 if isinstance(self.padding, str) else self.padding
        return ops.Window(self.stride, padding, self.dilation)

    def output_shape(self, shape: Shape) -> Shape:
        height, width, _ = image_shape(self, shape)
        self._check_channels(shape)
        lost = self._span() - 2 * self._window().padding
        if min(height, width) <= lost:
            raise ShapeError(
                f"{self!r} needs at least {lost + 1}×{lost + 1} pixels, but gets "
                f"{height}×{width}. Use larger inputs or more padding."
            )
        rows, columns = ((side - lost - 1) // self.stride + 1 for side in (height, width))
        return rows, columns, self.out_channels

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Parameter]:
        weight = self.kernel, self.kernel, shape[2], self.out_channels
        return self._initial(weight, self.out_channels, uniform)

    def _receptive_field(self) -> ReceptiveField:
        padding = self._window().padding
        halo = max(padding, self._span() - padding)
        return ReceptiveField(Fraction(1, self.stride), self.stride, Fraction(halo))


class ConvTranspose(_Weighted):
    """A transposed convolution, as `torch.nn.ConvTranspose2d`. The input channels are inferred.

    Args:
        out_channels: The number of output channels.
        kernel: The side of each filter.
        stride: How many times larger the output is.
        padding: Pixels taken off each side of the output.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.ConvTranspose(3, 4, stride=2, padding=1).output_shape((16, 16, 8))
        (32, 32, 3)
    """

    out_channels: int = argument(at_least=1)
    kernel: int = argument(at_least=1)
    stride: int = argument(default=1, at_least=1)
    padding: int = argument(default=0, at_least=0)

    _transposed = True

    def _window(self) -> ops.Window:
        return ops.Window(self.stride, self.padding)

    def output_shape(self, shape: Shape) -> Shape:
        height, width, _ = image_shape(self, shape)
        self._check_channels(shape)
        extra = self.kernel - 2 * self.padding
        rows, columns = ((side - 1) * self.stride + extra for side in (height, width))
        if min(rows, columns) < 1:
            raise ShapeError(f"{self!r} leaves nothing of {height}×{width}. Use less padding.")
        return rows, columns, self.out_channels

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Parameter]:
        weight = self.kernel, self.kernel, self.out_channels, shape[2]
        return self._initial(weight, self.out_channels, uniform)

    def _receptive_field(self) -> ReceptiveField:
        halo = max(self.padding, self.kernel - 1 - self.padding)
        return ReceptiveField(Fraction(self.stride), 1, Fraction(halo, self.stride))


class Dense(_Weighted):
    """A linear map of the last axis, as `torch.nn.Linear`. On an image it mixes the channels.

    Args:
        units: The number of outputs. The number of inputs is inferred.
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> nk.Dense(10).output_shape((784,))
        (10,)
    """

    units: int = argument(at_least=1)

    def output_shape(self, shape: Shape) -> Shape:
        self._check_channels(shape)
        return (*shape[:-1], self.units)

    def make_params(self, shape: Shape, uniform: Uniform) -> Mapping[str, Parameter]:
        return self._initial((shape[-1], self.units), self.units, uniform)
