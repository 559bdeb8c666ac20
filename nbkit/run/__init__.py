"""Training: the loop, the commands that steer it, and what it records."""

from nbkit.run.edits import Edit
from nbkit.run.history import History
from nbkit.run.run import Run

__all__ = ["Edit", "History", "Run"]
