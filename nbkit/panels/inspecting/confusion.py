"""The panel of a classifier's confusion matrix and worst mistakes."""

from __future__ import annotations

import time
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

import ipywidgets as widgets

from nbkit.base import threads
from nbkit.panels.view import Panel, button, check_run
from nbkit.panels.widgets.slices import SliceControls
from nbkit.panels.widgets.surface import Pointer
from nbkit.plots.confusion import Confusion, ConfusionData, ConfusionDrawing
from nbkit.run import Run, view_of
from nbkit.run.engine.stepper import CancelledError
from nbkit.run.scoring import confusion

REST = 20
"""During training, the pause after classifying is this many times as long as that took."""


class ConfusionPanel(Panel):
    """Shows a classifier's confusion matrix on the held-out samples, and its worst mistakes.

    Each count is shaded by its share of its true class. Point at a picture for its file's name.

    Args:
        run: A run that gives each sample one class.
        height: The drawing's height in pixels.

    Example:
        >>> x, y = np.random.rand(40, 8, 8, 1), np.arange(40) % 3
        >>> net = nk.Sequential(nk.Flatten(), nk.Dense(3))
        >>> run = nk.Run(net, nk.Arrays(x, y, batch_size=8), nk.Adam(), loss="cross_entropy")
        >>> nk.ConfusionPanel(run)
        <ConfusionPanel>
    """

    _drawing = ConfusionDrawing
    _alt_text = "The confusion matrix, and the worst mistakes"
    _priority = 2.0

    def __init__(self, run: Run, *, height: int = 340) -> None:
        if not view_of(check_run("ConfusionPanel", run)).recipe.is_classifier:
            raise ValueError(
                "ConfusionPanel needs a run that gives one class to each sample, with a "
                "loss such as 'cross_entropy'. For this run, use nk.Dashboard(run)."
            )
        super().__init__(run, height)
        self._confusion: Confusion | None = None
        self._measured: tuple[Hashable, int] = None, 0
        self._shown_for: Hashable = None
        """The branch and the exclusions that `_confusion` is of."""
        self._first, self._count, self._next_at = 0, 0, 0.0
        self.back = button("Worse", "chevron-left", partial(self._turn, -1))
        self.next = button("Milder", "chevron-right", partial(self._turn, 1))
        self.surface.listen(self._pointed, "moves")
        self.slices = SliceControls(self._request_redraw)
        controls = [self.slices, self.back, self.next]
        self._open(self.surface, widgets.HBox(controls, layout={"justify_content": "flex-end"}))

    def _position(self) -> tuple[Hashable, int]:
        """Return what a rewind or an exclusion changes, and the step."""
        view = view_of(self._live)
        return (view.status.branch, view.overrides.unscored), view.status.steps_done

    def _measure(self) -> None:
        def progress(done: int, total: int) -> None:
            if not self._is_open or threads.exiting.is_set():
                raise CancelledError

        with suppress(CancelledError):
            run, began = view_of(self._live), time.monotonic()
            self._measured = line, step = self._position()
            found = confusion.measure(run.scored, run.model(), run.device, step, progress)
            seconds = time.monotonic() - began if self._count else 0  # The first reads the files.
            self._confusion, self._first, self._count = found, 0, self._count + 1
            self._shown_for = line
            self._next_at = time.monotonic() + max(REST * seconds, 1)
            self._request_redraw()

    def _is_stale(self) -> bool:
        """Whether to measure again. While it trains, pages that somebody has turned stay put."""
        is_resting = self._is_training() and (self._first or time.monotonic() < self._next_at)
        now, then = self._position(), self._measured
        return now[0] != then[0] or (now != then and not is_resting)

    def _finish_work(self) -> None:
        for _ in range(2 if self._is_open else 0):  # One that is under way may be of an old step.
            if self._measured != self._position():
                self._in_background(self._measure)
            if (worker := self._worker) is not None:
                worker.join()

    def _version(self) -> Hashable:
        is_wanted = self.run is not None and self._is_stale()
        is_working = self._worker is not None and self._worker.is_alive()
        return self._count, self._first, is_wanted and not is_working, self.surface.viewport

    def _data(self) -> ConfusionData:
        found = self._confusion if self._shown_for == self._position()[0] else None
        if found is not None:
            self.slices.offer(found.sample_shape, found.display.section)
        return ConfusionData(found, self._first, self.slices.section)

    def _update(self) -> None:
        if self._is_stale():
            self._in_background(self._measure)
        super()._update()
        self.back.disabled = not self._first
        self.next.disabled = self._first + self._page() >= self._mistakes()

    def _page(self) -> int:
        return getattr(self._renderer.drawing, "page", 1)

    def _mistakes(self) -> int:
        return len(self._confusion.mistakes) if self._confusion else 0

    def _turn(self, pages: int) -> None:
        if (first := max(self._first + pages * self._page(), 0)) < self._mistakes():
            self._first = first
            self._request_redraw()

    def _pointed(self, pointer: Pointer) -> None:
        drawing, is_inside = self._renderer.drawing, pointer.phase != "leave"
        self.surface.readout = drawing.readout(*pointer[1:]) if drawing and is_inside else ""
