"""What a new run does with the run that its directory holds: go on from it, or set it aside."""

from __future__ import annotations

import itertools
from contextlib import suppress
from pathlib import Path

from nbkit.run.io import label_file
from nbkit.run.io.autosave import Autosave, saved_in
from nbkit.run.io.branch_files import ABANDONED, FORKS, fork_directories
from nbkit.run.io.checkpoint import AUTOSAVE
from nbkit.run.recipe import Recipe
from nbkit.run.state.record import Record


def check(directory: Path, recipe: Recipe) -> Record | ValueError | None:
    """Return the run in a directory or, if only its labels fit the recipe, what differs.

    Raise if it is another run, none of whose labels fit.
    """
    try:
        return saved_in(directory, recipe)
    except ValueError as error:
        fitting, message = label_file.LabelFile(directory, recipe).match()
        if fitting:
            return error
        if message:
            error.add_note(message)
        raise


def to_go_on_from(directory: Path, recipe: Recipe) -> Record | None:
    """As `check`, for the holder of the directory's lock. Another run moves to a subfolder."""
    if not isinstance(found := check(directory, recipe), ValueError):
        return found
    folders = (directory / f"earlier-{number}" for number in itertools.count(1))
    (folder := next(each for each in folders if not each.exists())).mkdir()
    for name in ABANDONED, FORKS, AUTOSAVE:
        with suppress(FileNotFoundError, RuntimeError):  # A fork that is still saving stays.
            for fork in fork_directories(directory) if name == FORKS else ():
                Autosave.check_free(fork)
            (directory / name).rename(folder / name)
    reason = str(found).partition(" Nothing was changed.")[0]
    print(f"nbkit: {reason} That run is now in {folder}, and a new one learns its labels.")
    for fork in fork_directories(folder):
        with suppress(OSError, ValueError):
            if not _labels_in(fork) <= _labels_in(directory):
                print(
                    f"nbkit: its fork {fork.name!r} has other labels, which the new run lacks. To "
                    f"learn those, give it directory={str(fork)!r}."
                )
    return None


def _labels_in(directory: Path) -> set[object]:
    return {(line.fingerprint, line.strokes) for line in label_file.read(directory)}
