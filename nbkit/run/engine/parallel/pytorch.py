"""Ranks that share the batches of a PyTorch module.

BatchNorm gets the whole batch's statistics, and a `loss=` gets the whole batch's outputs and
targets. A `training_step` sees only the rank's rows, and counts by their share of the batch.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from nbkit.backend import Device
from nbkit.interop.torch.copying import bypass_compiler
from nbkit.interop.torch.losses import LossValue
from nbkit.interop.torch.runner import Habits
from nbkit.nn import Parameter
from nbkit.run.engine.parallel import batch_norm
from nbkit.run.engine.parallel.process_group import ProcessGroup
from nbkit.run.engine.parallel.ranks import Leader, Rank
from nbkit.run.engine.parallel.tensor_sums import StepSkipped, TensorSums
from nbkit.run.engine.pytorch import TorchEngine
from nbkit.run.recipe import Recipe


class TorchRank(Rank, TorchEngine):
    def __init__(self, recipe: Recipe, device: Device, ranks: ProcessGroup) -> None:
        self._sums, self._is_skipped = TensorSums(ranks, device), False
        super().__init__(recipe, device, ranks)
        self._norms = batch_norm.layers_in(self._runner.module)
        if self._norms:
            bypass_compiler(self._runner.module)
        self._loss.of_whole_batch = lambda parts: tree_map_only(torch.Tensor, self._joined, parts)

    @property
    def _share(self) -> float:
        return len(self.rows) / self.data.batch_size

    def _joined(self, own: torch.Tensor) -> torch.Tensor:
        """Return the whole batch's output or target, given this rank's. A number is a mean."""
        if isinstance(own, torch.nn.Parameter):
            return own
        if not own.ndim:
            return self._sums.total(own * self._share)
        return self._sums.joined(own, self.rows, self.data.batch_size)

    def _statistics(self, mean: torch.Tensor, variance: torch.Tensor, count: int) -> Any:
        own, rank = torch.cat([mean, variance, mean.new_tensor([count])]), self._ranks.rank
        parts = self._sums.joined(own[None], range(rank, rank + 1), self._ranks.size)
        return batch_norm.pooled(parts)

    def _loss_of(self, group: str | None, index: int) -> LossValue:
        """Return this rank's share, so that the ranks' losses and gradients need only be added."""
        total, terms, weights = super()._loss_of(group, index)
        shares = {name: self._share * term for name, term in terms.items()}
        return LossValue(self._share * total, shares, weights)

    def _pass_number(self, group: str | None, index: int) -> int:
        """Give each rank random numbers of its own."""
        return super()._pass_number(group, index) * self._ranks.size + self._ranks.rank

    def _with_seeded_numbers(self, group: str | None, index: int) -> LossValue:
        check_random_numbers(self._runner.habits)
        with batch_norm.normalizing_by(self._statistics, self._norms):
            return super()._with_seeded_numbers(group, index)

    def _differentiate(
        self, group: str | None, trained: list[Parameter], reported: list[torch.Tensor]
    ) -> None:
        try:
            if not self._is_skipped:
                super()._differentiate(group, trained, reported)
        except StepSkipped:
            self._is_skipped = True
        if self._is_skipped:
            reported[0].fill_(math.nan)

    def _pooled(
        self, trained: list[Parameter], reached: set[Parameter], reported: list[torch.Tensor]
    ) -> set[Parameter]:
        code = zlib.crc32(self.arithmetic.encode()) % 2**16
        flags = reported[0].new_tensor([*(parameter in reached for parameter in trained), code])
        self._sums.add_up(small := torch.cat([*reported, flags]))
        *counts, codes = small[len(reported) :].tolist()
        if self._instances and codes != code * self._ranks.size and not self._sums.is_alone:
            raise ValueError(
                "Each session makes a TorchOptimizer's update itself, so their weights stay alike "
                "only with the same PyTorch and as many threads. Here one has "
                f"{self.arithmetic}, and another differs. Start the workers alike."
            )
        torch._foreach_copy_(reported, list(small[: len(reported), None]))
        if trained:
            self._sums.add_up(torch.from_dlpack(self._weights.grads[self._weights.span(trained)]))
        return set(itertools.compress(trained, counts))

    def step(self, step: int, windows: Any = None) -> None:
        self._is_skipped = False
        super().step(step, windows)

    def skip(self, failed: bool) -> None:
        with self._runner.active():
            self._sums.stop(failed)

    def _failures(self) -> int:
        return self._sums.failures

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self._sums.is_alone, self._is_skipped = True, False
        try:
            yield
        finally:
            self._sums.is_alone = False


class TorchLeader(Leader, TorchRank):
    pass


def check_random_numbers(habits: Habits) -> None:
    """Raise for code that borrows a global generator, which a rank would hold while it waits."""
    if habits.draws_in_python or habits.draws == "backward":
        what = (
            "from NumPy or random" if habits.draws_in_python else "under activation checkpointing"
        )
        raise ValueError(
            f"Several sessions cannot share the batches of a module that draws random numbers "
            f"{what}. Draw them with PyTorch, outside any checkpoint, or give on= one session."
        )
