"""What a run shares with its forks, replays and abandoned branches."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from nbkit.base.threads import shared_lock
from nbkit.run.io import branch_files
from nbkit.run.state.branches import unused_name

MAIN = "main"


def label_in(directory: Path) -> str | None:
    """Return the name that a fork has from its directory, if that is among a run's forks."""
    return None if branch_files.main_directory(directory) == directory else directory.name


class Family:
    """Knows where its members are saved, and gives no name twice."""

    def __init__(self) -> None:
        self._mains: dict[Path, str] = {}
        self._given = {MAIN}

    def add_directory(self, directory: Path, label: str) -> None:
        """Learn that the member of that label saves itself in a directory."""
        main = branch_files.main_directory(directory)
        self._mains = {
            **self._mains,
            main: self._mains.get(main, label if main == directory else MAIN),
        }

    def is_related_to(self, other: Family) -> bool:
        """Return whether the families are one, also if two members were each opened by itself."""
        return self is other or not self._mains.keys().isdisjoint(other._mains)

    @property
    def main_directory(self) -> Path | None:
        return next(iter(self._mains), None)

    def directories(self) -> dict[Path, str]:
        """Return each saved member's directory, with its label."""
        mains = self._mains
        forks = (path for main in mains for path in branch_files.fork_directories(main))
        return mains | {path: path.name for path in forks}

    def names(self) -> frozenset[str]:
        """Return every name that a member has had, in this process or in the directories."""
        saved = self.directories()
        abandoned = (name for path in saved for name in branch_files.abandoned_files(path))
        return frozenset(self._given).union(saved.values(), abandoned)

    def add_names(self, names: Iterable[str]) -> None:
        self._given.update(names)

    def new_name(self, name: str) -> str:
        taken = self.names()
        with shared_lock:
            self._given.add(name := unused_name(name, taken | self._given))
        return name
