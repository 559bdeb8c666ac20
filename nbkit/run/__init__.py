"""Training: the loop, the commands that steer it, and what it records."""

from nbkit.run.control.callbacks import TensorBoard, early_stopping, every, reduce_on_plateau
from nbkit.run.control.view import RunView
from nbkit.run.io.loading import load_model
from nbkit.run.run import Run, runs, view_of
from nbkit.run.state.edits import Edit
from nbkit.run.state.history import History

__all__ = [
    "Edit",
    "History",
    "Run",
    "RunView",
    "TensorBoard",
    "early_stopping",
    "every",
    "load_model",
    "reduce_on_plateau",
    "runs",
    "view_of",
]
