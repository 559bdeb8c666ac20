"""Writes a whole model as `predict` runs it: padded, normalised, and with its head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

import nbkit.functional as F
from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.functional.tensor import Tensor, node
from nbkit.graph.node import Node
from nbkit.graph.receptive_field import Fields
from nbkit.graph.sizes import MULTIPLES, SizeDependentError, batch_shapes, grown
from nbkit.graph.spatial import is_image, to_channels_last, written
from nbkit.interop.export import exposure, noise_level
from nbkit.interop.export.builder import Builder, Handle
from nbkit.interop.export.translation import Permuted, Translation, continued
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer import Layer
from nbkit.nn.tracing import Graph, receptive_field

B = TypeVar("B", bound=Builder)
LARGE = {2: 2048, 3: 256}
"""By rank, the least sides of one trace, in case a `forward` treats large images differently."""
MANY = 67
"""Likewise, the size of one trace's batch."""


class Exported(NamedTuple):
    """A model's output, and the shapes of it and the input, channels first. None is a free size."""

    output: Handle
    input_shape: list[int | None]
    output_shape: list[int | None]


def export(model: Layer, new_builder: Callable[[], B]) -> tuple[B, Exported]:
    """Write a model for any batch size and, if it takes other sizes, for any sides."""
    sample, reason = model.sample_shape(), None
    fields, rank = receptive_field(model), len(sample) - 1
    common = [(step,) * rank for step in MULTIPLES if is_image(sample)]
    for steps in [tuple(field.multiple for field in fields)] if fields else common:
        pairs = zip(sample, steps, strict=False)
        small = grown(sample, ((-side % n if fields else 0) + 2 * n for side, n in pairs))
        large = grown(small, ((LARGE[rank] // n + 1 + 3 * i) * n for i, n in enumerate(steps)))
        shapes = [*batch_shapes(small, steps), (2, *large), (MANY, *small)]
        try:
            return _write(model, new_builder(), shapes, fields)
        except SizeDependentError as error:
            reason = error
            break
        except ValueError:  # It does not take those sizes.
            continue
    try:
        result = _write(model, new_builder(), [*batch_shapes(sample), (MANY, *sample)], None)
    except SizeDependentError as error:
        raise ValueError(
            f"{type(model).__name__} cannot be exported for any batch size, as {error}."
        ) from None
    if reason is not None:
        checks.warn(
            f"The exported {type(model).__name__} takes only images of {written(sample[:-1])} "
            f"pixels, as {reason}."
        )
    return result


def _write(
    model: Layer, builder: B, shapes: list[Shape], fields: Fields | None
) -> tuple[B, Exported]:
    encoding, x, extra = model.image_encoding, builder.input(), {}
    x = unpadded = exposure.matched(builder, x, len(shapes[0]), encoding.inputs)
    graphs = [Graph(model, shape, before=encoding.inputs.range.apply) for shape in shapes]
    outputs = [_decoded(graph, encoding) for graph in graphs]
    for axis, field in enumerate(fields or (), 2):
        if field.multiple > 1:
            added = builder.side(x, axis) * -1 % field.multiple
            x = continued(builder, x, axis, 0, added, "symmetric")
            extra[axis] = added, field.scale
    given = {graphs[0].x: Permuted(x, to_channels_last(len(shapes[0])))}
    trained = set(model.all_trained_params())
    for key, p in model.parameters().items():
        values = p.value.transpose(p.axes).astype(p.dtype)
        value = Permuted(builder.weight(key, values, p in trained), np.argsort(p.axes).tolist())
        given.setdefault(graphs[0].trace.parameters[p], value)
    translation = Translation(builder, given)
    (result,) = translation.write([[output] for output in outputs])
    y = translation.laid_out(result, to_channels_last(len(result.order)))
    for axis, (added, scale) in extra.items():
        up, down = scale.as_integer_ratio()
        y = builder.slice(y, axis, 0, builder.side(y, axis) - added * up // down, 1)
    if outputs[0].shape == shapes[0]:
        y = noise_level.damped(builder, unpadded, y, encoding)
    return builder, Exported(y, _sizes(shapes), _sizes([output.shape for output in outputs]))


def _decoded(graph: Graph, encoding: Encoding) -> Node:
    with graph.trace.locating_errors():
        output: Any = Tensor(graph.outputs[0])
        if encoding.head is not None:
            output = F.sigmoid(output) if encoding.head == "sigmoid" else F.softmax(output)
        return node(output if encoding.targets.mask else encoding.targets.range.undo(output))


def _sizes(shapes: list[Shape]) -> list[int | None]:
    sides = [each[0] if len(set(each)) == 1 else None for each in zip(*shapes, strict=True)]
    return [sides[axis] for axis in np.argsort(to_channels_last(len(sides)))]
