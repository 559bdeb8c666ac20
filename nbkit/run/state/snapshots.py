"""States kept along the way, so that going back recomputes only a little."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nbkit.run.engine.protocol import State
from nbkit.run.state.edits import Edit

BUDGET = 256 * 2**20
"""Bytes of host memory for a run's snapshots."""
MOST = 64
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

    def __init__(self, kept: Iterable[Snapshot] = ()) -> None:
        self.kept: tuple[Snapshot, ...] = ()
        self.seconds = 0.0
        """The time spent on taking snapshots."""
        self._next = time.monotonic() + SHORTEST_GAP
        for snapshot in kept:
            self.add(snapshot)

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def take(self, make: Callable[[], Snapshot]) -> None:
        start = time.monotonic()
        self.add(make())
        cost = time.monotonic() - start
        self.seconds += cost
        self._next = start + max(cost / SHARE, SHORTEST_GAP)

    def add(self, snapshot: Snapshot) -> None:
        kept = [shot for shot in self.kept if shot.step < snapshot.step] + [snapshot]
        while len(kept) > MOST or sum(shot.state.nbytes for shot in kept) > BUDGET:
            steps = [0, *(shot.step for shot in kept)]  # The recipe is the state at step 0.
            # The gap that dropping one would leave, for its age. The newest goes last.
            costs = [
                (after - before) / (snapshot.step - step)
                for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)
            ]
            del kept[costs.index(min(costs)) if costs else 0]
        self.kept = tuple(kept)
