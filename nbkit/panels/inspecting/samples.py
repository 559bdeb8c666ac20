"""The dashboard's tab of the hardest training and held-out images."""

from __future__ import annotations

import statistics
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import ipywidgets as widgets

from nbkit.base import threads
from nbkit.panels.view import Panel, button, plain
from nbkit.panels.widgets.slices import SliceControls
from nbkit.plots.rendering.sheet import number
from nbkit.plots.samples import COLUMNS, MARGIN, Sample, SamplesData, SamplesDrawing
from nbkit.run import Run, view_of
from nbkit.run.engine.stepper import CancelledError
from nbkit.run.exclusions import HELD_OUT, is_held_out
from nbkit.run.reporting.figures import as_drawn, display_of, thresholds_at
from nbkit.run.scoring.hardest import HardestImages, hardest_first
from nbkit.run.scoring.preview import check_predicts
from nbkit.run.state.edits import EarlyStop, Exclude, Include, LabelEdit
from nbkit.run.state.extension import Extend

PAGES = 6
MOST_LISTED = 200
"""Of the excluded images, in the menu that puts one back."""
_SETS = {"all images": (False, True), "training": (False,), "held out": (True,)}


class _Measurement(NamedTuple):
    branch: int
    step: int
    samples: list[Sample]
    """The hardest of each set."""
    losses: list[tuple[str, float]]


class SamplesPanel(Panel):
    """Measures when it is opened, asked to or rewound, so that nothing moves under a click."""

    _drawing = SamplesDrawing
    _alt_text = "The images with the highest loss, with their targets and errors"

    def __init__(self, run: Run, height: int = 300) -> None:
        check_predicts(view_of(run).recipe)
        super().__init__(run, height)
        self._display = display_of(view_of(run).recipe)
        self._measured: _Measurement | None = None
        self._progress, self._page = "", 0
        self._branch = view_of(run).status.branch
        """That on which measuring was last begun."""
        self.which = widgets.Dropdown(options=list(_SETS), layout={"width": "125px"})
        if view_of(run).recipe.validation is None:
            self.which.layout.display = "none"
        elif not view_of(run).recipe.is_held_out:  # Images would be listed twice.
            self.which.value = "training"
        self.which.observe(lambda _: self._turn(-self._page), "value")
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
                [self.again, self.which, self.back, self.next, self.put_back],
                layout={"flex_flow": "row wrap"},
            ),
        )

    def _present(self) -> _Measurement | None:
        """Return the measurement, unless it is of a branch that the run has left."""
        found = self._measured
        return found if found and found.branch == view_of(self._live).status.branch else None

    def _samples(self) -> list[Sample]:
        found, chosen = self._present(), _SETS[self.which.value]
        samples = (s for s in (found.samples if found else ()) if is_held_out(s.name) in chosen)
        return hardest_first(samples)[: PAGES * COLUMNS]

    def _caption(self) -> str:
        if (found := self._present()) is None:
            return self._progress
        chosen = _SETS[self.which.value]
        losses = [loss for name, loss in found.losses if is_held_out(name) in chosen]
        median = f", median loss {number(statistics.median_low(losses))}" if losses else ""
        return f"step {found.step:,}{median}"

    def _was_rewound(self) -> bool:
        """Return whether to measure anew, now that nothing else is at work."""
        is_free = self._is_open and self._visible and not (self._worker and self._worker.is_alive())
        return is_free and self._branch != view_of(self._live).status.branch

    def _set_visible(self, visible: bool) -> None:
        super()._set_visible(visible)
        if visible and not ((found := self._present()) and found.step == self._live.steps_done):
            self._start()

    def _start(self) -> None:
        self._in_background(self._measure)

    def _finish_work(self) -> None:
        for _ in range(2):  # What is under way may be a rewind.
            if self._was_rewound():
                self._start()
            if (worker := self._worker) is not None:
                worker.join()

    def _measure(self) -> None:
        def progress(done: int, total: int) -> None:
            if not (self._is_open and self._visible) or threads.exiting.is_set():
                raise CancelledError
            self._progress = f"measuring: {done:,} of {total:,}"

        run = view_of(self._live)
        status, history = run.snapshot()
        self._measured, self._progress, self._branch = None, "", status.branch
        self._request_redraw()
        with suppress(CancelledError):
            found = _Measurement(status.branch, status.steps_done, [], [])
            model, thresholds = run.model(tuned=False), thresholds_at(history, found.step)
            for held_out in (False,) if run.recipe.validation is None else (False, True):
                ranking = HardestImages(run.recipe, run.overrides, model, run.device, held_out)
                found.losses.extend(losses := ranking.losses(progress))
                for name, loss in losses[: PAGES * COLUMNS]:
                    x, result, target, depth = ranking.worst_crop(name)
                    drawn = as_drawn(run.recipe.task, result, target, thresholds)
                    found.samples.append(Sample(name, loss, x, *drawn, depth, HELD_OUT * held_out))
            self._measured, self._progress, self._page = found, "", 0
            self._request_redraw()

    def _turn(self, pages: int) -> None:
        last = max(len(self._samples()) - 1, 0) // COLUMNS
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
            self._in_background(_rewind_without, self._live, sample.name)

    def _put_back(self, event: dict[str, str | None]) -> None:
        if event["new"] is not None:
            self._problem.attempt(partial(self._live.include, event["new"]))
            self._request_redraw()

    def _version(self) -> Hashable:
        status = view_of(self._live).status
        shown = self._progress, id(self._measured), self._page, self._was_rewound()
        return status.revision, shown, self.surface.viewport

    def _data(self) -> SamplesData:
        samples = self._samples()[self._page * COLUMNS :][:COLUMNS]
        excluded = view_of(self._live).overrides.all_excluded
        display = self._display.at(self.slices.section)
        return SamplesData(tuple(samples), excluded, self._caption(), display)

    def _prepare(self) -> None:
        super()._prepare()
        self._show_controls()

    def _update(self) -> None:
        if self._was_rewound():
            self._start()
        super()._update()
        self._show_controls()

    def _show_controls(self) -> None:
        samples, excluded = self.shown[:2]
        for column, card in enumerate(self._cards):
            card.layout.visibility = None if column < len(samples) else "hidden"
        for sample, toggle, rewind in zip(samples, self.exclude, self.rewind, strict=False):
            rewind.layout.visibility = "hidden" if is_held_out(sample.name) else None
            toggle.description = "Put back" if sample.name in excluded else "Exclude"
        self.back.disabled = self._page == 0
        self.next.disabled = (self._page + 1) * COLUMNS >= len(self._samples())
        options = (
            (f"{len(excluded):,} excluded: put back…", None),
            *((plain(name), name) for name in sorted(excluded)[:MOST_LISTED]),
        )
        if options != self.put_back.options:
            self.put_back.options, self.put_back.index = options, 0
        self.put_back.layout.display = None if excluded else "none"

    def _release(self) -> None:
        self._measured = None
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
        if edit.step == 0 and not isinstance(
            edit, Exclude | Include | EarlyStop | Extend | LabelEdit
        ):
            view.edit(edit)
    run.exclude(names)
    if status.state == "running":
        run.resume()
