"""The live runs of this process, and which of them a new one replaces."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from nbkit.base.cells import Execution, cells

if TYPE_CHECKING:
    from nbkit.run.run import Run

when_retired: list[Callable[[Run], None]] = []
"""Panels close themselves here."""

_live: weakref.WeakKeyDictionary[Run, Execution | None] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def runs() -> list[Run]:
    """The runs that have been neither closed nor replaced, oldest first."""
    with _lock:
        return list(_live)


def add(run: Run, in_cell: bool = True) -> None:
    """Running a cell again replaces the runs that were added `in_cell`."""
    with _lock:
        _live.setdefault(run, cells().execution() if in_cell else None)


def remove(run: Run) -> None:
    with _lock:
        _live.pop(run, None)


def make_way(name: str | None, directory: Path | None, spare: Run | None) -> None:
    """Stops the runs of that name or directory, and those from this cell's earlier executions."""
    now = cells().execution()
    with _lock:
        others = [(run, made) for run, made in _live.items() if run is not spare]
    for run, made in others:
        if now is not None and now.repeats(made):
            reason = "that this cell made before"
        elif name is not None and run.name == name:
            reason = "of the same name"
        elif directory is not None and run.directory == directory:
            reason = "that saved to the same directory"
        else:
            continue
        training = run.state in ("running", "paused")
        # One that autosaved must not go on unsaved.
        run._driver.call("retire" if run.directory is None else "close")
        remove(run)
        for hook in when_retired:
            hook(run)
        if training:
            print(f"nbkit: stopped the run {reason}, at step {run.steps_done:,}.")
