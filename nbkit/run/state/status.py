"""What other threads may know of a run without asking its loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from nbkit.base import checks
from nbkit.optim import Optimizer
from nbkit.optim.stretching import last_epoch
from nbkit.run.engine import label_rate
from nbkit.run.state.edits import Edit

ENDLESS = 2**62
"""The target of a run that goes on until it is stopped."""
UNTIL_LABELLED = "waiting", "resting"
"""The states that a label ends: with nothing to learn from, and with all labels learnt."""
NO_LABELS = (
    "This run has no labels to learn from. Paint some first, in nk.Annotate(run) or with "
    "run.label(name, strokes). run.start() waits for them in the background."
)


class Status(NamedTuple):
    """A run's position and settings, all from one moment between two steps."""

    state: str
    steps_done: int
    steps_per_epoch: int
    target: int | None
    goal: int | None
    """The latest target, also once it has been reached."""
    speed: float
    """Steps a second, lately."""
    device: str
    """The device's description."""
    device_name: str
    arithmetic: str
    arithmetics: tuple[str, ...]
    """The arithmetic of each device that the run has been trained on."""
    halt_at: int
    called_at: int
    optimizers: Mapping[str, Optimizer]
    frozen: frozenset[str]
    edits: tuple[Edit, ...]
    notes: tuple[str, ...]
    """Warnings so far. Background threads never print."""
    notice: str
    """The latest warning, until training starts again."""
    error: BaseException | None
    closed: bool
    branch: int
    """Changes when the history stops being an extension of what it was."""
    abandoned: tuple[str, ...]
    """The names of the branches that rewinds have left."""
    has_labels: bool = True
    """False while the data has nothing to learn from, as before the first stroke."""
    labelled_at: int | None = None
    """The step at which the painted labels last changed."""
    follows_labels: bool = False
    """Whether the run was given no length, and so goes on until it has learnt every label."""
    is_held: bool = False
    """Whether somebody has paused or stopped the run, so that painting does not start it."""

    @property
    def revision(self) -> tuple[int, int, int, bool]:
        return self.branch, len(self.edits), len(self.notes), self.closed

    @property
    def epoch(self) -> float:
        return self.steps_done / self.steps_per_epoch

    @property
    def end(self) -> int | None:
        """The step at which training will stop by itself, if there is one."""
        end = self.rest_at if self.follows_labels and self.state == "running" else self.target
        return None if end == ENDLESS else end

    @property
    def state_when_paused(self) -> str:
        return "paused" if self.target is not None or self.follows_labels else "idle"

    @property
    def is_painted(self) -> bool:
        """Whether the run has had painted labels, or needs some."""
        return self.labelled_at is not None or not self.has_labels

    @property
    def rest_at(self) -> int:
        """The step at which the run has reached any target, and learnt its labels."""
        ends = [self.steps_done, self.target or 0]
        if self.labelled_at or (self.labelled_at == 0 and self.target is None):
            ends.append(self.labelled_at + label_rate.STEPS_TO_LEARN)
        return max(ends)

    def rate(self, optimizer: Optimizer, step: float | None = None) -> float:
        """Return an optimizer's rate at the present or a later step, given the labels so far."""
        step = self.steps_done if step is None else step
        return label_rate.rate_at(optimizer, step, self.steps_per_epoch, self.labelled_at)

    @property
    def schedules_end(self) -> int:
        """The step at which the schedules of all groups that train have ended, or ENDLESS."""
        training = (each for group, each in self.optimizers.items() if group not in self.frozen)
        ends = [last_epoch(each, fades_by=self.epoch) for each in training]
        return math.ceil(min(max(ends, default=math.inf) * self.steps_per_epoch - 1e-6, ENDLESS))

    @property
    def is_finished(self) -> bool:
        """Whether the run has halted with its target, or the end of its schedules, behind it."""
        if self.state not in ("idle", "paused", "resting") or not self.steps_done:
            return False
        if self.target is None and self.steps_done < self.rest_at:
            return False
        if self.target is None and self.goal is not None:
            return True
        return self.steps_done >= (self.schedules_end if self.end is None else self.end)

    def warn_of_zero_rates(self, end: int | None) -> None:
        """Warn if the steps up to `end` finish at rate zero. One such step is a curve's start."""
        end = self.steps_done + 2 if end is None else end
        epoch = (end - 1) / self.steps_per_epoch
        for group, optimizer in self.optimizers.items() if end > self.steps_done else ():
            is_zero = not any(self.rate(optimizer, step) for step in (end - 1, end))
            is_over = last_epoch(optimizer) <= epoch and self.rate(
                optimizer, end - 1
            ) <= optimizer.rate(epoch)
            if group not in self.frozen and (is_zero or is_over):
                whose = "The learning rate" if len(self.optimizers) == 1 else f"{group!r}'s rate"
                checks.warn(
                    f"{whose} is {'zero' if is_zero else 'almost zero'} by epoch {epoch:.3g}, "
                    f"so training changes nothing there. It comes from {optimizer!r}. To train "
                    "longer than a schedule lasts, call run.extend(epochs=...) and then run.fit(). "
                    "Or raise the rate with run.set(...)."
                )

    def warn_of_other_arithmetic(self) -> None:
        if others := set(self.arithmetics) - {self.arithmetic}:
            checks.warn(
                f"Part of this run was computed with {', '.join(sorted(others))}. Computed again "
                f"with {self.arithmetic}, it will differ by rounding."
            )
