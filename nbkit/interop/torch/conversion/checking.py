"""Refuses a module that cannot be converted, or whose conversion computes something else."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import nbkit.functional as F
from nbkit.backend import Shape, get_device
from nbkit.base import checks
from nbkit.functional.tensor import Tensor, node
from nbkit.graph.gradients import differentiate
from nbkit.graph.primitives import permute
from nbkit.interop.torch import tree
from nbkit.interop.torch.conversion.converted import Converted
from nbkit.interop.torch.conversion.program import random_batch, recorded, refusal
from nbkit.interop.torch.conversion.recording import tensors_in
from nbkit.interop.torch.copying import bypass_compiler
from nbkit.interop.torch.diagnosis import backward_functions
from nbkit.interop.torch.randomness import Seeded, python_states, seeded_python
from nbkit.nn.tracing import Compiled, Graph

CHECKED_SAMPLES = 4
LARGE_SAMPLE = 2**18
"""Of samples with more pixels, half as many are checked."""


def check_recordable(module: Any, sample: Shape) -> None:
    """Raise if the module does not take the shape, or does what nbkit has no rule for."""
    x = random_batch((2, *sample), 0)
    try:
        with torch.enable_grad(), Seeded(0), bypass_compiler(module):
            outputs = tensors_in(module(x.clone()))
    except RuntimeError as error:
        raise ValueError(
            f"from_torch: shape={sample} gives batches of {tuple(x.shape)}, which "
            f"{type(module).__name__} cannot take. The shape has its channels last. {error}"
        ) from error
    for function in backward_functions(outputs):
        if isinstance(function, torch.autograd.function.BackwardCFunction):
            name = type(function).__name__.removesuffix("Backward")
            raise refusal(module, f"the autograd.Function {name}")
    try:
        recording = recorded(module, (2, *sample))
    except NotImplementedError as error:
        raise refusal(module, *error.args) from None
    for step in recording.steps.values():
        if step.op == "unsupported":
            raise refusal(module, step.first, step.layer)
    for key in recording.updates.keys() & dict(module.named_parameters()):
        raise refusal(module, f"a forward that changes the parameter {key}")


def check_repeatable(module: Any, sample: Shape) -> None:
    """Raise, or warn, if a call may depend on earlier ones, in a way that no recording shows."""

    def unrecorded() -> dict[str, Any]:
        with seeded_python(0), Seeded(0), bypass_compiler(module):
            before = python_states()
            module(random_batch((2, *sample), 0))
            if python_states() != before:
                raise refusal(module, "random numbers from NumPy or `random`")
        saved = tree.tensors(module)
        buffers = {key: b.clone() for key, b in module.named_buffers() if key not in saved}
        return buffers | {
            f"{path}.{name}".lstrip("."): torch.tensor(value)
            for path, inner in module.named_modules()
            for name, value in vars(inner).items()
            if isinstance(value, int | float) and abs(value) < 2**63
        }

    first = unrecorded()
    for key, value in unrecorded().items():
        if torch.equal(value.nan_to_num(), first.get(key, value).nan_to_num()):
            continue
        if key in dict(module.named_buffers()):
            raise refusal(module, f"a forward that changes {key}, which is not in its state_dict")
        checks.warn(
            f"The module changes {key} in each call, which the converted model does not. If that "
            "is more than a count for your log, give the module to nk.Run as it is."
        )


def check_hooks(module: Any, sample: Shape) -> None:
    """Raise for a hook that replaces a gradient or writes to one. Those that only look may stay."""
    hooked = []

    def watched(hook: Any, layer: str) -> Any:
        def call(*arguments: Any) -> Any:
            def state() -> list[tuple[int, float]]:
                given = tensors_in(arguments)
                given += tensors_in([each.grad for each in given if each.is_leaf])
                return [(t._version, t.detach().nan_to_num().abs().sum().item()) for t in given]

            before, result = state(), hook(*arguments)
            is_new = not {*map(id, tensors_in(result))} <= {*map(id, tensors_in(arguments))}
            if is_new or state() != before:
                raise refusal(module, "a hook that changes a gradient", layer)
            return result

        hooked.append(layer)
        return call

    class Watching(TorchFunctionMode):
        def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if f is torch.Tensor.register_hook:
                args = args[0], watched(args[1], "")
            return f(*args, **(kwargs or {}))

    for path, part in [*module.named_modules(), *module.named_parameters()]:
        for name in "_backward_hooks", "_post_accumulate_grad_hooks":
            if hooks := getattr(part, name, None):
                hooks.update({key: watched(hook, path) for key, hook in hooks.items()})
    with torch.enable_grad(), seeded_python(0), Seeded(0), bypass_compiler(module):
        with Watching():
            outputs = tensors_in(module(random_batch((2, *sample), 0)))
        if hooked and (sums := [each.sum() for each in outputs if each.requires_grad]):
            torch.autograd.backward(sums)


def _differs(ours: np.ndarray, theirs: torch.Tensor, tolerance: float, floor: float = 1e-6) -> bool:
    expected = theirs.detach().double().numpy()
    if ours.shape != expected.shape:
        return True
    return not np.linalg.norm(ours - expected) <= tolerance * np.linalg.norm(expected) + floor


def check_results(
    model: Converted, module: Any, sample: Shape, training: bool, count: int | None = None
) -> None:
    """Compare the outputs and the gradients with the module's, unless they are random."""
    count = count or CHECKED_SAMPLES // (1 + (math.prod(sample[:-1]) > LARGE_SAMPLE))
    x, mode = random_batch((count, *sample), 1), "training" if training else "evaluation"
    try:
        graph = Graph(model, (len(x), *sample), training)
    except ValueError as error:
        what, _, layer = getattr(error, "__notes__", ["its forward"])[0].partition(" in ")
        reason = str(error).split("\n")[0].rstrip(".")
        raise refusal(module, f"{what} ({reason})", layer.replace("forward", "")) from None
    if graph.trace.is_random:
        return
    with torch.enable_grad(), bypass_compiler(module):
        theirs = tensors_in(module(x.clone()))
        for index, (each, own) in enumerate(zip(theirs, graph.outputs, strict=False)):
            if count == 1 and each.numel() == own.size:  # `squeeze()` also drops a batch of one.
                each = each.reshape(own.shape[:1] + own.shape[1:][-1:] + own.shape[1:-1])
            theirs[index] = each.movedim(1, -1) if each.ndim > 2 else each
        weights = np.random.default_rng(2).standard_normal(theirs[0].shape).astype(np.float32)
        if theirs[0].requires_grad:
            (theirs[0] * torch.from_numpy(weights)).sum().backward()
    reached = {key: t.grad for key, t in module.named_parameters() if t.grad is not None}
    parameters = model.parameters()
    leaves = {key: graph.trace.parameters[parameters[key]] for key in reached}
    with graph.trace.locating_errors():
        is_alike = graph.outputs[0].shape == weights.shape
        total = node(F.sum(Tensor(graph.outputs[0]) * (weights if is_alike else 1)))
    found = differentiate(total, list(leaves.values()))
    gradients = [
        permute(found.get(leaf, leaf * 0), parameters[k].axes) for k, leaf in leaves.items()
    ]
    compute = Compiled(graph.trace, [graph.x], graph.outputs + gradients, get_device("cpu"))
    results = compute(x.movedim(1, -1).numpy())
    if any(_differs(*pair, 1e-3) for pair in zip(results, theirs, strict=False)):
        raise refusal(module, f"its forward: in {mode}, the converted model gives other outputs")
    # A unit on the other side of a ReLU's kink changes a gradient by far more than rounding.
    floor = 1e-3 * max((float(each.norm()) for each in reached.values()), default=0)
    for ours, (key, expected) in zip(results[len(theirs) :], reached.items(), strict=True):
        if _differs(ours, expected, 0.1, floor):
            raise refusal(module, f"its backward: in {mode}, {key} gets another gradient")
