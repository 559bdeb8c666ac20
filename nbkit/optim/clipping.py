"""Clips the gradients of several groups by their joint norm."""

from __future__ import annotations

from collections.abc import Mapping

from nbkit.backend import Buffer, Plan
from nbkit.backend.elementwise import Function
from nbkit.backend.ops import Settings
from nbkit.graph.lowering import lower
from nbkit.graph.node import apply, constant, placeholder, where


def record_joint_clipping(
    plan: Plan, limit: float, settings: Mapping[str, Buffer], squared_norms: Mapping[str, Buffer]
) -> dict[str, Buffer]:
    """Return each group's settings, with a `clip_norm` that is at most its share of `limit`.

    An update then scales the gradients as it reads them, and they need no pass of their own.
    """
    own = {name: placeholder(buffer.shape) for name, buffer in settings.items()}
    squares = {name: placeholder((1,)) for name in settings}
    inputs = {own[n]: settings[n] for n in own} | {squares[n]: squared_norms[n] for n in own}
    first, *others = squares.values()
    total = apply(Function.SQRT, sum(others, first))
    is_changed = constant([field == "clip_norm" for field in Settings._fields]) * (total > limit)
    results, outputs = {name: plan.buffer(settings[name].shape) for name in own}, []
    for name, result in results.items():
        share = limit * (apply(Function.SQRT, squares[name]) / total)
        clipped = where(is_changed, apply(Function.MINIMUM, own[name], share), own[name])
        outputs.append((clipped, result))
    lower(plan, outputs, inputs)
    return results
