"""Puts a user's `forward` and `backward`, written with NumPy functions, into a plan.

On a GPU they get CuPy arrays, to which NumPy's functions hand themselves over.
"""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from nbkit.backend import Array, Buffer, Plan, ops
from nbkit.base.code import is_ours
from nbkit.nn.model import Model
from nbkit.nn.receptive_field import EVERYWHERE, ReceptiveField
from nbkit.nn.recording import Backward, Recording


def is_used_by(thing: Any) -> bool:
    return not is_ours(type(thing).forward)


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


def record_layer(layer: Model, recording: Recording, x: Buffer) -> tuple[Buffer, Backward]:
    plan = recording.plan
    y = plan.buffer((x.shape[0], *layer.output_shape(x.shape[1:])))
    plan.add(ops.Call(lambda *arrays: call(layer, "forward", *arrays), (y, x)))

    def differentiate(*arrays: Array) -> None:
        for parameter in layer.params.values():
            parameter.grad = 0
        call(layer, "backward", *arrays)

    def backward(dy: Buffer, wanted: bool) -> Buffer:
        dx = plan.buffer(x.shape)
        plan.add(ops.Call(differentiate, (dx, x, dy)))
        return dx

    return y, backward


def record_loss(loss: object, plan: Plan, output: Buffer, target: Buffer, value: Buffer) -> Buffer:
    def both(number: Array, gradient: Array, *arrays: Array) -> None:
        call(loss, "forward", number.reshape(()), *arrays)
        call(loss, "backward", gradient, *arrays)

    gradient = plan.buffer(output.shape)
    plan.add(ops.Call(both, (value, gradient, output, target)))
    return gradient


def receptive_field(layer: Model) -> ReceptiveField | None:
    halo = EVERYWHERE if layer.halo is None else Fraction(layer.halo)
    if layer.input_shape is None:
        return ReceptiveField(halo=halo)
    given, result = layer.input_shape, layer.output_shape(layer.input_shape)
    if len(given) != len(result):
        return None
    scale = Fraction(result[0], given[0]) if len(given) == 3 else Fraction(1)
    whole = 1 in (scale.numerator, scale.denominator)
    return ReceptiveField(scale, scale.denominator, halo) if whole else ReceptiveField(halo=halo)
