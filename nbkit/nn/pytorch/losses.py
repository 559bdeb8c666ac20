"""A run's loss, computed by PyTorch. nbkit's own losses get there by way of their graphs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch

from nbkit.backend import Shape
from nbkit.base import code
from nbkit.functional.tensor import Tensor, node
from nbkit.graph.node import placeholder
from nbkit.graph.trace import Trace
from nbkit.nn.export.pytorch import TorchBuilder
from nbkit.nn.export.translation import Translation, Value
from nbkit.nn.losses import FunctionLoss, Loss, term_names
from nbkit.nn.pytorch.runner import Runner

TOTALS = "loss", "total"
"""In a dict of terms, either key holds the whole loss. The others are then only logged."""

_SOFTMAX = {"CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss"}
_SIGMOID = {"BCEWithLogitsLoss", "binary_cross_entropy_with_logits"}


def head_of(loss: Loss, outputs: int) -> str | None:
    """Return what turns the outputs into probabilities, as far as the loss's parts tell."""
    heads = [loss._head(outputs)]
    for function in (part.function for part, _ in loss._parts() if isinstance(part, FunctionLoss)):
        for head, names in ("softmax", _SOFTMAX), ("sigmoid", _SIGMOID):
            is_named = code.name_of(function) in names or getattr(function, head, None) is True
            heads += [head] * is_named
    return next(filter(None, heads), None)


class TorchLoss:
    """Calling this gives the total, and the terms that are logged."""

    def __init__(self, loss: Loss, runner: Runner) -> None:
        self._loss, self._runner, self._parts = loss, runner, list[tuple[str, Any, float]]()
        for name, (part, weight) in zip(term_names(loss), loss._parts(), strict=True):
            function: Any = part.function if isinstance(part, FunctionLoss) else part
            if isinstance(function, torch.nn.Module):
                function = copy.deepcopy(function).to(runner.device).requires_grad_(False)
            self._parts.append((name, function, weight))
        self._translated = functools.lru_cache(16)(
            functools.partial(_translated, loss, runner.device)
        )

    def __call__(
        self, output: Any, target: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        runner, parts, terms = self._runner, [], dict[str, torch.Tensor]()
        for name, function, weight in self._parts:
            if isinstance(function, Loss):
                found = runner.channels_last(output, target.ndim)
                value = self._translated(function, found.shape, target.shape)(found, target)
            else:
                value = function(output, runner.as_given(target, runner.forms[1]))
            if isinstance(value, Mapping) and value:
                own = {str(key): _number(f"{name}[{key!r}]", each) for key, each in value.items()}
                totals = [own.pop(key) for key in TOTALS if key in own]
                terms |= {f"{name} {key}" if key in terms else key: v for key, v in own.items()}
                value = totals[0] if totals else sum(own.values())
            else:
                value = _number(name, value)
                terms |= {name: value} if self._loss._is_sum() else {}
            parts.append(value if weight == 1 else weight * value)
        return sum(parts[1:], parts[0]), terms


def _number(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, int | float):
        return torch.tensor(float(value))
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        got = (
            f"the shape {tuple(value.shape)}. Take its .mean()" if torch.is_tensor(value) else None
        )
        raise ValueError(
            f"The loss {name} must be a tensor with one element, or a dict of such terms, but has "
            f"{got or f'the type {type(value).__name__}'}."
        )
    return value.reshape(()).float()


def _translated(
    whole: Loss, device: torch.device, part: Loss, output: Shape, target: Shape
) -> torch.nn.Module:
    """Return one of nbkit's losses as a module, for batches that have their channels last."""
    builder, leaves = TorchBuilder(), [placeholder(tuple(shape)) for shape in (output, target)]
    part._check_shapes(leaves[0].shape[1:], leaves[1].shape[1:])
    with Trace().active():
        value = node(part._value(Tensor(leaves[0]), Tensor(leaves[1]), whole._head(output[-1])))
    given = {leaf: Value(builder.input(), range(len(leaf.shape))) for leaf in leaves}
    translation = Translation(builder, given)
    (result,) = translation.write([[value]])
    return builder.finish(translation.laid_out(result), type(part).__name__).to(device)
