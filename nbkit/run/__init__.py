"""Training: the loop, the commands that steer it, and what it records."""

from nbkit.run.callbacks import early_stopping, every, reduce_on_plateau
from nbkit.run.checkpoint import load_model
from nbkit.run.edits import Edit
from nbkit.run.history import History
from nbkit.run.registry import runs
from nbkit.run.run import Run

__all__ = [
    "Edit",
    "History",
    "Run",
    "early_stopping",
    "every",
    "load_model",
    "reduce_on_plateau",
    "runs",
]
