"""Engines that each take some rows of every batch, and sum their gradients.

Rank 0 leads: it alone has the loop, with the history, the callbacks and the validation. The others
follow. Once told where to begin they take step after step, held back only by the sums, so a step
costs no message besides those.

To change anything the leader *skips* a step: it takes part in the sums only to halt it. No rank
then updates, and the followers wait for an order, which has the step and the settings to go on
with. So an edit holds from one step on every rank. A rank whose own code raises skips the step too.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from nbkit.backend import Device
from nbkit.optim import Optimizer
from nbkit.run.engine.engine import Engine
from nbkit.run.engine.overrides import Overrides
from nbkit.run.engine.parallel.process_group import GroupBrokenError, ProcessGroup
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


class Rank(Engine):
    """What sharing adds to any kind of engine."""

    def __init__(self, recipe: Recipe, device: Device, ranks: ProcessGroup) -> None:
        self._ranks = ranks
        super().__init__(recipe, device)
        self.arithmetic += f" on {ranks.size} ranks"

    def _rows_of(self, batch_size: int) -> range:
        if batch_size < (size := self._ranks.size):
            raise ValueError(
                f"{size} sessions cannot share a batch of {batch_size}. Raise batch_size."
            )
        return self._ranks.rows(batch_size)

    def skip(self, failed: bool) -> None:
        """Leave the present step, so that no rank updates in it."""
        raise NotImplementedError

    def _failures(self) -> int:
        """Return how many ranks have raised in the step that was skipped."""
        raise NotImplementedError

    def _alone(self) -> AbstractContextManager[None]:
        """Return a context in which a step takes no part in the sums."""
        raise NotImplementedError

    def results(self, wait: bool) -> list[StepResult]:
        """Always wait: ranks that ran ahead unequally could not agree on which step to skip."""
        results = super().results(wait=True)
        self._ranks.check()
        return results


class Leader(Rank):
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
        failures = self._failures()
        self._ranks.check()
        self._same_state &= not failures
        return [self._ranks.recv() for _ in range(failures)]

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
        with self._alone():
            return super().time_operations()


class Follower:
    def __init__(self, engine: Rank, recipe: Recipe, device: Device, ranks: ProcessGroup) -> None:
        self.engine, self._device, self._ranks = engine, device, ranks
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
