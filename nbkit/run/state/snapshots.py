"""States kept along the way, so that going back recomputes only a little."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nbkit.run.engine.engine import Engine
from nbkit.run.engine.state import State
from nbkit.run.recipe import Recipe
from nbkit.run.state.edits import Edit

BUDGET = 256 * 2**20
"""Bytes of host memory for a run's snapshots."""
MOST = 64
MOST_BESIDE_LARGE_DATA = 8
"""Its chunks and pieces need the memory."""
SHARE = 0.01
"""The share of the training time that snapshots may take."""
SHORTEST_GAP = 0.25
"""Seconds between two snapshots."""


@dataclass(frozen=True)
class Snapshot:
    step: int
    edits: tuple[Edit, ...]
    """The edits that the state includes."""
    state: State

    def leads_to(self, edits: tuple[Edit, ...], step: int) -> bool:
        """Return whether a run with these edits passes through this state on the way to `step`."""
        count = len(self.edits)
        return (
            self.step <= step
            and self.edits == edits[:count]
            and (len(edits) == count or edits[count].step >= self.step)
        )


class Snapshots:
    """A run's snapshots, sparser with age. They affect no result, so the clock times them."""

    def __init__(self, kept: Iterable[Snapshot] = (), has_large_data: bool = False) -> None:
        self._most = MOST_BESIDE_LARGE_DATA if has_large_data else MOST
        self.kept: tuple[Snapshot, ...] = ()
        self.seconds = 0.0
        """The time spent on taking snapshots."""
        self._next = time.monotonic() + SHORTEST_GAP
        for snapshot in kept:
            self.add(snapshot)

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def take(self, step: int, nbytes: int, make: Callable[[], Snapshot]) -> None:
        """Keep a snapshot of about `nbytes`. It is made only once there is room for it."""
        start = time.monotonic()
        if self._make_room(step, nbytes):
            self.add(make())
        cost = time.monotonic() - start
        self.seconds += cost
        self._next = start + max(cost / SHARE, SHORTEST_GAP)

    def add(self, snapshot: Snapshot) -> None:
        if self._make_room(snapshot.step, snapshot.state.nbytes):
            self.kept += (snapshot,)

    def _make_room(self, newest: int, nbytes: int) -> bool:
        """Thin out the snapshots for one more, and return whether that one fits."""
        kept = [shot for shot in self.kept if shot.step < newest]
        while kept and (
            len(kept) >= self._most or sum(s.state.nbytes for s in kept) + nbytes > BUDGET
        ):
            steps = [0, *(shot.step for shot in kept), newest]  # The recipe is the state at step 0.
            # The gap that dropping one would leave, for its age.
            costs = [
                (after - before) / (newest - step)
                for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)
            ]
            del kept[costs.index(min(costs))]
        self.kept = tuple(kept)
        return nbytes <= BUDGET


def least_bytes(recipe: Recipe, engine: Engine) -> int:
    """Return the size of a snapshot, or less if the groups' optimizers have unlike states."""
    states = min(len(optimizer.state_names) for optimizer in engine.optimizers.values())
    return recipe.trained_bytes * (1 + states + bool(recipe.ema))
