"""The script and the style sheet for painting, which know nothing of Jupyter or of the page."""

from __future__ import annotations

from pathlib import Path

FOLDER = Path(__file__).parent / "browser"


def javascript() -> str:
    """Return one module that exports `mount`, which `mount.js` describes."""
    return "\n".join(file.read_text("utf-8") for file in sorted(FOLDER.glob("*.js")))


def stylesheet() -> str:
    return (FOLDER / "painting.css").read_text("utf-8")
