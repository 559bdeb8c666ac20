"""The classes of “Mark regions”: the form's field for each, and what `preset` is given for them.

A field is JSON with the class's `name`, its `value` in the masks or None if it is only painted, and
what it `was` called in the run whose strokes are kept.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from nbkit.app import folders
from nbkit.app.storage import Json
from nbkit.app.training import Training
from nbkit.base import checks
from nbkit.images import get_pairs, mask_colours
from nbkit.images.units import labels
from nbkit.presets import labelling

FIRST = "background", "object"
LONGEST_NAME = 60


def earlier_run(runs: list[Training], selected: Training | None, folder: str) -> Training | None:
    """Return the run whose classes and strokes a new one in a folder would start with.

    That is the selected run, whose images may have moved here, or else the one painted on last.
    """
    fitting = (
        run
        for run in reversed(runs)
        if (run.task == "segment" and run.source[0] == folder)
        or (run is selected and run.painted_at and not folders.exists(run.source[0]))
    )
    return max(fitting, key=lambda run: (run is selected, run.painted_at), default=None)


def shown(earlier: Training | None, masks: Json) -> Json:
    """Return a field for each value in the open `masks`, and for an earlier run's other classes."""
    has_same_masks = earlier and earlier.description["targets"] == masks.get("path")
    has_strokes = earlier and earlier.painted_at
    before = earlier.description["classes"] if earlier and (has_same_masks or has_strokes) else []
    names = {each["value"]: each["name"] for each in before if has_same_masks}
    fields = [(value, names.get(value, name)) for value, name in masks.get("names", ())]
    taken = {name for _, name in fields}
    fields += [(None, each["name"]) for each in before if each["name"] not in taken]
    fields = fields or [(None, name) for name in FIRST]
    return {
        "fields": [{"value": value, "name": name, "was": name} for value, name in fields],
        "strokes_of": earlier.directory.name if earlier and has_strokes else None,
    }


def tidied(fields: Sequence[Json]) -> list[Json]:
    """Return the fields that have a name, without spare spaces."""
    tidy = (each | {"name": " ".join(each["name"].split())} for each in fields)
    return [each for each in tidy if each["name"]]


def _distinct(names: list[str]) -> list[str]:
    """Return the names, or raise if they cannot be those of a run's classes."""
    if not 2 <= len(names) <= labels.MOST_CLASSES:
        raise ValueError(
            f"Name 2 to {labels.MOST_CLASSES} classes, of which one may be the background."
        )
    for name, count in Counter(names).items():
        if len(name) > LONGEST_NAME:
            raise ValueError(f"Shorten the name {name:.20}… to {LONGEST_NAME} characters.")
        if count > 1:
            raise ValueError(f"Two classes are called {name}. Give each a name of its own.")
    return names


def to_paint(fields: Sequence[Json]) -> dict[str, Any]:
    """Return the arguments of `preset` for images without masks."""
    names = _distinct([each["name"] for each in fields])
    return {"classes": {name: value for value, name in enumerate(names)}}


def with_masks(fields: Sequence[Json], masks: folders.Targets, asked: Json) -> dict[str, Any]:
    """Return the arguments of `preset` that name the masks' classes, and add the painted ones.

    `asked` has the `classes`, `ignore` and `blank` by which the masks are read. A painted class
    with the name of one in the masks is that class.
    """
    usual, named = dict(masks.shown["names"]), {f["value"]: f["name"] for f in fields}
    if all(usual.get(value) == name for value, name in named.items()):
        return {}
    # Named classes are taken on trust, so the checks for ambiguous masks come first.
    pairs = get_pairs(masks.images, masks.targets)
    given = asked["classes"], asked["ignore"], asked["blank"]
    with checks.collected_warnings():
        found = labelling.read("segment", pairs, None, *given, "auto", None)
    names = [named.get(value) or usual.get(value, str(value)) for value in found.classes]
    names += [f["name"] for f in fields if f["value"] is None and f["name"] not in names]
    free = _free_values({*found.classes, *usual, found.ignore}, masks.shown["in_colour"])
    classes = zip(_distinct(names), itertools.chain(found.classes, free), strict=False)
    return {"classes": dict(classes), "ignore": found.ignore}


def _free_values(taken: Collection[int | None], in_colour: bool) -> Iterator[int]:
    """Yield values for the classes that no mask has, or colours for masks in colour."""
    colours = mask_colours.distinct(2 * labels.MOST_CLASSES)[1:]
    values = (mask_colours.parsed(f"#{colour.tobytes().hex()}") for colour in colours)
    return (value for value in (values if in_colour else itertools.count(1)) if value not in taken)
