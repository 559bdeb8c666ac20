"""What other threads may know of a run without asking its loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from nbkit.optim import Optimizer
from nbkit.run.edits import Edit

ENDLESS = 2**62
"""The target of a run that goes on until it is stopped."""


class Status(NamedTuple):
    """Immutable, and all from one moment between two steps."""

    state: str
    steps_done: int
    steps_per_epoch: int
    target: int | None
    goal: int | None
    """The latest target, also once it has been reached."""
    speed: float
    """Steps a second, lately."""
    device: str
    """Its description."""
    device_name: str
    arithmetic: str
    arithmetics: tuple[str, ...]
    """All that it has been trained with."""
    halt_at: int
    called_at: int
    optimizers: Mapping[str, Optimizer]
    frozen: frozenset[str]
    edits: tuple[Edit, ...]
    notes: tuple[str, ...]
    """Warnings so far. Background threads never print."""
    notice: str
    """The latest of them, until training starts again."""
    error: BaseException | None
    closed: bool
    branch: int
    """Changes when the history stops being an extension of what it was."""
    abandoned: int
    """How many branches rewinds have left."""

    @property
    def revision(self) -> tuple[int, int, int, bool]:
        return self.branch, len(self.edits), len(self.notes), self.closed

    @property
    def epoch(self) -> float:
        return self.steps_done / self.steps_per_epoch

    @property
    def end(self) -> int | None:
        """The step at which training will stop by itself, if there is one."""
        return None if self.target == ENDLESS else self.target
