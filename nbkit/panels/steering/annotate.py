"""The panel in which labels are painted."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

from nbkit.base import checks
from nbkit.painting import Painter
from nbkit.panels.view import Panel, check_run
from nbkit.panels.widgets.canvas import Canvas
from nbkit.plots.painting import PaintingData, PaintingDrawing
from nbkit.run import Run, view_of

STILL_SECONDS = 5.0
"""The picture that a saved notebook shows is drawn no more often."""


class Annotate(Panel):
    """Paint labels on a run's images, and watch the model learn them under the brush.

    Each stroke is a `Run.label`, and starts the run unless that has been paused.

    Args:
        run: A run that gives each pixel a class, as that of the task "segment" does.
        height: The height of the image, in pixels of the page.

    Example:
        >>> run = nk.preset("segment", images, classes=["background", "cell"])
        >>> nk.Annotate(run)
        <Annotate>
    """

    _drawing = PaintingDrawing
    _alt_text = "An image with its painted labels and the prediction"

    def __init__(self, run: Run, height: int = 480) -> None:
        height = checks.integer("Annotate: height", height, at_least=100, at_most=4000)
        self._painter: Painter | None = Painter(check_run("Annotate", run))
        super().__init__(run, height)
        self.layout.max_width = "1300px"
        self.canvas = Canvas(height, self._answer)
        self._announced: Hashable = None
        self._pictured: Any = ()
        self._pictured_at, self._completes = -STILL_SECONDS, False
        self._open(self.canvas, self.surface)

    def _answer(self, request: Any) -> Any:
        return self._painter.answer(request) if self._painter else {"problem": "It is closed."}

    def _version(self) -> Hashable:
        """While the run trains, the browser asks by itself."""
        status = view_of(self._live).status
        return status.state, status.revision, status.state == "running" or status.steps_done

    def _is_still_due(self) -> bool:
        is_new = self._painter is not None and self._painter.seen is not self._pictured
        return is_new and time.monotonic() - self._pictured_at > STILL_SECONDS

    def _is_due(self) -> bool:
        return self._is_open and (self._version() != self._announced or self._is_still_due())

    def _finish_work(self) -> None:
        self._completes = True

    def _prepare(self) -> None:
        """Nothing is read before the panel is shown."""

    def _update(self) -> None:
        if (version := self._version()) != self._announced:
            self._announced = version
            self.canvas.revision += 1
        if self._completes or self._is_still_due():
            super()._update()

    def _data(self) -> PaintingData:
        assert self._painter is not None
        completes, self._completes = self._completes, False
        self._pictured, self._pictured_at = self._painter.seen, time.monotonic()
        return self._painter.still(completes)

    def _release(self) -> None:
        super()._release()
        self._painter = None
