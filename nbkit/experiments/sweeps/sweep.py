"""`sweep`, and the handle that it gives."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbkit.base import checks
from nbkit.base.cells import Execution, cells
from nbkit.base.interrupts import TICK, uninterrupted
from nbkit.experiments.sweeps.criterion import Criterion
from nbkit.experiments.sweeps.scheduler import TrialScheduler
from nbkit.experiments.sweeps.slots import slots_for
from nbkit.experiments.sweeps.space import Combination, combinations
from nbkit.experiments.sweeps.trial import Trial, caveat_of, coverage_of, steps_trained
from nbkit.run import Run, view_of
from nbkit.run.control import waiting
from nbkit.run.control.driver import check_all_saved

_active: dict[Sweep, Execution] = {}


class Sweep:
    """The trials that `sweep` has started, in the grid's order. In a notebook it shows as a panel.

    Example:
        >>> make = lambda rate: nk.Run(model, data, nk.Adam(rate))
        >>> search = nk.sweep(make, {"rate": [1e-5, 1e-2]}, steps=30)
        >>> search.best.settings
        {'rate': 0.01}
    """

    def __init__(
        self, trials: Sequence[Trial], steps: int, criterion: Criterion, scheduler: TrialScheduler
    ) -> None:
        self.trials = list(trials)
        self._steps, self._criterion, self._scheduler = steps, criterion, scheduler
        self._told = False

    def __setattr__(self, name: str, value: Any) -> None:
        if "_told" in vars(self):
            checks.no_assignment(self, name, "Start another nk.sweep(...).")
        super().__setattr__(name, value)

    @property
    def done(self) -> bool:
        """Whether every trial has ended."""
        return self._scheduler.finished.is_set()

    @property
    def ranking(self) -> list[Trial]:
        """The trials as they stand now, best first. Stopped and failed trials come last."""
        return sorted(self.trials, key=Trial._rank)

    @property
    def best(self) -> Trial:
        """The trial with the best score. Reading this waits until the sweep is done."""
        self.wait()
        self._criterion.check_comparable()
        best = self.ranking[0]
        if len({coverage_of(t) for t in self.trials if not math.isnan(t.score)}) > 1:
            raise ValueError(
                "The trials were scored on different held-out samples, so none can be called best. "
                "Give all the same validation_samples and exclusions, and train any that an "
                'earlier release of nbkit saved for some more steps. to_dict()["covers"] tells '
                "them apart."
            )
        if best.state in ("failed", "diverged") or math.isnan(best.score):
            raise ValueError(
                f"No trial has a score: each diverged, failed or never began, or its "
                f"{self._criterion.key} cannot be given."
            )
        return best

    def to_dict(self) -> dict[str, list[Any]]:
        """Return columns for `pandas.DataFrame`, with a row for each trial as it stands now.

        They are "trial", each of the grid's names, "score", "steps", "state" and "error". A name
        in the grid that is one of those gets the prefix "settings.". If some score leaves anything
        out, such as unlabelled pixels, a column "covers" says so.

        Example:
            >>> make = lambda rate: nk.Run(model, data, nk.Adam(rate))
            >>> search = nk.sweep(make, {"rate": [1e-5, 1e-2]}, steps=5)
            >>> search.wait()
            >>> search.to_dict()["rate"], search.to_dict()["state"]
            ([1e-05, 0.01], ['done', 'done'])
        """
        trials = self.trials
        results: dict[str, list[Any]] = {
            "score": [trial.score for trial in trials],
            "steps": [steps_trained(trial) for trial in trials],
            "state": [trial.state for trial in trials],
            "error": [t.error and f"{type(t.error).__name__}: {t.error}" for t in trials],
        }
        if any(notes := [caveat_of(trial) for trial in trials]):
            results["covers"] = notes
        columns: dict[str, list[Any]] = {"trial": [trial.number for trial in trials]}
        for name in dict.fromkeys(name for trial in trials for name in trial.settings):
            column = f"settings.{name}" if name in ("trial", *results) else name
            columns[column] = [trial.settings.get(name) for trial in trials]
        return columns | results

    @uninterrupted
    def wait(self, timeout: float | None = None) -> None:
        """Wait until the sweep is done. Warn of trials that failed, and raise if all did.

        Args:
            timeout: Seconds after which to raise TimeoutError. The sweep goes on.

        Example:
            >>> make = lambda rate: nk.Run(model, data, nk.SGD(rate))
            >>> search = nk.sweep(make, {"rate": [0.1]}, steps=5)
            >>> search.wait()
            >>> search.done
            True
        """
        limit = math.inf if timeout is None else checks.number("timeout", timeout, at_least=0)
        deadline = time.monotonic() + limit
        while not self._scheduler.finished.wait(min(TICK, limit)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The sweep is still training after {limit:g} s. It goes on.")
            waiting.tick()
        if self._scheduler.error is not None:
            raise self._scheduler.error
        self._check_saved()
        failed = [(trial, trial.error) for trial in self.trials if trial.error is not None]
        if len(failed) == len(self.trials):
            raise failed[0][1]
        if failed and not self._told:
            self._told, (first, error) = True, failed[0]
            checks.warn(
                f"{len(failed)} of {len(self.trials)} trials failed. The first, trials"
                f"[{first.number}], has the error {type(error).__name__}: {error}"
            )

    @uninterrupted
    def stop(self) -> None:
        """Pause the trials that are training, and start no more.

        Example:
            >>> make = lambda rate: nk.Run(model, data, nk.SGD(rate))
            >>> search = nk.sweep(make, {"rate": [0.1]}, steps=10**9)
            >>> search.stop()
            >>> search.trials[0].state
            'stopped'
        """
        self._scheduler.stopping.set()
        self._scheduler.finished.wait()
        self._check_saved()

    def _check_saved(self) -> None:
        check_all_saved(view_of(trial.run).driver for trial in self.trials if trial.run)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from nbkit.panels.sweep import SweepPanel

        return SweepPanel(self)._repr_mimebundle_(**options)

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.trials)} trials: {'done' if self.done else 'running'}>"


class SweepStatus(NamedTuple):
    """What a panel shows of a sweep besides its trials."""

    steps: int
    metric: str | None
    notice: str


def status_of(sweep: Sweep) -> SweepStatus:
    return SweepStatus(sweep._steps, sweep._criterion.key, sweep._scheduler.notice)


@uninterrupted
def sweep(
    make_run: Callable[..., Run],
    grid: Any,
    *,
    steps: int,
    on: Any = None,
    samples: int | None = None,
    seed: int = 0,
    metric: str | None = None,
    mode: str | None = None,
    halving: int = 0,
) -> Sweep:
    """Train a run for each combination of settings, in the background, and rank the runs.

    Args:
        make_run: A function that takes the grid's names as keywords, and returns a new `Run`. It
            is called in this process, in the background.
        grid: A list of values for each name, or a list of dicts. With `samples`, a name may also
            have a function of a NumPy generator.
        steps: The number of steps to train each run for.
        on: A cluster or some sessions. Without it, the trials take turns on this machine.
        samples: Draw this many combinations at random.
        seed: Decides which combinations are drawn.
        metric: The history's key to rank by. By default the runs' `monitor`, or else the
            validation loss, or else the loss. In place of losses that differ, it is the held-out
            PSNR, IoU or accuracy. The score is the key's last value, or for "loss" the mean of the
            last 20.
        mode: "min" or "max", if the metric's name does not say which is better.
        halving: How often to stop the worse half. With 2, after a quarter of the steps and again
            after half. All trials reach that step before any is judged, so timing decides nothing.

    Example:
        >>> def make_run(rate):
        ...     return nk.Run(model, data, nk.Adam(rate))
        >>> nk.sweep(make_run, {"rate": [1e-5, 1e-2]}, steps=30).best.settings
        {'rate': 0.01}
    """
    checks.no_autocast()
    if not callable(make_run):
        raise TypeError(f"make_run must be a function that returns an nk.Run, not {make_run!r}.")
    steps = checks.integer("steps", steps, at_least=1, below=2**53)
    halving = checks.integer("halving", halving, at_least=0, at_most=steps.bit_length() - 1)
    criterion = Criterion(metric, mode)
    all_settings = combinations(grid, samples, seed)
    _check_fit(make_run, all_settings)
    slots = slots_for(on)
    _stop_earlier()
    trials = [Trial(number, settings, criterion) for number, settings in enumerate(all_settings)]
    rungs = [steps >> times for times in range(halving, -1, -1)]
    made = Sweep(
        trials, steps, criterion, TrialScheduler(make_run, trials, rungs, criterion, slots)
    )
    if (execution := cells().execution()) is not None:
        _active[made] = execution
    return made


def _check_fit(make_run: Callable[..., Run], all_settings: list[Combination]) -> None:
    signature = inspect.signature(make_run)
    for settings in all_settings:
        try:
            signature.bind(**settings)
        except TypeError as error:
            names = ", ".join(map(str, settings))
            raise TypeError(
                f"make_run gets the grid's names as keywords, so it must take ({names}), but it "
                f"takes {signature}: {error}."
            ) from None


def _stop_earlier() -> None:
    """Stop the sweeps from this cell's earlier executions."""
    now = cells().execution()
    for earlier, made in list(_active.items()):
        if now is not None and now.repeats(made) and not earlier.done:
            earlier.stop()
            print("nbkit: stopped the sweep that this cell made before.")
        if earlier.done:
            del _active[earlier]
