"""Tells each image's class from the folders in its name."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nbkit.base import checks
from nbkit.images.sets.names import split_part

_ROLES = (
    dict.fromkeys(["train", "training"], "training")
    | dict.fromkeys(["val", "valid", "validation"], "validation")
    | dict.fromkeys(["test", "testing", "eval", "evaluation", "unlabeled", "unlabelled"], "test")
)
"""Words in the names of the folders into which a set may have been divided already."""
LAYOUT = "Put each class's images in a folder of its own, as in cat/1.jpg and dog/1.jpg."


def folders_of(names: Sequence[str], classes: Collection[str] = ()) -> list[str | None]:
    """Return each name's first folder below those that all share, or None if it has none.

    A shared folder is taken instead if it is among `classes`, and none of those below it is.
    """
    paths = [split_part(name)[0].split("/")[:-1] for name in names]
    levels = itertools.takewhile(lambda level: len({*level}) == 1, zip(*paths, strict=False))
    shared = [level[0] for level in levels]
    folders = [path[len(shared)] if len(path) > len(shared) else None for path in paths]
    own = [folder for folder in shared if folder in classes]
    return [own[-1]] * len(names) if own and {*folders}.isdisjoint(classes) else folders


def _role(folder: str | None) -> str | None:
    """Return what a folder such as train, Test_set or valData is for."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", folder or "")
    roles = {_ROLES.get(re.sub("(set|data)$", "", word.lower())) for word in words} - {None}
    return roles.pop() if len(roles) == 1 else None


def _by_folder(names: Sequence[str], folders: Sequence[str | None]) -> dict[str, list[str]]:
    found = defaultdict[str, list[str]](list)
    for name, folder in zip(names, folders, strict=True):
        if folder:
            found[folder].append(name)
    return found


def _is_divided(names: Sequence[str], folders: Sequence[str | None]) -> bool:
    """Return whether the names' folders are such as train and val, and so no classes.

    Among other folders, one for training must hold classes: a set may show trains and test tubes.
    """
    inside = _by_folder(names, folders)
    roles = {folder: _role(folder) for folder in inside}
    training = [folder for folder in inside if roles[folder] == "training"]
    if not training or {*roles.values()} <= {"training", None}:
        return False
    return all(roles.values()) or any(len({*folders_of(inside[f])} - {None}) > 1 for f in training)


def roles_of(names: Sequence[str], classes: Collection[str] = ()) -> list[str | None] | None:
    """Return "training", "validation", "test" or None for each image, if the set is so divided.

    Such folders may be around the classes' folders, or inside each of those.
    """
    folders = folders_of(names)
    if {*folders}.isdisjoint(classes) and _is_divided(names, folders):
        for role in "training", "validation":
            if len(alike := sorted(f for f in {*folders} if f and _role(f) == role)) > 1:
                raise ValueError(
                    f"Both {alike[0]} and {alike[1]} look like folders for {role}. Give the "
                    "training folder as the images, and the held-out one as validation=."
                )
        return list(map(_role, folders))
    roles, inside = dict[str, str | None](), _by_folder(names, folders)
    for own in (inside[folder] for folder in inside if not classes or folder in classes):
        found = list(map(_role, folders_of(own)))
        if "training" not in found or not {"validation", "test"}.intersection(found):
            return None
        roles.update(zip(own, found, strict=True))
    return [roles.get(name, "training") for name in names] if roles else None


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
    if not classes and _is_divided(names, folders):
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
