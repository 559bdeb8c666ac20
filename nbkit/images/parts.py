"""The scenes, wells and datasets of a file, each of which is an origin by itself."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from nbkit.base.threads import cached_property
from nbkit.images import orientation
from nbkit.images.formats.series import FormatError, Series
from nbkit.images.origins import Origin


@dataclass(frozen=True)
class Part(Origin):
    """The series of a file that have some names. A set's images have parts with one name."""

    whole: Origin
    names: tuple[str, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.whole, self.names)

    @cached_property
    def series(self) -> list[Series]:
        named = by_name(self.whole)
        if gone := [name for name in self.names if name not in named]:
            raise FormatError(f"it no longer holds {gone[0]}")
        own = [series for name in self.names for series in named[name]]
        if refusal := next((series.refusal for series in own if series.refusal), None):
            raise FormatError(refusal)
        return own

    def open(self) -> IO[bytes]:
        return self.whole.open()

    def location(self) -> tuple[Path, str | None] | None:
        return self.whole.location()

    def has_changed(self) -> bool:
        with suppress(OSError, FormatError):
            return self.whole.has_changed_in(self.series)
        return self.whole.has_changed()

    def nbytes(self) -> int:
        return self.whole.nbytes()


class Reordered(Part):
    """A scan in the orientation of its partner. Its one name is a slash and the order of axes."""

    @cached_property
    def series(self) -> list[Series]:
        return [orientation.reordered(self.whole.series[0], self.names[0][1:])]


def by_name(origin: Origin) -> dict[str, list[Series]]:
    """Return a file's series under their names, in its own order."""
    if "_by_name" not in vars(origin):  # Each of thousands of datasets may ask.
        named: dict[str, list[Series]] = {}
        for series in origin.series:
            named.setdefault(series.name, []).append(series)
        vars(origin)["_by_name"] = named
    return vars(origin)["_by_name"]


def whole_of(origin: Origin) -> Origin:
    """Return the file that a part is in. Any other origin is returned as it is."""
    return origin.whole if isinstance(origin, Part) else origin


def names_of(origin: Origin) -> tuple[str, ...]:
    """Return the names that a part stands for, or none for a whole file."""
    return origin.names if isinstance(origin, Part) else ()


def selected(whole: Origin, names: Sequence[str]) -> Origin:
    """Return the part of a file with these names, or without any the file."""
    if not names:
        return whole
    return (Reordered if names[0].startswith("/") else Part)(whole, tuple(names))
