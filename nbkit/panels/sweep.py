"""The sweep panel."""

from __future__ import annotations

import html
import math
from collections import Counter
from collections.abc import Hashable

import ipywidgets as widgets

from nbkit.base.tables import html_table
from nbkit.experiments.sweeps import Sweep, Trial
from nbkit.experiments.sweeps.sweep import status_of
from nbkit.experiments.sweeps.trial import caveat_of, label_of, short_value, steps_trained
from nbkit.panels.dashboard import Dashboard
from nbkit.panels.view import Panel, button
from nbkit.panels.widgets.message import Message
from nbkit.panels.widgets.table import Table
from nbkit.plots.rendering.curves import NOTHING, Curve
from nbkit.plots.rendering.sheet import number, shorten
from nbkit.plots.sweep import SweepData, SweepDrawing, TrialCurve
from nbkit.run import view_of
from nbkit.run.reporting.series import BinnedSeries

MOST_ROWS = 200


class SweepPanel(Panel):
    """Shows every trial's curve, and the ranking. A sweep that ends a cell shows as this panel.

    A click on a row opens that trial's dashboard under the table. It is the attribute `dashboard`.

    Args:
        sweep: A result of `nk.sweep`.
        height: The drawing's height in pixels.

    Example:
        >>> make = lambda rate: nk.Run(model, data, nk.Adam(rate))
        >>> nk.SweepPanel(nk.sweep(make, {"rate": [1e-3, 1e-2]}, steps=5))
        <SweepPanel>
    """

    _drawing = SweepDrawing
    _alt_text = "The curve of each trial of a sweep, with the best in colour"

    def __init__(self, sweep: Sweep, *, height: int = 240) -> None:
        if not isinstance(sweep, Sweep):
            raise TypeError(f"SweepPanel takes the result of nk.sweep, but got {sweep!r}.")
        super().__init__(None, height)
        self._sweep = sweep
        self._series: dict[int, BinnedSeries] = {}
        self.stop = button("Stop", "stop", lambda: self._in_background(sweep.stop))
        self.status = widgets.HTML().add_class("nbkit-status")
        self.notice = Message("notice")
        self.ranking = Table(lambda key: self._problem.attempt(lambda: self._clicked(int(key))))
        self.dashboard: Dashboard | None = None
        self._opened: Trial | None = None
        self._followed: Hashable = None
        """The opened trial's state, as its heading and its dashboard show it."""
        self._heading, self._holder = widgets.HTML(layout={"flex": "1 1 0"}), widgets.VBox()
        self.back = button("Close", "times", lambda: self._problem.attempt(self._close_trial))
        self._title = widgets.HBox([self._heading, self.back], layout={"display": "none"})
        top = widgets.HBox([self.stop, self.status])
        self._open(top, self.notice, self.surface, self.ranking, self._title, self._holder)

    def _clicked(self, number: int) -> None:
        """Open a trial, or close it if it is open."""
        with self._lock:
            trial, earlier = self._sweep.trials[number], self._opened
            self._close_trial()
            if trial is not earlier:
                self._opened, self.ranking.chosen = trial, str(number)
                self._title.layout.display = None
                self._follow_trial()

    def _opened_state(self) -> Hashable:
        trial = self._opened
        return trial and (_state(trial), trial.run is None)

    def _follow_trial(self) -> None:
        """Say how the opened trial stands, and give it a dashboard once it has a run."""
        trial, self._followed = self._opened, self._opened_state()
        if trial is None:
            return
        state = _state(trial) if trial.error is None else _failure(trial.error)
        words = html.escape(f"{label_of(trial)} · {state}")
        self._heading.value = f"<b>Trial {trial.number}</b> · {words}"
        if trial.run is not None and self.dashboard is None:
            self.dashboard = Dashboard(trial.run)
            self.dashboard._owned = True
            self._holder.children = (self.dashboard,)

    def _is_due(self) -> bool:
        """The opened trial is followed also while the curves are scrolled out of sight."""
        return self._opened_state() != self._followed or super()._is_due()

    def _update(self) -> None:
        self._follow_trial()
        super()._update()

    def _close_trial(self) -> None:
        with self._lock:
            trial, dashboard = self._opened, self.dashboard
            self._opened = self._followed = self.dashboard = self.ranking.chosen = None
        self._holder.children, self._title.layout.display = (), "none"
        if dashboard is not None:
            dashboard.close()
        # Looking at a trial whose turn is over gave it a device again.
        is_over = trial is not None and trial.state not in ("waiting", "running")
        if trial and trial.run and is_over and trial.run.state != "running":
            view_of(trial.run).driver.suspend()

    def _release(self) -> None:
        super()._release()
        self._problem.attempt(self._close_trial)

    def _is_training(self) -> bool:
        return not self._sweep.done

    def _version(self) -> Hashable:
        sweep = self._sweep
        trials = tuple((_state(trial), steps_trained(trial)) for trial in sweep.trials)
        return super()._version(), trials, sweep.done, status_of(sweep).notice

    def _curve(self, trial: Trial, key: str) -> Curve:
        if trial.run is None:
            return NOTHING
        status, history = view_of(trial.run).snapshot()
        curve = self._series.setdefault(trial.number, BinnedSeries(key)).curve(history, status)
        return Curve(curve.epochs * status.steps_per_epoch, curve.values)

    def _data(self) -> SweepData:
        sweep = self._sweep
        ranking, key = sweep.ranking, status_of(sweep).metric
        self._describe(ranking, key or "score")
        trials = tuple(
            TrialCurve(t.number, label_of(t), _standing(t), self._curve(t, key) if key else NOTHING)
            for t in ranking
        )
        return SweepData(trials, key or "loss", status_of(sweep).steps)

    def _describe(self, ranking: list[Trial], metric: str) -> None:
        sweep = self._sweep
        counts = (f"{n} {state}" for state, n in sorted(Counter(t.state for t in ranking).items()))
        notes = filter(None, dict.fromkeys(map(caveat_of, ranking[:MOST_ROWS])))
        summary = html.escape(" · ".join([*counts, *notes, "click a row to open it"]))
        self.status.value = f"<b>{len(ranking)} trials</b> · {summary}"
        self.stop.disabled = sweep.done
        self.notice.say(status_of(sweep).notice)
        names = list(dict.fromkeys(name for trial in sweep.trials for name in trial.settings))
        rows = (
            (
                trial.number,
                "" if math.isnan(score := _standing(trial)) else number(score, 4),
                *(
                    shorten(short_value(trial.settings[n]), 40) if n in trial.settings else ""
                    for n in names
                ),
                f"{steps_trained(trial):,}",
                _state(trial),
            )
            for trial in ranking[:MOST_ROWS]
        )
        self.ranking.value = html_table(["trial", metric, *names, "steps", "state"], rows)


def _standing(trial: Trial) -> float:
    """Return the score with which a trial competes. One that has broken down is out."""
    return math.nan if trial.state in ("diverged", "failed") else trial.score


def _failure(error: BaseException) -> str:
    return f"failed: {type(error).__name__}: {error}"


def _state(trial: Trial) -> str:
    if trial.error is not None:
        return shorten(_failure(trial.error), 160)
    is_held = trial.state == "running" and trial.run is not None and trial.run.state == "paused"
    return "paused: the sweep waits for it" if is_held else trial.state
