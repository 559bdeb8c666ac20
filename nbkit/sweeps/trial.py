"""One run of a sweep, and how it is scored."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbkit.run import Run

SMOOTHING = 20
"""A measure that has a value at every step is scored as the mean of its last few."""


@dataclass
class Measure:
    """What ranks the trials. The first run decides the key, if the user gave none."""

    key: str | None
    higher_is_better: bool

    def of(self, run: Run, step: int) -> float:
        """As it stood at `step`. A run that was restored beyond that has the next value, if any."""
        history, key = run.history, self.key or ""
        values = history.get(key, np.empty(0))
        if key in history._steps:
            values = values[: np.searchsorted(history.steps(key), step) + 1][-1:]
        else:
            values = values[:step][-SMOOTHING:]
        return float(values.mean()) if len(values) else math.nan


class Trial:
    """`run` is None until it has been made, and `error` is what made it fail.

    `state` is "waiting", "running", "done", "stopped" (early), "diverged" or "failed".
    """

    def __init__(self, number: int, settings: dict[str, Any], measure: Measure) -> None:
        self.number = number
        self.settings = settings
        self.state = "waiting"
        self.run: Run | None = None
        self.error: BaseException | None = None
        self._measure = measure
        self._stage = 0
        """The step that the sweep has asked it to reach."""
        self._result: tuple[float, int] | None = None
        """The score and the steps when its turn ended. Training it further does not change them."""

    @property
    def score(self) -> float:
        """Its value of the sweep's metric as far as the sweep has trained it, or NaN."""
        return self._standing()[0]

    @property
    def _steps_done(self) -> int:
        return self._standing()[1]

    def _standing(self) -> tuple[float, int]:
        result, run = self._result, self.run
        if result is not None or run is None:
            return result or (math.nan, 0)
        return self._measure.of(run, self._stage), min(run.steps_done, self._stage)

    def _rank(self) -> tuple[Any, ...]:
        """Scores are compared only among trials that have had the same chance."""
        score = self.score
        if self.state in ("failed", "diverged") or math.isnan(score):
            return 2, self.state != "waiting", 0, self.number
        stopped = self.state == "stopped"
        worse = -score if self._measure.higher_is_better else score
        return stopped, -self._steps_done * stopped, worse, self.number

    def _describe(self) -> str:
        return ", ".join(f"{name}={written(value)}" for name, value in self.settings.items())

    def __repr__(self) -> str:
        return f"<Trial {self.number} ({self._describe()}): {self.state}>"


def written(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return getattr(value, "__name__", None) or repr(value)
