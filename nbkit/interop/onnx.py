"""Writes a graph as an ONNX file."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nbkit.backend.elementwise import Function
from nbkit.base import files
from nbkit.graph.spatial import Windows
from nbkit.interop.export.builder import Builder, Handle, Integer
from nbkit.interop.export.model import Exported, export
from nbkit.nn.layer import Layer

OPSET, IR_VERSION = 17, 8
"""Those of ONNX 1.12, so that programs with an older runtime can open the file."""

_NAMES = {
    Function.SUBTRACT: "Sub",
    Function.MULTIPLY: "Mul",
    Function.DIVIDE: "Div",
    Function.POWER: "Pow",
    Function.MINIMUM: "Min",
    Function.MAXIMUM: "Max",
    Function.LESS_EQUAL: "LessOrEqual",
}
"""Where ONNX's name is not ours."""


def _operator(name: str, swapped: bool = False) -> Callable[..., _Tensor]:
    def apply(self: _Tensor, other: Integer) -> _Tensor:
        operands = self, self.builder.integers([other])
        return self.builder.node(name, *operands[:: -1 if swapped else 1])

    return apply


class _Tensor:
    """A `Handle`, or an `Integer` as a vector of int64. One integer is a vector of one."""

    def __init__(self, builder: OnnxBuilder, name: str) -> None:
        self.builder, self.name = builder, name

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__ = __floordiv__ = _operator("Div")
    __mod__ = _operator("Mod")


class OnnxBuilder(Builder):
    def __init__(self, input_name: str = "input") -> None:
        self.input_name, self._numbers = input_name, itertools.count()
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, np.ndarray] = {}

    def node(self, op: str, *inputs: _Tensor | None, **attributes: Any) -> _Tensor:
        name = f"/{op}_{next(self._numbers)}"
        given = [each.name if each else "" for each in inputs]
        given = given[:-1] if given and not given[-1] else given
        self.nodes.append(helper.make_node(op, given, [name], name, **attributes))
        return _Tensor(self, name)

    def integers(self, values: Sequence[Integer]) -> _Tensor:
        if not any(isinstance(value, _Tensor) for value in values):
            return self.constant(np.array(values, np.int64))
        parts = [v if isinstance(v, _Tensor) else self.integers([v]) for v in values]
        return parts[0] if len(parts) == 1 else self.cat(parts, 0)

    def input(self) -> Handle:
        return _Tensor(self, self.input_name)

    def name(self, x: Handle, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [x.name], [name]))

    def weight(self, key: str, values: np.ndarray, is_trained: bool) -> Handle:
        self.arrays[name := f"model.{key}"] = values.astype(np.float32)
        return _Tensor(self, name)

    def constant(self, values: np.ndarray) -> Handle:
        self.arrays[name := f"/constant_{len(self.arrays)}"] = values
        return _Tensor(self, name)

    def side(self, x: Handle, axis: int) -> Integer:
        return self.node("Shape", x, start=axis, end=axis + 1)

    def arange(self, count: Integer) -> Integer:
        zero, one = (self.constant(np.array(number, np.int64)) for number in (0, 1))
        stop = self.node("Squeeze", self.integers([count]))
        return self.node("Range", zero, stop, one)

    def to_float(self, number: Integer) -> Handle:
        return self.node("Cast", self.integers([number]), to=TensorProto.FLOAT)

    def scaled(self, number: Integer, factor: float) -> Integer:
        wide = self.node("Cast", self.integers([number]), to=TensorProto.DOUBLE)
        return self.to_indices(wide * self.constant(np.array(factor, np.float64)))

    def to_indices(self, x: Handle) -> Integer:
        return self.node("Cast", x, to=TensorProto.INT64)

    def apply(self, function: Function, *arguments: Handle) -> Handle:
        x, name = arguments[0], _NAMES.get(function, function.name.title())
        match function:
            case Function.LEAKY if slope := self.arrays[arguments[1].name].item():
                return self.node("LeakyRelu", x, alpha=slope)
            case Function.LEAKY:
                return self.node("Relu", x)
            case Function.NORMAL_CDF:
                half = self.number(0.5)
                return self.node("Erf", x / self.number(math.sqrt(2))) * half + half
            case Function.WHERE:
                return self.node("Where", self.node("Cast", x, to=TensorProto.BOOL), *arguments[1:])
            case Function.LESS | Function.LESS_EQUAL | Function.EQUAL:
                return self.node("Cast", self.node(name, *arguments), to=TensorProto.FLOAT)
        return self.node(name, *arguments)

    def detach(self, x: Handle) -> Handle:
        return x

    def uniform_like(self, x: Handle) -> Handle:
        return self.node("RandomUniformLike", x)

    def reshape(self, x: Handle, shape: Sequence[Integer]) -> Handle:
        return self.node("Reshape", x, self.integers(shape))

    def expand(self, x: Handle, shape: Sequence[Integer]) -> Handle:
        return self.node("Expand", x, self.integers(shape))

    def permute(self, x: Handle, order: Sequence[int]) -> Handle:
        return self.node("Transpose", x, perm=list(order))

    def cat(self, parts: Sequence[Handle], axis: int) -> Handle:
        return self.node("Concat", *parts, axis=axis)

    def matmul(self, a: Handle, b: Handle) -> Handle:
        return self.node("MatMul", a, b)

    def linear(self, x: Handle, weight: Handle, bias: Handle | None) -> Handle:
        product = self.matmul(x, self.permute(weight, (1, 0)))
        return product if bias is None else product + bias

    def max_pool(self, x: Handle, kernel: Sequence[int], windows: Windows) -> Handle:
        return self.node("MaxPool", x, kernel_shape=list(kernel), **_sliding(windows))

    def softmax(self, x: Handle, axis: int, log: bool) -> Handle:
        return self.node("LogSoftmax" if log else "Softmax", x, axis=axis)

    def sort(self, x: Handle, axis: int) -> Handle:
        values = self.node("TopK", x, self.side(x, axis), axis=axis, largest=0)
        self.nodes[-1].output.append(f"{values.name}_indices")
        return values

    def slice(self, x: Handle, axis: int, start: Integer, stop: Integer, step: int) -> Handle:
        return self.node("Slice", x, *(self.integers([n]) for n in (start, stop, axis, step)))

    def reduce(self, kind: str, x: Handle, axes: Sequence[int]) -> Handle:
        if kind == "sum":
            return self.node("ReduceSum", x, self.integers(axes))
        return self.node(f"Reduce{kind.title()}", x, axes=list(axes))

    def take(self, x: Handle, axis: int, indices: Integer) -> Handle:
        return self.node("Gather", x, indices, axis=axis)

    def pad(self, x: Handle, pairs: Sequence[tuple[Integer, Integer]]) -> Handle:
        return self.node("Pad", x, self.integers([pair[end] for end in (0, 1) for pair in pairs]))

    def attention(
        self, q: Handle, k: Handle, v: Handle, mask: Handle | None, scale: float, causal: bool
    ) -> Handle:
        """This opset has no operator for it, so the matrix of scores is written out."""
        hidden = self.number(-np.inf)
        scores = self.matmul(q * self.number(scale), self.permute(k, (0, 1, 3, 2)))
        if causal:
            square = self.expand(hidden, [self.side(q, 2), self.side(k, 2)])
            scores += self.node("Trilu", square, self.constant(np.array(1, np.int64)))
        scores = scores if mask is None else scores + mask
        seen = self.matmul(self.softmax(scores, 3, log=False), v)
        if mask is None:
            return seen
        is_blind = self.node("Equal", self.reduce("max", scores, [3]), hidden)
        return self.node("Where", is_blind, self.number(0), seen)

    def convolve(
        self,
        x: Handle,
        weight: Handle,
        bias: Handle | None,
        windows: Windows,
        groups: int,
        output_padding: Sequence[int] | None,
    ) -> Handle:
        settings = _sliding(windows) | {"group": groups}
        op = "Conv" if output_padding is None else "ConvTranspose"
        return self.node(op, x, weight, bias, output_padding=output_padding, **settings)

    def resize(
        self, x: Handle, sides: Sequence[Integer], are_factors: bool, mode: str, corners: bool
    ) -> Handle:
        scales, sizes = None, None
        if are_factors:
            scales = self.constant(np.array([1, 1, *sides], np.float32))
        else:
            sizes = self.integers([self.side(x, 0), self.side(x, 1), *sides])
        places = "asymmetric" if mode == "nearest" else "align_corners" if corners else "half_pixel"
        settings = {"mode": mode, "coordinate_transformation_mode": places}
        return self.node("Resize", x, None, scales, sizes, nearest_mode="floor", **settings)


