"""One run of a sweep, and how it is scored."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkit.run import Run

SMOOTHING = 20
"""A measure that has a value at every step is scored as the mean of its last few."""


@dataclass
class Measure:
    """What ranks the trials. The first run decides the key, if the user gave none."""

    key: str | None
    higher_is_better: bool

    def of(self, run: Run) -> float:
        history = run.history
        values = history.get(self.key or "", ())
        if len(values) == 0:
            return math.nan
        return float(values[-1] if self.key in history._steps else values[-SMOOTHING:].mean())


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

    @property
    def score(self) -> float:
        """Its latest value of the sweep's metric, or NaN."""
        return math.nan if self.run is None else self._measure.of(self.run)

    @property
    def _steps_done(self) -> int:
        return 0 if self.run is None else self.run.steps_done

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
