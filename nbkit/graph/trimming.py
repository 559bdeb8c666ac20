"""Rewrites a graph so that it computes only what a box of its output needs.

Most of a volume's tile is halo, which the first layers need and the last ones do not. Every
operation keeps its windows, so a node's pixels are right only inside the box that is needed of it.
An operation that is not known here is computed whole, as is all that comes before it.
"""

from __future__ import annotations

import math
from operator import attrgetter

from nbkit.backend.elementwise import Function
from nbkit.graph.node import Node, in_order
from nbkit.graph.primitives import Box, select, whole
from nbkit.graph.receptive_field import ReceptiveField, operation_fields

WORTH_CUTTING = 0.85
"""Cutting is a copy, so an input is cut only if no more than this share of it is needed."""


def trimmed(y: Node, box: Box) -> Node:
    """Return the same as `select(y, box)`, for a box with all samples and all channels."""
    nodes, needs = in_order([y.primitive], attrgetter("operands")), {y.primitive: box}
    for node in reversed(nodes):
        for operand, need in zip(node.operands, _needs(node, needs[node]), strict=True):
            needs[operand] = tuple(map(_hull, need, needs.get(operand, need)))
    parts: dict[Node, tuple[Node, Box]] = {}
    for node in nodes:
        parts[node] = _part(node, needs[node], [parts[operand] for operand in node.operands])
    return _cut(*parts[y.primitive], box)


def _hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _cut(part: Node, extent: Box, box: Box) -> Node:
    """Return a box of a tensor, given a part of the tensor and where that lies."""
    pairs = zip(box, extent, strict=True)
    return select(part, tuple(range(b.start - e.start, b.stop - e.start) for b, e in pairs))


def _window_fields(node: Node) -> tuple[ReceptiveField, ...] | None:
    """Return the fields of a convolution or a pool, after one for its samples."""
    if node.op not in ("convolve", "max_pool") or node.attrs["windows"] is None:
        return None
    return ReceptiveField(), *(operation_fields(node) or ())


def _is_by_pixel(node: Node) -> bool:
    if node.op == "place":
        return all(box[:-1] == whole(node.shape[:-1]) for box in node.attrs["boxes"])
    return isinstance(node.op, Function) or node.op == "expand"


def _needs(node: Node, box: Box) -> list[Box]:
    """Return what a box of a node needs of each operand."""
    needs = [whole(operand.shape) for operand in node.operands]
    if box == whole(node.shape):
        return needs
    if _is_by_pixel(node):
        return [_same_pixels(node, operand, box) for operand in node.operands]
    if fields := _window_fields(node):
        needs[0] = *map(_seen, box[:-1], node.shape, node.operands[0].shape, fields), needs[0][-1]
    return needs


def _same_pixels(node: Node, operand: Node, box: Box) -> Box:
    sides = zip(box[:-1], node.shape, operand.shape, strict=False)
    pixels = (part if own == side else range(1) for part, side, own in sides)
    return *pixels, range(operand.shape[-1])


def _seen(part: range, out: int, side: int, field: ReceptiveField) -> range:
    """Return the input's pixels that some outputs see. Whole strides are cut from either end."""
    (back, ahead), scale, stride = field.reach, field.scale, field.multiple
    first = min(math.ceil(part.start / scale - back), math.floor(part.start / scale))
    spare = min(side - 1 - math.floor(part[-1] / scale + ahead), (out - part.stop) // scale)
    return range(max(first, 0) // stride * stride, side - max(spare, 0) // stride * stride)


def _part(node: Node, box: Box, operands: list[tuple[Node, Box]]) -> tuple[Node, Box]:
    """Return a part of a node that is right in `box`, and where it lies, given its operands'."""
    fields, attrs = _window_fields(node), node.attrs
    if box == whole(node.shape) or not (fields or _is_by_pixel(node)):
        return node, whole(node.shape)
    if fields:
        (x, extent), need = operands[0], _needs(node, box)[0]
        is_strided = any(field.multiple > 1 for field in fields)
        used = need if is_strided else _cheaper(need, extent)
        inputs = [_cut(x, extent, used), *node.operands[1:]]
        sides = zip(used[:-1], node.operands[0].shape, node.shape, fields, strict=False)
        own = (
            range(int(part.start * field.scale), out - int((side - part.stop) * field.scale))
            for part, side, out, field in sides
        )
        extent = *own, box[-1]
    else:
        common = list(whole(node.shape))
        for operand, (_, extent) in zip(node.operands, operands, strict=True):
            for axis, (part, other) in enumerate(zip(extent[:-1], common, strict=False)):
                if operand.shape[axis] == node.shape[axis]:
                    common[axis] = range(max(part.start, other.start), min(part.stop, other.stop))
        extent = _cheaper(box, tuple(common))
        pairs = zip(operands, node.operands, strict=True)
        inputs = [_cut(*part, _same_pixels(node, operand, extent)) for part, operand in pairs]
    shape = tuple(map(len, extent))
    if node.op == "place":
        attrs = {"boxes": tuple((*whole(shape[:-1]), own[-1]) for own in attrs["boxes"])}
    return Node(node.op, inputs, shape, **attrs), extent


def _cheaper(need: Box, extent: Box) -> Box:
    is_small = math.prod(map(len, need)) <= WORTH_CUTTING * math.prod(map(len, extent))
    return need if is_small else extent
