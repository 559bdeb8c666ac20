"""Short forms of settings' names and values, for tables and legends."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from nbkit.run.io.settings import as_typed


def short_names(names: Sequence[str]) -> list[str]:
    """Return dotted names without as many leading parts as leaves them distinct and meaningful."""

    def short(name: str) -> str:
        parts = name.split(".")
        if parts[0] == "validation":
            return name
        if parts[0] == "model" and len(parts) > 1:
            return ".".join(parts[1:])
        if parts[0].startswith("optimizer[") and len(parts) > 1:
            return name.removeprefix("optimizer[").replace("]", "", 1)
        return ".".join(parts[1:]) if parts[0] in ("optimizer", "data") and parts[1:] else name

    shorter = list(map(short, names))
    return [s if shorter.count(s) == 1 else name for s, name in zip(shorter, names, strict=True)]


def cell(value: Any, most: int = 32) -> str:
    """Return a setting's value for a table or a label."""
    text = value if isinstance(value, str) else as_typed(value)
    return text if len(text) <= most else text[: most - 1] + "…"


def natural_key(name: str) -> list[Any]:
    """Return a sort key under which "run 2" comes before "run 10"."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", name.removesuffix(".nbkit"))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
