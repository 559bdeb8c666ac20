"""A directory that one run keeps saving itself to, and when it does so, here or on a worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbkit.base import files, threads
from nbkit.run.io import branch_files, description, loading, sameness
from nbkit.run.io.checkpoint import AUTOSAVE, Checkpoint
from nbkit.run.recipe import Recipe
from nbkit.run.state.branches import Branch
from nbkit.run.state.record import Record
from nbkit.run.state.status import Status

INTERVAL = 30.0
"""Seconds between saves while training, unless they would take more than SHARE of the time."""
SHARE = 0.01
BURST, EDIT_SHARE = 0.5, 0.1
"""A halted run is saved at each edit. After BURST seconds of that, in this share of the time."""
LOCK = ".lock"

_unsaved: dict[Path, tuple[object, Checkpoint]] = {}
"""Checkpoints that could not be written, each with the version of the file that it follows."""
_unraised: dict[Path, str | None] = {}
"""What went wrong with each file's latest save, unless some call has raised it."""


class SaveError(files.WriteError):
    """A run has halted, and its directory does not hold all of it."""

    facts = ""
    """What failed, why, and what the directory holds."""


def _save_error(unsaved: Checkpoint | None, path: Path, cause: Exception) -> SaveError | None:
    """Return the error for a save that failed, or None if the file has those steps and edits."""
    try:
        saved = Checkpoint.read(path).document
    except (OSError, ValueError, MemoryError):
        there = "There is no checkpoint there"
    else:
        if unsaved and all(saved[key] == unsaved.document[key] for key in ("step", "edits")):
            return None
        there = f"That file holds the run as it was earlier, at step {saved['step']:,}"
    what = f"step {unsaved.document['step']:,}" if unsaved else "the run"
    facts = f"Could not save {what} to {path}: {files.reason(cause)}. {there}."
    error = SaveError.caused_by(
        cause, f"{facts} The run is still in memory: keep it with run.save(path) where that works."
    )
    error.facts = facts
    return error


def _report_at_exit() -> None:
    for facts in filter(None, _unraised.values()):
        threads.fail_exit(f"nbkit: {facts}")


threads.last_calls.append(_report_at_exit)


def _version_on_disk(path: Path) -> object:
    return path.stat().st_mtime_ns if path.exists() else path.parent.exists()


class _Mark(NamedTuple):
    """What a status says of a checkpoint's content."""

    goal: int | None
    position: tuple[int, int]
    edits: int

    @classmethod
    def of(cls, status: Status) -> _Mark:
        return cls(status.goal, (status.branch, status.steps_done), len(status.edits))


