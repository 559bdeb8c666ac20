"""Finds out whether a PyTorch module trains the same on the parts of a batch as on the whole.

Copies of the module take a few small batches: one whole, and two each a part, as ranks would. Their
random numbers are all one constant, and BatchNorm gets the whole batch's statistics.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_leaves_with_path

from nbkit.base import checks, openmp
from nbkit.interop.torch import tree
from nbkit.interop.torch.copying import bypass_compiler, gradient_hooks
from nbkit.interop.torch.randomness import Seeded, draws_numbers
from nbkit.interop.torch.step import TorchStep
from nbkit.nn import Layer
from nbkit.run.engine.parallel import batch_norm
from nbkit.run.engine.parallel.pytorch import check_random_numbers
from nbkit.run.own_code.probe_numbers import varied
from nbkit.run.recipe import Recipe

BATCHES = 3
WHOLE, PARTS = range(5), (range(3), range(3, 5))
TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-2
"""As shares of a result's norm. Rounding can tip a ReLU over, which a gradient shows the most."""

Results = dict[str, torch.Tensor]
"""By what they are, in words."""

_passed = weakref.WeakSet[Layer]()
"""The models of the recipes, which a run shares with its forks."""


class _ConstantDraws(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if draws_numbers(op, args, kwargs or {}) and torch.is_tensor(result):
            self.has_drawn = True
            result.fill_(0.75 if result.is_floating_point() else 1)
        return result


class _Copy:
    """A copy of the module that takes some `rows` of each batch."""

    def __init__(self, recipe: Recipe, model: Any, rows: range) -> None:
        self._recipe, self.rows, self._runner = recipe, rows, model.runner()
        self._module = self._runner.module
        bypass_compiler(self._module)
        self._step = TorchStep(recipe.loss, recipe.data.layout, self._runner)

    def results(self, group: str | None, batch: Any, statistics: batch_norm.Statistics) -> Results:
        """Return all that must be the mean over the samples, with the gradient last."""
        rows, pairs = self.rows, zip(batch, self._recipe.data.layout.fields, strict=True)
        own = (array[rows.start : rows.stop] if field.has_rows else array for array, field in pairs)
        fields = list(map(self._runner.tensor, own))
        with batch_norm.normalizing_by(statistics, batch_norm.layers_in(self._module)):
            if self._recipe.has_training_step:
                total, terms, _ = self._step(group, fields, {})
                results = {f"the term {name!r}": value for name, value in terms.items()}
                results["the loss" + f" of {group!r}" * (group is not None)] = total
            else:
                results = self._of_output(self._step.output(fields))
                total = sum(results.values(), torch.zeros(()))
            self._module.zero_grad()
            if total.requires_grad:
                total.backward()
        trained = (p for p in self._module.parameters() if p.requires_grad)
        gradients = (p.new_zeros(p.shape) if p.grad is None else p.grad.to_dense() for p in trained)
        return results | {"the gradient": torch.cat([each.flatten() for each in gradients])}

    def _of_output(self, output: Any) -> Results:
        """Stand in for the loss, which gets the whole batch, with a mean over the samples."""
        results = {}
        for path, leaf in tree_leaves_with_path(output):
            name = f"the module's output{keystr(path)}"
            if leaf is None or isinstance(leaf, torch.nn.Parameter):
                continue
            if not torch.is_tensor(leaf) or leaf.shape[:1] not in [(), (len(self.rows),)]:
                raise _refusal(f"{name} is neither a tensor with a row for each sample nor a mean")
            values = leaf.float().nan_to_num(0, 0, 0)
            if leaf.ndim:
                places = torch.arange(self.rows.start, self.rows.stop)[:, None]
                values = values.reshape(len(leaf), -1)
                values = (
                    values * (1.5 + torch.sin(places + torch.arange(values.shape[1])))
                ).square()
            results[name] = values.mean()
        return results

    def tensors(self) -> Results:
        norms = batch_norm.layers_in(self._module)
        synchronized = {id(t) for layer in norms for t in layer.buffers(recurse=False)}
        tensors = tree.tensors(self._module).items()
        return {key: tensor for key, tensor in tensors if id(tensor) not in synchronized}


def _refusal(why: str, fix: str = "") -> ValueError:
    return ValueError(
        f"Several sessions cannot share the batches of this PyTorch run, as {why}. {fix}Give on= "
        "one session, and use accumulate= for a larger batch."
    )


def _differs(first: torch.Tensor, second: torch.Tensor, tolerance: float, scale: float = 0) -> bool:
    if first.shape != second.shape:
        return True
    first, second = (side.detach().double().nan_to_num(0, 0, 0) for side in (first, second))
    return bool((first - second).norm() > tolerance * max(first.norm().item(), scale) + 1e-7)


def _compare(whole: _Copy, parts: list[_Copy], group: str | None, batch: Any, fix: str) -> None:
    seen = list[Any]()

    def own(mean: torch.Tensor, variance: torch.Tensor, count: int) -> Any:
        seen.append((mean.detach(), variance.detach(), count))
        return seen[-1]

    def replaying(given: deque[Any]) -> batch_norm.Statistics:
        return lambda *its_own: given.popleft() if given else its_own

    def results_of(each: _Copy, statistics: batch_norm.Statistics) -> Results:
        try:
            return each.results(group, batch, statistics)
        except (RuntimeError, IndexError) as error:
            raise _refusal(f"it fails on {len(each.rows)} samples ({error})") from error

    expected = results_of(whole, own)
    found = [results_of(part, replaying(deque(seen))) for part in parts]
    for name, value in expected.items():
        shares = [
            len(p.rows) / len(WHOLE) * each[name] for p, each in zip(parts, found, strict=True)
        ]
        scale = sum(share.detach().norm().item() for share in shares)
        tolerance = GRADIENT_TOLERANCE if name == "the gradient" else TOLERANCE
        if _differs(value, sum(shares[1:], shares[0]), tolerance, scale):
            raise _refusal(f"{name} comes out differently when a batch is split", fix)
    tensors = whole.tensors()
    for part in parts:
        for key, tensor in part.tensors().items():
            if key not in tensors or _differs(tensors[key], tensor, 1e-6):
                raise _refusal(f"{key} follows the samples, and so would differ between them")


def check_shareable(recipe: Recipe) -> None:
    """Raise if sharing would change what a run computes. Warn if it changes the random numbers."""
    model: Any = recipe.model
    if model in _passed:
        return
    check_random_numbers(model.habits)
    for field in recipe.data.layout.fields:
        if not field.has_rows and len(field.shape) > 1:
            raise _refusal(f"{field.name} does not have a row for each sample")
    for key, *_ in gradient_hooks(model.module):
        raise _refusal(f"the hook on {key} would see one session's part of its gradient")
    fix = "Only nn.BatchNorm layers may mix the samples of a batch. "
    if recipe.has_training_step:
        fix = (
            "A training_step gets one session's rows, so it must be a mean over samples that are "
            "computed apart. A loss= gets the whole batch, and may sum it or compare its samples. "
        )
    start, data = (
        varied(model, True, 0),
        recipe.data.with_overrides({"batch_size": len(WHOLE)}, (), 0),
    )
    whole, *parts = (_Copy(recipe, start, rows) for rows in (WHOLE, *PARTS))
    batches = [data.batch_arrays(number, recipe.seed) for number in range(BATCHES)]
    with torch.enable_grad(), Seeded(0), _ConstantDraws() as draws:
        for batch in batches:
            for group in recipe.task.phases:
                _compare(whole, parts, group, batch, fix)
    openmp.release_threads()
    _passed.add(model)
    if draws.has_drawn or model.habits.draws != "nowhere":
        checks.warn(
            "This run draws random numbers, as dropout does, and each session draws its own. It "
            "replays on as many sessions, but on another number of them it gets other draws."
        )
