"""Which operations are for cuDNN, and each of those as one call of it.

cuDNN gets operands and results of one type, as its precompiled kernels take them. Those can also
add a bias and an addend, and apply a ReLU. Our element-wise kernels lay out the weights for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbkit.backend import elementwise, ops
from nbkit.backend.buffer import BFLOAT16, Buffer, DType, Shape, Storage
from nbkit.backend.cuda.sources import VECTORS
from nbkit.backend.elementwise import Elementwise, Layout, Read, Write
from nbkit.backend.flop import flop

FEWEST_FLOP = 2**31
"""Below this, our kernel's single launch is worth more than cuDNN's quicker arithmetic."""
GROUPED_SHARE = 1 / 16
"""Of that, for grouped convolutions, for which our kernels use no tensor cores."""
_HEADS_FIRST = 0, 2, 1, 3
_RELU = ops.Activation(slope=0.0)


class TensorLayout(NamedTuple):
    dims: Shape
    strides: Shape
    dtype: DType


class CudnnCall(NamedTuple):
    """A method of cuDNN's graphs, with its arguments by name. Equal calls share a plan."""

    method: str
    inputs: tuple[tuple[str, TensorLayout], ...]
    outputs: tuple[TensorLayout, ...]
    options: tuple[tuple[str, Any], ...]
    epilogue: tuple[str, ...] = ()
    """Further methods. Each takes the result so far, and any input that has its name."""

    def without_sizes(self) -> CudnnCall:
        """Return what a layer's call has in common with itself on other images: its weight."""
        weights = tuple(each for each in self.inputs if each[0] in ("weight", "filter"))
        return self._replace(inputs=weights, outputs=()) if weights else self


@dataclass(frozen=True)
class CudnnOp(ops.Op):
    """A call on buffers: those of its inputs, and then those of its outputs."""

    call: CudnnCall
    operands: tuple[Buffer, ...]
    flop: int = 0
    graph: Any = None
    workspace_bytes: int = 0

    def buffers(self) -> list[Buffer]:
        return list(self.operands)

    def outputs(self) -> list[Buffer]:
        return list(self.operands[len(self.call.inputs) :])


def suits(op: ops.Op, fewest_flop: float, version: int) -> bool:
    """Return whether an operation is for cuDNN. Only shapes and types count, so runs replay."""
    match op:
        case ops.Convolve() | ops.WeightGradient() if len(op.windows) == 1:
            return False
        case ops.Convolve():
            operands, fewest_flop = [op.x, op.out], fewest_flop * _share(op.groups)
        case ops.WeightGradient():
            operands, fewest_flop = [op.image, op.features], fewest_flop * _share(op.groups)
        case ops.Matmul():
            operands = [op.a, op.b, op.out]
        case ops.Attention() | ops.AttentionGradient():
            # cuDNN has none in float32, and promises nothing for a query that sees no key.
            if op.query.dtype != BFLOAT16 or op.mask is not None:
                return False
            # The frontend gives the gradient an attribute that earlier versions refuse.
            if isinstance(op, ops.AttentionGradient) and version < 92200:
                return False
            operands = [op.query, op.value]
        case _:
            return False
    dtype = operands[0].dtype
    is_even = all(each.dtype == dtype and each.shape[-1] % VECTORS[dtype] == 0 for each in operands)
    return is_even and flop(op) >= fewest_flop


def _share(groups: int) -> float:
    return 1 if groups == 1 else GROUPED_SHARE


def offers(op: ops.Op) -> list[ops.Op]:
    """Return what to ask of cuDNN for an operation that `suits`: all of it, or its bare product."""
    if isinstance(op, ops.Convolve):
        bare = ops.Convolve(op.x, op.weight, op.out, op.windows, op.transposed)
        fuses = op.bias and not (op.transposed or op.gate) and op.groups == 1
        fuses = fuses and op.activation in (ops.IDENTITY, _RELU)
        return [op, bare] if fuses and (op.addend or op.x).dtype == op.x.dtype else [bare]
    return [replace(op, sums=None) if isinstance(op, ops.WeightGradient) else op]


