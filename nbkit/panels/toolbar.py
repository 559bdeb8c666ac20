"""Play, pause and step, with the run's progress and whatever went wrong."""

from __future__ import annotations

import html
import traceback
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbkit.panels.view import Message, View
from nbkit.run import Run
from nbkit.run.status import Status


class Toolbar(View):
    priority = 3.0

    def __init__(self, run: Run, watched: Callable[[], bool], acted: Callable[[], None]) -> None:
        super().__init__(run)
        self._watched, self._acted = watched, acted
        self._state = ""
        self.play = self._button("Play", "play", "start", None, None)
        self.pause = self._button("Pause", "pause", "pause")
        self.step = self._button("Step", "step-forward", "step", 1)
        self.progress = widgets.FloatProgress(max=1, layout={"flex": "1 1 80px", "height": "14px"})
        self.status = widgets.HTML(layout={"flex": "0 1 520px"})
        self.status.add_class("nbkit-status")
        self.error, self.notice = Message(), Message("notice")
        row = widgets.HBox([self.play, self.pause, self.step, self.progress, self.status])
        row.layout.align_items = "center"
        self._open(row, self.error, self.notice)

    def _button(self, label: str, icon: str, *command: Any) -> Any:
        def clicked(button: Any) -> None:
            if (run := self.run) is not None:
                self._problem.attempt(lambda: run._driver.call(*command))
                self._acted()

        button = widgets.Button(description=label, icon=icon, layout={"flex": "0 0 76px"})
        button.on_click(clicked)
        return button

    def is_due(self) -> bool:
        run = self.run
        return (
            run is not None and super().is_due() and (run.state != self._state or self._watched())
        )

    def _update(self) -> None:
        assert self.run is not None
        status = self.run._status
        self._state, running = status.state, status.state == "running"
        self.play.disabled = self.step.disabled = running or status.closed
        self.pause.disabled = not running
        finished = float(status.target is None and status.steps_done > 0)
        self.progress.value = status.steps_done / status.end if status.end else finished
        self.progress.bar_style = "danger" if status.state in ("failed", "diverged") else ""
        self.status.value = _describe(status, self.run.name)
        problem = "".join(traceback.format_exception_only(status.error)) if status.error else ""
        self.error.say(
            problem and f"{problem.strip()} (run.wait() raises this with its traceback.)"
        )
        self.notice.say(" ".join(filter(None, [status.notice, _zero_rate(status)])))


def _describe(status: Status, name: str | None) -> str:
    of = f" of {status.end:,}" if status.end else ""
    parts = [f"step {status.steps_done:,}{of}", f"epoch {status.epoch:.1f}"]
    if status.speed:
        parts.append(f"{status.speed:,.{0 if status.speed >= 10 else 1}f} steps/s")
    state = f"{name}: {status.state}" if name else status.state
    return f"<b>{html.escape(state)}</b> · {html.escape(' · '.join([*parts, status.device]))}"


def _zero_rate(status: Status) -> str:
    stalled = not any(o.rate(status.epoch) for o in status.optimizers.values())
    if stalled and status.state == "running" and status.steps_done:
        return "The learning rate is zero, so nothing is being learnt. Choose another schedule."
    return ""
