"""One run of a sweep, and how it is scored."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from nbkit.run import Run
from nbkit.run.state.history import latest


@dataclass
class Objective:
    """What ranks the trials. The first run decides the key, if the user gave none."""

    key: str | None
    higher_is_better: bool

    def of(self, run: Run, step: int) -> float:
        """Return a run's score at `step`, or the next one if it was restored beyond that step."""
        return latest(run.history, self.key or "", step)


class Trial:
    """One combination of a sweep's settings, and the run that tries it.

    Attributes:
        number: The trial's position in the grid.
        settings: The keyword arguments that `make_run` gets.
        state: "waiting", "running", "done", "stopped" (early), "diverged" or "failed".
        run: The trial's `Run`, or None until that has been made.
        error: What made the trial fail, if it did.

    Example:
        >>> make = lambda rate: nk.Run(model, data, nk.Adam(rate))
        >>> nk.sweep(make, {"rate": [1e-5, 1e-2]}, steps=30).best
        <Trial 1 (rate=0.01): done>
    """

    def __init__(self, number: int, settings: dict[str, Any], objective: Objective) -> None:
        self.number = number
        self.settings = settings
        self.state = "waiting"
        self.run: Run | None = None
        self.error: BaseException | None = None
        self._objective = objective
        self._rung = 0
        """The step that the sweep has asked the run to reach."""
        self._result: tuple[float, int] | None = None
        """The score and the steps when its turn ended. Training it further does not change them."""

    @property
    def score(self) -> float:
        """The sweep's metric, as far as the sweep has trained this trial, or NaN."""
        return self._outcome()[0]

    def _outcome(self) -> tuple[float, int]:
        result, run = self._result, self.run
        if result is not None or run is None:
            return result or (math.nan, 0)
        return self._objective.of(run, self._rung), min(run.steps_done, self._rung)

    def _rank(self) -> tuple[Any, ...]:
        """Return a sort key. Scores are compared only among trials with the same steps."""
        score = self.score
        if self.state in ("failed", "diverged") or math.isnan(score):
            return 2, self.state != "waiting", 0, self.number
        stopped = self.state == "stopped"
        worse = -score if self._objective.higher_is_better else score
        return stopped, -self._outcome()[1] * stopped, worse, self.number

    def __repr__(self) -> str:
        return f"<Trial {self.number} ({describe(self)}): {self.state}>"


def written(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return getattr(value, "__name__", None) or repr(value)


def describe(trial: Trial) -> str:
    return ", ".join(f"{name}={written(value)}" for name, value in trial.settings.items())


def steps_trained(trial: Trial) -> int:
    """Return how many steps the sweep has trained a trial for."""
    return trial._outcome()[1]
