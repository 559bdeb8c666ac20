"""How long a run goes on after its labels change, and at which learning rate."""

from __future__ import annotations

from nbkit.optim import Optimizer

STEPS_TO_LEARN = 1500
"""A run has caught up so many steps after its labels last changed."""
SHARE = 0.5
"""Of the optimizer's `learning_rate`, for a label that comes too late for the schedule."""


def rate_at(
    optimizer: Optimizer, step: float, steps_per_epoch: int, labelled_at: int | None
) -> float:
    """Return the schedule's rate, or more if that runs out before the latest label is learnt.

    The extra rate falls to zero as the run catches up. Labels from step 0 have the whole schedule.
    """
    rate, end = optimizer.rate(step / steps_per_epoch), (labelled_at or 0) + STEPS_TO_LEARN
    if not labelled_at or step >= end or optimizer.rate(end / steps_per_epoch):
        return rate
    first = SHARE * optimizer.learning_rate * optimizer.rate_scale
    return max(rate, first * (end - step) / STEPS_TO_LEARN)
