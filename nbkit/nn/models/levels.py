"""The strides and kernels of the levels of a model that shrinks its input several times."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.graph.spatial import PerAxis, one_or_each

FLAT = 4
"""Along an axis whose voxels are this many times as long as the shortest, a kernel takes one."""
LEAST_SIDE = 4
"""A shorter side is not halved."""


def per_level(label: str, value: Any, count: int, each: str, default: int) -> list[PerAxis]:
    """Check an argument that has one entry for `each` of `count` levels, or else is None."""
    if value is None:
        return [default] * count
    entries = checks.sequence(label, value, f"[(1, {default}, {default}), {default}]")
    if len(entries) != count:
        raise ValueError(
            f"{label} needs one entry for each {each}, which is {count}, but got {value!r}. An "
            "entry is one number, or one for each spatial axis."
        )
    checked: list[PerAxis] = [one_or_each(f"{label}: each entry", entry) for entry in entries]
    if checked == [1, default, default]:
        raise ValueError(
            f"{label}={value!r} could mean levels or axes. For those axes at every level, write "
            f"{[(1, default, default)] * count}. For a first level of 1, give that a number for "
            "each axis."
        )
    return checked


def for_voxels(
    voxel_size: Sequence[float], halvings: int, sides: Sequence[int] | None = None
) -> tuple[list[Shape], list[Shape]]:
    """Return a stride for each halving and a kernel for each level, which suit unequal voxels.

    An axis is halved once that no longer makes the voxels less like cubes, and while the crops,
    whose `sides` may be given, are long enough along it. The last level looks along every axis,
    however coarse.
    """
    sizes = list(voxel_size)
    left = [math.inf] * len(sizes) if sides is None else list(map(float, sides))
    strides, kernels = list[Shape](), list[Shape]()
    for _ in range(halvings):
        kernels.append(tuple(3 if size < FLAT * min(sizes) else 1 for size in sizes))
        long = {axis: sizes[axis] for axis, side in enumerate(left) if side >= LEAST_SIDE}
        halved = [axis for axis, size in long.items() if size < math.sqrt(2) * min(long.values())]
        strides.append(tuple(2 if axis in halved else 1 for axis in range(len(sizes))))
        for axis in halved:
            sizes[axis], left[axis] = sizes[axis] * 2, left[axis] / 2
    return strides, [*kernels, (3,) * len(sizes)]
