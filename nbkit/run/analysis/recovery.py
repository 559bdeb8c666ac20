"""Where to go back to after a run has diverged."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbkit.run.state.history import History
from nbkit.run.status import Status

LOOK_BACK = 2000
MARGIN = 20
"""Steps before the loss began to climb."""


class Recovery(NamedTuple):
    step: int
    most: dict[str, float]
    """The highest rate for each group to go on with: a tenth of that under which it diverged."""


def plan_recovery(status: Status, history: History) -> Recovery:
    first = max(status.steps_done - LOOK_BACK, 0)
    losses = history["loss"][first:]
    (calm,) = np.nonzero(losses <= 10 * np.minimum.accumulate(abs(losses)))
    step = max(first + int(calm[-1]) - MARGIN, 0) if len(calm) else 0
    most = {
        group: history[f"learning_rate/{group}"][step:].max(initial=optimizer.rate(status.epoch))
        / 10
        for group, optimizer in status.optimizers.items()
    }
    return Recovery(step, most)
