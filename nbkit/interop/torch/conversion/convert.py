"""Makes a `Converted` model from recordings of a module at several sizes, and checks it."""

from __future__ import annotations

import functools
import json
import math
from contextlib import suppress
from typing import Any

import torch

from nbkit.backend import Shape
from nbkit.batches.layout import Form
from nbkit.graph.sizes import SizeDependentError, batch_shapes, grown
from nbkit.graph.spatial import from_kernel_layout
from nbkit.interop.torch import tree
from nbkit.interop.torch.conversion import size_limits
from nbkit.interop.torch.conversion.checking import (
    check_hooks,
    check_recordable,
    check_repeatable,
    check_results,
)
from nbkit.interop.torch.conversion.converted import VERSION, Converted
from nbkit.interop.torch.conversion.program import (
    program_of,
    programs_of,
    recorded,
    recorded_shapes,
    total_stride,
)
from nbkit.interop.torch.copying import copied
from nbkit.interop.torch.model import TorchModel

_PRODUCTS = "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "linear"
"""Their weights are stored as those of nbkit's own layers are."""
MOST_SAMPLES = 32
"""The largest batch that is computed only to see whether its size matters."""


def _tensors(held: TorchModel, programs: dict[str, Any]) -> list[list[Any]]:
    """Describe each tensor once: its keys, shape, layout and type, and whether it is trained."""
    parameters, axes = held.parameters(), {}
    trained = set(held.all_trained_params())
    for program in programs.values():
        keys = {number: first for number, op, first, *_ in program["steps"] if op == "state"}
        weights = (named["weight"] for _, op, _, named, _ in program["steps"] if op in _PRODUCTS)
        for weight in (parameters[keys[w["tensor"]]] for w in weights if w["tensor"] in keys):
            if weight in trained and len(weight.shape) > 1:
                axes[weight] = from_kernel_layout(len(weight.shape))
    names: dict[Any, list[str]] = {}
    for key, parameter in parameters.items():
        names.setdefault(parameter, []).append(key)
    return [
        [keys, p.shape, axes.get(p, list(range(len(p.shape)))), p.dtype.name, p in trained]
        for p, keys in names.items()
    ]


def _limits(
    model: Converted, module: Any, training: bool, shapes: list[Shape], steps: Shape
) -> Any:
    """Return the sizes within which a module does what it did for batches of the `shapes`."""
    sample, recorder = model.built_input_shape(), recorded_shapes
    try:
        subject = copied(module).to("meta")
        known = [recorded_shapes(subject, shape) for shape in shapes]
        program = program_of(known)
    except Exception:  # Not all code runs without values.
        subject, recorder = copied(module), recorded
        program = program_of(known := [recorded(subject, shape) for shape in shapes])

    @functools.cache
    def is_alike(shape: Shape) -> bool | None:
        try:
            is_large = shape[0] > MOST_SAMPLES or math.prod(shape[1:]) > 4 * math.prod(sample)
            if recorder is recorded and is_large:
                return None
            recording = recorder(subject, shape)
        except Exception:  # Models refuse a size with all kinds of errors.
            return None
        with suppress(SizeDependentError):
            if program_of([*known, recording]) == program:
                return True
        if math.prod(shape) >= 2 * math.prod(sample):
            return False
        try:  # Where sizes shrink to 1, the same code gives other operations.
            check_results(model, copied(module), shape[1:], training, shape[0])
        except NotImplementedError:
            return False
        return True

    return size_limits.limits_of(is_alike, sample, steps)


@torch.autocast("cpu", enabled=False)
def convert(given: torch.nn.Module, sample: Shape) -> Converted:
    held = TorchModel.of(given, sample, Form(), 0)

    def fresh() -> dict[str, Any]:
        return {"evaluation": copied(held.module).eval(), "training": copied(held.module)}

    for module in fresh().values():
        check_recordable(module, sample)
        check_repeatable(module, sample)
        check_hooks(module, sample)
    stride = total_stride(recorded(fresh()["evaluation"], (2, *sample)))
    steps, programs = programs_of(fresh(), sample, stride)
    step = steps if len(set(steps)) > 1 else max(steps, default=0)
    classes = {path: type(inner).__name__ for path, inner in tree.submodules(held.module).items()}
    described = {"version": 1, "shape": sample, "step": step, "classes": classes}
    described |= {"tensors": _tensors(held, programs), **programs}

    def converted() -> Converted:
        """Give the graph the first version if it needs no more, so that it equals a stored one."""
        is_first = len(sample) < 4 and not any(
            "limits" in program or any("base64" in each[3] for each in program["steps"])
            for program in programs.values()
        )
        described["version"] = 1 if is_first else VERSION
        model = Converted(json.dumps(described, separators=(",", ":")))
        model.input_shape = sample
        model.load_state_dict(held.state_dict())
        return model

    model = converted()
    for mode, module in fresh().items():
        check_results(model, module, sample, mode == "training")
    if steps:
        units = [(stride // each + 1) * each for each in steps]
        first = steps[0] + 3 * units[0] * (len(steps) == 2)  # A volume is large enough already.
        other = grown(sample, [first, units[1], units[-1] + steps[-1]])
        check_results(model, fresh()["evaluation"], other, training=False)
    for mode, module in fresh().items():
        shapes = batch_shapes(sample, steps, stride)
        limits = _limits(model, module, mode == "training", shapes, steps)
        programs[mode] |= {"limits": limits} if any(map(any, limits)) else {}
    model = converted() if any("limits" in program for program in programs.values()) else model
    model.image_encoding = tree.trained_on(given)[1]
    return model
