"""Turns a graph into a plan's operations.

Nodes are taken in the order of their making. Element-wise ones join the open program of their
shape, which is closed when something else needs one of its results, or when another kind of
operation comes. A convolution takes over what alone uses its result: a sum with an earlier tensor,
and then an activation or an activation's gradient. A weight's gradient takes over its bias's.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from nbkit.backend import Buffer, Plan, Shape, elementwise, ops
from nbkit.backend.elementwise import Apply, Constant, Function, Layout, Read, Reduce, Write
from nbkit.graph import views
from nbkit.graph.fusion import Fusion
from nbkit.graph.node import Node, in_order
from nbkit.graph.precision import item_dtype

_VIEWS = ("placeholder", "constant", "array", "reshape", "permute", "expand", "select", "item")
_CURVES = {Function[curve.name]: curve for curve in ops.ActivationKind}
_GATES = {Function[f"{curve.name}_GRADIENT"]: curve for curve in ops.ActivationKind}
_POINTWISE = ops.Window(), ops.Window()


def lower(
    plan: Plan, outputs: Iterable[tuple[Node, Buffer]], inputs: Mapping[Node, Buffer]
) -> None:
    """Add operations that write each node to its buffer, given the placeholders' buffers."""
    _Lowering(plan, [(node.primitive, buffer) for node, buffer in outputs], inputs).run()


