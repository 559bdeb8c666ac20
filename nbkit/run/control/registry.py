"""The live runs of this process, and which of them a new one replaces."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbkit.base.cells import Execution, cells
from nbkit.base.interrupts import on_calling_thread, uninterrupted
from nbkit.base.threads import shared_lock
from nbkit.run.control.commands import Close, Retire
from nbkit.run.control.placement import RunSpec
from nbkit.run.control.view import RunView
from nbkit.run.io.autosave import SaveError

when_retired: list[Callable[[Any], None]] = []
"""Called with each run that is replaced. Panels close themselves here."""

_live: weakref.WeakKeyDictionary[RunView, Execution | None] = weakref.WeakKeyDictionary()

if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_live.clear)


@uninterrupted
def owners() -> list[Any]:
    """Return the registered runs, oldest first."""
    with shared_lock:
        return [run for view in _live if (run := view.driver.owner()) is not None]


@uninterrupted
def add(view: RunView, in_cell: bool = True) -> None:
    """Register a run. Running a cell again replaces the runs that were added `in_cell`."""
    execution = cells().execution() if in_cell else None
    with shared_lock:
        _live.setdefault(view, execution)


def add_beside(view: RunView, other: RunView) -> None:
    """Register a run as made by the cell that made `other`, so that both are replaced together."""
    with shared_lock:
        _live[view] = _live.get(other)


def remove(view: RunView) -> None:
    with shared_lock:
        _live.pop(view, None)


@uninterrupted
def flush_autosave(path: Path) -> None:
    """Bring up to date the autosave at `path`, if a registered run is writing it."""
    with shared_lock:
        views = [view for view in _live if view.spec.directory in (path, path.parent)]
    for view in views:
        view.driver.flush_autosave()


def stop_replaced(new: RunSpec, spare: RunView | None) -> None:
    """Stop the runs of the same name or directory, and those that this cell made before.

    Raise if the last save of one fails, unless the new run goes on from its unsaved steps.
    """
    now, unsaved = cells().execution(), []
    with shared_lock:
        others = [(view, view.driver.owner(), made) for view, made in _live.items()]
    for view, run, made in others:
        if view is spare or run is None:
            continue
        if now is not None and now.repeats(made):
            reason = "that this cell made before"
        elif new.name is not None and view.spec.name == new.name:
            reason = "of the same name"
        elif new.directory is not None and view.spec.directory == new.directory:
            reason = "that saved to the same directory"
        else:
            continue
        training = view.status.state in ("running", "paused")
        try:  # One that autosaved must not go on unsaved.
            view.call(Retire() if view.spec.directory is None else Close())
        except SaveError as error:
            folder = view.spec.directory
            if not (folder and new.directory and folder.is_relative_to(new.directory)):
                unsaved.append(error)
        remove(view)
        for hook in when_retired:
            on_calling_thread(functools.partial(hook, run))
        if training:
            print(f"nbkit: stopped the run {reason}, at step {view.status.steps_done:,}.")
        if view.spec.directory is None and (names := view.status.abandoned):
            print(
                f"nbkit: the branches of the run {reason} go with it: {'; '.join(names)}. "
                "To keep such branches, give the run a directory=."
            )
        view.label_keeper.end(f"the run {reason}")
    if unsaved:
        raise unsaved[0]
