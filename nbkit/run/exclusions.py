"""The names by which a run's training and held-out images are excluded.

Both sets may have an "a.png" or a "sample 3", so a held-out name starts with `HELD_OUT`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbkit.batches import Batches
from nbkit.batches.as_batches import as_held_out
from nbkit.batches.names import ImageNames, Names
from nbkit.batches.rows import Rows
from nbkit.run.recipe import Recipe

HELD_OUT = "held out: "


def is_held_out(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(HELD_OUT)


def full_names(recipe: Recipe, given: Iterable[Any]) -> list[str]:
    """Return the names that some names or positions stand for, in the data's order, or raise.

    A position, or a plain name that both sets have, is that of a training image.
    """
    trained, held_out = recipe.data.trained_names(), recipe.validation
    scored = None if held_out is None else held_out.trained_names()
    own, others = set[int](), list[str]()
    for name in given:
        if is_held_out(name) or (
            isinstance(name, str) and _has(scored, name) > _has(trained, name)
        ):
            others.append(name)
        elif _has(trained, name):
            own.update(trained.find(name))
        else:
            _refuse(recipe, name)
    names = [trained[index] for index in sorted(own)]
    if scored is None:  # A run that is loaded without its held-out data keeps its edits.
        return names + others
    return names + [HELD_OUT + scored[index] for index in _positions(scored, others)]


def _has(names: Names | None, name: Any) -> bool:
    with suppress(ValueError):
        return names is not None and bool(names.find(name))
    return False


def _positions(known: Names, names: Iterable[str]) -> list[int]:
    found = set[int]()
    for name in (name.removeprefix(HELD_OUT) for name in names):
        if not _has(known, given := int(name) if name.isdecimal() else name):
            raise ValueError(f"{name!r} is not held out. Those have names like {known[0]!r}.")
        found.update(known.find(given))
    return sorted(found)


def _refuse(recipe: Recipe, given: Any) -> None:
    """Raise for a name or a position that neither set uses, with the nearest name of both."""
    if (images := recipe.data.image_set) is None:
        recipe.data.trained_names().find(given)
        return
    every = list[str]()
    for data in filter(None, [recipe.data, recipe.validation]):
        every += [*(data.image_set.names if data.image_set else ()), *data.read_stats().skipped]
    name = every[ImageNames(every, images.names, " of the run").find(given)[0]]
    raise ValueError(f"{name!r} is skipped: it is neither trained on nor scored.")


def in_script(recipe: Recipe, names: Iterable[str]) -> list[str | int]:
    """Return full names, or positions where a script gets images as arrays, with other names."""
    renamed: dict[str, str | int] = {}
    if (images := recipe.data.image_set) and not images.lineage:
        renamed |= {name: index for index, name in enumerate(images.names)}
    if recipe.validation and (images := recipe.validation.image_set) and not images.lineage:
        renamed |= {HELD_OUT + name: f"{HELD_OUT}{i}" for i, name in enumerate(images.names)}
    return [renamed.get(name, name) for name in names]


def without_held_out(recipe: Recipe, names: Collection[str]) -> Recipe:
    """Return a recipe for scoring, whose held-out data lacks some images or samples."""
    if not names or (held_out := recipe.validation) is None:
        return recipe
    positions = _positions(known := held_out.trained_names(), names)
    if len(positions) == len(known):
        raise ValueError(
            "exclude would leave nothing to score. Keep at least one held-out image, or correct "
            "its file and make a new run."
        )
    if (images := held_out.image_set) is None:
        assert isinstance(held_out, Rows)
        rest: Batches = held_out.without_rows(positions)
    else:
        gone = {known[index] for index in positions}
        kept = images.subset([i for i, name in enumerate(images.names) if name not in gone])
        rest = as_held_out(kept, recipe.data, "What is left of the held-out images")
    return replace(recipe, validation=rest, unscored=tuple(positions))
