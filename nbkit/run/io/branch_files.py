"""Where a run's directory keeps its forks and its abandoned branches."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from nbkit.base import checks, files
from nbkit.batches import manifest
from nbkit.run.io import loading, sameness
from nbkit.run.io.checkpoint import AUTOSAVE, Checkpoint
from nbkit.run.recipe import Recipe
from nbkit.run.state.branches import MOST_WITH_STATE, Branch, add_branch
from nbkit.run.state.label_edits import Label
from nbkit.run.state.record import Record

FORKS, ABANDONED = "forks", "abandoned"
_FILE = re.compile(r"(\d+) - (.+)\.nbkit")
"""A branch's place in the order of rewinds, and its name."""


def main_directory(directory: Path) -> Path:
    """Return the directory of the run among whose forks this one is, or else this one itself."""
    is_fork = directory.parent.name == FORKS and (directory.parent.parent / AUTOSAVE).exists()
    return directory.parent.parent if is_fork else directory


def fork_directories(main: Path) -> list[Path]:
    return list((main / FORKS).glob("*/"))


def _numbered(directory: Path) -> list[tuple[int, str, Path]]:
    paths = (directory / ABANDONED).glob("*.nbkit")
    return sorted((int(m[1]), m[2], path) for path in paths if (m := _FILE.fullmatch(path.name)))


def abandoned_files(directory: Path) -> dict[str, Path]:
    """Return the checkpoints of a run's abandoned branches by name, oldest first."""
    return {name: path for _, name, path in _numbered(directory)}


def write(directory: Path, branch: Branch) -> None:
    number = 1 + max((number for number, _, _ in _numbered(directory)), default=0)
    (directory / ABANDONED).mkdir(exist_ok=True)
    path = directory / ABANDONED / f"{number} - {branch.name}.nbkit"
    Checkpoint.of(branch.record, branch.name, path, in_passing=True).write()


def prune(run: Checkpoint) -> None:
    """Delete a saved run's branches before the latest few, but none with a label that it lacks."""
    for _, _, path in _numbered(run.path.parent)[:-MOST_WITH_STATE]:
        with suppress(OSError, TypeError, ValueError):  # One that cannot be read stays too.
            stored = Checkpoint.read(path)
            if _labels(stored) <= _labels(run) and _have_one_recipe(run, stored):
                path.unlink()


def _labels(stored: Checkpoint) -> set[tuple[str, str]]:
    made = (
        edit["arguments"] for edit in stored.document["edits"] if edit["action"] == Label.action
    )
    return {(arguments["name"], arguments["strokes"]) for arguments in made}


def record_in(stored: Checkpoint, recipe: Recipe) -> Record:
    """Return a run that is known to have this recipe, without the warnings of opening one."""
    with checks.collected_warnings():
        return loading.record_of(stored, recipe, loading.types_by_name(stored, recipe))


def abandoned_by(run: Checkpoint, recipe: Recipe) -> tuple[Branch, ...]:
    """Return the branches beside an autosave. Warn of any that cannot be read, or are not its."""
    branches: tuple[Branch, ...] = ()
    for name, path in abandoned_files(run.path.parent).items() if run.path.name == AUTOSAVE else ():
        try:
            if _have_one_recipe(run, stored := Checkpoint.read(path)):
                branches = add_branch(branches, Branch(name, record_in(stored, recipe)))
                continue
            problem = f"{path} is of another run."
        except (OSError, TypeError, ValueError) as error:
            problem = files.reason(error)
        checks.warn(f"The branch {name!r} is left out of run.branches. {problem}")
    return branches


def _have_one_recipe(first: Checkpoint, second: Checkpoint) -> bool:
    starts = first.arrays("initial"), second.arrays("initial")
    return not (
        sameness.changed_settings(first, second.recipe)
        or manifest.differences(first.data("data"), second.data("data"), "data")
        or any(not np.array_equal(v, starts[1].get(k, ()), True) for k, v in starts[0].items())
    )
