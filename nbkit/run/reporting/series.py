"""From a run's history to curves of a bounded number of points."""

from __future__ import annotations

import numpy as np

from nbkit.optim import Schedule
from nbkit.plots.rendering.curves import Curve, round_up
from nbkit.run.state.edits import in_brief
from nbkit.run.state.history import History, coverage_changes
from nbkit.run.state.status import Status

MOST_POINTS = 512


class BinnedSeries:
    """Follows one series of a history as means over bins, whose width doubles as it grows.

    It reads each value once, so a frame costs the same however long the run is.
    """

    def __init__(self, key: str) -> None:
        self._key = key
        self._restart(0)

    def _restart(self, branch: int) -> None:
        self._branch, self._width, self._read = branch, 1, 0
        self._sums = np.empty((2, 0))  # Of steps and of values, in each full bin.
        self._rest = np.zeros(2)

    def curve(self, history: History, status: Status) -> Curve:
        values = history.get(self._key, np.empty(0))
        if status.branch != self._branch or len(values) < self._read:
            self._restart(status.branch)
        if len(values) > self._read:
            self._add(np.stack([history.steps(self._key, self._read), values[self._read :]]))
        means = self._sums / self._width
        if left := self._read % self._width:
            means = np.column_stack([means, self._rest / left])
        steps, values = with_gaps(Curve(means[0], means[1]), history, self._key)
        return Curve(steps / status.steps_per_epoch, values)

    def _add(self, new: np.ndarray) -> None:
        total = self._read + new.shape[1]
        while total > MOST_POINTS * self._width:
            if self._sums.shape[1] % 2:
                self._rest, self._sums = self._rest + self._sums[:, -1], self._sums[:, :-1]
            self._sums, self._width = self._sums[:, ::2] + self._sums[:, 1::2], 2 * self._width
        bins = (self._read % self._width + np.arange(new.shape[1])) // self._width
        full = total // self._width - self._sums.shape[1]
        sums: np.ndarray = np.stack([np.bincount(bins, row, full + 1) for row in new])
        sums[:, 0] += self._rest
        self._sums, self._rest = np.hstack([self._sums, sums[:, :full]]), sums[:, full]
        self._read = total


def with_gaps(curve: Curve, history: History, key: str) -> Curve:
    """Return a key's curve over steps, broken where its scores begin to be of other samples."""
    if not key.startswith("validation/"):
        return curve
    places = np.unique(curve.epochs.searchsorted(coverage_changes(history)))
    places = places[(places > 0) & (places < len(curve.epochs))]
    steps = np.insert(curve.epochs, places, curve.epochs[places])
    return Curve(steps, np.insert(curve.values, places, np.nan))


def horizon(status: Status) -> float:
    """Return the last epoch on a time axis."""
    if status.end:
        return max(status.end, status.steps_done) / status.steps_per_epoch
    if status.steps_done and status.steps_done == status.goal:
        return status.epoch
    if status.steps_done:
        return round_up(status.epoch * (1.0 if status.target is None else 1.2), (1, 2, 5))
    return max(natural_length(optimizer.schedule) for optimizer in status.optimizers.values())


def natural_length(schedule: Schedule) -> float:
    """Return enough epochs to show a schedule's shape."""
    if hasattr(schedule, "then"):
        return getattr(schedule, "epochs", 0) + natural_length(schedule.then)
    marks = [point[0] for point in getattr(schedule, "points", ())]
    steps = getattr(schedule, "step_config", None) or ()
    marks += [3 * steps] if isinstance(steps, float) else list(steps)
    return getattr(schedule, "total_epochs", None) or 1.25 * max(marks, default=0) or 10.0


def edit_epochs(status: Status) -> tuple[float, ...]:
    return tuple(step / status.steps_per_epoch for step, _ in in_brief(status.edits))[-200:]
