"""Opens a run in its directory, without the code that made it."""

from __future__ import annotations

from pathlib import Path

from nbkit.run.control.placement import RunSpec, place
from nbkit.run.control.startup import Startup
from nbkit.run.io.checkpoint import Checkpoint
from nbkit.run.io.loading import load_record
from nbkit.run.run import Run, made_from


def reopen(directory: Path) -> Run:
    """Return the run that a directory holds, halted, and saving itself there again."""
    recipe = load_record(Checkpoint.read(directory)).recipe
    return made_from(Startup(RunSpec(recipe, place("auto", None)).changed(directory=directory)))
