"""Engines that each take some rows of every batch, and sum their gradients.

Rank 0 leads: it alone has the loop, with the history, the callbacks and the validation. The others
follow. Once told where to begin they take step after step, held back only by the sums, so a step
costs no message besides those.

To change anything the leader *skips* a step: it takes part in the sums with a loss of NaN. No rank
then updates, and the followers wait for an order, which has the step and the settings to go on
with. So an edit holds from one step on every rank. A rank whose own code raises skips the step too.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Buffer, Device, Plan, Program, elementwise, ops
from nbkit.backend.buffer import aligned
from nbkit.nn import Parameter
from nbkit.nn.objective import OwnRows, PhaseBuffers
from nbkit.optim import Optimizer
from nbkit.run.engine.native import NativeEngine
from nbkit.run.engine.overrides import Overrides
from nbkit.run.engine.process_group import GroupBrokenError, ProcessGroup
from nbkit.run.engine.profile import Timing
from nbkit.run.engine.state import State, StepResult
from nbkit.run.engine.stepper import Stepper
from nbkit.run.recipe import Recipe


class Order(NamedTuple):
    """What the leader sends to make the followers go on."""

    step: int
    optimizers: Mapping[str, Optimizer]
    frozen: frozenset[str]
    overrides: Overrides
    state: State | None
    """Sent only if the leader's state differs from the followers'."""


class _Rank(NativeEngine):
    def __init__(self, recipe: Recipe, device: Device, ranks: ProcessGroup) -> None:
        self._ranks = ranks
        self._summed: int | None = 0
        """How many of this step's sums the rank has joined. None while it works alone."""
        super().__init__(recipe, device)
        self.arithmetic += f" on {ranks.size} ranks"

    def _rows_of(self, batch_size: int) -> range:
        if batch_size < (size := self._ranks.size):
            raise ValueError(
                f"{size} sessions cannot share a batch of {batch_size}. Raise batch_size."
            )
        return self._ranks.rows(batch_size)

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
        """Take part in what is left of a step's sums, so that no rank updates."""
        self._device.upload(self._loss, np.array([np.nan], np.float32))
        self._device.upload(self._failed, np.array([failed], np.float32))
        for take_part in self._sums[self._summed :]:
            take_part()

    def results(self, wait: bool) -> list[StepResult]:
        """Always wait: ranks that ran ahead unequally could not agree on which step to skip."""
        results = super().results(wait=True)
        self._ranks.check()
        return results


class Leader(_Rank):
    def __init__(self, recipe: Recipe, device: Device, ranks: ProcessGroup) -> None:
        self._followers_at: int | None = None
        """The followers' present step, or None while they wait for an order."""
        self._ordered: tuple[object, ...] = None, None, None
        self._same_state = True
        super().__init__(recipe, device, ranks)

    def step(self, step: int, windows: np.ndarray | None = None) -> None:
        settings = self.optimizers, self.frozen, self.overrides
        changed = any(map(operator.is_not, self._ordered, settings))
        if changed or step != self._followers_at or not self._same_state:
            self.rest()
            state = None if self._same_state else self.get_state()
            self._ranks.send(range(1, self._ranks.size), Order(step, *settings, state))
            self._ordered, self._same_state = settings, True
        self._followers_at = step + 1
        try:
            super().step(step, windows)
        except GroupBrokenError:
            raise
        except BaseException:
            self._same_state = False
            self.rest()
            raise

    def results(self, wait: bool) -> list[StepResult]:
        results = super().results(wait)
        if not all(result.finite for result in results) and (errors := self._halted()):
            raise errors[0]
        return results

    def rest(self) -> None:
        if self._followers_at is not None:
            self.skip(failed=False)
            self._halted()

    def _halted(self) -> list[BaseException]:
        """Return what the followers raised in a step that changed nothing."""
        self._followers_at = None
        failures = self._device.download(self._failed).item()
        self._ranks.check()
        self._same_state &= not failures
        return [self._ranks.recv() for _ in range(int(failures))]

    def use(self, group: str, optimizer: Optimizer) -> None:
        self._same_state &= optimizer.class_in_use is self.optimizers[group].class_in_use
        super().use(group, optimizer)

    def reset(self, group: str) -> None:
        self._same_state = False
        super().reset(group)

    def set_state(self, state: State) -> None:
        self._same_state = False
        super().set_state(state)

    def time_operations(self) -> list[Timing]:
        self.rest()
        self._summed = None
        try:
            return super().time_operations()
        finally:
            self._summed = 0


class Follower:
    def __init__(self, recipe: Recipe, device: Device, ranks: ProcessGroup) -> None:
        self._device, self._ranks = device, ranks
        self.engine = _Rank(recipe, device, ranks)
        self._stepper = Stepper(self.engine, recipe, device)

    def follow(self) -> None:
        """Take steps as the leader orders, until the group is closed."""
        try:
            with self._device.active():
                while True:
                    self._carry_out(self._ranks.recv())
        except GroupBrokenError:
            self._stepper.prefetcher.close()

    def _carry_out(self, order: Order) -> None:
        engine, prefetcher = self.engine, self._stepper.prefetcher
        try:
            if order.state is not None:
                engine.set_state(order.state)
            for group, optimizer in order.optimizers.items():
                engine.use(group, optimizer)
            engine.frozen = order.frozen
            engine.override(order.overrides)
            self._stepper.seek(order.step)
            for step in itertools.count(order.step):
                if not self._stepper.step(step, wait=True)[0].finite:
                    break
        except GroupBrokenError:
            raise
        except BaseException as error:
            self._ranks.send(range(1), error)
            engine.skip(failed=True)
        prefetcher.rest()
