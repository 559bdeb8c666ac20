"""`sweep`, and the handle that it gives."""

from __future__ import annotations

import inspect
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from nbkit.base import checks
from nbkit.base.cells import Execution, cells
from nbkit.base.interrupts import TICK
from nbkit.run import Run
from nbkit.run.callbacks import higher_is_better
from nbkit.run.control import waiting
from nbkit.sweeps.conductor import Conductor
from nbkit.sweeps.places import places_for
from nbkit.sweeps.space import Settings, settings_of
from nbkit.sweeps.trial import Measure, Trial

_going: dict[Sweep, Execution] = {}


class Sweep:
    """Made by `sweep`. In a notebook it shows as a live panel. `trials` is in the grid's order."""

    def __init__(
        self, trials: Sequence[Trial], steps: int, measure: Measure, conductor: Conductor
    ) -> None:
        self.trials = list(trials)
        self._steps, self._measure, self._conductor = steps, measure, conductor
        self._told = False

    @property
    def done(self) -> bool:
        return self._conductor.finished.is_set()

    @property
    def ranking(self) -> list[Trial]:
        """As they stand now, best first. Those that were stopped early or failed come last."""
        return sorted(self.trials, key=Trial._rank)

    @property
    def best(self) -> Trial:
        """Waits until the sweep is done."""
        self.wait()
        best = self.ranking[0]
        if best.state in ("failed", "diverged") or math.isnan(best.score):
            raise ValueError("No trial has a score: each diverged, failed or never began.")
        return best

    def wait(self, timeout: float | None = None) -> None:
        """Returns when it is done. It warns of trials that failed, and raises if all did.

        After `timeout` seconds it raises TimeoutError, and the sweep goes on.
        """
        limit = math.inf if timeout is None else checks.number("timeout", timeout, at_least=0)
        deadline = time.monotonic() + limit
        while not self._conductor.finished.wait(min(TICK, limit)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The sweep is still training after {limit:g} s. It goes on.")
            waiting.tick()
        if self._conductor.error is not None:
            raise self._conductor.error
        failed = [(trial, trial.error) for trial in self.trials if trial.error is not None]
        if len(failed) == len(self.trials):
            raise failed[0][1]
        if failed and not self._told:
            self._told, (first, error) = True, failed[0]
            checks.warn(
                f"{len(failed)} of {len(self.trials)} trials failed. The first, trials"
                f"[{first.number}], has the error {type(error).__name__}: {error}"
            )

    def stop(self) -> None:
        """Pauses the trials that are training, and starts no more."""
        self._conductor.stopping.set()
        self._conductor.finished.wait()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        # By its public name, as the panels come later in the order of imports.
        return sys.modules["nbkit"].SweepPanel(self)._repr_mimebundle_(**options)

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.trials)} trials: {'done' if self.done else 'running'}>"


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
    """Trains `make_run(**settings)` for `steps`, for each combination in `grid`, in the background.

    `grid` maps names to lists. With `samples` it draws that many combinations at random, and a
    list may also be a function of a NumPy generator. `on` is a cluster or some sessions; without
    it the trials take turns on this machine. They are ranked by `metric`, by default the
    validation loss if there is one; `mode` is "min" or "max". With `halving=2` the worse half is
    stopped after a quarter of the steps, and again after half.
    """
    if not callable(make_run):
        raise TypeError(f"make_run must be a function that returns an nk.Run, not {make_run!r}.")
    steps = checks.integer("steps", steps, at_least=1, below=2**53)
    halving = checks.integer("halving", halving, at_least=0, at_most=steps.bit_length() - 1)
    measure = Measure(metric, higher_is_better("loss" if metric is None else metric, mode))
    all_settings = settings_of(grid, samples, seed)
    _check_fit(make_run, all_settings)
    places = places_for(on)
    _make_way()
    trials = [Trial(number, settings, measure) for number, settings in enumerate(all_settings)]
    stages = [steps >> times for times in range(halving, -1, -1)]
    made = Sweep(trials, steps, measure, Conductor(make_run, trials, stages, measure, places))
    if (execution := cells().execution()) is not None:
        _going[made] = execution
    return made


def _check_fit(make_run: Callable[..., Run], all_settings: list[Settings]) -> None:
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


def _make_way() -> None:
    """Stops the sweeps from this cell's earlier executions."""
    now = cells().execution()
    for earlier, made in list(_going.items()):
        if now is not None and now.repeats(made) and not earlier.done:
            earlier.stop()
            print("nbkit: stopped the sweep that this cell made before.")
        if earlier.done:
            del _going[earlier]
