"""Writes a graph node by node through a `Builder`, given its traces at one or more sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend.elementwise import Function
from nbkit.graph.node import Node, in_order
from nbkit.graph.sizes import Formula, SizeDependentError, Sizes, same
from nbkit.graph.spatial import covered, to_channels_last, to_kernel_layout
from nbkit.interop.export.builder import Builder, Handle, Integer

_BY_HEAD = 0, 2, 1, 3
_WHOLE = {"attention", "interpolate", "pad", "softmax", "log_softmax", "detach", "array_code"}
"""The composites that are written as they are, and not as their primitives."""

Nodes = Sequence[Node]
"""One node, as each trace has it."""


class Permuted(NamedTuple):
    """A node's tensor, whose axis i is axis `order[i]` of the handle.

    Permuting is put off until an operation needs it, so a chain of convolutions stays NCHW. A
    handle that is a NumPy array is a constant that has not been written yet.
    """

    handle: Handle
    order: Sequence[int]


def _sources(node: Node) -> Sequence[Node]:
    if node.op == "uniform":
        return ()
    return node.inputs if node.result is None or node.op in _WHOLE else (node.result,)


class Translation:
    """`given` has the values of the first trace's placeholders."""

    def __init__(self, builder: Builder, given: Mapping[Node, Permuted]) -> None:
        self._builder, self._given, self._sizes = builder, given, Sizes()
        self._values: list[Permuted] = []

    def write(self, roots: Sequence[Sequence[Node]]) -> list[Permuted]:
        """Write what the roots of each trace need, and return the roots' values."""
        traces = [in_order(each, _sources) for each in roots]
        numbers = {node: number for trace in traces for number, node in enumerate(trace)}
        structures = [
            [(node.op, len(node.shape), [numbers[s] for s in _sources(node)]) for node in trace]
            for trace in traces
        ]
        same(structures, "which operations it does")
        for number, nodes in enumerate(zip(*traces, strict=True)):
            inputs = [self._values[numbers[source]] for source in _sources(nodes[0])]
            op = nodes[0].op
            if isinstance(op, Function):
                value = self._elementwise(op, inputs)
            elif nodes[0].result is not None and op not in _WHOLE:
                (value,) = inputs
            else:
                value = getattr(self, f"_{op}")(nodes, *inputs)
            self._values.append(value)
            self._sizes.add(number, [node.shape for node in nodes])
        return [self._values[numbers[root]] for root in roots[0]]

    def laid_out(self, value: Permuted, order: Sequence[int] | None = None) -> Handle:
        """Return a value's handle with its axes in some order, by default the node's own."""
        order = range(len(value.order)) if order is None else order
        axes = [value.order[axis] for axis in np.argsort(order)]
        if isinstance(value.handle, np.ndarray):
            return self._builder.constant(value.handle.transpose(axes))
        return value.handle if axes == sorted(axes) else self._builder.permute(value.handle, axes)

    def _own(self, value: Permuted) -> Handle:
        return self.laid_out(value, value.order)

    def _integer(self, values: Iterable[int]) -> Integer:
        def side(number: int, axis: int) -> Integer:
            value = self._values[number]
            return self._builder.side(value.handle, value.order[axis])

        formula = self._sizes.formula(list(values))
        return formula.evaluate(side) if isinstance(formula, Formula) else formula

    def _shape(self, nodes: Nodes) -> list[Integer]:
        return list(map(self._integer, zip(*(node.shape for node in nodes), strict=True)))

    def _placeholder(self, nodes: Nodes) -> Permuted:
        return self._given[nodes[0]]

    def _array_code(self, nodes: Nodes, *inputs: Permuted) -> Permuted:
        layer = nodes[0].scope.layer
        raise TypeError(
            f"{f'The layer at {layer}' if layer else 'The loss'} is array code, which only nbkit "
            "can run. Write it with nbkit.functional, as an nk.Module or a function."
        )

    def _constant(self, nodes: Nodes) -> Permuted:
        values, shape = np.array([node.attrs["value"] for node in nodes]), nodes[0].shape
        if len(np.unique(values)) == 1:
            return _plain(np.full(shape, values[0], np.float32), nodes)
        is_inverse = bool((values % 1).any() and values.all())
        whole = 1 / values if is_inverse else values
        if not np.allclose(whole, whole.round(), rtol=1e-12, atol=0):
            raise SizeDependentError("it computes a number from the input's size")
        number = self._builder.to_float(self._integer(map(round, whole)))
        if is_inverse:
            number = self._builder.number(1) / number
        return _plain(self._builder.reshape(number, shape), nodes)

    def _array(self, nodes: Nodes) -> Permuted:
        arrays = [node.attrs["values"] for node in nodes]
        if all(np.array_equal(array, arrays[0], equal_nan=True) for array in arrays):
            return _plain(arrays[0].astype(np.float32), nodes)
        steps = np.unique(np.concatenate([np.diff(array.ravel()) for array in arrays]))
        if len(steps) > 1 or any((array % 1).any() for array in arrays):
            raise SizeDependentError("it makes an array from the input's size")
        first = self._integer(int(array.flat[0]) for array in arrays)
        places = self._builder.arange(self._integer(array.size for array in arrays))
        counted = self._builder.to_float(places * int(steps[0]) + first)
        return _plain(self._builder.reshape(counted, self._shape(nodes)), nodes)

    def _uniform(self, nodes: Nodes) -> Permuted:
        like = self._builder.expand(self._builder.number(0), self._shape(nodes))
        return _plain(self._builder.uniform_like(like), nodes)

    def _elementwise(self, function: Function, inputs: Sequence[Permuted]) -> Permuted:
        order = _common_order(inputs)
        handles = (self.laid_out(value, order) for value in inputs)
        return Permuted(self._builder.apply(function, *handles), order)

    def _detach(self, nodes: Nodes, x: Permuted) -> Permuted:
        return Permuted(self._builder.detach(self._own(x)), x.order)

    def _reshape(self, nodes: Nodes, x: Permuted) -> Permuted:
        if isinstance(x.handle, np.ndarray):
            return _plain(x.handle.transpose(x.order).reshape(nodes[0].shape), nodes)
        return _plain(self._builder.reshape(self.laid_out(x), self._shape(nodes)), nodes)

    def _expand(self, nodes: Nodes, x: Permuted) -> Permuted:
        shape = self._shape(nodes)
        sides = [shape[axis] for axis in np.argsort(x.order)]
        return Permuted(self._builder.expand(self._own(x), sides), x.order)

    def _permute(self, nodes: Nodes, x: Permuted) -> Permuted:
        return Permuted(x.handle, [x.order[axis] for axis in _attribute(nodes, "order")])

    def _select(self, nodes: Nodes, x: Permuted) -> Permuted:
        handle = self._own(x)
        for axis, place in enumerate(x.order):
            kept = [(node.attrs["box"][axis], node.inputs[0].shape[axis]) for node in nodes]
            if any(len(part) < side for part, side in kept):
                to_the_end = all(part[-1] + part.step >= side for part, side in kept)
                start = self._integer(part.start for part, _ in kept)
                stop = self._integer(side if to_the_end else part.stop for part, side in kept)
                step = same([part.step for part, _ in kept], "a slice's step")
                handle = self._builder.slice(handle, place, start, stop, step)
        return Permuted(handle, x.order)

    def _place(self, nodes: Nodes, *parts: Permuted) -> Permuted:
        order = _common_order(parts)
        handles, last = [self.laid_out(part, order) for part in parts], nodes[0].attrs["boxes"][-1]
        if len(parts) > 1:
            axis = next(axis for axis, indices in enumerate(last) if indices.start)
            return Permuted(self._builder.cat(handles, order[axis]), order)
        pairs = []
        for axis in np.argsort(order):
            boxes = [(node.attrs["boxes"][0][axis], node.shape[axis]) for node in nodes]
            before = self._integer(box.start for box, _ in boxes)
            pairs.append((before, self._integer(side - box.stop for box, side in boxes)))
        return Permuted(self._builder.pad(handles[0], pairs), order)

    def _pad(self, nodes: Nodes, x: Permuted) -> Permuted:
        builder, handle, mode = self._builder, self._own(x), _attribute(nodes, "mode")
        pairs = [
            (self._integer(pair[0] for pair in each), self._integer(pair[1] for pair in each))
            for each in zip(*(node.attrs["pairs"] for node in nodes), strict=True)
        ]
        pairs = [pairs[axis] for axis in np.argsort(x.order)]
        if mode == "constant":
            padded = builder.pad(handle, pairs)
            if value := _attribute(nodes, "fill"):
                inside = builder.pad(builder.apply(Function.EQUAL, handle, handle), pairs)
                padded = builder.apply(Function.WHERE, inside, padded, builder.number(value))
            return Permuted(padded, x.order)
        for axis, pair in enumerate(pairs):
            if not all(isinstance(amount, int) and not amount for amount in pair):
                handle = continued(builder, handle, axis, *pair, mode)
        return Permuted(handle, x.order)

    def _sum(self, nodes: Nodes, x: Permuted) -> Permuted:
        axes = sorted({axis for node in nodes for axis in node.attrs["axes"]})
        kind, scales = "sum", [node.attrs["scale"] for node in nodes]
        if set(scales) != {1}:
            counts = (math.prod(node.inputs[0].shape[axis] for axis in axes) for node in nodes)
            kind, scales = "mean", [round(s * n, 9) for s, n in zip(scales, counts, strict=True)]
        total = self._builder.reduce(kind, self._own(x), [x.order[axis] for axis in axes])
        if (scale := same(scales, "a sum's factor")) != 1:
            total = total * self._builder.number(scale)
        return Permuted(total, x.order)

    def _max(self, nodes: Nodes, x: Permuted) -> Permuted:
        axes = sorted({x.order[axis] for node in nodes for axis in node.attrs["axes"]})
        return Permuted(self._builder.reduce("max", self._own(x), axes), x.order)

    def _softmax(self, nodes: Nodes, x: Permuted) -> Permuted:
        (axis,), log = _attribute(nodes, "axes"), nodes[0].op == "log_softmax"
        return Permuted(self._builder.softmax(self._own(x), x.order[axis], log), x.order)

    _log_softmax = _softmax

    def _matmul(self, nodes: Nodes, a: Permuted, b: Permuted) -> Permuted:
        return _plain(self._builder.matmul(self.laid_out(a), self.laid_out(b)), nodes)

    def _attention(self, nodes: Nodes, *inputs: Permuted) -> Permuted:
        query, key, value = (self.laid_out(x, _BY_HEAD) for x in inputs[:3])
        mask = self.laid_out(inputs[3]) if inputs[3:] else None
        settings = _attribute(nodes, "scale"), _attribute(nodes, "causal")
        return Permuted(self._builder.attention(query, key, value, mask, *settings), _BY_HEAD)

    def _convolve(
        self, nodes: Nodes, x: Permuted, weight: Permuted, bias: Permuted | None = None
    ) -> Permuted:
        windows, transposed = _attribute(nodes, "windows"), _attribute(nodes, "transposed")
        offset = None if bias is None else self.laid_out(bias)
        if windows is None:
            matrix = self.laid_out(weight, (0, 1) if transposed else (1, 0))
            return _plain(self._builder.linear(self.laid_out(x), matrix, offset), nodes)
        *sizes, width, _ = kernel = same([n.inputs[1].shape for n in nodes], "a window's size")
        groups = (nodes[0] if transposed else nodes[0].inputs[0]).shape[-1] // width

        def extra(node: Node) -> list[int]:
            least = covered(node.inputs[0].shape[1:-1], tuple(sizes), windows)
            return np.subtract(node.shape[1:-1], least).tolist()

        more = same(list(map(extra, nodes)), "output_padding") if transposed else None
        order = to_channels_last(len(kernel))
        handles = self.laid_out(x, order), self.laid_out(weight, to_kernel_layout(len(kernel)))
        return Permuted(self._builder.convolve(*handles, offset, windows, groups, more), order)

    def _max_pool(self, nodes: Nodes, x: Permuted) -> Permuted:
        order = to_channels_last(len(x.order))
        settings = _attribute(nodes, "kernel"), _attribute(nodes, "windows")
        return Permuted(self._builder.max_pool(self.laid_out(x, order), *settings), order)

    def _gather(self, nodes: Nodes, x: Permuted, indices: Permuted) -> Permuted:
        rows = self._builder.to_indices(self._builder.reshape(self.laid_out(indices), [-1]))
        return _plain(self._builder.take(self.laid_out(x), 1, rows), nodes)

    def _interpolate(self, nodes: Nodes, x: Permuted) -> Permuted:
        builder, order = self._builder, to_channels_last(len(x.order))
        handle, axes = self.laid_out(x, order), order[1:-1]
        keys = "mode", "corners", "factors", "scales"
        mode, corners, factors, scales = (_attribute(nodes, key) for key in keys)
        if factors and all(factor % 1 == 0 for factor in factors):
            whole = [scale.numerator for scale in scales]
            return Permuted(builder.resize(handle, whole, True, mode, corners), order)
        olds = [builder.side(handle, axis) for axis in axes]
        if factors is None:
            news = [self._integer(node.shape[axis - 1] for node in nodes) for axis in axes]
        else:  # ONNX would find them in float32.
            news = list(map(builder.scaled, olds, factors))
        if mode == "linear" and (factors is None or corners):
            return Permuted(builder.resize(handle, news, False, mode, corners), order)
        for axis, old, new in zip(axes, olds, news, strict=True):
            up, down = (new, old) if factors is None else scales[axis - 2].as_integer_ratio()
            if mode == "linear":
                places = (builder.arange(new) * 2 + 1) * down + up
                handle = _blended(builder, handle, axis, len(order), places, 2 * up)
            else:  # The frameworks' own would round some places the other way.
                handle = builder.take(handle, axis, builder.arange(new) * down // up)
        return Permuted(handle, order)


def _blended(
    builder: Builder, x: Handle, axis: int, rank: int, places: Integer, over: int
) -> Handle:
    """Return images' values at `places / over - 1` along an axis, linearly between pixels."""
    ends = builder.number(0), builder.to_float(builder.side(x, axis) - 1)

    def neighbours(offset: int) -> Handle:
        indices = builder.clamp(builder.to_float(places // over + offset), *ends)
        return builder.take(x, axis, builder.to_indices(indices))

    share = builder.to_float(places % over) / builder.number(over)
    share = builder.reshape(share, [-1, *[1] * (rank - 1 - axis)])
    return neighbours(-1) * (builder.number(1) - share) + neighbours(0) * share


def _plain(handle: Handle, nodes: Nodes) -> Permuted:
    return Permuted(handle, tuple(range(len(nodes[0].shape))))


def _attribute(nodes: Nodes, name: str) -> Any:
    return same([node.attrs[name] for node in nodes], f"{nodes[0].op}'s {name}")


def _common_order(values: Sequence[Permuted]) -> Sequence[int]:
    permuted = (value.order for value in values if list(value.order) != sorted(value.order))
    return next(permuted, values[0].order)


def _reflected(places: Integer, period: Integer, half: Integer, last: Integer) -> Integer:
    """Return each place modulo `period`, or from `half` on, `last` less that."""
    places = places % period
    return places + places // half * (places * -2 + last)


def _clipped(places: Integer, side: Integer, before: Integer, total: Integer) -> Integer:
    is_past_start, is_past_end = (
        (places + total - end) // total for end in (before, before + side)
    )
    return is_past_start * (places - before) - is_past_end * (places - before - side + 1)


def continued(
    builder: Builder, x: Handle, axis: int, before: Integer, after: Integer, mode: str
) -> Handle:
    """Return `x` padded along an axis with its own values, in a mode of `F.pad` or "symmetric"."""
    side = builder.side(x, axis)
    places = builder.arange(total := side + before + after)
    modes: dict[str, Callable[[], Integer]] = {
        "circular": lambda: (places - before) % side,
        "replicate": lambda: _clipped(places, side, before, total),
        "reflect": lambda: _reflected(places - before, side * 2 - 2, side, side * 2 - 2),
        "symmetric": lambda: _reflected(places - before, side * 2, side, side * 2 - 1),
    }
    return builder.take(x, axis, modes[mode]())
