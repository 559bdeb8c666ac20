"""The order in which a person would list names."""

from __future__ import annotations

import re
from typing import Any


def natural(name: str) -> tuple[list[Any], str]:
    """Return a key that sorts 2 before 10, whatever the machine's locale."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name
