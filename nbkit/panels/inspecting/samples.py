"""The dashboard's tab of the hardest training images."""

from __future__ import annotations

import statistics
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

import ipywidgets as widgets

from nbkit.base import threads
from nbkit.panels.view import Panel, button, plain
from nbkit.panels.widgets.slices import SliceControls
from nbkit.plots.rendering.sheet import number
from nbkit.plots.samples import COLUMNS, MARGIN, Sample, SamplesData, SamplesDrawing
from nbkit.run import Run, view_of
from nbkit.run.engine.stepper import CancelledError
from nbkit.run.reporting.figures import as_drawn, display_of, thresholds_at
from nbkit.run.scoring.hardest import HardestImages
from nbkit.run.scoring.preview import check_predicts
from nbkit.run.state.edits import EarlyStop, Exclude, Include

PAGES = 6
MOST_LISTED = 200
"""Of the excluded images, in the menu that puts one back."""


class SamplesPanel(Panel):
    """Measures when it is opened and when it is asked to, so that nothing moves under a click."""

    _drawing = SamplesDrawing
    _alt_text = "The training images with the highest loss, with their targets and errors"

    def __init__(self, run: Run, height: int = 300) -> None:
        check_predicts(view_of(run).recipe)
        super().__init__(run, height)
        self._display = display_of(view_of(run).recipe)
        self._samples: list[Sample] = []
        self._caption, self._page = "", 0
        self._measured: Hashable = None
        self.exclude = [_action("Exclude", partial(self._toggle, i)) for i in range(COLUMNS)]
        self.rewind = [_action("Rewind without", partial(self._rewind, i)) for i in range(COLUMNS)]
        for each in self.rewind:
            each.tooltip = "Go back to step 0, and leave this image out"
        self._cards = [
            widgets.VBox(pair, layout={"flex": "1 1 0", "min_width": "0"})
            for pair in zip(self.exclude, self.rewind, strict=True)
        ]
        self.again = button("Measure", "refresh", self._start)
        self.back = button("Harder", "chevron-left", partial(self._turn, -1))
        self.next = button("Easier", "chevron-right", partial(self._turn, 1))
        self.put_back = widgets.Dropdown(layout={"flex": "1 1 165px", "width": "auto"})
        self.put_back.observe(self._put_back, "value")
        self.slices = SliceControls(self._request_redraw)
        self.slices.offer(view_of(run).recipe.data.x_shape, self._display.section)
        self._open(
            self.surface,
            self.slices,
            widgets.HBox(self._cards, layout={"padding": f"0 0 0 {MARGIN}px"}),
            widgets.Box(
                [self.again, self.back, self.next, self.put_back], layout={"flex_flow": "row wrap"}
            ),
        )

    def _position(self) -> Hashable:
        status = view_of(self._live).status
        return status.branch, status.steps_done

    def _set_visible(self, visible: bool) -> None:
        super()._set_visible(visible)
        if visible and self._measured != self._position():
            self._start()

    def _start(self) -> None:
        self._in_background(self._measure)

    def _finish_work(self) -> None:
        if (worker := self._worker) is not None:
            worker.join()

    def _measure(self) -> None:
        def progress(done: int, total: int) -> None:
            if not (self._is_open and self._visible) or threads.exiting.is_set():
                raise CancelledError
            self._caption = f"measuring: {done:,} of {total:,}"

        position, self._measured, self._samples = self._position(), None, []
        self._request_redraw()
        with suppress(CancelledError):
            run = view_of(self._live)
            step = run.status.steps_done
            ranking = HardestImages(run.recipe, run.overrides, run.model(tuned=False), run.device)
            losses = ranking.losses(progress)
            samples, thresholds = [], thresholds_at(self._live.history, step)
            for name, loss in losses[: PAGES * COLUMNS]:
                x, result, target, depth = ranking.worst_crop(name)
                drawn = as_drawn(run.recipe.task, result, target, thresholds)
                samples.append(Sample(name, loss, x, *drawn, depth))
            median = number(statistics.median_low(loss for _, loss in losses))
            self._caption = f"step {step:,}, median loss {median}"
            self._samples, self._page, self._measured = samples, 0, position
            self._request_redraw()

    def _turn(self, pages: int) -> None:
        last = max(len(self._samples) - 1, 0) // COLUMNS
        self._page = min(max(self._page + pages, 0), last)
        self._request_redraw()

    def _toggle(self, column: int) -> None:
        shown: SamplesData = self.shown
        for sample in shown.samples[column : column + 1]:
            action = self._live.include if sample.name in shown.excluded else self._live.exclude
            self._problem.attempt(partial(action, sample.name))
        self._request_redraw()

    def _rewind(self, column: int) -> None:
        for sample in self.shown.samples[column : column + 1]:
            self._in_background(partial(_rewind_without, self._live, sample.name))

    def _put_back(self, event: dict[str, str | None]) -> None:
        if event["new"] is not None:
            self._problem.attempt(partial(self._live.include, event["new"]))
            self._request_redraw()

    def _version(self) -> Hashable:
        status = view_of(self._live).status
        return status.revision, self._caption, self._page, self.surface.viewport

    def _data(self) -> SamplesData:
        samples = self._samples[self._page * COLUMNS :][:COLUMNS]
        excluded = view_of(self._live).overrides.excluded
        display = self._display.at(self.slices.section)
        return SamplesData(tuple(samples), excluded, self._caption, display)

    def _prepare(self) -> None:
        super()._prepare()
        self._show_controls()

    def _update(self) -> None:
        super()._update()
        self._show_controls()

    def _show_controls(self) -> None:
        samples, excluded = self.shown[:2]
        for column, card in enumerate(self._cards):
            card.layout.visibility = None if column < len(samples) else "hidden"
        for sample, toggle in zip(samples, self.exclude, strict=False):
            toggle.description = "Put back" if sample.name in excluded else "Exclude"
        self.back.disabled = self._page == 0
        self.next.disabled = (self._page + 1) * COLUMNS >= len(self._samples)
        options = (
            (f"{len(excluded):,} excluded: put back…", None),
            *((plain(name), name) for name in sorted(excluded)[:MOST_LISTED]),
        )
        if options != self.put_back.options:
            self.put_back.options, self.put_back.index = options, 0
        self.put_back.layout.display = None if excluded else "none"

    def _release(self) -> None:
        self._samples = []
        super()._release()


def _action(label: str, clicked: partial[None]) -> widgets.Button:
    made = widgets.Button(description=label, layout={"width": "auto", "padding": "0"})
    made.on_click(lambda _: clicked())
    return made.add_class("nbkit-wrapping")


def _rewind_without(run: Run, name: str) -> None:
    """Go back to step 0 with the edits made there, and without this image and the excluded ones."""
    view = view_of(run)
    status, names = view.status, [*run.excluded, name]
    Exclude(names).new_overrides(view.overrides, view.recipe).data(view.recipe)
    run.rewind(0)
    for edit in status.edits:
        if edit.step == 0 and not isinstance(edit, Exclude | Include | EarlyStop):
            view.edit(edit)
    run.exclude(names)
    if status.state == "running":
        run.resume()
