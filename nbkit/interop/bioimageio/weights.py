"""A package's ONNX graph: the exported model, from a file's counts to the targets' counts.

A tool mirrors an image's borders to fill the halo, and cuts the halo off the output. The model was
not trained on such borders, and they would count towards the image's exposure. So the graph takes
them off again wherever it finds them, and gives what `predict` does up to the image's edge.
"""

from __future__ import annotations

import functools
import operator

from nbkit.backend.elementwise import Function
from nbkit.interop.bioimageio.tensors import Tensors
from nbkit.interop.export.builder import Builder, Handle, Integer
from nbkit.interop.export.model import export
from nbkit.interop.onnx import OnnxBuilder, as_proto
from nbkit.nn.layer import Layer

_IMAGE = "/image"
"""The exported model's input, within the package's graph."""


def graph_of(model: Layer) -> tuple[bytes, Tensors]:
    """Return the bytes of the ONNX file, and what it takes and gives."""
    builder, exported = export(model, functools.partial(OnnxBuilder, _IMAGE))
    tensors = Tensors.of(model, takes_any_size=None in exported.input_shape[2:])
    network, builder.nodes, builder.input_name = builder.nodes, [], "input"
    x, pairs = builder.input(), _mirrored(builder, builder.input(), tensors)
    for axis, (before, after) in pairs.items():
        x = builder.slice(x, axis, before, builder.side(x, axis) - after, 1)
    builder.name(x / builder.number(tensors.input_full), _IMAGE)
    builder.nodes += network
    y = exported.output * builder.number(tensors.output_full)
    if pairs:
        widths: list[tuple[Integer, Integer]] = [(0, 0), (0, 0)]
        for axis, side in enumerate(tensors.axes, 2):
            (up, down), (before, after) = side.scale.as_integer_ratio(), pairs.get(axis, (0, 0))
            widths.append((before * up // down, after * up // down))
        y = builder.pad(y, widths)
    proto = as_proto(builder, exported._replace(output=y), type(model).__name__)
    return proto.SerializeToString(), tensors


def _mirrored(builder: Builder, x: Handle, tensors: Tensors) -> dict[int, tuple[Integer, Integer]]:
    """Return by axis the pixels at each end that mirror the next ones: the halo, or none.

    A blank stretch looks mirrored too. It counts only if all ends do, around something to see.
    """
    halos = {axis: side.halo for axis, side in enumerate(tensors.axes, 2) if side.halo}
    if not halos:
        return {}
    every, zero, one = range(2 + len(tensors.axes)), builder.number(0), builder.number(1)

    def anywhere(values: Handle) -> Handle:
        return builder.apply(Function.LESS, zero, builder.reduce("max", values, list(every)))

    def varies(values: Handle, axes: list[int]) -> Handle:
        highest, negated = (builder.reduce("max", v, axes) for v in (values, zero - values))
        return anywhere(highest + negated)

    ends = {}
    for axis, halo in halos.items():
        side, places = builder.side(x, axis), builder.arange(halo)
        is_long = builder.apply(Function.LESS, builder.number(2 * halo), builder.to_float(side))
        for end in 0, 1:
            outer, inner = (
                builder.take(x, axis, (-1 - at if end else at) % side)
                for at in (places, 2 * halo - 1 - places)
            )
            differs = anywhere(one - builder.apply(Function.EQUAL, outer, inner))
            ends[axis, end] = is_long * (one - differs), varies(outer, [axis])
    is_whole = functools.reduce(operator.mul, (is_mirrored for is_mirrored, _ in ends.values()))
    is_whole = is_whole * varies(x, list(every[2:]))

    def width(axis: int, end: int) -> Integer:
        is_mirrored, is_telling = ends[axis, end]
        counts = is_mirrored * builder.apply(Function.MAXIMUM, is_telling, is_whole)
        return builder.to_indices(builder.reshape(counts, [1])) * halos[axis]

    return {axis: (width(axis, 0), width(axis, 1)) for axis in halos}
