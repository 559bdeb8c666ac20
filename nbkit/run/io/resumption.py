"""Lets the cell that made an autosaved run be executed again, without doing anything twice."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from nbkit.run.state.edits import Edit, Freeze, LabelEdit
from nbkit.run.state.extension import Extend
from nbkit.run.state.label_edits import Label
from nbkit.run.state.record import Amount, Record
from nbkit.run.state.status import ENDLESS


def _written(edit: Edit) -> str:
    """Return an edit as a cell makes it. `migration` may have given a `freeze()` an argument."""
    return str(replace(edit, statistics=True) if isinstance(edit, Freeze) else edit)


class Resumption:
    """Follows a cell's calls through those in the saved run, until it asks for something new."""

    def __init__(self, saved: Record) -> None:
        self._amounts = list(saved.amounts)
        self._edits = deque(_written(e) for e in saved.edits if not isinstance(e, LabelEdit))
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


class RepeatedLabels:
    """Follows a cell's edits of the labels through a saved run's, from the first to a new one.

    Made again, they would be painted over whatever was painted since.
    """

    def __init__(self, saved: Iterable[Edit]) -> None:
        self._edits = [edit for edit in saved if isinstance(edit, LabelEdit)]
        self._followed = 0

    def rewind(self, left: Iterable[Edit]) -> None:
        """Forget those that are not among the edits that a rewind has left."""
        del self._edits[sum(isinstance(edit, LabelEdit) for edit in left) :]

    def has(self, edit: Edit) -> bool:
        """Return whether an edit is the next that the saved run had, and say so."""
        if not isinstance(edit, LabelEdit) or self._followed >= len(self._edits):
            return False
        if replace(self._edits[self._followed], step=edit.step) != edit:
            self._followed = len(self._edits)
            return False
        if not isinstance(edit, Label):
            print(f"nbkit: the saved run has had {edit} already. For another, call it again.")
        elif not self._followed:
            print("nbkit: the saved run has these labels already.")
        self._followed += 1
        return True