def translate(
    op: ops.Op, copied: Callable[[Elementwise], Buffer] = lambda copy: copy.outputs()[0]
) -> tuple[CudnnOp, *tuple[Elementwise, ...]]:
    """Return the call for one of the `offers`, and what must follow it.

    `copied` gets each copy that must come first, and returns a buffer with its result.
    """
    match op:
        case ops.Convolve():
            return (_convolution(op, copied),)
        case ops.WeightGradient():
            weight = _unallocated(_filters_first(op.out), op.image.dtype)
            inputs = {"image": op.image, "loss": op.features}
            made = _sliding_call("conv_wgrad", inputs, weight, op.windows)
            return made, _transpose(weight, op.out, weight.size // weight.shape[0])
        case ops.Matmul():
            return (_call("matmul", {"A": op.a, "B": op.b}, [op.out], (0, 1, 2)),)
    assert isinstance(op, ops.Attention | ops.AttentionGradient)
    method, inputs = "sdpa", {"q": op.query, "k": op.key, "v": op.value}
    options: dict[str, Any] = {"attn_scale": float(op.scale), "use_causal_mask": bool(op.causal)}
    if isinstance(op, ops.Attention):
        options["generate_stats"] = True
    else:
        method, options["use_deterministic_algorithm"] = "sdpa_backward", True
        inputs |= {"o": op.y, "dO": op.dy, "stats": op.log_sums}
    return (_call(method, inputs, op.outputs(), _HEADS_FIRST, **options),)


def _convolution(op: ops.Convolve, copied: Callable[[Elementwise], Buffer]) -> CudnnOp:
    weight = _unallocated(_filters_first(op.weight), op.weight.dtype)
    weight = copied(_transpose(op.weight, weight, weight.shape[0]))
    method, inputs = "conv_fprop", {"image": op.x, "weight": weight}
    if op.transposed:
        method, inputs = "conv_dgrad", {"loss": op.x, "filter": weight}
    added = {"add": op.addend} if op.addend else {}
    if op.bias:
        bias = _unallocated((*(1 for _ in op.out.shape[1:]), op.bias.size), op.out.dtype)
        added["bias"] = copied(elementwise.copy(op.bias, bias))
    epilogue = *added, *["relu"] * (op.activation == _RELU)
    return _sliding_call(method, inputs | added, op.out, op.windows, epilogue)


def _sliding_call(
    method: str,
    inputs: dict[str, Buffer],
    out: Buffer,
    windows: ops.Windows,
    epilogue: tuple[str, ...] = (),
) -> CudnnOp:
    channels_first = 0, len(windows) + 1, *range(1, len(windows) + 1)
    sliding = dict(zip(ops.Window._fields, zip(*windows, strict=True), strict=True))
    return _call(method, inputs, [out], channels_first, epilogue, **sliding)


def _call(
    method: str,
    inputs: dict[str, Buffer],
    outputs: list[Buffer],
    order: Shape,
    epilogue: tuple[str, ...] = (),
    **options: Any,
) -> CudnnOp:
    """`order` gives our axes in cuDNN's order. A buffer with fewer just gets a last of 1."""

    def tensor(buffer: Buffer) -> TensorLayout:
        shape, axes = buffer.shape, order
        if len(shape) < len(order):
            shape, axes = (*shape, 1), tuple(sorted(order))
        strides = Layout.dense(shape).strides
        return TensorLayout(
            tuple(shape[a] for a in axes), tuple(strides[a] for a in axes), buffer.dtype
        )

    named = tuple((name, tensor(buffer)) for name, buffer in inputs.items())
    call = CudnnCall(method, named, tuple(map(tensor, outputs)), tuple(options.items()), epilogue)
    return CudnnOp(call, (*inputs.values(), *outputs))


def _unallocated(shape: Shape, dtype: DType) -> Buffer:
    return Buffer(Storage(math.prod(shape), dtype=dtype), shape)


def _filters_first(weight: Buffer) -> Shape:
    """Return the shape that cuDNN wants for a weight, beside images whose channels are last."""
    return weight.shape[-1], *weight.shape[:-1]


def _transpose(matrix: Buffer, out: Buffer, rows: int) -> Elementwise:
    """`rows` are those of `out`."""
    shape = rows, out.size // rows
    reads, writes = (Read(matrix, Layout((1, rows))),), (Write(0, out, Layout.dense(shape)),)
    return Elementwise(shape, reads, writes, label="Copy")
