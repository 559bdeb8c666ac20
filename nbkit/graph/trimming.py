"""Rewrites a graph so that it computes only what a box of its output needs.

Most of a volume's tile is halo, which the first layers need and the last ones do not. Every
operation keeps its windows, so a node's pixels are right only inside the box that is needed of it.
An operation that is not known here is computed whole, as is all that comes before it.

A U-Net's tensors are small where it changes size, and large in between. So from one such place to
the next it can go slab by slab, in a fraction of the memory.
"""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from operator import attrgetter

from nbkit.backend.elementwise import Function
from nbkit.graph.node import Node, in_order
from nbkit.graph.primitives import Box, pixel_shuffle, place, select, whole
from nbkit.graph.receptive_field import ReceptiveField, operation_fields

WORTH_CUTTING = 0.85
"""Cutting is a copy, so an input is cut only if no more than this share of it is needed."""
MOST_REPEATS = 1.4
"""Slabs overlap, and may together be so many times as large as what they divide."""

Parts = dict[Node, tuple[Node, Box]]
"""For some nodes, a part of each and where that lies."""


def trimmed(y: Node, box: Box, slab: float = math.inf) -> Node:
    """Return the same as `select(y, box)`, for a box with all samples and all channels.

    Tensors of over `slab` values are computed in slabs, where that repeats little work.
    """
    needs, kept = _all_needs(y := _known(y), box, {}), Parts()
    ends = {node for node in needs if node.op == "max_pool" and _window_fields(node)}
    ends |= {_operands(node)[0] for node in needs if _enlarges(node)}
    for node in sorted(ends | {y}, key=attrgetter("serial")):
        if len(slabs := _slabs(node, needs[node], kept, slab)) == 1:
            kept[node] = _computed(node, needs[node], kept)
            continue
        pieces = [_cut(*_computed(node, each, kept), each) for each in slabs]
        boxes = [_within(each, needs[node]) for each in slabs]
        kept[node] = place(pieces, boxes, tuple(map(len, needs[node]))), needs[node]
    return _cut(*kept[y], box)


def _known(node: Node) -> Node:
    """Return the primitive that has a node's value, or the pixel shuffle, which stays one node."""
    return node if node.result is None or node.op == "pixel_shuffle" else _known(node.result)


def _operands(node: Node) -> list[Node]:
    return list(map(_known, node.inputs))


