"""Puts a user's `forward` and `backward`, written with NumPy functions, into a graph.

On a GPU they get CuPy arrays, to which NumPy's functions hand themselves over.
"""

from __future__ import annotations

from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from nbkit.backend import Array, Shape
from nbkit.functional.tensor import Tensor, node
from nbkit.graph import primitives
from nbkit.graph.node import Node, composite
from nbkit.graph.receptive_field import EVERYWHERE, Fields, ReceptiveField
from nbkit.graph.spatial import is_image
from nbkit.nn.layer_base import LayerBase


def call(owner: object, method: str, out: Array, *arrays: Array) -> None:
    """Store what a method returns, which must have the shape of `out`."""
    with np.errstate(all="ignore"):  # Overflow is reported as divergence.
        result = getattr(owner, method)(*map(_read_only, arrays))
    shape = getattr(result, "shape", () if isinstance(result, int | float) else None)
    if shape != out.shape:
        got = f"shape {shape}" if shape is not None else repr(result)
        hint = " If it changes the shape, define output_shape." * (
            method == "forward" and out.ndim > 0
        )
        wanted = f"an array of shape {out.shape}" if out.ndim else "one number"
        raise ValueError(
            f"{type(owner).__name__}.{method} must return {wanted}, but gave {got}.{hint}"
        )
    out[...] = result


def _read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):  # The backward pass needs these values as they are.
        array = array.view()
        array.flags.writeable = False
    return array


def layer_output(layer: LayerBase, x: Tensor) -> Tensor:
    given, parameters = node(x), list(layer.params.values())
    weights, shape = list(map(node, parameters)), (x.shape[0], *layer.output_shape(x.shape[1:]))

    def differentiate(dx: Array, *arrays: Array) -> None:
        # The gradients go to the graph's own buffers, as other uses of a parameter may add to them.
        *gradients, x, dy = arrays
        kept = [parameter._grad for parameter in parameters]
        try:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter._grad, parameter.grad = gradient, 0
            call(layer, "backward", dx, x, dy)
        finally:
            for parameter, earlier in zip(parameters, kept, strict=True):
                parameter._grad = earlier

    def backward(dy: Node) -> list[Node]:
        shapes = [given.shape, *(weight.shape for weight in weights)]
        return primitives.call(differentiate, [given, dy], shapes)

    (y,) = primitives.call(partial(call, layer, "forward"), [given], [shape])
    fields = _receptive_fields(layer, x.shape[1:])
    return Tensor(composite("array_code", y, given, *weights, backward=backward, fields=fields))


def loss_value(loss: object, output: Node, target: Node) -> Node:
    def result(method: str, shape: tuple[int, ...]) -> Node:
        function = partial(call, loss, method)
        return primitives.call(function, [output, target], [shape])[0]

    def backward(dy: Node) -> list[Node]:
        return [dy * result("backward", output.shape)]

    return composite("array_code", result("forward", ()), output, backward=backward)


def _receptive_fields(layer: LayerBase, sample: Shape) -> Fields | None:
    halo = EVERYWHERE if layer.halo is None else Fraction(layer.halo)
    given = layer.input_shape if len(layer.input_shape or ()) == len(sample) else sample
    if not given or len(result := layer.output_shape(given)) != len(given):
        return None
    scales = map(Fraction, result[:-1], given[:-1])
    return tuple(
        ReceptiveField(scale, scale.denominator, halo)
        if is_image(given) and 1 in scale.as_integer_ratio()
        else ReceptiveField(halo=halo)
        for scale in scales
    )
