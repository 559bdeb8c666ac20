"""Chooses among the scenes, wells and datasets of a file, as "raw" does in "a.h5/raw"."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from posixpath import dirname

import numpy as np

from nbkit.base import checks
from nbkit.images import parts
from nbkit.images.formats.series import FormatError, Series
from nbkit.images.origins import Origin

MOST_LISTED = 12
_SAMPLE_SIDE = 256
_ROLES = re.compile(
    r"raw|image|img|input|source|nois|clean|label|lbl|mask|seg|truth|target|annot|class|instance"
    r"|pred|prob|weight|affin|bound|(?<![a-z])(?:low|high|(?:gt|[xy]s?|[lh]r)(?![a-z]))"
)
"""Words by which the datasets of one file say that they have different uses."""

Named = Mapping[str, Sequence[Series]]


def chosen(file: str, origin: Origin, selection: str) -> dict[str, Origin]:
    """Return the parts of a file that a name, a group or a pattern selects, by their full names.

    Without a selection that is all of them. It raises if they may not all be meant.
    """
    named = parts.by_name(origin)
    if not any(named):
        if selection:
            raise FormatError(f"it has no named scenes or datasets, so leave out '/{selection}'")
        return {file: origin}
    names, is_outright = _matching(named, _steps(selection))
    if not names:
        near = checks.suggest(selection, filter(None, named))
        hint = f". {near}" * near.startswith("Did")
        # A plate's wells come first, and the levels of its pyramids last.
        held = sorted(named, key=lambda n: (named[n][0].by_name_only, dirname(n) in named))
        raise FormatError(f"it has no {selection!r}, but holds {_listed(named, held)}{hint}")
    if not is_outright and _differ(origin, [named[name][0] for name in names]):
        likely = next((name for name in names if re.search("(?i)raw|image", name)), names[0])
        raise FormatError(
            f"it holds {_listed(named, names)}: say which to use, as in {f'{file}/{likely}'!r}, "
            f"or {f'{file}/**'!r} for all"
        )
    is_plain = len(names) == 1 and not selection
    return {
        file if is_plain or not name else f"{file}/{name}": parts.Part(origin, (name,))
        for name in names
    }


def _steps(name: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", name).lstrip("/")).parts


def _matching(named: Named, wanted: tuple[str, ...]) -> tuple[list[str], bool]:
    """Return the names that are selected, and whether each was named, and not just its group."""
    steps = {name: _steps(name) for name in named}
    if exact := [name for name in named if steps[name] == wanted]:
        return exact, True
    if "" in named and {*wanted} <= {"*", "**"}:  # The rest are its own levels and labels.
        return [""], True
    outright: list[str] = []
    if not (inside := [name for name in named if steps[name][: len(wanted)] == wanted]):
        outright = [name for name in named if name and _fits(steps[name], wanted)]
        inside = [name for name in named if name and _fits(steps[name], (*wanted, "**"))]
    usual = [name for name in inside if not named[name][0].by_name_only]
    among = {steps[name] for name in inside}  # The levels of a pyramid are below their image.
    tops = (n for n in inside if not any(steps[n][:i] in among for i in range(len(steps[n]))))
    names = usual or list(tops)
    return names, {*names} <= {*outright}


def _fits(steps: Sequence[str], pattern: Sequence[str]) -> bool:
    if pattern and pattern[0] == "**":
        return any(_fits(steps[skipped:], pattern[1:]) for skipped in range(len(steps) + 1))
    if not (steps and pattern):
        return not (steps or pattern)
    is_match = steps[0] == pattern[0] or fnmatchcase(steps[0], pattern[0])
    return is_match and _fits(steps[1:], pattern[1:])


def _differ(origin: Origin, found: Sequence[Series]) -> bool:
    """Return whether datasets seem to have different uses, as images and their labels have."""

    def kind(series: Series) -> tuple[object, ...]:
        channels = [n for axis, n in zip(series.axes, series.shape, strict=True) if axis in "CS"]
        is_unsure = series.is_bare and not series.colour  # Its last axis may be the columns.
        return series.dtype, len(series.axes), *([] if is_unsure else channels)

    datasets = [series for series in found if series.is_dataset]
    readable = [series for series in datasets if not series.refusal]
    roles = {tuple(_ROLES.findall(series.name.lower())) for series in datasets}
    if len(roles) > 1 or len({*map(kind, readable)}) > 1:
        return True
    samples = list({re.sub(r"\d+", "", series.name): series for series in readable}.values())
    return len(samples) > 1 and len({_is_drawn(origin, one) for one in samples[:MOST_LISTED]}) > 1


def _is_drawn(origin: Origin, series: Series) -> bool:
    """Return whether the middle of an array is areas of one value each, as labels are."""
    longest = np.argsort(series.shape, kind="stable")[-2:]
    sides = [min(n, _SAMPLE_SIDE if axis in longest else 1) for axis, n in enumerate(series.shape)]
    box = (slice((n - m) // 2, (n + m) // 2) for n, m in zip(series.shape, sides, strict=True))
    assert series.read_box is not None
    with suppress(Exception), origin.open() as file:  # Damage is reported when it is used.
        values = series.read_box(file, tuple(box)).ravel()
        return bool(np.mean(values[1:] == values[:-1]) > 0.8)
    return False


def _listed(named: Named, names: Sequence[str]) -> str:
    def described(series: Series) -> str:
        content = f"{series.dtype} of shape {series.shape}" if series.shape else series.refusal
        return f"{series.name or 'its own image'} ({content})"

    shown = [described(named[name][0]) for name in names[:MOST_LISTED]]
    more = len(names) - len(shown)
    return ", ".join(shown) + f" and {more:,} more" * (more > 0)
