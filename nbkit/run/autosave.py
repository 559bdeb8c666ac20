"""A directory that one run keeps saving itself to."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import code, files
from nbkit.base.arguments import Configurable, subclasses
from nbkit.data import manifest
from nbkit.run import checkpoint, migration
from nbkit.run.recipe import Recipe
from nbkit.run.record import Record

INTERVAL = 30.0
"""Seconds between saves while training, unless they would take more than SHARE of the time."""
SHARE = 0.01
LOCK = ".lock"


class Autosave:
    """Holds the directory's lock, which the system releases if the process is killed."""

    def __init__(self, directory: Path, name: str | None) -> None:
        import filelock

        if directory.exists() and not directory.is_dir():
            raise NotADirectoryError(f"directory must be a folder, but {directory} is a file.")
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / checkpoint.AUTOSAVE
        self._name = name
        self._lock = filelock.FileLock(directory / LOCK, thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise RuntimeError(
                f"Another run, perhaps in another kernel, is saving to {directory}. Close it or "
                "shut its kernel down, or use another directory. To look at it: Run.load(path)."
            ) from None
        for leftover in directory.glob(files.PARTIAL):
            leftover.unlink(missing_ok=True)
        self._next = time.monotonic() + INTERVAL
        self._failing = False

    @classmethod
    def check_free(cls, directory: Path) -> None:
        """Raises if a run is saving there."""
        if (directory / LOCK).exists():
            cls(directory, None).release()

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, record: Callable[[], Record]) -> list[str]:
        """Gives a warning for the first of a series of failures. Training must go on regardless."""
        start, was_failing = time.monotonic(), self._failing
        try:
            checkpoint.save(self.path, record(), self._name)
            self._failing, problems = False, []
        except (OSError, TypeError, ValueError, MemoryError) as error:
            self._failing = True
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            problems = [
                f"Could not save to {self.path}: {reason}. Any earlier checkpoint is whole, and "
                "the run goes on and will try again."
            ]
        self._next = start + max(INTERVAL, (time.monotonic() - start) / SHARE)
        return [] if was_failing else problems

    def release(self) -> None:
        self._lock.release(force=True)


def as_saved_in(directory: Path, recipe: Recipe) -> Recipe:
    """Return the recipe with the units of the run in `directory`, if that is of format 1."""
    path = directory / checkpoint.AUTOSAVE
    if not path.is_file():
        return recipe
    encoding = checkpoint.Checkpoint(path).encoding
    kept = migration.keeps_stored_units(recipe.data, encoding)
    return recipe.in_units(encoding) if kept else recipe


def saved_in(directory: Path, recipe: Recipe) -> Record | None:
    """What is there already. Raises if that is a different run."""
    now, path = checkpoint.describe(recipe), directory / checkpoint.AUTOSAVE
    if not path.exists():
        return None
    stored = checkpoint.Checkpoint(path)
    # Classes that only edits use are not in the recipe, so they are looked up by name.
    defined = subclasses(Configurable) | {code.name_of(t): t for t in checkpoint.own_types(recipe)}
    types = {name: defined.get(name) for name in stored.document["types"]}
    changed = stored.changed_types({name: cls for name, cls in types.items() if cls})
    found = [
        *_differences(stored, now, recipe),
        *(f"the source of {n} changed" for n in changed),
    ]
    if found:
        raise ValueError(
            f"{directory} holds a different run: {'; '.join(found[:6])}. Nothing was "
            "changed. Use another directory, or open that run with Run.load(path)."
        )
    return stored.record(recipe, types)


def _differences(
    stored: checkpoint.Checkpoint, now: dict[str, Any], recipe: Recipe
) -> Iterator[str]:
    before = stored.document["recipe"]
    for key in "model", "optimizer", "loss", "seed":
        yield from _changes(key, before[key], now[key])
    for key in "data", "validation":
        yield from manifest.differences(before[key], now[key], key)
    if (before["model"], before["seed"]) == (now["model"], now["seed"]):
        initial, given = stored.arrays("initial"), recipe.model.state_dict()
        if not all(np.array_equal(initial.get(key, ()), value) for key, value in given.items()):
            yield "the starting weights differ"


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("type") != new.get("type"):
            yield f"{path} was {old.get('type')} and is now {new.get('type')}"
            return
        # The expansion of an encoder would only repeat a change to its arguments.
        keys = list(dict.fromkeys([*old, *new]))
        same_arguments = all(old.get(key) == new.get(key) for key in keys if key != "layers")
        for key in keys:
            if key != "layers" or same_arguments:
                yield from _changes(
                    f"{path}.{key}".replace(".mapping", ""), old.get(key), new.get(key)
                )
    elif isinstance(old, list) and isinstance(new, list) and any(isinstance(i, dict) for i in old):
        if len(old) != len(new):
            yield f"{path} had {len(old)} items and now has {len(new)}"
        else:
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from _changes(f"{path}.{index}", *pair)
    elif old != new:
        old, new = (value.get("type") if isinstance(value, dict) else value for value in (old, new))
        yield f"{path} was {old!r} and is now {new!r}"
