"""Tells each image's class from the folders in its name."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nbkit.base import checks

TRAINING, VALIDATION, TEST = (
    {"train", "training"},
    {"val", "valid", "validation"},
    {"test", "testing"},
)
"""The names, in any case, of the folders into which a set may have been divided already."""
LAYOUT = "Put each class's images in a folder of its own, as in cat/1.jpg and dog/1.jpg."


def folders_of(names: Sequence[str], classes: Collection[str] = ()) -> list[str | None]:
    """Return each name's first folder below those that all share, or None if it has none.

    A shared folder is taken instead if it is among `classes`, and none of those below it is.
    """
    paths = [name.split("/")[:-1] for name in names]
    levels = itertools.takewhile(lambda level: len({*level}) == 1, zip(*paths, strict=False))
    shared = [level[0] for level in levels]
    folders = [path[len(shared)] if len(path) > len(shared) else None for path in paths]
    own = [folder for folder in shared if folder in classes]
    return [own[-1]] * len(names) if own and {*folders}.isdisjoint(classes) else folders


def is_divided(folders: Collection[str | None]) -> bool:
    """Return whether these are folders such as train and val, and so no classes."""
    lowered = {folder.lower() for folder in folders if folder}
    return bool(lowered & TRAINING and lowered & (VALIDATION | TEST))


def checked_classes(classes: Any) -> list[str]:
    listed = list(checks.sequence("classes", classes, "['cat', 'dog']"))
    if not all(isinstance(name, str) for name in listed) or not 1 < len({*listed}) == len(listed):
        raise ValueError(f"classes must name two or more folders, each once, but got {classes!r}.")
    return listed


def labels_of(names: Sequence[str], classes: Any) -> tuple[list[str], np.ndarray]:
    """Return the classes, by default all the folders, and each image's position among them."""
    classes = [] if classes is None else checked_classes(classes)
    folders = folders_of(names, classes)
    if not names or None in folders:
        fault = f"{names[folders.index(None)]} is in no class's folder" if names else "It is empty"
        raise ValueError(f"{fault}. {LAYOUT}")
    if not classes and is_divided(folders):
        raise ValueError(
            "The images are divided into folders such as train and val, which are no classes. "
            "Give one of those folders."
        )
    classes = classes or sorted(filter(None, {*folders}))
    numbers = {name: number for number, name in enumerate(classes)}
    for name, folder in zip(names, folders, strict=True):
        if folder not in numbers:
            raise ValueError(
                f"{name} is in the folder {folder!r}, which is none of the classes. "
                f"{checks.suggest(folder, classes)}"
            )
    return classes, np.array([numbers[str(folder)] for folder in folders])
