"""Notices a loss that has exploded, and finds where to go back to and with which rates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbkit.optim import Optimizer
from nbkit.run.reporting.series import horizon, natural_length
from nbkit.run.state.history import History
from nbkit.run.state.status import Status
from nbkit.run.task import Task

MARGIN = 20
"""Steps before the loss began to climb."""
WINDOW = 10
"""The fewest steps over which the loss is averaged, so that a hard batch is no explosion."""


def explosion(losses: np.ndarray) -> int | None:
    """Return the last calm step before an explosion that the loss has not recovered from.

    That is a peak above the starting loss and ten times the lowest, and a loss that is still three
    times the lowest. Steps with a loss of zero, in which no pixel counted, are passed over.
    """
    (steps,) = np.nonzero(losses)
    losses = losses[steps]
    size = max(len(losses) // 500, WINDOW)
    if len(losses) < 2 * size:
        return None
    skipped = len(losses) % size
    means = np.append(losses[0], losses[skipped:].reshape(-1, size).mean(axis=1))
    lowest = np.minimum.accumulate(means)
    rise = (means - lowest) / np.maximum(abs(lowest), 1e-3 * abs(losses[0]) + 1e-30)
    calm = int(np.nonzero(rise <= 2)[0][-1])
    after = slice(calm + 1, None)
    if not ((rise[after] > 9) & (means[after] > losses[0])).any():
        return None
    first = max(skipped + (calm - 1) * size, 0)
    high = losses[first:] > lowest[calm] + 2 * abs(lowest[calm])
    return int(steps[first + high.argmax()])


class Recovery(NamedTuple):
    step: int
    most: dict[str, float]
    """For each group to blame, the highest rate to go on with: a tenth of the one that failed."""


def plan_recovery(task: Task, status: Status, history: History) -> Recovery | None:
    """Return how to save a run that has diverged or exploded, or None if it has done neither.

    The groups to blame are those whose rates rose the most just before, or else all that train.
    """
    losses = history["loss"]
    first = status.labelled_at or 0  # A new label may well raise the loss.
    climb = None if task.has_phases else explosion(losses[first:])
    climb = None if climb is None else first + climb
    if climb is None and status.state == "diverged":
        if task.has_phases:  # Their sum may cross zero, and has no lowest value to go by.
            (calm,) = np.nonzero(abs(losses) <= 10 * np.median(abs(losses) if len(losses) else 0))
        else:
            lowest = np.minimum.accumulate(np.where(losses, abs(losses), np.inf))
            (calm,) = np.nonzero(losses <= 10 * lowest)
        climb = int(calm[-1]) if len(calm) else 0
    if climb is None:
        return None
    step, peaks, rises = max(climb - MARGIN, 0), {}, {}
    for group, optimizer in status.optimizers.items():
        rates = history[f"learning_rate/{group}"][step : climb + MARGIN]
        if len(losses) < climb + MARGIN and group not in status.frozen:  # The failed step's own.
            rates = np.append(rates, optimizer.rate(status.epoch))
        if peak := float(rates.max(initial=0)):
            peaks[group], rises[group] = peak, math.log(peak / max(rates[0], 1e-3 * peak))
    steepest = max(rises.values(), default=0)
    return Recovery(step, {g: peak / 10 for g, peak in peaks.items() if rises[g] >= steepest / 2})


def planned_peak(optimizer: Optimizer, status: Status) -> float:
    """Return the highest rate that an optimizer has at any step from the present one on."""
    end = (
        horizon(status) if status.end else max(horizon(status), natural_length(optimizer.schedule))
    )
    first, last = status.steps_done, max(round(end * status.steps_per_epoch), status.steps_done)
    while True:  # Each round looks closer at the neighbourhood of the highest.
        steps = np.unique(np.linspace(first, last, 2000).round())
        rates = [optimizer.rate(step / status.steps_per_epoch) for step in steps.tolist()]
        if len(steps) > last - first:
            return max(rates)
        at = int(np.argmax(rates))
        first, last = int(steps[max(at - 1, 0)]), int(steps[min(at + 1, len(steps) - 1)])


def peaking_at(optimizer: Optimizer, status: Status, rate: float) -> Mapping[str, float | None]:
    """Return the arguments with which the planned rate reaches `rate`, and never passes it."""
    if not (peak := planned_peak(optimizer, status)):
        return {"learning_rate": rate, "rate_scale": 1, "schedule": None}
    scale = optimizer.rate_scale * rate / peak
    unit = 10.0 ** (math.floor(math.log10(scale)) - 2)
    return {"rate_scale": float(f"{math.floor(scale / unit + 1e-9) * unit:.3g}")}
