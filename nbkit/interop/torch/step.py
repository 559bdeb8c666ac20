"""The phases of a training step, computed by PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from nbkit.batches.layout import BatchLayout
from nbkit.interop.torch.losses import LossValue, TorchLoss, own_phases
from nbkit.interop.torch.runner import Runner
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep

Fields = Sequence[torch.Tensor]
"""A batch as it is stored."""


class TorchStep:
    """A loss that is no `TrainingStep` is the one phase `loss(module(x), y)`.

    `head` and `may_ignore` are as for `TorchLoss`. With `in_bfloat16` the module, or all of a
    user's step, runs under autocast.
    """

    def __init__(
        self,
        loss: Loss,
        layout: BatchLayout,
        runner: Runner,
        head: str | None = None,
        may_ignore: bool = True,
        in_bfloat16: bool = False,
    ) -> None:
        self._loss, self._layout, self._runner = loss, layout, runner
        self._in_bfloat16 = in_bfloat16
        self.of_whole_batch: Callable[[tuple[Any, Any]], Any] = lambda both: both
        """Where ranks share a batch, this joins their parts of the output and of the target."""
        if isinstance(loss, TrainingStep):
            self._functions = own_phases(runner, loss.functions)
        else:
            self.of_output = TorchLoss(loss, runner, head, may_ignore)

    def _autocast(self) -> Any:
        kind = self._runner.device.type
        return torch.autocast(kind, torch.bfloat16) if self._in_bfloat16 else nullcontext()

    def leaves(self, fields: Fields) -> list[torch.Tensor]:
        pairs = zip(fields, self._layout.fields, strict=True)
        return [self._runner.as_given(tensor, field.form) for tensor, field in pairs]

    def output(self, fields: Fields) -> Any:
        """Return what the module gives for the inputs of a batch `(x, y)`, without bfloat16."""
        with self._autocast():
            if self._layout.is_plain:
                output = self._runner(fields[0])
            else:
                args, kwargs = self._layout.arguments(self.leaves(fields))
                output = self._runner.module(*args, **kwargs)
        return tree_map_only(torch.Tensor, _widened, output) if self._in_bfloat16 else output

    def __call__(
        self, group: str | None, fields: Fields, weights: Mapping[str, float]
    ) -> LossValue:
        """Return a phase's loss, in which `weights` replace those of some terms."""
        if not isinstance(loss := self._loss, TrainingStep):
            output, target = self.of_whole_batch((self.output(fields), fields[-1]))
            return self.of_output(output, target, weights)
        # Copies, as the function may write to them, and may have to be called again.
        batch = self._layout.batch([leaf.clone() for leaf in self.leaves(fields)])
        with self._autocast():
            result = self._functions[group](self._runner.module, batch)
        total, terms = loss.terms_in(group, result, _number)
        if total is not None:
            return LossValue(total, terms, {})
        first, *others = (weights[n] * term if n in weights else term for n, term in terms.items())
        return LossValue(sum(others, first), terms, dict.fromkeys(terms, 1.0))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _number(value: Any) -> torch.Tensor | None:
    if isinstance(value, int | float):
        return torch.tensor(float(value))
    return value.reshape(()).float() if torch.is_tensor(value) and value.numel() == 1 else None
