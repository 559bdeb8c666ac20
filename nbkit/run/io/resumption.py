"""Lets the cell that made an autosaved run be executed again, without doing anything twice."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from nbkit.run.state.edits import Edit, Freeze
from nbkit.run.state.extension import Extend
from nbkit.run.state.record import Amount, Record
from nbkit.run.state.status import ENDLESS


def _written(edit: Edit) -> str:
    """Return an edit as a cell makes it. `migration` may have given a `freeze()` an argument."""
    return str(replace(edit, statistics=True) if isinstance(edit, Freeze) else edit)


class Resumption:
    """Follows a cell's calls through those in the saved run, until it asks for something new."""

    def __init__(self, saved: Record) -> None:
        self._amounts = list(saved.amounts)
        self._edits = deque(map(_written, saved.edits))
        self._goal = None if saved.goal == ENDLESS else saved.step if saved.stopped else saved.goal
        self._extensions = deque(edit.steps for edit in saved.edits if isinstance(edit, Extend))
        self._first = True

    def amount(self, asked: Amount) -> Amount | None:
        """Return what to train instead, if the saved run was asked for this already."""
        first, self._first = self._first, False
        known = asked in self._amounts
        del self._amounts[: self._amounts.index(asked) + 1 if known else None]
        steps, until = asked
        if self._goal is None or not (known or (first and steps is not None)):
            return None
        return None, self._goal if until is None else until

    def has_extension(self, steps: int) -> bool:
        """Return whether the saved run's next extension was by so many steps, and pass it."""
        return bool(self._extensions) and self._extensions.popleft() == steps

    def has(self, edit: Edit) -> bool:
        """Return whether the saved run made this edit, before a phase still to be repeated."""
        if not (self._amounts or self._extensions) or _written(edit) not in self._edits:
            return False
        while self._edits.popleft() != _written(edit):
            pass
        return True