def _factors(node: Node) -> list[int] | None:
    """Return by how much a pixel shuffle enlarges the samples and each side."""
    if node.op != "pixel_shuffle":
        return None
    return [new // old for new, old in zip(node.shape[:-1], node.inputs[0].shape, strict=False)]


def _is_local(node: Node) -> bool:
    return bool(_window_fields(node) or _is_by_pixel(node) or _factors(node))


def _enlarges(node: Node) -> bool:
    return any(field.scale > 1 for field in _window_fields(node) or ())


def _all_needs(y: Node, box: Box, kept: Parts) -> dict[Node, Box]:
    """Return what a box of `y` needs of each node since the `kept` ones, in the nodes' order."""
    nodes, needs = in_order([y], lambda node: () if node in kept else _operands(node)), {y: box}
    for node in reversed(nodes := [node for node in nodes if node not in kept]):
        for operand, need in zip(_operands(node), _needs(node, needs[node]), strict=True):
            needs[operand] = tuple(map(_hull, need, needs.get(operand, need)))
    return {node: needs[node] for node in nodes}


def _computed(y: Node, box: Box, kept: Parts) -> tuple[Node, Box]:
    """Return a part of `y` that is right in `box`. What must be computed whole joins the `kept`."""
    parts = ChainMap(Parts(), kept)
    for node, need in _all_needs(y, box, kept).items():
        parts[node] = _part(node, need, [parts[operand] for operand in _operands(node)])
        if need == whole(node.shape) or not _is_local(node):
            kept[node] = parts[node]
    return parts[y]


def _slabs(y: Node, box: Box, kept: Parts, most: float) -> list[Box]:
    """Return a box of `y` in as many slabs as bring its tensors down to `most` values."""

    def largest(part: Box) -> int:
        needs = _all_needs(y, part, kept).values()
        return max((math.prod(map(len, need)) for need in needs), default=0)

    if (size := largest(box)) <= most:
        return [box]
    axis = max(range(1, len(box) - 1), key=lambda axis: len(box[axis]))
    along, count = box[axis], min(math.ceil(size / most), len(box[axis]))
    while count > 1:
        ends = [len(along) * n // count for n in range(count + 1)]
        slabs = [(*box[:axis], along[a:b], *box[axis + 1 :]) for a, b in itertools.pairwise(ends)]
        if count * largest(slabs[count // 2]) <= MOST_REPEATS * size:
            return slabs
        count = 2 * count // 3
    return [box]


def _hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _cut(part: Node, extent: Box, box: Box) -> Node:
    """Return a box of a tensor, given a part of the tensor and where that lies."""
    return select(part, _within(box, extent))


def _within(box: Box, extent: Box) -> Box:
    pairs = zip(box, extent, strict=True)
    return tuple(range(b.start - e.start, b.stop - e.start) for b, e in pairs)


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
    needs = [whole(operand.shape) for operand in _operands(node)]
    if box == whole(node.shape):
        return needs
    if _is_by_pixel(node):
        return [_same_pixels(node, operand, box) for operand in _operands(node)]
    if factors := _factors(node):
        pixels = (
            range(p.start // by, -(-p.stop // by)) for p, by in zip(box, factors, strict=False)
        )
        needs[0] = *pixels, needs[0][-1]
    elif fields := _window_fields(node):
        needs[0] = *map(_seen, box[:-1], node.shape, _operands(node)[0].shape, fields), needs[0][-1]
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
    inputs, is_whole = [part for part, _ in operands], box == whole(node.shape)
    if (is_whole or not _is_local(node)) and inputs == _operands(node):
        return node, whole(node.shape)
    if factors := _factors(node):
        used = _cheaper(_needs(node, box)[0], operands[0][1])
        own = (range(p.start * by, p.stop * by) for p, by in zip(used, factors, strict=False))
        return pixel_shuffle(_cut(*operands[0], used), factors[1:]), (*own, box[-1])
    if is_whole or not _is_local(node):
        return Node(node.op, inputs, node.shape, **attrs), whole(node.shape)
    if fields:
        (x, extent), need = operands[0], _needs(node, box)[0]
        is_strided = any(field.multiple > 1 for field in fields)
        used = need if is_strided else _cheaper(need, extent)
        inputs = [_cut(x, extent, used), *_operands(node)[1:]]
        sides = zip(used[:-1], _operands(node)[0].shape, node.shape, fields, strict=False)
        own = (
            range(int(part.start * field.scale), out - int((side - part.stop) * field.scale))
            for part, side, out, field in sides
        )
        extent = *own, box[-1]
    else:
        common = list(whole(node.shape))
        for operand, (_, extent) in zip(_operands(node), operands, strict=True):
            for axis, (part, other) in enumerate(zip(extent[:-1], common, strict=False)):
                if operand.shape[axis] == node.shape[axis]:
                    common[axis] = range(max(part.start, other.start), min(part.stop, other.stop))
        extent = _cheaper(box, tuple(common))
        pairs = zip(operands, _operands(node), strict=True)
        inputs = [_cut(*part, _same_pixels(node, operand, extent)) for part, operand in pairs]
    shape = tuple(map(len, extent))
    if node.op == "place":
        attrs = {"boxes": tuple((*whole(shape[:-1]), own[-1]) for own in attrs["boxes"])}
    return Node(node.op, inputs, shape, **attrs), extent


def _cheaper(need: Box, extent: Box) -> Box:
    is_small = math.prod(map(len, need)) <= WORTH_CUTTING * math.prod(map(len, extent))
    return need if is_small else extent
