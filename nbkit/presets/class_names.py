"""The names in a preset's `classes`, and the value in the masks that each stands for."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from nbkit.base import checks
from nbkit.images import mask_colours
from nbkit.images.formats.mask_legend import MaskLegend
from nbkit.images.units import labels
from nbkit.presets.mask_values import WHITES, AmbiguousMasksError, MaskValues

LABEL = "preset: classes"


def split(classes: Any) -> tuple[tuple[str, ...] | None, Any]:
    """Return the classes' names and their values. Either is None if it is not given."""
    if classes is None:
        return None, None
    if isinstance(classes, Mapping):
        return labels.checked_names(LABEL, list(classes), len(classes)), list(classes.values())
    given = checks.sequence(LABEL, classes, "['background', 'cell'] or [0, 128, 255]")
    if not any(isinstance(mask_colours.parsed(each), str) for each in given):
        return None, list(given)
    if not 2 <= len(given) <= labels.MOST_CLASSES:
        raise ValueError(
            f"{LABEL} must name 2 to {labels.MOST_CLASSES} classes, of which one may be the "
            f"background, but got {list(given)!r:.80}."
        )
    return labels.checked_names(LABEL, given, len(given)), None


def in_legends(
    legends: Iterable[MaskLegend], names: tuple[str, ...] | None
) -> tuple[tuple[str, ...] | None, list[Any] | None]:
    """Return the names and the values of the classes of masks from `save_labels`.

    Any `names` are matched with the masks' own. The values are None if that does not give them.
    """
    meanings: dict[Any, str | None] = {}
    for legend in legends:
        for value, name in itertools.zip_longest(legend.classes, legend.names):
            if meanings.setdefault(value, name) != name:
                raise AmbiguousMasksError(
                    "classes",
                    f"{value} stands for {meanings[value]!r} in some masks and for {name!r} in "
                    "others. Keep the labels of different runs in different folders or, to go by "
                    "the values, list them in classes=.",
                )
    values = {name: value for value, name in meanings.items() if name is not None}
    if names is None:
        return tuple(values) if len(values) == len(meanings) else None, list(meanings)
    if values and values.keys() <= set(names):
        free = (value for value in itertools.count() if value not in meanings)
        return names, [values[name] if name in values else next(free) for name in names]
    return names, list(meanings) if len(names) == len(meanings) else None


def values_for(names: tuple[str, ...], values: MaskValues, ignore: Any) -> list[int]:
    """Return the value of each named class: its position, or else the masks' values in order."""
    meant = [value for value in values.meant() if value != ignore and value >= 0]
    positions = list(range(len(names)))
    if len(meant) > 2 and meant[-1] in WHITES and not labels.are_shades(meant, values.in_colour):
        meant.pop()  # Beside class numbers it means unlabelled.
    if ignore not in positions and set(meant) <= set(positions):
        return positions
    if len(meant) == len(names) and not values.in_colour:  # Colours have no order.
        return meant
    pairs = (f"{n!r}: {values.written([v], True)}" for n, v in zip(names, meant, strict=False))
    raise AmbiguousMasksError(
        "classes",
        f"The masks hold {values.written(meant)}, which does not tell the value of each of the "
        f"{len(names)} named classes. Pair the names with their values, as in "
        f"classes={{{', '.join(pairs)}}}, and pass any value that means unlabelled as ignore=.",
    )
