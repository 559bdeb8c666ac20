"""Functions that multiply by a weight, or look one up."""

from __future__ import annotations

import operator
from typing import Any

from nbkit.backend import Shape
from nbkit.backend.ops import Window
from nbkit.base import checks
from nbkit.functional import operators
from nbkit.functional.shapes import pad_ends
from nbkit.functional.tensor import method, node, traced
from nbkit.graph import primitives
from nbkit.graph.node import Node, ShapeError
from nbkit.graph.spatial import (
    AXES,
    PerAxis,
    Windows,
    covered,
    is_image,
    per_axis,
    to_kernel_layout,
    written,
)


def images(kind: str, x: Any, rank: int | None) -> tuple[Node, str]:
    """Return a batch with so many spatial axes, or with any, and the name of its function."""
    x = node(x)
    given, rank = len(x.shape) - 2, rank or (3 if len(x.shape) == 5 else 2)
    if given != rank:
        fix = f" Use {kind}{given}d." * is_image(x.shape[1:])
        raise ShapeError(
            f"{kind}{rank}d takes {'images' if rank == 2 else 'volumes'} of (batch, {AXES[rank]}, "
            f"channels), not {x.shape}.{fix}"
        )
    return x, f"{kind}{rank}d"


def windows_of(
    name: str, rank: int, stride: PerAxis, padding: PerAxis, dilation: PerAxis = 1
) -> Windows:
    strides = per_axis(f"{name}: stride", stride, rank)
    paddings = per_axis(f"{name}: padding", padding, rank, 0)
    return tuple(map(Window, strides, paddings, per_axis(f"{name}: dilation", dilation, rank)))


def slid(name: str, x: Node, kernel: Shape, windows: Windows, channels: int) -> Shape:
    """Return the shape that sliding a kernel over images gives."""
    given, least = x.shape[1:-1], covered((1,) * len(kernel), kernel, windows)
    sides = [(a - b) // w.stride + 1 for a, b, w in zip(given, least, windows, strict=True)]
    if min(sides) < 1:
        raise ShapeError(
            f"{name} needs at least {written(least)} pixels, but gets {written(given)}. Use larger "
            "inputs or more padding."
        )
    return (x.shape[0], *sides, channels)


def _bias(name: str, bias: Any, outputs: int) -> Node | None:
    bias = None if bias is False else bias  # As a layer with none gives it.
    if bias is not None and (bias := node(bias)).shape != (outputs,):
        raise ShapeError(f"{name} needs a bias of shape ({outputs},), not {bias.shape}.")
    return bias


def _kernel(name: str, x: Node, weight: Any, groups: Any, transposed: bool) -> tuple[Node, int]:
    """Return a weight in the back ends' layout, and the number of output channels."""
    weight, groups = node(weight), checks.integer(f"{name}: groups", groups, at_least=1)
    if len(weight.shape) == len(x.shape) and weight.shape[0] % groups == 0:
        inputs, outputs = (weight.shape[1] * groups, weight.shape[0])[:: -1 if transposed else 1]
        if inputs == x.shape[-1]:
            return primitives.permute(weight, to_kernel_layout(len(x.shape))), outputs
    layout = "in, out / groups" if transposed else "out, in / groups"
    raise ShapeError(
        f"{name} with groups={groups} cannot take images of shape {x.shape} with a weight of shape "
        f"{weight.shape}. Channels come last, and the weight is ({layout}, "
        f"{AXES[len(x.shape) - 2]})."
    )


@traced
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    rank: int | None = None,
) -> Any:
    """Return `conv2d` or `conv3d`: the one for `rank` spatial axes, by default those of `x`."""
    x, name = images("conv", x, rank)
    rank = len(x.shape) - 2
    kernel, outputs = _kernel(name, x, weight, groups, transposed=False)
    if isinstance(padding, str):
        is_same = checks.choice(f"{name}: padding", padding, ["same", "valid"]) == "same"
        steps = per_axis(f"{name}: dilation", dilation, rank)
        totals = [is_same * step * (kernel.shape[axis] - 1) for axis, step in enumerate(steps)]
        x = node(pad_ends(x, [total % 2 for total in totals]))
        padding = [total // 2 for total in totals]
    windows = windows_of(name, rank, stride, padding, dilation)
    shape = slid(name, x, kernel.shape[:-2], windows, outputs)
    return primitives.convolve(x, kernel, _bias(name, bias, outputs), shape, windows)


@traced
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    rank: int | None = None,
) -> Any:
    """Return `conv_transpose2d` or `conv_transpose3d`, chosen as `conv` chooses."""
    x, name = images("conv_transpose", x, rank)
    windows = windows_of(name, len(x.shape) - 2, stride, padding, dilation)
    kernel, outputs = _kernel(name, x, weight, groups, transposed=True)
    extra = per_axis(f"{name}: output_padding", output_padding, len(windows), 0)
    if any(more >= window.stride for more, window in zip(extra, windows, strict=True)):
        raise ValueError(f"{name}: output_padding={output_padding} must be less than the stride.")
    sides = list(map(operator.add, covered(x.shape[1:-1], kernel.shape[:-2], windows), extra))
    if min(sides) < 1:
        raise ShapeError(f"{name} leaves nothing of {written(x.shape[1:-1])}. Use less padding.")
    shape = (x.shape[0], *sides, outputs)
    return primitives.convolve(x, kernel, _bias(name, bias, outputs), shape, windows, True)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Any:
    """Return the convolution of images with a weight.

    Args:
        x: Images.
        weight: Of shape `(out, in / groups, height, width)`.
        bias: Of shape `(out,)`, or None.
        stride, dilation: A number, or a pair for down and across.
        padding: Zeros added to each side, likewise, or "same" or "valid".
        groups: The number of groups of channels that are convolved separately.

    Example:
        >>> F.conv2d(np.ones((1, 8, 8, 3)), np.ones((5, 3, 3, 3)), padding=1).shape
        (1, 8, 8, 5)
    """
    return conv(x, weight, bias, stride, padding, dilation, groups, 2)


