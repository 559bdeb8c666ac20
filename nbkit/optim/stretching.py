"""Finds where schedules end, and stretches them over a longer run.

Both go by a schedule's values, so they hold for a user's own classes too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nbkit.base.arguments import changed, declared_arguments
from nbkit.optim.optimizer import Optimizer
from nbkit.optim.schedules import PiecewiseSchedule, Schedule

NEGLIGIBLE = 1e-4
"""A schedule has ended once it stays under this share of its peak."""
POINTS = 33
"""Of the curve that stands in for a schedule whose arguments cannot be stretched."""
_EPOCHS = [0.0, *np.geomspace(1e-6, 1e6, 1000).tolist()]


def _curve(schedule: Schedule, base: float) -> Callable[[float], float]:
    """Return a schedule's values by epoch. A user's formula may not hold past its end."""

    def value(epoch: float) -> float:
        try:
            return max(0.0, float(schedule.get_learning_rate(base, epoch)))
        except Exception:
            return 0.0

    return value


def last_epoch(optimizer: Optimizer, fades_by: float = math.inf) -> float:
    """Return the epoch at which an optimizer's schedule ends, or infinity if it never does.

    A decay has no last epoch of its own. It ends where it is negligible, if that is by `fades_by`.
    """
    rate = _curve(optimizer.schedule, optimizer.learning_rate)
    if (final := rate(_EPOCHS[-1])) >= optimizer.learning_rate > 0:
        return math.inf
    rates = np.array(list(map(rate, _EPOCHS)))

    def falls_to(level: float) -> float:
        (above,) = np.nonzero(rates > level)
        if not len(above) or above[-1] > len(rates) - 20:  # It may be a cycle, and rise again.
            return math.inf
        low, high = _EPOCHS[above[-1]], _EPOCHS[above[-1] + 1]
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if rate(middle) > level else (low, middle)
        return high

    # A cosine is negligible a little before it is flat. A decay is flat only when it underflows.
    faded, flat = falls_to(NEGLIGIBLE * rates.max()), falls_to(final)
    if faded <= flat <= 2 * faded < math.inf:
        return flat
    return faded if faded <= fades_by else math.inf


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _scaled(schedule: Schedule, factor: float) -> Schedule:
    """Return a schedule with those arguments scaled that, in nbkit's own, are times."""

    def times(value: Any) -> Any:
        return list(map(times, value)) if isinstance(value, tuple) else _rounded(value * factor)

    scalings: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(["total_epochs", "epochs", "step_config"], times),
        "points": lambda points: [(times(epoch), value) for epoch, value in points],
        "decay": lambda decay: _rounded(decay / factor),
        "then": lambda then: _scaled(then, factor),
    }
    given = {name: getattr(schedule, name) for name in declared_arguments(schedule)}
    return changed(schedule, {n: scalings[n](v) for n, v in given.items() if v and n in scalings})


def _stretched(schedule: Schedule, base: float, factor: float, until: float) -> Schedule:
    """Return a schedule that takes `factor` times as long, or its curve up to the epoch `until`."""
    value, epochs = _curve(schedule, base), np.linspace(0, until, POINTS).tolist()
    with suppress(TypeError, ValueError):
        scaled = _scaled(schedule, factor)
        # Round numbers are avoided, as a schedule may jump there.
        probes = [epoch / 1.0123 for epoch in epochs]
        old, new = [value(e / factor) for e in probes], list(map(_curve(scaled, base), probes))
        if np.allclose(new, old, 1e-3, 1e-3 * max(old)):
            return scaled
    return PiecewiseSchedule(
        [(_rounded(epoch), _rounded(value(epoch / factor) / (base or 1))) for epoch in epochs]
    )


def fitted_schedules(
    optimizers: Mapping[str, Optimizer], planned: float, until: float
) -> dict[str, dict[str, Schedule]]:
    """Return, by group, the schedules for a run that ends at the epoch `until` and not `planned`.

    Only those that would end too soon are stretched, each with its momentum's. A group that was to
    finish before the others keeps its share of the run.
    """
    ends = {group: last_epoch(optimizer) for group, optimizer in optimizers.items()}
    length, fitted = min(planned, max(ends.values())), {}
    for group, optimizer in optimizers.items():
        if (factor := until / max(ends[group], length)) > 1 + 1e-6:
            bases = {"schedule": optimizer.learning_rate}
            if getattr(optimizer, "momentum_schedule", None) is not None:
                constant = changed(optimizer, {"momentum_schedule": None})
                bases["momentum_schedule"] = constant.settings_of_update(0, 1).momentum
            fitted[group] = {
                name: _stretched(getattr(optimizer, name), base, factor, until)
                for name, base in bases.items()
            }
    return fitted