class Autosave:
    """Saves one run to a directory, and holds its lock until `release` or the process's end."""

    def __init__(self, directory: Path, name: str | None) -> None:
        import filelock

        if directory.exists() and not directory.is_dir():
            raise NotADirectoryError(f"directory must be a folder, but {directory} is a file.")
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / AUTOSAVE
        self.name = name
        self._lock = filelock.FileLock(directory / LOCK, thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise RuntimeError(
                f"Another run, perhaps in another kernel, is saving to {directory}. Close it or "
                "shut its kernel down, or use another directory. To look at it: Run.load(path)."
            ) from None
        files.remove_partial(directory)
        self._next = time.monotonic() + INTERVAL
        self._repaid_at = 0.0
        self._warned = False
        self._saved = _Mark(None, (0, 0), 0)
        self._saved_branches = set[str]()
        self.error: SaveError | None = None

    @classmethod
    def check_free(cls, directory: Path) -> None:
        """Raise if a run is saving to `directory`."""
        if (directory / LOCK).exists():
            cls(directory, None).release()

    def start_from(self, status: Status) -> None:
        """Take a run as it is now to need no saving."""
        self._saved = _Mark.of(status)
        self._saved_branches = set(branch_files.abandoned_files(self.path.parent))

    def mark_unsaved(self) -> None:
        """Have the run saved as after an edit, though it has had none."""
        self._saved = self._saved._replace(edits=-1)

    def is_behind(self, status: Status) -> bool:
        """Return whether the run has changed since the latest save, even if that failed."""
        return _Mark.of(status) != self._saved

    def lacks_edits(self, status: Status) -> bool:
        return len(status.edits) != self._saved.edits

    def is_for_edit(self, status: Status) -> bool:
        """Return whether a halted run has only been edited since the latest save."""
        is_in_place = _Mark.of(status)._replace(edits=self._saved.edits) == self._saved
        return status.state != "running" and is_in_place and self.lacks_edits(status)

    @property
    def interval_is_over(self) -> bool:
        return time.monotonic() >= self._next

    def is_due(self, status: Status) -> bool:
        """Return whether a run that has changed should be saved now, and not later."""
        if status.state == "running":
            return self.interval_is_over or status.goal != self._saved.goal
        can_afford = time.monotonic() >= self._repaid_at - BURST / EDIT_SHARE
        return can_afford or not self.is_for_edit(status)

    def save(
        self, record: Callable[[], Record], status: Status, branch: Callable[[int], Branch]
    ) -> list[str]:
        """Save, and never raise: `check` does. Return a warning for the first of some failures.

        There is none for the save of a run that has just halted, as nothing will try again.
        `branch` gives one of those that the status lists as abandoned.
        """
        for_edit, self._saved = self.is_for_edit(status), _Mark.of(status)
        is_last = status.state != "running" and not for_edit
        start, stored, problems = time.monotonic(), None, []
        try:
            stored = Checkpoint.of(record(), self.name, self.path, status.state == "running")
            # These come first: until then, the run's own file is all that holds their steps.
            has_new_branch = not self._saved_branches.issuperset(status.abandoned)
            for index, name in enumerate(status.abandoned):
                if name not in self._saved_branches and (left := branch(index)).record.present:
                    branch_files.write(self.path.parent, left)
                self._saved_branches.add(name)
            stored.write()
            if has_new_branch:
                branch_files.prune(stored)
            _unsaved.pop(self.path, None)
            self.error, self._warned = None, False
        except (OSError, TypeError, ValueError, MemoryError) as error:
            if stored is not None:
                with suppress(OSError):
                    _unsaved[self.path] = _version_on_disk(self.path), stored
            self.error = _save_error(stored, self.path, error)
            if not (is_last or self._warned):
                self._warned = True
                problems = [
                    f"Could not save to {self.path}: {files.reason(error)}. Any earlier checkpoint "
                    "is whole, and the run goes on and will try again."
                ]
        _unraised[self.path] = self.error.facts if self.error else None
        cost = time.monotonic() - start
        self._next = start + max(INTERVAL, cost / SHARE)
        self._repaid_at = max(self._repaid_at, start) + for_edit * cost / EDIT_SHARE
        return problems

    def check(self) -> None:
        """Raise if the latest save failed, so that the directory lacks some of the run."""
        if (error := self.error) is not None:
            _unraised.pop(self.path, None)
            raise error

    @property
    def is_locked(self) -> bool:
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release(force=True)


def latest_in(directory: Path) -> Checkpoint | None:
    """Return a directory's checkpoint, or the later one that this process failed to write there."""
    path = directory.resolve() / AUTOSAVE
    if path in _unsaved and _unsaved[path][0] == _version_on_disk(path):
        return _unsaved[path][1]
    _unsaved.pop(path, None)
    return Checkpoint.read(path) if path.exists() else None


def as_saved_in(directory: Path, recipe: Recipe) -> Recipe:
    """Return the recipe with the units and the random weights of the run in `directory`."""
    stored = latest_in(directory)
    return recipe if stored is None else sameness.as_saved(stored, recipe)


def saved_in(directory: Path, recipe: Recipe) -> Record | None:
    """Return the run that a directory holds, or raise if it has another recipe."""
    description.of_recipe(recipe)  # Raises now if the run could never be saved.
    if (stored := latest_in(directory)) is None:
        return None
    types = loading.types_by_name(stored, recipe)
    sameness.check_resumed(stored, recipe, types)
    return loading.record_of(stored, recipe, types)
