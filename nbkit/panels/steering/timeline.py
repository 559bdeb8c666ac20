"""The dashboard's timeline, from which a run is rewound and forked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import ipywidgets as widgets

from nbkit.base import checks, typed_numbers
from nbkit.panels.view import Panel, button, toggle
from nbkit.panels.widgets.surface import Pointer
from nbkit.plots.timeline import MARGIN, TimelineData, TimelineDrawing
from nbkit.run import Run, view_of
from nbkit.run.reporting.series import horizon
from nbkit.run.state.edits import Edit, LabelEdit, in_brief
from nbkit.run.state.history import best_step

SNAP = 5
"""A click within this many pixels of a mark chooses the mark's step."""
MOST_MARKS = 200
"""Of labels, and again of other edits."""


class TimelinePanel(Panel):
    _drawing = TimelineDrawing
    _alt_text = "The run's timeline, with its edits marked"
    _priority = 0.7

    def __init__(
        self,
        run: Run,
        steered: Callable[[], Run],
        fork: Callable[[int | None, bool], None],
        acted: Callable[[], None],
    ) -> None:
        super().__init__(run, 34)
        self.layout.max_width = None
        self._steered, self._make_fork, self._acted = steered, fork, acted
        self._rewinds_seen = self._rewinds
        self.step = widgets.Text(description="step", placeholder="now", continuous_update=False)
        self.step.layout.flex, self.step.layout.width = "none", "125px"
        self.step.observe(lambda _: self._request_redraw(), "value")
        self.rewind = button("Rewind", "undo", lambda: self._at_step(self._rewind))
        self.fork = button("Fork", "code-fork", lambda: self._at_step(self._make_fork))
        self.keep_labels = toggle("keep labels", True)
        self.keep_labels.tooltip = "Take only the model back, and keep all that has been painted"
        self.surface.listen(self._pointed, "drags")
        self.surface.layout.flex, self.surface.layout.min_width = "1 1 280px", "0"
        row = widgets.HBox([self.surface, self.step, self.keep_labels, self.rewind, self.fork])
        row.layout.align_items, row.layout.flex_flow = "center", "row wrap"
        self._open(row)

    def _chosen(self) -> int | None:
        step = typed_numbers.read(self.step.value, "int")
        return None if step is None else checks.integer("The step", step, at_least=0)

    def _pointed(self, pointer: Pointer) -> None:
        if pointer.phase in ("down", "drag"):
            shown: TimelineData = self.shown
            per_pixel = shown.end / (self.surface.viewport.width - 2 * MARGIN)
            step = round((pointer.x - MARGIN) * per_pixel)
            marks = [step for step, _ in shown.edits] + [shown.best or 0]
            nearest = min(marks, key=lambda mark: abs(mark - step))
            step = nearest if abs(nearest - step) <= SNAP * per_pixel else step
            self.step.value = str(min(max(step, 0), shown.steps_done))

    def _at_step(self, action: Callable[[int | None, bool], None]) -> None:
        if self._problem.attempt(self._chosen):
            self._in_background(action, self._chosen(), self.keep_labels.value)

    def _rewind(self, step: int | None, keep_labels: bool) -> None:
        if step is None:
            raise ValueError("Click the timeline, or type a step, to say where to go back to.")
        self._steered().rewind(step, keep_labels=keep_labels)
        self._acted()

    def _version(self) -> Hashable:
        return super()._version(), self.step.value

    def _data(self) -> TimelineData:
        status, history = view_of(self._live).snapshot()
        best = best_step(history, view_of(self._live).recipe.monitor) if status.steps_done else None
        end = max(round(horizon(status) * status.steps_per_epoch), 1)
        self.keep_labels.layout.display = "none" if status.labelled_at is None else None
        chosen = None
        with suppress(TypeError, ValueError):  # The buttons say what is wrong with it.
            chosen = self._chosen()
        if status.branch != self._rewinds_seen:
            self._rewinds_seen = status.branch
            if self.step.value and (chosen is None or chosen > status.steps_done):
                self.step.value, chosen = "", None
                self._problem.say("")
        return TimelineData(status.steps_done, end, _marks(status.edits), best, chosen)


def _marks(edits: Sequence[Edit]) -> tuple[tuple[int, str], ...]:
    """Return the steps and the words of the latest edits. The labels of one step count as one."""
    labels, others = (
        [edit for edit in edits if isinstance(edit, LabelEdit) == is_label]
        for is_label in (True, False)
    )
    steps = itertools.groupby(labels, lambda edit: edit.step)
    series = [list(same) for _, same in steps][-MOST_MARKS:]
    return tuple(mark for each in (others[-MOST_MARKS:], *series) for mark in in_brief(each))
