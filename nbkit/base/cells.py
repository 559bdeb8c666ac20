"""What the notebook around us is doing, if there is one."""

from __future__ import annotations

import functools
import sys
import time
from typing import Any


class Cells:
    """Follows IPython's cells. It is first asked for from within one."""

    def __init__(self, shell: Any) -> None:
        self.busy = shell is not None
        self._idle = 0.0
        self._since = time.monotonic()
        if shell is not None:
            shell.events.register("pre_run_cell", self.started)
            shell.events.register("post_run_cell", self.finished)

    def started(self, info: Any = None) -> None:
        self._idle, self.busy = self.idle_seconds(), True

    def finished(self, result: Any = None) -> None:
        self._since, self.busy = time.monotonic(), False

    def idle_seconds(self) -> float:
        """A clock that stands still while a cell runs."""
        return self._idle + (0.0 if self.busy else time.monotonic() - self._since)


@functools.cache
def cells() -> Cells:
    ipython = sys.modules.get("IPython")
    return Cells(ipython.get_ipython() if ipython else None)
