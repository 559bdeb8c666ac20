"""States kept along the way, so that going back recomputes only a little."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nbkit.run.edits import Edit
from nbkit.run.engine import State

BUDGET = 256 * 2**20
"""Bytes of host memory for a run's snapshots."""
MOST = 64
SHARE = 0.01
"""Of the training time."""
SHORTEST_GAP = 0.25
"""Seconds."""


@dataclass(frozen=True)
class Snapshot:
    step: int
    edits: tuple[Edit, ...]
    """Those that the state includes."""
    state: State

    def leads_to(self, edits: tuple[Edit, ...], step: int) -> bool:
        """Whether a run with these edits passes through this state on its way to `step`."""
        count = len(self.edits)
        return (
            self.step <= step
            and self.edits == edits[:count]
            and (len(edits) == count or edits[count].step >= self.step)
        )


class Snapshots:
    """They thin out with age. When one is taken affects no result, so the clock may decide."""

    def __init__(self, kept: Iterable[Snapshot] = ()) -> None:
        self.kept: tuple[Snapshot, ...] = ()
        self.seconds = 0.0
        """Spent on taking them."""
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
