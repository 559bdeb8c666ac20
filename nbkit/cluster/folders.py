"""Where the cluster keeps files."""

from __future__ import annotations

import os
from pathlib import Path


def state_folder(name: str) -> Path:
    """Return a folder under this user's state directory, which nobody else can read."""
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    folder = root / "nbkit" / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
