"""A run's loss, computed by PyTorch. nbkit's own losses get there by way of their graphs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from nbkit.backend import Shape
from nbkit.functional.tensor import Tensor, node
from nbkit.graph.node import placeholder
from nbkit.graph.trace import Trace
from nbkit.nn.export.pytorch import TorchBuilder
from nbkit.nn.export.translation import Translation, Value
from nbkit.nn.losses import FunctionLoss, Loss, term_names
from nbkit.nn.pytorch.runner import Runner

TOTALS = "loss", "total"
"""In a dict of terms, either key holds the whole loss. The others are then only logged."""

_CROSS_ENTROPIES = {"cross_entropy", "nll_loss"}
_SOFTMAXES = {"softmax", "log_softmax"}
_SIGMOIDS = {"binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid"}


class HeadFinder(TorchFunctionMode):
    """Sees whether a loss takes a prediction as logits: `head` is then "softmax" or "sigmoid"."""

    def __init__(self, prediction: torch.Tensor) -> None:
        super().__init__()
        self.head: str | None = None
        self._values = prediction.detach().flatten().sort().values
        self._channels = prediction.shape[1] if prediction.ndim > 1 else 1
        are_probabilities = self._channels > 1 and bool(
            (prediction >= 0).all() and ((prediction.sum(1) - 1).abs() < 1e-4).all()
        )
        self._is_looking = not are_probabilities

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(f, "__name__", ""), dict(zip(("input", "dim"), args, strict=False))
        given |= kwargs or {}
        is_head = name in _CROSS_ENTROPIES | _SOFTMAXES | _SIGMOIDS
        if self._is_looking and is_head and self._is_prediction(logits := given["input"]):
            axis = given.get("dim") if name in _SOFTMAXES else None
            if name in _SIGMOIDS:
                self.head = "sigmoid"
            elif logits.ndim > 1 and logits.shape[1 if axis is None else axis] == self._channels:
                self.head = "softmax"
            self._is_looking = False
        return f(*args, **(kwargs or {}))

    def _is_prediction(self, tensor: Any) -> bool:
        """Return whether a tensor holds the prediction's values, in any shape and order."""
        if not isinstance(tensor, torch.Tensor):  # One of nbkit's losses is being translated.
            return False
        values = tensor.detach().flatten().sort().values
        return torch.equal(values.to(self._values.dtype), self._values)


class LossValue(NamedTuple):
    total: torch.Tensor
    terms: dict[str, torch.Tensor]
    """Those that are logged."""
    weights: dict[str, float]
    """The weights that can be replaced, as the loss itself has them."""


class TorchLoss:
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
        self, output: Any, target: torch.Tensor, weights: Mapping[str, float] | None = None
    ) -> LossValue:
        """Return the loss, in which `weights` replace those of some terms."""
        runner, parts, terms = self._runner, [], dict[str, torch.Tensor]()
        weights, own_weights = weights or {}, dict[str, float]()
        for name, function, weight in self._parts:
            if isinstance(function, Loss):
                found = runner.channels_last(output, target.ndim)
                value = self._translated(function, found.shape, target.shape)(found, target)
            else:
                value = function(output, runner.as_given(target, runner.forms[1]))
            if isinstance(value, Mapping) and value:
                own = {str(key): _number(f"{name}[{key!r}]", each) for key, each in value.items()}
                totals = [own.pop(key) for key in TOTALS if key in own]
                own = {f"{name} {key}" if key in terms else key: v for key, v in own.items()}
                added = {name: totals[0]} if totals else own
                is_named = self._loss._is_sum() or not totals
            else:
                added, is_named = {name: _number(name, value)}, self._loss._is_sum()
                own = added if is_named else {}
            terms |= own
            own_weights |= dict.fromkeys(added, weight) if is_named else {}
            if weights.keys() & added.keys():
                parts += [weights.get(key, weight) * each for key, each in added.items()]
            else:
                first, *others = added.values()
                parts.append(sum(others, first) if weight == 1 else weight * sum(others, first))
        return LossValue(sum(parts[1:], parts[0]), terms, own_weights)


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
