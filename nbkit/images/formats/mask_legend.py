"""What a mask from `save_labels` says of itself, in its TIFF's description."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

KEY, VERSION = "nbkit_labels", 1


class MaskLegend(NamedTuple):
    """The meaning of a mask's values, and what it was made from."""

    classes: list[int | str]
    """Each class's value, or its colour as "#ff0000"."""
    names: list[str]
    """Each class's name, if they have names."""
    sources: list[str]
    """A short hash of each labelling and loaded mask that went into the file."""

    def as_fields(self) -> dict[str, Any]:
        return {KEY: {"version": VERSION} | self._asdict()}

    @classmethod
    def in_fields(cls, fields: dict[str, Any] | None) -> MaskLegend | None:
        """Return the legend in a parsed description, if that has one that this nbkit knows."""
        with suppress(KeyError, TypeError):
            if (own := (fields or {})[KEY])["version"] == VERSION:
                return cls(*(list(own[name]) for name in cls._fields))
        return None
