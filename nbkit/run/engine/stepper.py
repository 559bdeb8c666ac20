"""Feeds an engine its batches, and takes steps without logging them."""

from __future__ import annotations

import threading

from nbkit.backend import Device
from nbkit.base import threads
from nbkit.data.prefetcher import Prefetcher
from nbkit.run.engine.protocol import Engine, Result, State
from nbkit.run.recipe import Recipe

BATCH_TIMEOUT = 0.02
"""Seconds to wait for a batch before looking for commands."""


class CancelledError(Exception):
    pass


class Stepper:
    def __init__(self, engine: Engine, recipe: Recipe, device: Device) -> None:
        self.engine = engine
        self.prefetcher = Prefetcher(
            recipe.data.batches, recipe.seed, engine.rows, device, recipe.check_targets
        )
        self.cancelled = threading.Event()
        self.progress: tuple[int, int] | None = None
        """Steps done and steps in all, during a long command."""

    def try_step(self, step: int) -> bool:
        """Start step number `step`, and return True, if its batch comes in time."""
        if ready := self.prefetcher.read(self.engine.batch, BATCH_TIMEOUT):
            self.engine.step(step)
        return ready

    def step(self, step: int, wait: bool) -> list[Result]:
        while not (self.cancelled.is_set() or threads.exiting.is_set()):
            if self.try_step(step):
                return self.engine.results(wait)
        raise CancelledError

    def jump(self, step: int, state: State) -> None:
        """Load a state, and make `step` the next batch."""
        self.engine.results(wait=True)
        self.engine.set_state(state)
        self.prefetcher.seek(step)
