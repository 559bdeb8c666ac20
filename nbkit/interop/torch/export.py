"""Writes a graph as a `torch.fx.GraphModule`, which needs nothing of nbkit to run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.nn import functional

from nbkit.backend.elementwise import Function
from nbkit.graph.spatial import Windows
from nbkit.interop.export.builder import Builder, Handle, Integer
from nbkit.interop.export.model import export
from nbkit.nn.layer import Layer

_FUNCTIONS: dict[Function, Callable[..., Any]] = {
    Function.SOFTPLUS: functional.softplus,
    Function.NORMAL_CDF: torch.special.ndtr,
    Function.ADD: operator.add,
    Function.SUBTRACT: operator.sub,
    Function.MULTIPLY: operator.mul,
    Function.DIVIDE: operator.truediv,
    Function.POWER: torch.pow,
    Function.LESS: lambda a, b: (a < b).float(),
    Function.LESS_EQUAL: lambda a, b: (a <= b).float(),
    Function.EQUAL: lambda a, b: (a == b).float(),
    Function.WHERE: lambda condition, a, b: torch.where(condition != 0, a, b),
}
"""Those that are not `torch.<name>`."""


class TorchBuilder(Builder):
    def __init__(self) -> None:
        self._graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self._graph)
        self._tensors: dict[str, torch.Tensor] = {}
        self._constants: list[str] = []
        self._inputs: list[Handle] = []

    def finish(self, output: Any, name: str) -> torch.nn.Module:
        self._graph.output(self._tracer.create_arg(output))
        module = fx.GraphModule(self._tensors, self._graph, name)
        for key in self._constants:
            module.register_buffer(key, self._tensors[key], persistent=False)
        return module.eval()

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle:
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def input(self) -> Handle:
        name = "x" if not self._inputs else f"x{len(self._inputs)}"
        self._inputs.append(x := self._tracer.create_proxy("placeholder", name, (), {}))
        return x

    def check_input(self, shape: list[int | None]) -> None:
        """Have the module refuse integers, and sizes other than those in `shape` that are fixed."""
        x, wanted = self._inputs[0], ", ".join(str(side or "any") for side in shape)
        with self._graph.inserting_before(x.node.next):
            advice = "Divide uint8 by 255, and uint16 by 65535."
            self._call(torch._assert, x.is_floating_point(), f"This model takes floats. {advice}")
            message = f"This model takes batches of ({wanted})."
            self._call(torch._assert, x.dim() == len(shape), message)
            for axis, side in enumerate(shape):
                if side is not None:
                    self._call(torch._assert, x.size(axis) == side, message)

    def weight(self, key: str, values: np.ndarray, is_trained: bool) -> Handle:
        tensor = torch.from_numpy(np.array(values, order="C"))
        self._tensors[key] = torch.nn.Parameter(tensor) if is_trained else tensor
        held = self._tracer.create_proxy("get_attr", key, (), {})
        return held if values.dtype == np.float32 else held.float()

    def constant(self, values: np.ndarray) -> Handle:
        self._constants.append(key := f"_constant{len(self._constants)}")
        return self.weight(key, values, False)

    def side(self, x: Handle, axis: int) -> Integer:
        return x.size(axis)

    def arange(self, count: Integer) -> Integer:
        return self._call(torch.arange, count, device=self._inputs[0].device)

    def to_float(self, number: Integer) -> Handle:
        return self.number(0) + number

    def scaled(self, number: Integer, factor: float) -> Integer:
        return self._call(math.floor, number * factor)

    def to_indices(self, x: Handle) -> Integer:
        return x.long()

    def apply(self, function: Function, *arguments: Handle) -> Handle:
        if function is not Function.LEAKY:
            return (_FUNCTIONS.get(function) or getattr(torch, function.name.lower()))(*arguments)
        x, slope = arguments[0], self._tensors[arguments[1].node.target].item()
        return functional.leaky_relu(x, slope) if slope else torch.relu(x)

    def detach(self, x: Handle) -> Handle:
        return x.detach()

    def uniform_like(self, x: Handle) -> Handle:
        return torch.rand_like(x)

    def reshape(self, x: Handle, shape: Sequence[Integer]) -> Handle:
        return x.reshape(list(shape))

    def expand(self, x: Handle, shape: Sequence[Integer]) -> Handle:
        return x.expand(list(shape))

    def permute(self, x: Handle, order: Sequence[int]) -> Handle:
        return x.permute(list(order))

    def cat(self, parts: Sequence[Handle], axis: int) -> Handle:
        return torch.cat(list(parts), axis)

    def matmul(self, a: Handle, b: Handle) -> Handle:
        return a @ b

    def linear(self, x: Handle, weight: Handle, bias: Handle | None) -> Handle:
        return functional.linear(x, weight, bias)

    def max_pool(self, x: Handle, kernel: Sequence[int], windows: Windows) -> Handle:
        stride, padding, _ = map(list, zip(*windows, strict=True))
        return getattr(torch, f"max_pool{len(kernel)}d")(x, list(kernel), stride, padding)

    def softmax(self, x: Handle, axis: int, log: bool) -> Handle:
        return x.log_softmax(axis) if log else x.softmax(axis)

    def sort(self, x: Handle, axis: int) -> Handle:
        return x.sort(axis)[0]

    def slice(self, x: Handle, axis: int, start: Integer, stop: Integer, step: int) -> Handle:
        return x[(*[slice(None)] * axis, slice(start, stop, step))]

    def reduce(self, kind: str, x: Handle, axes: Sequence[int]) -> Handle:
        return getattr(x, "amax" if kind == "max" else kind)(list(axes), keepdim=True)

    def take(self, x: Handle, axis: int, indices: Integer) -> Handle:
        return x.index_select(axis, indices)

    def pad(self, x: Handle, pairs: Sequence[tuple[Integer, Integer]]) -> Handle:
        return self._call(functional.pad, x, [amount for pair in pairs[::-1] for amount in pair])

    def attention(
        self, q: Handle, k: Handle, v: Handle, mask: Handle | None, scale: float, causal: bool
    ) -> Handle:
        if causal and mask is not None:  # PyTorch takes only one of the two.
            later = q.new_full([q.size(2), k.size(2)], -math.inf).triu(1)
            mask, causal = mask + later, False
        return functional.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale)

    def convolve(
        self,
        x: Handle,
        weight: Handle,
        bias: Handle | None,
        windows: Windows,
        groups: int,
        output_padding: Sequence[int] | None,
    ) -> Handle:
        stride, padding, dilation = map(list, zip(*windows, strict=True))
        if output_padding is None:
            convolve = getattr(torch, f"conv{len(windows)}d")
            return convolve(x, weight, bias, stride, padding, dilation, groups)
        convolve = getattr(torch, f"conv_transpose{len(windows)}d")
        return convolve(x, weight, bias, stride, padding, list(output_padding), groups, dilation)

    def resize(
        self, x: Handle, sides: Sequence[Integer], are_factors: bool, mode: str, corners: bool
    ) -> Handle:
        size, factors = (None, list(map(float, sides))) if are_factors else (list(sides), None)
        mode = mode if mode == "nearest" else ("linear", "bilinear", "trilinear")[len(sides) - 1]
        return functional.interpolate(x, size, factors, mode, corners or None)


def to_torch(model: Layer) -> torch.nn.Module:
    builder, exported = export(model, TorchBuilder)
    builder.check_input(exported.input_shape)
    return builder.finish(exported.output, type(model).__name__)
