"""Ranks that share the batches of nbkit's own models. Their sums are part of the plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nbkit.backend import Buffer, Plan, Program, elementwise, ops
from nbkit.backend.buffer import aligned
from nbkit.nn import Parameter
from nbkit.nn.objective import OwnRows, PhaseBuffers
from nbkit.run.engine.native import NativeEngine
from nbkit.run.engine.parallel.ranks import Leader, Rank


class NativeRank(Rank, NativeEngine):
    _summed: int | None = 0
    """How many of this step's sums the rank has joined. None while it works alone."""

    def _record(self) -> Program:
        self._new_sums: list[Callable[[], None]] = []
        program = super()._record()
        self._sums = self._new_sums
        return program

    def _record_gradients(
        self, plan: Plan, phase: PhaseBuffers, trained: list[Parameter], part: OwnRows | None = None
    ) -> dict[Parameter, Buffer]:
        sums = self._new_sums
        part = OwnRows(self.rows, lambda buffer: self._record_total(plan, sums, [buffer])[0])
        statistics = super()._record_gradients(plan, phase, trained, part)
        plan.add(elementwise.fill(failed := plan.buffer((1,)), 0))
        grads = self._weights.grads[
            slice(None) if phase.group is None else self._spans[phase.group]
        ]
        results = [*phase.values, Buffer.of(grads)]
        staged = self._record_total(plan, sums, [failed, *results])
        for total, result in zip(staged[1:], results, strict=True):
            plan.add(elementwise.copy(total, result))
        # Those of the last phase remain. If that halts, the earlier ones are undone.
        self._failed, self._loss = staged[0].array, staged[1].array
        return statistics

    def _record_total(
        self, plan: Plan, sums: list[Callable[[], None]], buffers: Sequence[Buffer]
    ) -> list[Buffer]:
        """Record a sum over the ranks, and return the buffers that then hold it."""
        *starts, end = itertools.accumulate((aligned(b.size) for b in buffers), initial=0)
        array = self._device.zeros(self._ranks.size * aligned(-(-end // self._ranks.size)))
        staged = [
            Buffer.of(array[start : start + buffer.size].reshape(buffer.shape))
            for start, buffer in zip(starts, buffers, strict=True)
        ]
        all_reduce = self._ranks.all_reduce(array)

        def take_part() -> None:
            if self._summed is not None:
                all_reduce()
                self._summed = (self._summed + 1) % len(sums)

        sums.append(take_part)
        for buffer, place in zip(buffers, staged, strict=True):
            plan.add(elementwise.copy(buffer, place))
        plan.add(ops.Call(take_part, ()))
        return staged

    def skip(self, failed: bool) -> None:
        """Take part in what is left of a step's sums, with a loss of NaN."""
        self._device.upload(self._loss, np.array([np.nan], np.float32))
        self._device.upload(self._failed, np.array([failed], np.float32))
        for take_part in self._sums[self._summed :]:
            take_part()

    def _failures(self) -> int:
        return int(self._device.download(self._failed).item())

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self._summed = None
        try:
            yield
        finally:
            self._summed = 0


class NativeLeader(Leader, NativeRank):
    pass
