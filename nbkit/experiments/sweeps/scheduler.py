"""The thread that makes a sweep's runs, starts them where there is room, and stops the worst."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from nbkit.base import checks, threads
from nbkit.cluster.client.driver import RemoteDriver
from nbkit.cluster.client.placement import move
from nbkit.cluster.session import session_of
from nbkit.experiments.sweeps.criterion import Criterion
from nbkit.experiments.sweeps.slots import Slot, Slots
from nbkit.experiments.sweeps.trial import Trial
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.control.placement import DeviceKind, making_trial
from nbkit.run.reporting.recovery import explosion
from nbkit.run.scores import Scores
from nbkit.run.state.extension import stopped_at

TICK = 0.02


def _has_exploded(run: Run, steps: int) -> bool:
    has_phases = view_of(run).recipe.task.has_phases
    return not has_phases and explosion(run.history["loss"][:steps]) is not None


def _was_ended(run: Run) -> bool:
    """Return whether a callback has stopped the run at its present step."""
    status = view_of(run).status
    return stopped_at(status.edits, status.steps_done)


def _no_such_metric(key: str | None, known: Iterable[str]) -> KeyError:
    return KeyError(f"metric cannot be {key!r}. {checks.suggest(key, known)}")


class TrialScheduler:
    """Runs successive halving. All trials reach a rung before any is judged there."""

    def __init__(
        self,
        make_run: Callable[..., Run],
        trials: Sequence[Trial],
        rungs: Sequence[int],
        criterion: Criterion,
        slots: Slots,
    ) -> None:
        self._make_run, self._trials, self._rungs = make_run, trials, rungs
        self._criterion, self._slots = criterion, slots
        self._active: dict[Slot, Trial] = {}
        self._device_kinds: dict[str, DeviceKind] = {}
        self.stopping = threading.Event()
        self.finished = threading.Event()
        self.error: BaseException | None = None
        self.notice = ""
        threads.start("sweep", self._work)

    def _work(self) -> None:
        try:
            for rung in self._rungs:
                self._train_to(rung)
                self._rescore(rung)
                if rung != self._rungs[-1] and not self.stopping.is_set():
                    self._halve()
        except BaseException as error:
            self.error = error
        finally:
            for trial in self._trials:
                if trial.state in ("waiting", "running"):
                    trial.state = "stopped"
                    with suppress(Exception):
                        self._suspend(trial)
            with suppress(ConnectionError):
                self._slots.close()
            self.notice = ""
            self.finished.set()

    def _rescore(self, rung: int) -> None:
        """Have the trials that reached a rung scored on the same windows of held-out images."""
        for trial in self._trials:
            has_scores = trial._rung == rung and trial.state in ("waiting", "done")
            if trial.run is not None and has_scores and not self.stopping.is_set():
                trial._rescored = self._criterion.on_common_windows(trial.run)

    def _halve(self) -> None:
        ranked = sorted((t for t in self._trials if t.state == "waiting"), key=Trial._rank)
        for trial in ranked[math.ceil(len(ranked) / 2) :]:
            trial.state = "stopped"

    def _train_to(self, rung: int) -> None:
        waiting = deque(trial for trial in self._trials if trial.state == "waiting")
        while (waiting or self._active) and not self.stopping.is_set():
            if not self._slots.is_open or threads.exiting.is_set():
                return self.stopping.set()
            for slot in self._slots.free(self._active) if waiting else ():
                if waiting and not self._start(waiting[0], slot, rung):
                    break
                if waiting:
                    waiting.popleft()
            self.notice = "No worker is answering. The sweep waits for one." * (not self._active)
            self.stopping.wait(TICK)
            for slot, trial in list(self._active.items()):
                if self._has_halted(trial, rung):
                    del self._active[slot]

    def _start(self, trial: Trial, slot: Slot, rung: int) -> bool:
        """Start a trial. Return False if no worker could take it, so that it must wait."""
        trial.state, trial._rung, trial._ended, trial._rescored = "running", rung, None, Scores()
        try:
            if trial.run is None:
                trial.run = self._made(trial, slot)
            elif slot is not None:
                move(view_of(trial.run), session_of(slot))
            # As `start`, but it neither lists the run nor adds to what an autosave has restored.
            if not _was_ended(trial.run):
                view_of(trial.run).call(commands.Start(until=rung))
            self._active[slot] = trial
        except Exception as error:
            if (
                isinstance(error, ConnectionError)
                and slot is not None
                and not session_of(slot).is_reachable
            ):
                trial.state = "waiting"
                return False
            trial.state, trial.error = "failed", error
        return True

    def _made(self, trial: Trial, slot: Slot) -> Run:
        with making_trial(slot, self._device_kinds):
            run = self._make_run(**trial.settings)
        if not isinstance(run, Run):
            raise TypeError(f"make_run must return an nk.Run, but gave {run!r}.")
        if any(run is other.run for other in self._trials):
            raise ValueError("make_run must make a new nk.Run each time, but gave an earlier one.")
        view_of(run).label = f"trial {trial.number}"
        self._criterion.add(view_of(run).recipe)
        key, known = self._criterion.key, [*run.history, *view_of(run).recipe.validation_keys()]
        if known[-1].startswith("validation/"):
            known.append("validation/baseline_psnr")
        if key not in known and not view_of(run).spec.callbacks:  # Those may log anything.
            run.close()
            raise _no_such_metric(key, known)
        return run

    def _has_halted(self, trial: Trial, rung: int) -> bool:
        run = trial.run
        assert run is not None
        status, driver = view_of(run).status, view_of(run).driver
        if status.state == "paused" and isinstance(driver, RemoteDriver) and not driver.is_deployed:
            if not driver.is_in_session:
                trial.state, trial._ended = "stopped", trial._outcome()
                return True
            with suppress(ConnectionError):  # Its lease ran out while this machine slept.
                driver.call(commands.Resume())
        if status.state in ("running", "paused"):
            return False
        self._suspend(trial)
        if status.state != "idle":
            trial.error, trial.state = status.error, status.state
        elif _has_exploded(run, rung):
            trial.state = "diverged"
        elif (key := self._criterion.key) not in run.history:
            trial.error = _no_such_metric(key, run.history)
            trial.state = "failed"
        else:
            # One that its directory restored may be further on. It is judged like the others.
            reached = status.steps_done > rung or (
                status.steps_done == rung and not _was_ended(run)
            )
            trial.state = "waiting" if reached and rung < self._rungs[-1] else "done"
        return True

    @staticmethod
    def _suspend(trial: Trial) -> None:
        if trial.run is not None and trial._ended is None:
            view_of(trial.run).driver.suspend()
            trial._ended = trial._outcome()