def _sliding(windows: Windows) -> dict[str, Any]:
    strides, pads, dilations = map(list, zip(*windows, strict=True))
    return {"strides": strides, "pads": pads * 2, "dilations": dilations}


def _declared(name: str, shape: list[int | None], prefix: str) -> onnx.ValueInfoProto:
    words = ["channels", *["depth"] * (len(shape) == 5), "height", "width"]
    words += [f"axis_{axis}" for axis in range(len(words) + 1, len(shape))]
    names = ["batch", *(prefix + word for word in words)]
    sides = [side or label for side, label in zip(shape, names, strict=False)]
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, sides)


def as_proto(builder: OnnxBuilder, exported: Exported, title: str) -> onnx.ModelProto:
    builder.name(exported.output, "output")
    used = {name for node in builder.nodes for name in node.input}
    graph = helper.make_graph(
        builder.nodes,
        title,
        [_declared("input", exported.input_shape, "")],
        [_declared("output", exported.output_shape, "output_")],
        [numpy_helper.from_array(a, name) for name, a in builder.arrays.items() if name in used],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    proto = helper.make_model(graph, producer_name="nbkit", opset_imports=opsets)
    proto.ir_version = IR_VERSION
    return proto


def to_onnx(model: Layer, path: Path) -> None:
    proto = as_proto(*export(model, OnnxBuilder), type(model).__name__)
    sides = {"inputs": model.image_encoding.inputs, "targets": model.image_encoding.targets}
    scales = {role: 1 if units.mask else units.full for role, units in sides.items()}
    notes = {"full_scale": scales}
    if thresholds := model.image_encoding.thresholds:
        notes["thresholds"] = thresholds._asdict()
    helper.set_model_props(proto, {k: json.dumps({"version": 1, **v}) for k, v in notes.items()})
    with files.replacing(path) as file:
        file.write(proto.SerializeToString())
