"""The thread that makes a sweep's runs, starts them where there is room, and stops the worst."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from nbkit.base import checks, threads
from nbkit.cluster.driver import RemoteDriver
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.control.placement import making_trial
from nbkit.sweeps.places import Place, Places
from nbkit.sweeps.trial import Measure, Trial

TICK = 0.02


def _was_ended(run: Run) -> bool:
    """By a callback."""
    status = view_of(run).status
    return any(edit.action == "stop" and edit.step == status.steps_done for edit in status.edits)


def _no_such_metric(key: str | None, known: Iterable[str]) -> KeyError:
    return KeyError(f"metric cannot be {key!r}. {checks.suggest(key, known)}")


class Conductor:
    """Every trial reaches a stage before any is judged there, so timing decides nothing."""

    def __init__(
        self,
        make_run: Callable[..., Run],
        trials: Sequence[Trial],
        stages: Sequence[int],
        measure: Measure,
        places: Places,
    ) -> None:
        self._make_run, self._trials, self._stages = make_run, trials, stages
        self._measure, self._places = measure, places
        self._active: dict[Place, Trial] = {}
        self.stopping = threading.Event()
        self.finished = threading.Event()
        self.error: BaseException | None = None
        self.notice = ""
        threads.start("sweep", self._work)

    def _work(self) -> None:
        try:
            for stage in self._stages:
                self._train_to(stage)
                if stage != self._stages[-1] and not self.stopping.is_set():
                    self._halve()
        except BaseException as error:
            self.error = error
        finally:
            for trial in self._trials:
                if trial.state in ("waiting", "running"):
                    trial.state = "stopped"
                    with suppress(Exception):
                        self._put_away(trial)
            with suppress(ConnectionError):
                self._places.close()
            self.notice = ""
            self.finished.set()

    def _halve(self) -> None:
        ranked = sorted((t for t in self._trials if t.state == "waiting"), key=Trial._rank)
        for trial in ranked[math.ceil(len(ranked) / 2) :]:
            trial.state = "stopped"

    def _train_to(self, stage: int) -> None:
        waiting = deque(trial for trial in self._trials if trial.state == "waiting")
        while (waiting or self._active) and not self.stopping.is_set():
            if not self._places.is_open or threads.exiting.is_set():
                return self.stopping.set()
            for place in self._places.free(self._active) if waiting else ():
                if waiting and not self._start(waiting[0], place, stage):
                    break
                if waiting:
                    waiting.popleft()
            self.notice = "No worker is answering. The sweep waits for one." * (not self._active)
            self.stopping.wait(TICK)
            for place, trial in list(self._active.items()):
                if self._has_halted(trial, stage):
                    del self._active[place]

    def _start(self, trial: Trial, place: Place, stage: int) -> bool:
        """Whether it has had its turn. It has not if there was no worker to take it."""
        trial.state, trial._stage, trial._result = "running", stage, None
        try:
            if trial.run is None:
                trial.run = self._made(trial, place)
            elif place is not None and isinstance(
                driver := view_of(trial.run).driver, RemoteDriver
            ):
                driver.move_to(place)
            # As `start`, but it neither lists the run nor adds to what an autosave has restored.
            if not _was_ended(trial.run):
                view_of(trial.run).call(commands.Start(until=stage))
            self._active[place] = trial
        except Exception as error:
            if isinstance(error, ConnectionError) and place is not None and not place._is_settled:
                trial.state = "waiting"
                return False
            trial.state, trial.error = "failed", error
        return True

    def _made(self, trial: Trial, place: Place) -> Run:
        with making_trial(place):
            run = self._make_run(**trial.settings)
        if not isinstance(run, Run):
            raise TypeError(f"make_run must return an nk.Run, but gave {run!r}.")
        if any(run is other.run for other in self._trials):
            raise ValueError("make_run must make a new nk.Run each time, but gave an earlier one.")
        view_of(run).label = f"trial {trial.number}"
        if self._measure.key is None:
            self._measure.key = (
                "loss" if view_of(run).recipe.validation is None else "validation/loss"
            )
        key, known = self._measure.key, [*run.history, *view_of(run).recipe.validation_keys()]
        if known[-1].startswith("validation/"):
            known.append("validation/baseline_psnr")
        if key not in known and not view_of(run).spec.callbacks:  # Those may log anything.
            run.close()
            raise _no_such_metric(key, known)
        return run

    def _has_halted(self, trial: Trial, stage: int) -> bool:
        run = trial.run
        assert run is not None
        status, driver = view_of(run).status, view_of(run).driver
        if status.state == "paused" and isinstance(driver, RemoteDriver) and not driver.is_lodged:
            if not driver.belongs:
                trial.state, trial._result = "stopped", trial._standing()
                return True
            with suppress(ConnectionError):  # Its lease ran out while this machine slept.
                driver.call(commands.Resume())
        if status.state in ("running", "paused"):
            return False
        self._put_away(trial)
        if status.state != "idle":
            trial.error, trial.state = status.error, status.state
        elif (key := self._measure.key) not in run.history:
            trial.error = _no_such_metric(key, run.history)
            trial.state = "failed"
        else:
            # One that its directory restored may be further on. It is judged like the others.
            reached = status.steps_done > stage or (
                status.steps_done == stage and not _was_ended(run)
            )
            trial.state = "waiting" if reached and stage < self._stages[-1] else "done"
        return True

    @staticmethod
    def _put_away(trial: Trial) -> None:
        if trial.run is not None and trial._result is None:
            view_of(trial.run).driver.suspend()
            trial._result = trial._standing()
