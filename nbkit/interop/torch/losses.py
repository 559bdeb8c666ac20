"""A run's loss, computed by PyTorch. nbkit's own losses get there by way of their graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from nbkit.backend import Shape
from nbkit.functional.tensor import Tensor, node
from nbkit.graph.node import placeholder
from nbkit.graph.trace import Trace
from nbkit.interop.export.translation import Permuted, Translation
from nbkit.interop.torch import undo
from nbkit.interop.torch.export import TorchBuilder
from nbkit.interop.torch.runner import Runner
from nbkit.nn.losses import FunctionLoss, Loss, ignoring, term_names
from nbkit.nn.losses.training_step import TOTALS

_CROSS_ENTROPIES = {"cross_entropy", "nll_loss"}
_SOFTMAXES = {"softmax", "log_softmax"}
_SIGMOIDS = {"binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid"}


def _is_weighted_mean(f: Any, given: dict[str, Any]) -> bool:
    """Return whether a call is of a cross-entropy that divides by its targets' class weights."""
    return (
        getattr(f, "__name__", "") in _CROSS_ENTROPIES
        and given.get("weight") is not None
        and given.get("reduction") == "mean"
        and not given["target"].is_floating_point()
    )


class WeightedMeans(TorchFunctionMode):
    """Has `instead` compute each class-weighted mean, from its function and its arguments."""

    def __init__(self, instead: Callable[[Any, dict[str, Any]], torch.Tensor]) -> None:
        super().__init__()
        self._instead = instead

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip(("input", "target"), args, strict=False)) | (kwargs or {})
        return self._instead(f, given) if _is_weighted_mean(f, given) else f(*args, **kwargs or {})


class HeadFinder(TorchFunctionMode):
    """Sees whether a loss takes a prediction as logits: `head` is then "softmax" or "sigmoid".

    It also sees which `axis` of the prediction a softmax runs over, the second or the last, which
    classes a cross-entropy is told to ignore, and if it weighs the others.
    `predictions` may grow meanwhile, as a training step calls its module.
    """

    def __init__(self, predictions: list[torch.Tensor]) -> None:
        super().__init__()
        self.head: str | None = None
        self.axis = 1
        self.ignored: tuple[int, ...] = ()
        self.weighs_classes = False
        self._predictions, self._is_looking = predictions, True

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(f, "__name__", "")
        second = "target" if name in _CROSS_ENTROPIES else "dim"
        given = dict(zip(("input", second), args, strict=False)) | (kwargs or {})
        is_head = name in _CROSS_ENTROPIES | _SOFTMAXES | _SIGMOIDS
        is_looking = self._is_looking and is_head
        if is_looking and (prediction := self._source_of(logits := given["input"])) is not None:
            axis = given.get("dim") if name in _SOFTMAXES else None
            if name in _SIGMOIDS:
                self.head = "sigmoid"
            for own in (1, -1) if self.head is None and logits.ndim > 1 else ():
                if _is_same_axis(logits, 1 if axis is None else axis, prediction, own):
                    self.head, self.axis = "softmax", own
                    break
            self._is_looking = False
        result = f(*args, **(kwargs or {}))
        if name in _CROSS_ENTROPIES and self._is_of_classes(given["input"], given["target"]):
            self.ignored += (given.get("ignore_index", -100),)
        self.weighs_classes |= _is_weighted_mean(f, given)
        return result

    def _is_of_classes(self, scores: torch.Tensor, target: torch.Tensor) -> bool:
        """Return whether a cross-entropy has the prediction's size, and classes as targets."""
        return not target.is_floating_point() and any(
            scores.numel() == each.numel() and scores.shape[1:2] == (_size(each, self.axis),)
            for each in self._predictions
        )

    def _source_of(self, tensor: Any) -> torch.Tensor | None:
        """Return the prediction whose values a tensor holds in any order, if they may be logits."""
        if not isinstance(tensor, torch.Tensor):  # One of nbkit's losses is being translated.
            return None
        values = tensor.detach().flatten().sort().values
        for each in self._predictions:
            if torch.equal(values.to(each.dtype), each.detach().flatten().sort().values):
                are_probabilities = (each >= 0).all() and any(
                    _size(each, axis) > 1 and ((each.sum(axis) - 1).abs() < 1e-4).all()
                    for axis in (1, -1)
                )
                return None if are_probabilities else each
        return None


