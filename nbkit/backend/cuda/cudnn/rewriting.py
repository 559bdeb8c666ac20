"""Puts cuDNN's calls into a plan, with as few element-wise passes around them as can be.

A weight is laid out once, for a convolution and its gradient. What cuDNN leaves of a convolution
joins the element-wise program that comes next, if that one reads the result.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from nbkit.backend import ops
from nbkit.backend.buffer import BFLOAT16, Buffer, Shape
from nbkit.backend.cuda.cudnn import calls
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.elementwise import (
    Apply,
    Constant,
    Elementwise,
    Function,
    Layout,
    Read,
    Reduce,
    Value,
    Write,
)
from nbkit.backend.flop import flop


class Rewriter:
    """Takes a plan's operations in order. `result` then gives others that do the same."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._operations: list[ops.Op] = []
        self._copies: list[tuple[Buffer, Buffer]] = []
        """Weights that have not changed since, each with its copy."""
        self._bypassed: list[ops.Op] = []
        """Conversions of weights, which their copies may have made needless."""
        self._unfinished: ops.Convolve | None = None

    def add(self, op: ops.Op) -> None:
        """Add an operation that our kernels run."""
        if self._unfinished:
            unfinished, self._unfinished = self._unfinished, None
            if isinstance(op, Elementwise) and self._can_join(unfinished, op):
                op = _joined(unfinished, op)
            else:
                self.add(_finish(unfinished, unfinished.out.shape))
        written = op.outputs()
        self._copies = [each for each in self._copies if not self._gpu.overlap(each[:1], written)]
        self._operations.append(op)

    def add_call(self, op: ops.Op, offer: ops.Op, **plan: Any) -> None:
        """Add an operation, of which cuDNN does one of the `offers`, with a `CudnnOp`'s plan."""
        names: dict[str, Any] = {"layer": op.layer, "label": op.label or type(op).__name__}
        if isinstance(op, ops.WeightGradient) and op.sums:
            summed = op.image if op.sums_image else op.features
            values, sums = (Read(summed, Layout.dense(summed.shape)),), (Reduce(0, op.sums),)
            pixels = tuple(range(len(summed.shape) - 1))
            self.add(Elementwise(summed.shape, values, (), sums, pixels, **names))
        call, *after = calls.translate(offer, lambda copy: self._copied(copy, op.layer))
        for part in replace(call, flop=flop(op), **plan), *after:
            self.add(replace(part, **names))
        if isinstance(op, ops.Convolve) and replace(offer, **names) != replace(op, **names):
            self._unfinished = op

    def result(self) -> list[ops.Op]:
        if self._unfinished:
            self._operations.append(_finish(self._unfinished, self._unfinished.out.shape))
        uses = Counter(buffer.storage for op in self._operations for buffer in op.buffers())
        needless = {id(op) for op in self._bypassed if uses[op.outputs()[0].storage] == 1}
        return [op for op in self._operations if id(op) not in needless]

    def _copied(self, copy: Elementwise, layer: str) -> Buffer:
        """Return a buffer with the result of a copy, which is added unless it was made before."""
        (read,), (out,) = copy.values, copy.outputs()
        assert isinstance(read, Read)
        for source, made in self._copies:
            if source.storage is read.buffer.storage and made.shape == out.shape:
                return made
        match self._operations[-1:]:
            case [Elementwise(shape, [Read(wide, first)], [Write(_, narrow, second)], []) as last]:
                is_whole = first == second == Layout.dense(shape) and math.prod(shape) == out.size
                is_working = narrow.dtype == BFLOAT16 and narrow.storage.array is None
                if is_whole and is_working and narrow.storage is read.buffer.storage:
                    self._bypassed.append(last)
                    copy = replace(copy, values=(Read(wide, read.layout),))
        self.add(replace(copy, layer=layer))
        self._copies.append((read.buffer, out))
        return out

    def _can_join(self, op: ops.Convolve, program: Elementwise) -> bool:
        out, shape = op.out, program.shape
        reads = [
            v for v in program.values if isinstance(v, Read) and v.buffer.storage is out.storage
        ]
        return (
            out.storage.array is None
            and (math.prod(shape), shape[-1:]) == (out.size, out.shape[-1:])
            and {read.layout for read in reads} == {Layout.dense(shape)}
            and not self._gpu.overlap(program.outputs(), _finish(op, shape).buffers())
        )


def _finish(op: ops.Convolve, shape: Shape) -> Elementwise:
    """Return what makes a convolution's result of its bare product, in place.

    `shape` is any that has the result's size and channels.
    """
    dense = Layout.dense(shape)
    values: list[Value] = [Read(op.out, dense)]

    def apply(function: Function, *others: Value) -> None:
        places = range(len(values) - 1, len(values) + len(others))
        values.extend([*others, Apply(function, tuple(places))])

    def slope(activation: ops.Activation) -> list[Value]:
        return [Constant(activation.slope)] if activation.curve is ops.ActivationKind.LEAKY else []

    if op.bias is not None:
        apply(Function.ADD, Read(op.bias, Layout((0,) * (len(shape) - 1) + (1,))))
    if op.addend is not None:
        apply(Function.ADD, Read(op.addend, dense))
    if op.activation != ops.IDENTITY:
        apply(Function[op.activation.curve.name], *slope(op.activation))
    if op.gate is not None:
        gradient = Function[f"{op.gate_activation.curve.name}_GRADIENT"]
        apply(gradient, Read(op.gate, dense), *slope(op.gate_activation))
    writes = (Write(len(values) - 1, op.out, dense),)
    return Elementwise(shape, tuple(values), writes, layer=op.layer)


def _joined(op: ops.Convolve, program: Elementwise) -> Elementwise:
    """Return one program that finishes a convolution, and goes on with the result as stored."""
    first = _finish(op, program.shape)
    values, moved = list(first.values), list[int]()
    if op.out.dtype == BFLOAT16:
        values.append(Apply(Function.BFLOAT16, (len(values) - 1,)))
    result = len(values) - 1
    for value in program.values:
        if isinstance(value, Read) and value.buffer.storage is op.out.storage:
            moved.append(result)
            continue
        if isinstance(value, Apply):
            value = Apply(value.function, tuple(moved[place] for place in value.arguments))
        moved.append(len(values))
        values.append(value)
    writes = tuple(write._replace(value=moved[write.value]) for write in program.writes)
    reductions = tuple(each._replace(value=moved[each.value]) for each in program.reductions)
    return replace(
        first,
        values=tuple(values),
        writes=first.writes + writes,
        reductions=reductions,
        axes=program.axes,
    )
