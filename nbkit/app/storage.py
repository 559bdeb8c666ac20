"""The page's small files of JSON. docs/reference/files.md describes them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from nbkit.base import files

VERSION = 2
Json = dict[str, Any]


def write(path: Path, content: Json) -> None:
    with files.replacing(path) as file:
        file.write(json.dumps({"version": VERSION, **content}, indent=1).encode())


def read(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
        is_newer = content.pop("version") > VERSION
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"{path} is damaged. Delete it, or put back a copy.") from None
    if is_newer:
        raise ValueError(f"{path} is from a newer nbkit. Update nbkit to open it.")
    return content


def numbered(parent: Path) -> list[Path]:
    """Return the folders whose names start with a number, in that order."""
    found = [path for path in parent.glob("*") if re.match(r"[0-9]+-", path.name)]
    return sorted(found, key=number_of)


def number_of(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def new_folder(parent: Path, label: str) -> Path:
    """Make a folder with the next number."""
    folder = parent / f"{max(map(number_of, numbered(parent)), default=0) + 1}-{label}"
    folder.mkdir(parents=True)
    return folder