def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Any:
    """Return the convolution of volumes with a weight.

    Args:
        x: Volumes.
        weight: Of shape `(out, in / groups, depth, height, width)`.
        bias, groups: As for `conv2d`.
        stride, padding, dilation: As for `conv2d`, with three numbers in place of a pair.

    Example:
        >>> F.conv3d(np.ones((1, 4, 8, 8, 3)), np.ones((5, 3, 1, 3, 3)), padding=(0, 1, 1)).shape
        (1, 4, 8, 8, 5)
    """
    return conv(x, weight, bias, stride, padding, dilation, groups, 3)


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Any:
    """Return the transposed convolution of images, which with the same weight mirrors `conv2d`.

    Args:
        x: Images.
        weight: Of shape `(in, out / groups, height, width)`.
        bias: Of shape `(out,)`, or None.
        stride, dilation: A number, or a pair for down and across.
        padding: Pixels taken off each side of the output, likewise.
        output_padding: Pixels added at the bottom and right, fewer than the stride.
        groups: The number of groups of channels that are convolved separately.

    Example:
        >>> F.conv_transpose2d(np.ones((1, 4, 4, 5)), np.ones((5, 3, 2, 2)), stride=2).shape
        (1, 8, 8, 3)
    """
    return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation, 2)


def conv_transpose3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Any:
    """Return the transposed convolution of volumes, which with the same weight mirrors `conv3d`.

    Args:
        x: Volumes.
        weight: Of shape `(in, out / groups, depth, height, width)`.
        bias, groups: As for `conv_transpose2d`.
        stride, padding, output_padding, dilation: As for `conv_transpose2d`, with three numbers in
            place of a pair.

    Example:
        >>> F.conv_transpose3d(np.ones((1, 2, 4, 4, 5)), np.ones((5, 3, 2, 2, 2)), stride=2).shape
        (1, 4, 8, 8, 3)
    """
    return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation, 3)


@traced
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """Return `x @ weight.T + bias`. On images it mixes the channels.

    Args:
        x: A tensor.
        weight: Of shape `(out, in)`.
        bias: Of shape `(out,)`, or None.

    Example:
        >>> F.linear([[1.0, 2.0]], [[3.0, 4.0]], [5.0]).tolist()
        [[16.0]]
    """
    x, weight = node(x), node(weight)
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear cannot take a tensor of shape {x.shape} with a weight of shape "
            f"{weight.shape}. The weight is (out, in), and in is the tensor's last size."
        )
    bias = _bias("linear", bias, weight.shape[0])
    return operators.times_matrix(x, primitives.permute(weight, (1, 0)), bias)


@method
def matmul(a: Any, b: Any) -> Any:
    """Return `a @ b`: the product of two matrices, or of two stacks of them.

    Args:
        a, b: Tensors whose last two axes are matrices. The other axes are broadcast.

    Example:
        >>> F.matmul(np.ones((7, 2, 3)), np.ones((3, 4))).shape
        (7, 2, 4)
    """
    return operators.matmul(node(a), node(b))


@traced
def embedding(indices: Any, weight: Any) -> Any:
    """Return the rows of a table that indices name. An index that names no row gives NaN.

    Args:
        indices: A tensor of whole numbers, such as the result of `argmin`.
        weight: The table, of shape `(rows, features)`.

    Example:
        >>> F.embedding([1, 0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
        [[3.0, 4.0], [1.0, 2.0]]
    """
    if len((weight := node(weight)).shape) != 2:
        raise ShapeError(
            f"embedding takes the indices and then a table of (rows, features), not {weight.shape}."
        )
    return operators.take(weight, 0, node(indices))