class _Lowering:
    def __init__(
        self, plan: Plan, outputs: list[tuple[Node, Buffer]], inputs: Mapping[Node, Buffer]
    ) -> None:
        self._plan, self._inputs = plan, inputs
        self._nodes = in_order([node for node, _ in outputs], attrgetter("operands"))
        self._uses = Counter(node for node, _ in outputs)
        self._last_user: dict[Node, Node] = {}
        for node in self._nodes:
            for operand in node.operands:
                self._uses[operand] += 1
                self._last_user[operand] = node
        self._homes: dict[Node, Buffer] = {}
        """Outputs that are computed straight into their buffers. The others are copied."""
        self._copies = defaultdict[Node, list[Buffer]](list)
        for node, buffer in outputs:
            base = node
            while base.op == "reshape":
                base = base.operands[0]
            if base.op in (*_VIEWS, "all_reduce") or base in self._homes:
                self._copies[node].append(buffer)
            else:
                self._homes[base] = buffer
                self._uses[base] += 1
        self._open: dict[Shape, Fusion] = {}
        self._awaited = defaultdict[Node, list[Fusion]](list)
        """The programs that must be closed before a node is in memory."""
        self._absorbed = set[Node]()
        """The element-wise nodes that a convolution computes."""
        self._views: dict[Node, Read] = {}
        self._results: dict[Node, list[Buffer]] = {}

    def run(self) -> None:
        for node in self._nodes:
            if node.op in _VIEWS or node in self._absorbed:
                pass  # Worked out when it is used, or computed by its convolution.
            elif isinstance(node.op, Function) or node.op in ("uniform", "cast"):
                self._elementwise(node)
            elif node.op in ("sum", "max"):
                self._reduce(node)
            elif node.op == "place":
                self._place(node)
            else:
                self._kernel(node)
            for buffer in self._copies.get(node, ()):
                self._store(node, buffer, Layout.dense(node.shape))
        self._close(*self._open.values())

    # Memory.

    def _allocate(self, node: Node) -> Buffer:
        home = self._homes.get(node)
        buffer = home.reshape(*node.shape) if home else self._plan.buffer(node.shape, node.dtype)
        self._views[node] = Read(buffer, Layout.dense(node.shape))
        return buffer

    def _allocate_items(self, node: Node) -> list[Buffer]:
        """Return buffers for a node that has several results."""
        kinds = enumerate(node.attrs["shapes"])
        self._results[node] = [self._plan.buffer(s, item_dtype(node, i)) for i, s in kinds]
        return self._results[node]

    def _view(self, node: Node) -> Read:
        """Return where a node lies in memory, once the operations so far have run."""
        self._close(*self._awaited.pop(node, ()))
        if node not in self._views:
            self._views[node] = self._new_view(node)
        return self._views[node]

    def _new_view(self, node: Node) -> Read:
        dense = Layout.dense(node.shape)
        match node.op:
            case "placeholder" if node not in self._inputs:
                raise ValueError(
                    "A tensor from an earlier call of forward was used. Tensors cannot be kept "
                    "between calls: return it from forward, or pass it to self.add_loss."
                )
            case "placeholder":
                return Read(self._inputs[node], dense)
            case "constant" | "array":
                return Read(self._plan.constant(np.array(*node.attrs.values())), dense)
            case "item":
                return Read(self._results[node.inputs[0]][node.attrs["index"]], dense)
        (source,) = node.operands
        buffer, layout = self._view(source)
        match node.op:
            case "permute":
                strides = tuple(layout.strides[axis] for axis in node.attrs["order"])
                return Read(buffer, Layout(strides, layout.offset))
            case "expand":
                return Read(buffer, views.broadcast(layout, source.shape))
            case "select":
                return Read(buffer, views.of_box(layout, node.attrs["box"]))
        strided = views.reshaped(layout, source.shape, node.shape)
        return Read(self._dense(source), dense) if strided is None else Read(buffer, strided)

    def _is_dense(self, node: Node) -> bool:
        buffer, layout = self._view(node)
        return buffer.size == node.size and layout.is_dense(node.shape)

    def _dense(self, node: Node) -> Buffer:
        """Return a buffer that holds exactly a node, in C order."""
        if not self._is_dense(node):
            buffer, layout = self._plan.buffer(node.shape, node.dtype), Layout.dense(node.shape)
            self._close(self._store(node, buffer, layout))
            self._views[node] = Read(buffer, layout)
        return self._views[node].buffer.reshape(*node.shape)

    # Element-wise programs.

    def _join(
        self, node: Node, shape: Shape, operands: list[Node], axes: tuple[int, ...] = ()
    ) -> tuple[Fusion, tuple[int, ...]]:
        """Return the program that is to do some work, and the operands' places in it."""
        if shape in self._open and not self._open[shape].has_room(axes):
            self._close(self._open[shape])
        for operand in operands:
            is_inside = shape in self._open and operand in self._open[shape].computed
            if not is_inside and operand.op != "constant":
                self._view(operand)
        if shape not in self._open:
            self._open[shape] = Fusion(shape, node.scope.layer)
        fusion, places = self._open[shape], []
        for operand in operands:
            if operand in fusion.computed:
                fusion.uses[operand] += 1
                places.append(fusion.computed[operand])
            elif operand.op == "constant":
                places.append(fusion.add(Constant(operand.attrs["value"])))
            else:
                buffer, layout = self._view(operand)
                places.append(fusion.add(Read(buffer, views.broadcast(layout, operand.shape))))
        return fusion, tuple(places)

    def _close(self, *fusions: Fusion) -> None:
        for fusion in fusions:
            if self._open.get(fusion.shape) is fusion:
                del self._open[fusion.shape]
                for node in fusion.computed:
                    if self._uses[node] > fusion.uses[node]:
                        fusion.store(node, self._allocate(node))
                self._plan.add(fusion.operation())

    def _elementwise(self, node: Node) -> None:
        if isinstance(node.op, Function):
            fusion, places = self._join(node, node.shape, node.operands)
            fusion.computed[node] = fusion.add(Apply(node.op, places))
        elif node.op == "cast":  # Storing it converts it.
            fusion, (place,) = self._join(node, node.shape, node.operands)
            fusion.computed[node] = place
        else:
            random = elementwise.Uniform(self._dense(node.inputs[0]), **node.attrs)
            fusion, _ = self._join(node, node.shape, [])
            fusion.computed[node] = fusion.add(random)
        self._awaited[node].append(fusion)

    def _reduce(self, node: Node) -> None:
        axes, scale = node.attrs["axes"], node.attrs.get("scale", 1.0)
        fusion, (place,) = self._join(node, node.inputs[0].shape, node.operands, axes)
        fusion.axes = axes
        fusion.reductions.append(Reduce(place, self._allocate(node), scale, node.op == "max"))
        self._awaited[node].append(fusion)

    def _store(self, node: Node, buffer: Buffer, layout: Layout) -> Fusion:
        fusion, (place,) = self._join(node, node.shape, [node])
        fusion.writes.append(Write(place, buffer, layout))
        return fusion

    def _place(self, node: Node) -> None:
        buffer, dense = self._allocate(node), Layout.dense(node.shape)
        if sum(part.size for part in node.inputs) < node.size:
            self._plan.add(replace(elementwise.fill(buffer, 0.0), layer=node.scope.layer))
        for part, box in zip(node.operands, node.attrs["boxes"], strict=True):
            self._awaited[node].append(self._store(part, buffer, views.of_box(dense, box)))

    # Other operations.

    def _kernel(self, node: Node) -> None:
        given, attrs = [self._dense(operand) for operand in node.operands], node.attrs
        sums = self._take_channel_sums(node, given) if node.op == "weight_gradient" else {}
        self._close(*self._open.values())
        op: ops.Op
        match node.op:
            case "convolve":
                op = self._convolve(node, *given)
            case "weight_gradient":
                out = _as_kernel(self._allocate(node))
                image, features = (_as_images(each, node) for each in given)
                op = ops.WeightGradient(
                    image, features, out, attrs["windows"] or _POINTWISE, **sums
                )
            case "matmul":
                op = ops.Matmul(given[0], given[1], self._allocate(node))
            case "max_pool":
                op = ops.MaxPool(given[0], self._allocate(node), **attrs)
            case "max_pool_gradient":
                x, y, dy = given
                op = ops.MaxPoolGradient(x, y, dy, self._allocate(node), **attrs)
            case "gather":
                weights = given[2] if len(given) > 2 else None
                op = ops.Gather(given[0], given[1], weights, self._allocate(node), **attrs)
            case "attend":
                op = ops.Attention(*self._attending(node, given, *self._allocate_items(node)))
            case "attend_gradient":
                *given, y, log_sums, dy = given
                results = [dy, *self._allocate_items(node)]
                op = ops.AttentionGradient(*self._attending(node, given, y, log_sums), *results)
            case "call":
                op = ops.Call(attrs["function"], (*self._allocate_items(node), *given))
            case "all_reduce":
                record: Callable[[Buffer], Buffer] = attrs["record"]
                self._views[node] = Read(record(given[0]), Layout.dense(node.shape))
                return
        self._plan.add(replace(op, layer=node.scope.layer))

    def _attending(self, node: Node, given: list[Buffer], *results: Buffer) -> list[Any]:
        """Return the arguments that attention and its gradient share."""
        return [*[*given, None][:4], *results, node.attrs["scale"], node.attrs["causal"]]

    def _take_channel_sums(self, node: Node, given: list[Buffer]) -> dict[str, Any]:
        """Remove the open program that only sums an operand's channels, if there is one."""
        is_dense = given[0].shape[-1] == node.shape[-2]
        for buffer in given * is_dense:
            fusion = self._open.get(buffer.shape)
            if fusion and (sums := fusion.channel_sums(buffer)):
                del self._open[buffer.shape]
                return {"sums": sums, "sums_image": buffer is given[0]}
        return {}

    def _only_user(self, node: Node) -> Node | None:
        user = self._last_user.get(node)
        return user if user and self._uses[node] == 1 and user.shape == node.shape else None

    def _convolve(
        self, node: Node, x: Buffer, weight: Buffer, bias: Buffer | None = None
    ) -> ops.Convolve:
        last, addend, gate = node, None, None
        activation = gate_activation = ops.IDENTITY
        image = node if node.attrs["transposed"] else x
        user = self._only_user(last)
        if user and user.op is Function.ADD and image.shape[-1] == weight.shape[-2]:
            (other,) = (operand for operand in user.operands if operand is not node)
            if other.shape == node.shape and other.serial < node.serial and self._is_dense(other):
                last, addend = user, _as_images(self._dense(other), node)
                self._absorbed.add(user)
        if (user := self._only_user(last)) and user.operands[0] is last:
            others = user.operands[1:]
            slopes = [other.attrs["value"] for other in others[-1:] if other.op == "constant"]
            if user.op in _CURVES:
                last, activation = user, ops.Activation(_CURVES[user.op], *slopes)
            elif user.op in _GATES and others[0].shape == node.shape:
                last, gate_activation = user, ops.Activation(_GATES[user.op], *slopes)
                gate = _as_images(self._dense(others[0]), node)
        self._absorbed.add(last)
        op = ops.Convolve(
            _as_images(x, node),
            _as_kernel(weight),
            _as_images(self._allocate(last), node),
            node.attrs["windows"] or _POINTWISE,
            node.attrs["transposed"],
            bias,
            activation,
            gate,
            gate_activation,
            addend,
            label="InputGradient" * node.scope.backward,
        )
        return self._as_matrix_product(op) if _spreads_one_pixel(op) else op

    def _as_matrix_product(self, op: ops.Convolve) -> ops.Convolve:
        """Return a convolution that `_spreads_one_pixel` with its output's pixels as channels."""
        shape, bias = (math.prod(op.out.shape[1:-1]), op.out.shape[-1]), None
        if op.bias is not None:
            bias = self._plan.buffer((math.prod(shape),))
            read, write = Read(op.bias, Layout((0, 1))), Write(0, bias, Layout.dense(shape))
            self._plan.add(elementwise.Elementwise(shape, (read,), (write,)))
        out = op.out.reshape(op.x.shape[0], 1, 1, math.prod(shape))
        gate, addend = (each and each.reshape(*out.shape) for each in (op.gate, op.addend))
        weight = op.weight.reshape(1, 1, math.prod(shape), op.weight.shape[-1])
        x = op.x.reshape(op.x.shape[0], 1, 1, op.x.shape[-1])
        return replace(
            op, x=x, weight=weight, out=out, windows=_POINTWISE, bias=bias, gate=gate, addend=addend
        )


def _spreads_one_pixel(op: ops.Convolve) -> bool:
    """Return whether a transposed convolution makes one pixel an image of its kernel's size.

    As a convolution, each pixel of that image would be multiplied by the whole kernel.
    """
    is_plain = op.groups == 1 and all(w.padding == 0 and w.dilation == 1 for w in op.windows)
    fits = op.x.shape[1:-1] == (1,) * len(op.windows) != op.out.shape[1:-1] == op.weight.shape[:-2]
    return op.transposed and is_plain and fits


def _as_images(x: Buffer, product: Node) -> Buffer:
    """Return the vectors of a product with a matrix as images of one pixel."""
    if product.attrs["windows"] or len(x.shape) == 4:
        return x
    return x.reshape(math.prod(x.shape[:-1]), 1, 1, x.shape[-1])


def _as_kernel(weight: Buffer) -> Buffer:
    return weight.reshape(1, 1, *weight.shape) if len(weight.shape) == 2 else weight
