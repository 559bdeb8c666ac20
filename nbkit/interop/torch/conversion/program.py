"""Merges recordings of a module at several sizes into one program, with formulas for sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from nbkit.backend import Shape
from nbkit.graph.sizes import (
    MOST_STRIDE,
    MULTIPLES,
    Formula,
    SizeDependentError,
    Sizes,
    batch_shapes,
    least_steps,
    same,
)
from nbkit.graph.spatial import is_image
from nbkit.interop.torch.conversion.recording import Recording, Ref, record, refs_in
from nbkit.interop.torch.copying import bypass_compiler, copied

_SHRINKING = "conv2d", "conv3d", "max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d", "slice"


def refusal(module: Any, what: str, layer: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"from_torch cannot convert {what}, in {layer or type(module).__name__}. Give the module "
        "to nk.Run as it is, and PyTorch will compute it."
    )


def random_batch(shape: Shape, seed: int) -> torch.Tensor:
    """Return random values in PyTorch's layout, given a shape with the channels last."""
    values = np.random.default_rng(seed).random(shape, np.float32)
    return torch.from_numpy(values).movedim(-1, 1).contiguous()


def recorded(module: Any, shape: Shape) -> Recording:
    with torch.random.fork_rng([]), bypass_compiler(module):
        return record(module, random_batch(shape, sum(shape)))


def recorded_shapes(module: Any, shape: Shape) -> Recording:
    """Record a module whose tensors are on the device "meta", which computes only shapes."""
    with torch.device("meta"), bypass_compiler(module):
        return record(module, torch.empty(shape).movedim(-1, 1).contiguous())


def _without_values(module: Any, sample: Shape) -> Any:
    """Return a copy of a module for `recorded_shapes`, or None if its code needs values."""
    try:
        recorded_shapes(twin := copied(module).to("meta"), (2, *sample))
    except Exception:
        return None
    return twin


class _ConstantError(SizeDependentError):
    """A constant tensor differs between sizes."""


def program_of(recordings: Sequence[Recording]) -> dict[str, Any]:
    """Return the steps that the recordings share, with formulas for the numbers that differ."""
    structures = [
        [(s.op, s.layer, list(map(len, s.shapes))) for s in r.steps.values()] for r in recordings
    ]
    same(structures, "which operations it does")
    starts = list(itertools.accumulate((len(ranks) for *_, ranks in structures[0]), initial=0))
    numbers, sizes = [dict(zip(r.steps, starts, strict=False)) for r in recordings], Sizes()

    def merged(items: Sequence[Any]) -> Any:
        kind = same([type(item) for item in items], "an argument")
        if kind is Ref:
            places = (own[ref.step] + ref.item for own, ref in zip(numbers, items, strict=True))
            return {"tensor": same(list(places), "which tensors it uses")}
        if kind in (list, tuple, dict):
            keys = same(
                [list(item) if kind is dict else range(len(item)) for item in items], "a list"
            )
            values = {key: merged([item[key] for item in items]) for key in keys}
            return values if kind is dict else list(values.values())
        if kind is int and isinstance(formula := sizes.formula(items), Formula):
            return {"size": formula}
        return same(items, "a number or a constant")

    steps = []
    for start, each in zip(
        starts, zip(*(r.steps.values() for r in recordings), strict=True), strict=False
    ):
        if each[0].op == "constant" and any(step.named != each[0].named for step in each):
            raise _ConstantError("it makes an array from the input's size")
        steps.append([start, *merged([step[:4] for step in each])])
        for number, shapes in enumerate(zip(*(step.shapes for step in each), strict=True), start):
            sizes.add(number, shapes)
    fields = "outputs", "is_tuple", "updates", "layers"
    return {"steps": steps} | {f: merged([getattr(r, f) for r in recordings]) for f in fields}


def total_stride(recording: Recording) -> int:
    """Return about how many times smaller than the input the smallest images are."""
    strides: dict[int, int] = {}
    for number, step in recording.steps.items():
        given = [step.named.get(name) for name in ("stride", "kernel_size", "step")]
        own = np.max(next(filter(None, given), 1)) if step.op in _SHRINKING else 1
        before = (strides[ref.step] for ref in refs_in([step.first, step.named]))
        strides[number] = min(int(own) * max(before, default=1), MOST_STRIDE)
    return max(strides.values())


def programs_of(
    modules: dict[str, Any], sample: Shape, stride: int
) -> tuple[Shape, dict[str, Any]]:
    """Return the least steps by which the sides may change, if any, and each mode's program."""
    rank = len(sample) - 1

    @functools.cache
    def twin(mode: str) -> Any:
        return _without_values(modules[mode], sample)

    def program(mode: str, steps: Shape) -> dict[str, Any]:
        shapes = batch_shapes(sample, steps, stride)
        # A recording keeps every tensor, so large inputs are first tried without values.
        is_large = max(steps, default=1) > 1 or rank > 2
        if is_large and twin(mode) is not None:
            found = program_of([recorded_shapes(twin(mode), shape) for shape in shapes])
            if rank > 2 and not any(op == "constant" for _, op, *_ in found["steps"]):
                return found
        return program_of([recorded(modules[mode], shape) for shape in shapes])

    @functools.cache
    def programs(steps: Shape) -> dict[str, Any] | None:
        try:
            return {mode: program(mode, steps) for mode in modules}
        except _ConstantError:
            raise
        except Exception:  # Models refuse a size with all kinds of errors.
            return None

    try:
        for_one_size = {mode: program(mode, ()) for mode in modules}
    except SizeDependentError:
        what = "a forward that depends on the batch's size, or on values taken out of its tensors"
        raise refusal(modules["training"], what) from None
    with suppress(_ConstantError):  # No step changes that.
        for step in MULTIPLES if is_image(sample) else ():
            if programs((step,) * rank):
                steps = least_steps(rank, step, lambda steps: bool(programs(steps)))
                return steps, programs(steps) or {}
    return (), for_one_size
