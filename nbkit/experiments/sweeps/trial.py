"""One run of a sweep, and how it is scored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nbkit.base import checks
from nbkit.experiments.sweeps.criterion import Criterion
from nbkit.run import Run
from nbkit.run.scores import Scores, caveats, coverage
from nbkit.run.state.history import History, latest, validation_at


class Trial:
    """One combination of a sweep's settings, and the run that tries it.

    Attributes:
        number: The trial's position in the grid.
        settings: The keyword arguments that `make_run` gets.
        state: "waiting", "running", "done", "stopped" (early), "diverged" or "failed".
        run: The trial's `Run`, or None until that has been made. It holds no device once its turn
            is over, and training it further changes no score.
        error: What made the trial fail, if it did.

    Example:
        >>> make = lambda rate: nk.Run(model, data, nk.Adam(rate))
        >>> nk.sweep(make, {"rate": [1e-5, 1e-2]}, steps=30).best
        <Trial 1 (rate=0.01): done>
    """

    def __init__(self, number: int, settings: dict[str, Any], criterion: Criterion) -> None:
        self.number = number
        self.settings = settings
        self.state = "waiting"
        self.run: Run | None = None
        self.error: BaseException | None = None
        self._criterion = criterion
        self._rung = 0
        """The step that the sweep has asked the run to reach."""
        self._ended: tuple[History, int] | None = None
        """The history and the steps when its turn ended, which further training does not change."""
        self._rescored = Scores()
        """Scores on the same windows as the other trials, if its own validation has others."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("state", "run", "error") and "_rescored" in vars(self):
            fix = "Steer its run with trial.run.set(...), or start another nk.sweep(...)."
            checks.no_assignment(self, name, fix)
        super().__setattr__(name, value)

    @property
    def score(self) -> float:
        """The sweep's metric, as far as the sweep has trained this trial, or NaN."""
        key, (history, _) = self._criterion.key or "", self._outcome()
        score = latest(history, key, self._rung)
        return score if math.isnan(score) else self._rescored.get(key.partition("/")[2], score)

    def _outcome(self) -> tuple[History, int]:
        ended, run = self._ended, self.run
        if ended is not None or run is None:
            return ended or (History({}, {}), 0)
        return run.history, min(run.steps_done, self._rung)

    def _rank(self) -> tuple[Any, ...]:
        """Return a sort key. Scores are compared only among trials with the same steps."""
        score = self.score
        if self.state in ("failed", "diverged") or math.isnan(score):
            return 2, self.state != "waiting", 0, self.number
        stopped = self.state == "stopped"
        worse = -score if self._criterion.higher_is_better else score
        return stopped, -self._outcome()[1] * stopped, worse, self.number

    def __repr__(self) -> str:
        return f"<Trial {self.number} ({label_of(self)}): {self.state}>"


def short_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return getattr(value, "__name__", None) or repr(value)


def label_of(trial: Trial) -> str:
    return ", ".join(f"{name}={short_value(value)}" for name, value in trial.settings.items())


def _validation(trial: Trial) -> Mapping[str, float]:
    """Return the validation that a trial's score is from, if it is from one."""
    key, (history, _) = trial._criterion.key or "", trial._outcome()
    if not key.startswith("validation/") or key not in history:
        return {}
    steps = history.steps(key)
    return validation_at(history, int(steps[: int(steps.searchsorted(trial._rung)) + 1][-1]))


def caveat_of(trial: Trial) -> str:
    """Return a few words on what a trial's score leaves out, if anything."""
    return ", ".join([*caveats(_validation(trial), brief=True), *trial._criterion.caveats])


def coverage_of(trial: Trial) -> object:
    """Return what tells which held-out samples a trial's score is from."""
    return coverage(_validation(trial))


def steps_trained(trial: Trial) -> int:
    """Return how many steps the sweep has trained a trial for."""
    return trial._outcome()[1]
