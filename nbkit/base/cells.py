"""What the notebook around us is doing, if there is one."""

from __future__ import annotations

import functools
import sys
import time
from typing import Any, NamedTuple

from nbkit.base import interrupts


class Execution(NamedTuple):
    """One running of one cell."""

    cell: str
    number: int

    def repeats(self, earlier: Execution | None) -> bool:
        return earlier is not None and earlier.cell == self.cell and earlier.number < self.number


class Cells:
    """Follows IPython's cells. It is first asked for from within one."""

    def __init__(self, shell: Any) -> None:
        self.busy = shell is not None
        self._idle = 0.0
        self._since = time.monotonic()
        self._execution: Execution | None = None
        self._count = 0
        if shell is not None:
            request = shell.get_parent() if hasattr(shell, "get_parent") else None
            if request:  # The cell that is running now began before we could listen.
                self._identify(request["metadata"].get("cellId"), request["content"].get("code"))
            shell.events.register("pre_run_cell", self.started)
            shell.events.register("post_run_cell", self.finished)

    def started(self, info: Any = None) -> None:
        self._idle, self.busy = self.idle_seconds(), True
        self._identify(getattr(info, "cell_id", None), getattr(info, "raw_cell", None))

    def _identify(self, cell_id: str | None, code: str | None) -> None:
        """Where the front end names no cells, the same code counts as the same cell."""
        self._count += 1
        cell = cell_id or code
        self._execution = Execution(cell, self._count) if cell else None

    def execution(self) -> Execution | None:
        """The cell that the caller is in. A button's callback, or another thread, is in none."""
        in_cell = self.busy and interrupts.in_foreground()
        return self._execution if in_cell else None

    def finished(self, result: Any = None) -> None:
        self._since, self.busy = time.monotonic(), False

    def idle_seconds(self) -> float:
        """A clock that stands still while a cell runs."""
        return self._idle + (0.0 if self.busy else time.monotonic() - self._since)


@functools.cache
def cells() -> Cells:
    ipython = sys.modules.get("IPython")
    return Cells(ipython.get_ipython() if ipython else None)
