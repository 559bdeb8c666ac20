"""Play, pause, step and train longer, with the run's progress and whatever went wrong."""

from __future__ import annotations

import html
import math
import traceback
from collections.abc import Callable, Hashable
from typing import Any

import ipywidgets as widgets

from nbkit.base import checks, typed_numbers
from nbkit.panels.view import View, button, plain
from nbkit.panels.widgets.control import TextField
from nbkit.panels.widgets.message import Message
from nbkit.run import Run, RunView, view_of
from nbkit.run.control import commands
from nbkit.run.reporting.recovery import Recovery, peaking_at, plan_recovery, planned_peak
from nbkit.run.state.status import ENDLESS, UNTIL_LABELLED, Status

DIMMED = "var(--jp-ui-font-color3, #999)"
STATES = {"waiting": "waiting for labels", "resting": "resting until the next label"}


class Toolbar(View):
    _priority = 3.0

    def __init__(
        self,
        run: Run,
        steered: Callable[[], Run],
        watched: Callable[[], bool],
        acted: Callable[[], None],
        label: Callable[[], str | None],
    ) -> None:
        super().__init__(run)
        self._watched, self._acted, self._label = watched, acted, label
        self._steered, self._state = steered, ""
        self._offered_at: int | None = None
        """The step at which the run is finished, while Play offers to train longer."""
        self.play = self._button("Train longer", "play", self._play)  # As wide as its longer label.
        self.pause = self._button("Pause", "pause", lambda run: run.call(commands.Pause()))
        self.step = self._button("Step", "step-forward", _take_step)
        self.length = TextField(description="more steps")
        self.length.layout.flex, self.length.layout.width = "none", "160px"
        self.progress = widgets.FloatProgress(max=1, layout={"flex": "1 1 60px", "height": "14px"})
        self.status = widgets.HTML(layout={"flex": "8 1 340px", "max_width": "520px"})
        self.status.add_class("nbkit-status")
        self.error, self.notice = Message(), Message("notice")
        row = widgets.HBox(
            [self.play, self.pause, self.step, self.length, self.progress, self.status]
        )
        row.layout.align_items, row.layout.flex_flow = "center", "row wrap"
        self.recover = button("", "undo", lambda: self._in_background(self._recover))
        self.recover.layout.flex, self.recover.layout.width = "none", "auto"
        self.recover.button_style = "warning"
        self.notice.layout.flex = "1 1 0"
        self._open(row, self.error, widgets.HBox([self.notice, self.recover]))

    def _button(self, label: str, icon: str, action: Callable[[RunView], object]) -> Any:
        def act() -> None:
            self._problem.attempt(lambda: action(view_of(self._steered())))
            self._redraw()  # The panels' thread may be waiting for a slow model.
            self._acted()

        return button(
            label, icon, lambda: self._actions.add(act) if self._actions.is_busy else act()
        )

    def _play(self, run: RunView) -> None:
        """Go on training. A finished run needs a length, which must have been on show."""
        if (status := run.status).is_finished:
            if status.steps_done != self._offered_at:
                return
            steps = typed_numbers.read(self.length.value, "int")
            run.call(
                commands.MoveTarget(
                    checks.integer("The number of steps", steps, at_least=1, below=2**53)
                )
            )
        run.call(commands.Start())

    def _show_buttons(self, status: Status) -> None:
        """A button that does not apply is only dimmed, as it may apply by the time of a click."""
        for each, applies in (
            (self.play, status.state not in ("running", "waiting")),
            (self.pause, status.state in ("running", *UNTIL_LABELLED)),
            (self.step, status.has_labels),
        ):
            each.disabled = status.closed
            each.style.text_color = None if applies else DIMMED
        offered_at = status.steps_done if status.is_finished and not status.closed else None
        if offered_at not in (None, self._offered_at):
            self.length.value = f"{_suggested_length(status):,}"
        if self._offered_at not in (None, offered_at):  # A refused length goes with the offer.
            self._problem.say("")
        self._offered_at = offered_at
        self.length.layout.display = "none" if offered_at is None else None
        self.play.description = "Play" if offered_at is None else "Train longer"

    def _recover(self) -> None:
        run = self._steered()
        if (plan := _recovery(view_of(run))) is None:
            return
        run.rewind(plan.step)
        status = view_of(run).status
        for group, most in plan.most.items():
            if planned_peak(status.optimizers[group], status) > most:
                run.set(group, **peaking_at(status.optimizers[group], status, most))
        view_of(run).call(commands.Resume())
        self._acted()

    def _version(self) -> Hashable:
        run = self.run
        return super()._version(), run and view_of(run).driver.progress

    def _is_due(self) -> bool:
        run = self.run
        return (
            run is not None and super()._is_due() and (run.state != self._state or self._watched())
        )

    def _update(self) -> None:
        status = view_of(self._live).status
        self._state = status.state
        self._show_buttons(status)
        self.progress.value = _share_done(status)
        self.progress.bar_style = "danger" if status.state in ("failed", "diverged") else ""
        self.status.value = _describe(status, self._label())
        if progress := view_of(self._live).driver.progress:
            self.status.value = "<b>computing</b> · step {:,} of {:,}".format(*progress)
        plan = _recovery(view_of(self._live))
        self.recover.layout.display = "none" if plan is None else None
        if plan is not None:
            whose = f" for {', '.join(plan.most)}" * (0 < len(plan.most) < len(status.optimizers))
            self.recover.description = (
                f"Go back to step {plan.step:,} with a lower rate{plain(whose)}"
            )
        exploded = "The loss has exploded." * (plan is not None and status.state != "diverged")
        problem = "".join(traceback.format_exception_only(status.error)) if status.error else ""
        self.error.say(
            problem and f"{problem.strip()} (run.wait() raises this with its traceback.)"
        )
        self.notice.say(" ".join(filter(None, [status.notice, exploded, _zero_rate(status)])))


def _take_step(run: RunView) -> None:
    run.call(commands.TakeSteps(1))


def _share_done(status: Status) -> float:
    """Return the progress to the target or, beyond that, in learning the latest labels."""
    if not (end := status.end):
        return float(status.target is None and status.steps_done > 0)
    first = 0 if end == status.target else status.labelled_at or 0
    return (status.steps_done - first) / max(end - first, 1)


def _suggested_length(status: Status) -> int:
    """Return the steps that the schedules have left, or half as many again if that is more."""
    end, half = status.schedules_end, math.ceil(status.steps_done / 2)
    return half if end == ENDLESS else max(end - status.steps_done, half)


def _recovery(run: RunView) -> Recovery | None:
    return plan_recovery(run.recipe.task, *run.snapshot())


def _describe(status: Status, name: str | None) -> str:
    of = f" of {status.end:,}" if status.end else ""
    parts = [f"step {status.steps_done:,}{of}", f"epoch {status.epoch:.1f}"]
    if 0 < status.speed < 1:
        parts.append(f"{1 / status.speed:,.1f} s a step")
    elif status.speed:
        parts.append(f"{status.speed:,.{0 if status.speed >= 10 else 1}f} steps/s")
    parts += ["bfloat16"] * ("in bfloat16" in status.arithmetic)
    state = f"{name}: " * bool(name) + STATES.get(status.state, status.state)
    return f"<b>{html.escape(state)}</b> · {html.escape(' · '.join([*parts, status.device]))}"


def _zero_rate(status: Status) -> str:
    stalled = not any(map(status.rate, status.optimizers.values()))
    if stalled and status.state == "running" and status.steps_done:
        return "The learning rate is zero, so nothing is being learnt. Choose another schedule."
    return ""
