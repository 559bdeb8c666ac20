"""Engines that each take some rows of every batch, and sum their gradients.

Rank 0 leads: it alone has the loop, with the history, the callbacks and the validation. The others
follow. Once told where to begin they take step after step, held back only by the sums, so a step
costs no message besides those.

To change anything the leader *voids* a step: it takes part in the sums with a loss of NaN. No rank
then updates, and the followers wait for an order, which has the step and the optimizers to go on
with. So an edit holds from one step on every rank. A rank whose own code raises voids the step too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbkit.backend import Buffer, Device, Plan, ops
from nbkit.backend.buffer import aligned
from nbkit.data.feeder import Feeder
from nbkit.nn.recording import Part, Recording
from nbkit.optim import Optimizer
from nbkit.run.engine import Engine, Result, State
from nbkit.run.profile import Profile
from nbkit.run.recipe import Recipe
from nbkit.run.stepper import Stepper
from nbkit.run.team import Team, TeamBrokenError


class Order(NamedTuple):
    step: int
    optimizers: Mapping[str, Optimizer]
    frozen: frozenset[str]
    state: State | None
    """Only where the leader's differs from what the followers have."""


class _Rank(Engine):
    def __init__(self, recipe: Recipe, device: Device, team: Team) -> None:
        self._team = team
        self._summed: int | None = 0
        """How many of the present step's sums it has taken part in. None while it works alone."""
        super().__init__(recipe, device, team.rows(recipe.data.batch_size))
        self.arithmetic += f" on {team.size} ranks"

    def _record_gradients(self, recording: Recording, values: list[Buffer]) -> None:
        plan, sums = recording.plan, list[Callable[[], None]]()

        def total(buffers: Sequence[Buffer], factor: float) -> list[Buffer]:
            return self._record_total(plan, sums, buffers, factor)

        part = Part(self.rows, self._recipe.data.batch_size, total)
        output, backward = self._model._record(replace(recording, part=part), self._x)
        gradient = self._recipe.loss._record(plan, output, self._y, values)
        for mean in gradient, *values:  # From over these rows, to their part in the batch's mean.
            plan.add(ops.Mix(mean, mean, mean, part.share, 0.0))
        backward(gradient, False)
        failed = plan.buffer((1,))
        plan.add(ops.Zero(failed))
        staged = total([failed, *values, Buffer.of(self._weights.grads)], 1.0)
        self._failed, self._loss, self._sums = staged[0].array, staged[1].array, sums

    def _record_total(
        self, plan: Plan, sums: list[Callable[[], None]], buffers: Sequence[Buffer], factor: float
    ) -> list[Buffer]:
        """Gives the places from which the buffers are summed, all in one array."""
        *starts, end = itertools.accumulate((aligned(b.size) for b in buffers), initial=0)
        array = self._device.zeros(self._team.size * aligned(-(-end // self._team.size)))
        staged = [
            Buffer.of(array[start : start + buffer.size].reshape(buffer.shape))
            for start, buffer in zip(starts, buffers, strict=True)
        ]
        summer = self._team.summer(array)

        def take_part() -> None:
            if self._summed is not None:
                summer()
                self._summed = (self._summed + 1) % len(sums)

        sums.append(take_part)
        for buffer, place in zip(buffers, staged, strict=True):
            plan.add(ops.Mix(buffer, buffer, place, 1.0, 0.0))
        plan.add(ops.Call(take_part, ()))
        for buffer, place in zip(buffers, staged, strict=True):
            plan.add(ops.Mix(place, place, buffer, factor, 0.0))
        return staged

    def void(self, failed: bool) -> None:
        """Takes part in what is left of a step's sums, so that no rank updates."""
        self._device.upload(self._loss, np.array([np.nan], np.float32))
        self._device.upload(self._failed, np.array([failed], np.float32))
        for take_part in self._sums[self._summed :]:
            take_part()

    def results(self, wait: bool) -> list[Result]:
        """Always waits: ranks that ran ahead unequally could not agree on which step is void."""
        results = super().results(wait=True)
        self._team.check()
        return results


class Leader(_Rank):
    def __init__(self, recipe: Recipe, device: Device, team: Team) -> None:
        self._followers_at: int | None = None
        """The step that they are working on, or None while they wait for an order."""
        self._told: tuple[object, object] = None, None
        self._same_state = True
        super().__init__(recipe, device, team)

    def step(self, step: int) -> None:
        changed = self._told[0] is not self.optimizers or self._told[1] is not self.frozen
        if changed or step != self._followers_at or not self._same_state:
            self.rest()
            state = None if self._same_state else self.get_state()
            order = Order(step, self.optimizers, self.frozen, state)
            self._team.tell(range(1, self._team.size), order)
            self._told, self._same_state = (self.optimizers, self.frozen), True
        self._followers_at = step + 1
        try:
            super().step(step)
        except TeamBrokenError:
            raise
        except BaseException:
            self._same_state = False
            self.rest()
            raise

    def results(self, wait: bool) -> list[Result]:
        results = super().results(wait)
        if not all(result.finite for result in results) and (errors := self._halted()):
            raise errors[0]
        return results

    def rest(self) -> None:
        if self._followers_at is not None:
            self.void(failed=False)
            self._halted()

    def _halted(self) -> list[BaseException]:
        """After a step that changed nothing. Gives what the followers raised in it."""
        self._followers_at = None
        failures = self._device.download(self._failed).item()
        self._team.check()
        self._same_state &= not failures
        return [self._team.hear() for _ in range(int(failures))]

    def use(self, group: str, optimizer: Optimizer) -> None:
        self._same_state &= type(optimizer) is type(self.optimizers[group])
        super().use(group, optimizer)

    def reset(self, group: str) -> None:
        self._same_state = False
        super().reset(group)

    def set_state(self, state: State) -> None:
        self._same_state = False
        super().set_state(state)

    def profile(self) -> Profile:
        self.rest()
        self._summed = None
        try:
            return super().profile()
        finally:
            self._summed = 0


class Follower:
    def __init__(self, recipe: Recipe, device: Device, team: Team) -> None:
        self._device, self._team = device, team
        self.engine = _Rank(recipe, device, team)
        feeder = Feeder(recipe.data, recipe.seed, self.engine.rows, device, recipe.target_check())
        self._stepper = Stepper(self.engine, feeder)

    def follow(self) -> None:
        """Returns when the team is broken up."""
        try:
            with self._device.active():
                while True:
                    self._obey(self._team.hear())
        except TeamBrokenError:
            self._stepper.feeder.close()

    def _obey(self, order: Order) -> None:
        engine, feeder = self.engine, self._stepper.feeder
        try:
            if order.state is not None:
                engine.set_state(order.state)
            for group, optimizer in order.optimizers.items():
                engine.use(group, optimizer)
            engine.frozen = order.frozen
            feeder.seek(order.step)
            for step in itertools.count(order.step):
                if not self._stepper.step(step, wait=True)[0].finite:
                    break
        except TeamBrokenError:
            raise
        except BaseException as error:
            self._team.tell(range(1), error)
            engine.void(failed=True)
        feeder.rest()
