"""The dashboard's tab of the images that callbacks have logged."""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.panels.view import Panel, button, plain
from nbkit.panels.widgets.control import Control
from nbkit.panels.widgets.slices import SliceControls
from nbkit.plots.logged import LoggedData, LoggedDrawing, as_batch
from nbkit.plots.rendering.section import Section
from nbkit.run import Run, view_of


class _Scrubber(Control):
    def _write(self, value: tuple[int, int]) -> None:
        self.field.max, self.field.value = value


class _Menu(Control):
    def _write(self, value: tuple[tuple[str, ...], str | None]) -> None:
        self.field.options = [(plain(name), name) for name in value[0]]
        self.field.value = value[1]


class ImagesPanel(Panel):
    """Follows the latest image of one name, or holds the step that `scrub` was moved to."""

    _drawing = LoggedDrawing
    _alt_text = "Images that a callback has logged"

    def __init__(self, run: Run, height: int) -> None:
        super().__init__(run, height)
        self._name: str | None = None
        self._held: int | None = None
        self._steps: list[int] = []
        """That of each of the scrubber's places."""
        self.name = widgets.Dropdown()
        self.scrub = widgets.IntSlider(max=0, description="time", readout=False)
        self.scrub.add_class("nbkit-short")
        self._menu = _Menu(self.name, self._choose, "100px")
        self._scrubber = _Scrubber(self.scrub, self._hold, "250px")
        self.rewind = button("Rewind here", "undo", self._rewind)
        self.slices = SliceControls(self._request_redraw)
        controls = widgets.HBox([self._menu, self._scrubber, self.rewind])
        self._open(self.surface, controls, self.slices)

    def _choose(self, name: Any) -> None:
        self._name = name
        self._request_redraw()

    def _hold(self, place: Any) -> None:
        steps = self._steps
        self._held = steps[place] if place < len(steps) - 1 else None
        self._request_redraw()

    def _rewind(self) -> None:
        step = self.shown.step

        def rewind() -> None:
            self._live.rewind(step)
            self._held = None

        self._in_background(rewind)

    def _data(self) -> LoggedData:
        images, held = self._live.images, self._held
        name = self._name if self._name in images else next(iter(images), None)
        self._menu.show((tuple(images), name))
        self._menu.layout.display = None if len(images) > 1 else "none"
        self.rewind.disabled = name is None
        series = [] if name is None else images[name]
        earlier, self._steps = self._steps, [step for step, _ in series]
        place = last = max(len(series) - 1, 0)
        if held is not None and series:
            place = int(np.abs(np.subtract(self._steps, held)).argmin())
        # An echo of the place would make the handle jump back while it is dragged.
        if earlier != self._steps and held == self._held:
            self._scrubber.show((last, place))
        if name is None:
            return LoggedData("", 0, None)
        step, pixels = series[place]
        section = Section.of_data(view_of(self._live).recipe.data)
        return LoggedData(
            name, step, pixels, self.slices.offer(as_batch(pixels).shape[1:], section)
        )