def _size(prediction: torch.Tensor, axis: int) -> int:
    return prediction.shape[axis] if prediction.ndim > 1 else 1


def _is_same_axis(logits: torch.Tensor, axis: int, prediction: torch.Tensor, own: int) -> bool:
    """Return whether an axis of a rearranged prediction is the one that was its axis `own`.

    Sizes cannot tell, as a language model may have as many tokens as positions.
    """
    if logits.shape[axis] != _size(prediction, own):
        return False
    if prediction.ndim < 3 or not (logits.requires_grad and prediction.requires_grad):
        return True
    with torch.enable_grad():
        line = logits.movedim(axis, -1).flatten(0, -2)[0].sum()
    (source,) = torch.autograd.grad(line, prediction, retain_graph=True, allow_unused=True)
    return source is not None and bool(source.all(own).any())


class LossValue(NamedTuple):
    total: torch.Tensor
    terms: dict[str, torch.Tensor]
    """Those that are logged."""
    weights: dict[str, float]
    """The weights that can be replaced, as the loss itself has them."""


class _CallableObject(torch.nn.Module):
    """Holds a loss that is an object, or its method, so that its state is kept as a module's."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        vars(self).update(function=function, owner=getattr(function, "__self__", function))

    @staticmethod
    def suits(function: Any) -> bool:
        owner = getattr(function, "__self__", function)
        return undo.is_helper(owner) and not isinstance(owner, FunctionType)

    def forward(self, output: Any, target: torch.Tensor) -> Any:
        return vars(self)["function"](output, target)


def own_function(runner: Runner, name: str, function: Any) -> Any:
    """Return a user's function or, if it is an object and so may have state, the runner's copy."""
    if isinstance(function, torch.nn.Module):
        return runner.own_loss(name, function)
    suits = _CallableObject.suits(function)
    return runner.own_loss(name, _CallableObject(function)) if suits else function


def own_phases(runner: Runner, functions: Mapping[str | None, Any]) -> dict[str | None, Any]:
    """As `own_function`, for the phases of a step. Methods of one object share its one copy."""
    own, names = dict(functions), dict[int, str]()
    for group, function in functions.items():
        owner = function.__self__ if isinstance(function, MethodType) else function
        name = names.setdefault(id(owner), group or "step")
        held = own_function(runner, name, owner)
        held = vars(held)["owner"] if isinstance(held, _CallableObject) else held
        own[group] = held if function is owner else MethodType(function.__func__, held)
    return own


class TorchLoss:
    """With `may_ignore` it leaves out targets that are NaN. `head` is that of the run, if known."""

    def __init__(
        self, loss: Loss, runner: Runner, head: str | None = None, may_ignore: bool = True
    ) -> None:
        self._head, self._may_ignore = head, may_ignore
        self._loss, self._runner, self._parts = loss, runner, list[tuple[str, Any, float]]()
        for name, (part, weight) in zip(term_names(loss), loss.weighted_parts(), strict=True):
            function: Any = part
            if isinstance(part, FunctionLoss):
                function = own_function(runner, name, part.function)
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
        has_gaps = self._may_ignore and bool(target.isnan().any())
        for name, function, weight in self._parts:
            if isinstance(function, Loss):
                found = runner.channels_last(output, target.ndim)
                value = self._translated(function, found.shape, target.shape, has_gaps)(
                    found, target
                )
            elif has_gaps:
                value = self._ignoring(name, function, output, target)
            else:
                value = function(output, runner.as_given(target, runner.forms[1]))
            if isinstance(value, Mapping) and value:
                own = {str(key): _number(f"{name}[{key!r}]", each) for key, each in value.items()}
                totals = [own.pop(key) for key in TOTALS if key in own]
                own = {f"{name} {key}" if key in terms else key: v for key, v in own.items()}
                added = {name: totals[0]} if totals else own
                is_named = self._loss.is_weighted_sum() or not totals
            else:
                added, is_named = {name: _number(name, value)}, self._loss.is_weighted_sum()
                own = added if is_named else {}
            terms |= own
            own_weights |= dict.fromkeys(added, weight) if is_named else {}
            if weights.keys() & added.keys():
                parts += [weights.get(key, weight) * each for key, each in added.items()]
            else:
                first, *others = added.values()
                parts.append(sum(others, first) if weight == 1 else weight * sum(others, first))
        return LossValue(sum(parts[1:], parts[0]), terms, own_weights)

    def ignored_values(
        self, output: Any, target: torch.Tensor, head: str | None
    ) -> dict[str, dict[str, float]]:
        """Return the `ignoring.ignored_values` of each of the user's losses, by its name."""
        runner, found = self._runner, self._runner.channels_last(output, target.ndim)
        if not torch.is_tensor(output) or found.shape[:-1] != target.shape[:-1]:
            return {}

        def terms(function: Any, x: np.ndarray, y: np.ndarray) -> Mapping[str, Any]:
            made_up = runner.tensor(x).movedim(-1, runner.channel_axis)
            made_up = made_up.reshape(-1, *output.shape[1:]).contiguous()
            with torch.no_grad():
                value = function(made_up, runner.as_given(runner.tensor(y), runner.forms[1]))
            return value if isinstance(value, Mapping) else {"": value}

        shapes = tuple(found.shape[1:]), tuple(target.shape[1:])
        return {
            name: ignoring.ignored_values(functools.partial(terms, function), *shapes, head)
            for name, function, _ in self._parts
            if not isinstance(function, Loss)
        }

    def _ignoring(self, name: str, function: Any, output: Any, target: torch.Tensor) -> Any:
        """Call a user's loss so that no target that is NaN counts, as `Loss` does."""
        runner, counted, form = self._runner, ~target.isnan(), self._runner.forms[1]
        found = runner.channels_last(output, target.ndim)
        if found.shape[:-1] != target.shape[:-1]:
            return function(output, runner.as_given(target, form))
        if hasattr(function, "ignore_index") and form.dtype != "float32" and counted.any():
            return function(output, runner.as_given(target.nan_to_num(function.ignore_index), form))
        if found.shape != target.shape:
            counted = counted.all(-1, keepdim=True)

        def made_right(each: torch.Tensor) -> torch.Tensor:
            if (
                not each.ndim
                or (last := runner.channels_last(each, target.ndim)).shape[:-1] != found.shape[:-1]
            ):
                return each
            kept = counted if last.shape == counted.shape else counted.all(-1, keepdim=True)
            right = last.new_tensor(ignoring.output_for_zero(self._head, last.shape[-1]))
            moved = last.where(kept, right).movedim(-1, runner.channel_axis)
            return moved.reshape(each.shape).contiguous()

        is_sum = getattr(function, "reduction", None) == "sum"
        factor = 1 if is_sum else counted.numel() / counted.sum().clamp(min=1)

        def weighted_mean(cross_entropy: Any, given: dict[str, Any]) -> torch.Tensor:
            """Keep the weight of class 0, which the ignored pixels now have, out of the divisor."""
            if (classes := given["target"].long()).numel() != counted.numel():
                return cross_entropy(**given)
            classes = classes.where(counted.reshape(classes.shape), given["ignore_index"])
            return cross_entropy(**given | {"target": classes}) / factor

        def of_counted(key: str, term: Any) -> Any:
            if constant := runner.habits.ignored_values.get(name, {}).get(key):
                constant *= len(target) / ignoring.TRIAL_SAMPLES if is_sum else 1
                term = (term - constant * (~counted).float().mean()) * counted.any()
            return term * factor

        output = tree_map_only(torch.Tensor, made_right, output)
        is_weighted = runner.habits.weighs_classes and counted.any()
        with WeightedMeans(weighted_mean) if is_weighted else nullcontext():
            value = function(output, runner.as_given(target.where(counted, 0), form))
        if isinstance(value, Mapping):
            return {key: of_counted(key, term) for key, term in value.items()}
        return of_counted("", value)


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
    whole: Loss, device: torch.device, part: Loss, output: Shape, target: Shape, has_gaps: bool
) -> torch.nn.Module:
    """Return one of nbkit's losses as a module, for batches that have their channels last."""
    builder, leaves = TorchBuilder(), [placeholder(tuple(shape)) for shape in (output, target)]
    part.check_sample_shapes(leaves[0].shape[1:], leaves[1].shape[1:])
    with Trace().active():
        compute = part.traced_value_ignoring if has_gaps else part.traced_value
        value = node(compute(Tensor(leaves[0]), Tensor(leaves[1]), whole.logit_head(output[-1])))
    given = {leaf: Permuted(builder.input(), range(len(leaf.shape))) for leaf in leaves}
    translation = Translation(builder, given)
    (result,) = translation.write([[value]])
    return builder.finish(translation.laid_out(result), type(part).__name__).to(device)
