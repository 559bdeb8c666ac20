"""A package's name, authors and licence, from the user's arguments. None is made up."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bioimageio.spec.model import v0_5

from nbkit.base import checks

_LETTERS = r"A-Za-z0-9_+\- ()"
SHORTEST, LONGEST = 5, 128
"""What the format allows in a name."""


class Credits(NamedTuple):
    name: str
    authors: list[dict[str, str]]
    license: str | None

    @classmethod
    def checked(cls, path: Path, name: Any, authors: Any, license: Any) -> Credits:
        """Return the arguments as the format takes them. Each error begins with an argument."""
        if name is None:
            name = " ".join(re.findall(f"[{_LETTERS}]+", path.stem))[:LONGEST].strip()
            name = name if len(name) >= SHORTEST else f"{name} model".strip()
        is_text = isinstance(name, str) and re.fullmatch(f"[{_LETTERS}]+", name)
        if not (is_text and SHORTEST <= len(name) <= LONGEST):
            raise ValueError(
                f"name must be {SHORTEST} to {LONGEST} of the letters A to Z, digits, spaces and "
                f"_+-(), but got {name!r}."
            )
        listed = [authors] if isinstance(authors, str | Mapping) else authors or []
        listed = checks.sequence("authors", listed, "a list of names")
        return cls(name, list(map(_author, listed)), None if license is None else _license(license))


def _author(given: Any) -> dict[str, str]:
    fields = dict(given) if isinstance(given, Mapping) else {"name": given}
    try:
        v0_5.Author.model_validate(fields)
    except ValueError as error:
        first = error.errors()[0]  # type: ignore[attr-defined]
        problem = f"{first['loc'][0]}: {first['msg']}"
        problem = "a name may have no slash" if "slash" in problem else problem
    else:
        problem = "" if fields["name"].strip() else "a name may not be empty"
    if problem:
        raise ValueError(f"authors has {given!r}, which BioImage.IO does not take ({problem}).")
    return {key: str(value) for key, value in fields.items() if value is not None}


def _license(given: Any) -> str:
    try:
        return str(v0_5.LicenseId(given))
    except ValueError:
        raise ValueError(
            "license must be an SPDX identifier, such as CC-BY-4.0, CC0-1.0, MIT or GPL-3.0-only, "
            f"but got {given!r}."
        ) from None
