"""Takes a run's steps again from step 0, and warns if the losses are not the logged ones."""

from __future__ import annotations

import itertools

from nbkit.base import checks
from nbkit.base.interrupts import uninterrupted
from nbkit.run.control import commands, waiting
from nbkit.run.control.local import in_callback
from nbkit.run.control.startup import Startup
from nbkit.run.control.view import RunView
from nbkit.run.state import recompute
from nbkit.run.state.edits import LabelEdit

VERIFY_SECONDS = 1.0
"""How long `check_first_steps` spends on them."""


def repeat(original: RunView, new: RunView, progress: bool) -> None:
    """Train a new run, which is at step 0, with the edits of the original and as far."""
    original.status.warn_of_other_arithmetic()
    record = original.call(commands.GetRecord())
    with waiting.progress_bar(new.recipe, 0, record.step, progress) as show:
        for (step, are_labels), edits in itertools.groupby(
            record.edits, lambda edit: (edit.step, isinstance(edit, LabelEdit))
        ):
            new.train(commands.TakeSteps(step - new.status.steps_done), show)
            if are_labels:
                new.call(commands.EditLabels(tuple(edits)))
                new.keep_labels(saved=new.overrides.labels)
            else:
                for edit in edits:
                    new.edit(edit)
        new.train(commands.Start(until=record.step), show)
    status, history = new.snapshot()
    for message in recompute.compare(record, 0, history["loss"], status.arithmetic):
        checks.warn(message)


def check_first_steps(run: RunView) -> None:
    """Warn if a script could not repeat the run's first steps. The run is left as it was."""
    try:
        messages = [] if in_callback() else _differences(run)
    except Exception as error:
        messages = [f"The script was not checked against the logged losses: {error}"]
    for message in messages:
        checks.warn(message)


def _differences(run: RunView) -> list[str]:
    if not run.status.closed:
        return run.long_call("recomputing", commands.Verify(VERIFY_SECONDS))
    record = run.call(commands.GetRecord())
    startup = Startup.related_to(run, "check", record, listed=False, callbacks=())
    copy = uninterrupted(startup.carry_out)(owner=run)
    try:
        return _differences(copy.view)
    finally:
        copy.close()
