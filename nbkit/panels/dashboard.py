"""All the panels together."""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets
from matplotlib.figure import Figure

from nbkit.panels.loader import LoaderPanel
from nbkit.panels.loss import LossPanel
from nbkit.panels.reconstruction import ReconstructionPanel
from nbkit.panels.schedule import SchedulePanel
from nbkit.panels.toolbar import Toolbar
from nbkit.panels.view import Panel, check_run, close_all
from nbkit.plots.drawing import still
from nbkit.plots.sheet import Box
from nbkit.run import Run


class Dashboard(widgets.VBox):
    """Reconstructions, loss, schedule and loader, under play, pause and step buttons."""

    def __init__(self, run: Run) -> None:
        self._panels: tuple[Panel, ...] = ()
        check_run(self, run)
        self.reconstructions = ReconstructionPanel(run, count=2, height=296)
        self.loss = LossPanel(run, height=185)
        self.schedule = SchedulePanel(run, height=185)
        self.loader = LoaderPanel(run, height=215)
        self._panels = self.reconstructions, self.loss, self.schedule, self.loader
        for panel in self._panels:  # A guess, until the browser says.
            panel.surface.viewport = panel.surface.viewport._replace(width=465)
        self.toolbar = Toolbar(run, self._watched, self._acted)
        columns = [_column(self.reconstructions, self.loader), _column(self.loss, self.schedule)]
        body = widgets.Box(columns, layout={"flex_flow": "row wrap"})
        super().__init__([self.toolbar, body], layout={"max_width": "1300px"})
        self.add_class("nbkit-view")

    def _watched(self) -> bool:
        return any(panel.surface.watched for panel in self._panels)

    def _acted(self) -> None:
        for view in self.toolbar, *self._panels:
            view._hurry()

    def refresh(self) -> None:
        """Shows the present state now, whether or not anybody is looking."""
        for view in self.toolbar, *self._panels:
            view.refresh()

    def figure(self) -> Figure:
        """The panels as one matplotlib figure."""
        return still(
            [
                self.reconstructions.part(Box(0, 0, 500, 310)),
                self.loader.part(Box(0, 315, 500, 215)),
                self.loss.part(Box(500, 0, 480, 310)),
                self.schedule.part(Box(500, 315, 480, 215)),
            ]
        )

    def close(self) -> None:
        """Removes the dashboard and lets go of the run, which goes on."""
        if getattr(self, "comm", None) is not None:
            super().close()
            close_all(self)

    def __repr__(self) -> str:
        return "<Dashboard>"


def _column(*panels: Panel) -> Any:
    return widgets.VBox(panels, layout={"flex": "1 1 400px", "min_width": "0"})
