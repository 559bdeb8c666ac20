"""Feeds an engine its batches, and takes steps without logging them."""

from __future__ import annotations

import threading

from nbkit.backend import Device
from nbkit.base import threads
from nbkit.batches.loading.prefetcher import Prefetcher
from nbkit.run.engine.engine import Engine
from nbkit.run.engine.state import State, StepResult
from nbkit.run.recipe import Recipe

BATCH_TIMEOUT = 0.02
"""Seconds to wait for a batch before looking for commands."""


class CancelledError(Exception):
    pass


class Stepper:
    def __init__(self, engine: Engine, recipe: Recipe, device: Device) -> None:
        self.engine, self._data = engine, engine.data
        data, check = engine.data, recipe.check_targets
        self.prefetcher = Prefetcher(
            data, recipe.seed, engine.rows, device, check, engine.most_cropped
        )
        self._loaded = 0
        """How many of the next step's batches the engine has already."""
        self.cancelled = threading.Event()
        self.progress: tuple[int, int] | None = None
        """Steps done and steps in all, during a long command."""

    def follow_data(self, step: int) -> None:
        """If the engine's data has changed, make the batches again from a step on."""
        engine = self.engine
        if engine.data is not self._data:
            self.prefetcher.use(engine.data, engine.rows, engine.most_cropped, self._first(step))
            self._data, self._loaded = engine.data, 0

    def _first(self, step: int) -> int:
        """Return the number of a step's first batch."""
        return step * len(self.engine.batches)

    def seek(self, step: int) -> None:
        """Make the batches of `step` the next."""
        self.prefetcher.seek(self._first(step))
        self._loaded = 0

    def resize(self, buffers: int, step: int) -> None:
        """Replace the ring with one of another length, which starts with the batches of `step`."""
        self.prefetcher.resize(buffers, self._first(step))
        self._loaded = 0

    def try_step(self, step: int, most: int = 1) -> bool:
        """Start up to `most` steps from number `step`, and return True, if batches come in time."""
        engine = self.engine
        self.follow_data(step)
        most, windows = min(most, engine.most_steps), None
        for batch in engine.batches[self._loaded :]:
            ready, windows = self.prefetcher.read(batch, BATCH_TIMEOUT, most)
            if not ready:
                return False
            self._loaded += 1
        self._loaded = 0
        engine.step(step, windows)
        return True

    def step(self, step: int, wait: bool) -> list[StepResult]:
        while not (self.cancelled.is_set() or threads.exiting.is_set()):
            if self.try_step(step):
                return self.engine.results(wait)
        raise CancelledError

    def jump(self, step: int, state: State) -> None:
        """Load a state, and make `step` the next."""
        self.engine.results(wait=True)
        self.engine.set_state(state)
        self.seek(step)
        self.follow_data(step)
