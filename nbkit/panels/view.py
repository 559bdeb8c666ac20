"""The bases of the widgets: one that keeps itself up to date, and one that also has a drawing."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ClassVar, TypeVar

import ipywidgets as widgets
from matplotlib.figure import Figure

from nbkit.base.cells import cells
from nbkit.panels.actions import ActionQueue
from nbkit.panels.refresher import refresher
from nbkit.panels.widgets.closing import close_all, descendants
from nbkit.panels.widgets.control import IndexSlider
from nbkit.panels.widgets.message import Message
from nbkit.panels.widgets.surface import Surface
from nbkit.plots.rendering.drawing import Drawing, FrameRenderer, figure_box, still
from nbkit.plots.rendering.sheet import Box
from nbkit.run import Run, view_of
from nbkit.run.control import registry

T = TypeVar("T")
MODEL_SHARE, LONGEST_REST = 0.02, 30.0
"""The share of a training run's time in which a panel may run the model, unless that leaves more
than so many seconds between frames."""


def button(label: str, icon: str, clicked: Callable[[], object]) -> Any:
    width = f"0 0 {48 + 6.5 * len(label):.0f}px"
    made = widgets.Button(description=label, icon=icon, layout={"flex": width})
    made.on_click(lambda _: clicked())
    return made


def icon_button(icon: str, hint: str, clicked: Callable[[], object]) -> Any:
    made = widgets.Button(icon=icon, tooltip=hint, layout={"flex": "none", "width": "28px"})
    made.on_click(lambda _: clicked())
    return made.add_class("nbkit-icon")


def toggle(label: str, value: bool) -> Any:
    layout = {"width": "auto", "flex": "none"}
    return widgets.Checkbox(value, description=label, indent=False, layout=layout)


def slider(label: str, low: float, high: float, step: float, value: float) -> Any:
    made = widgets.FloatSlider(
        value, min=low, max=high, step=step, description=label, readout=False
    )
    made.layout.flex, made.layout.min_width = "1 1 0", "0"
    return made.add_class("nbkit-short")


def plain(text: str) -> str:
    """Return text for a widget's description, in which $ or a backslash would start mathematics."""
    return text.replace("$", "\N{FULLWIDTH DOLLAR SIGN}").replace("\\", "\N{SET MINUS}")


def version_of(run: Run) -> Hashable:
    status = view_of(run).status
    return status.state, status.steps_done, status.target, status.revision


def check_run(owner: str, run: Any) -> Run:
    if not isinstance(run, Run):
        raise TypeError(f"{owner} takes an nk.Run, but got {run!r}.")
    return run


class View(widgets.VBox):
    """A subclass makes its children and then calls `_open`."""

    _priority = 1.0

    def __init__(self, run: Run | None) -> None:
        self._is_open = False
        super().__init__()
        self.add_class("nbkit-view")
        self.run = run
        self._drawn_at = 0.0
        self._urgent = False
        self._drawn: Hashable = None
        self._lock = threading.RLock()
        self._failed = False
        self._rewinds_seen = self._rewinds
        self._actions = ActionQueue()
        self._worker: threading.Thread | None = None
        self._problem = Message()
        self._execution = cells().execution()
        self._owned = False
        """Whether it is part of a dashboard, which decides when it closes."""

    @property
    def _live(self) -> Run:
        if self.run is None:
            raise RuntimeError(f"This {type(self).__name__} is closed.")
        return self.run

    @property
    def _rewinds(self) -> int:
        """Changes whenever the run goes back, after which no field keeps a refused entry."""
        run = self.run
        return 0 if run is None else view_of(run).status.branch

    @property
    def model_id(self) -> str:
        """How a box names this widget to the browser. A closed one passes for an empty box."""
        return str(self._stand_in.model_id if self.comm is None else super().model_id)

    @functools.cached_property
    def _stand_in(self) -> Any:
        return widgets.Box()

    def _shows(self, run: Run) -> bool:
        return run is self.run

    def _forget(self, run: Run) -> None:
        """Let go of a run that has been replaced, and that this view can do without."""

    def _in_background(self, action: Callable[..., object], *arguments: object) -> None:
        """Run a long action on a thread, after any others. A double click runs it once."""
        attempt = partial(self._problem.attempt, partial(action, *arguments))
        self._worker = self._actions.add(attempt, key=repr((action.__name__, arguments)))

    def _open(self, *children: Any) -> None:
        self.children = (*children, self._problem)
        self._is_open = True
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise
        for view in _views():  # Running a cell again has removed their output.
            if self._execution and self._execution.repeats(view._execution) and not view._owned:
                view.close()
        refresher.add(self)
        self._request_redraw()

    def _prepare(self) -> None:
        """What must be done before the widget is first displayed."""
        self._update()

    def _version(self) -> Hashable:
        """Change whenever there is something new to show."""
        run = self.run
        return None if run is None else version_of(run)

    def _update(self) -> None:
        raise NotImplementedError

    def refresh(self) -> None:
        """Show the present state now, whether or not anybody is looking.

        Example:
            >>> nk.LossPanel(run).refresh()
        """
        self._finish_work()
        self._refresh()

    def _finish_work(self) -> None:
        """Wait for what the view computes on a thread, which a live frame goes without."""

    def _refresh(self) -> None:
        with self._lock:
            if self._is_open:
                self._urgent, self._drawn_at = False, time.monotonic()
                self._drawn = self._version()
                self._update()
                if self._rewinds_seen != (rewinds := self._rewinds):
                    self._rewinds_seen = rewinds
                    for control in descendants(self):
                        if isinstance(control, IndexSlider):
                            control.drop_refused_entry()

    def _request_redraw(self) -> None:
        self._urgent, self._drawn = True, None
        refresher.wake()

    def _is_due(self) -> bool:
        return self._version() != self._drawn

    def _is_training(self) -> bool:
        return self.run is not None and self.run.state == "running"

    def _redraw(self) -> None:
        """An error from drawing shows until a frame succeeds. One from a control is left alone."""
        failed, self._failed = self._failed, True
        try:
            self._refresh()
        except Exception as error:
            return self._problem.say(str(error))
        self._failed = False
        if failed:
            self._problem.say("")

    def close(self) -> None:
        """Remove the widget and let go of the run, which goes on.

        Example:
            >>> nk.LossPanel(run).close()
        """
        if getattr(self, "_is_open", False):
            refresher.remove(self)
            with self._lock:
                self._is_open, self.run = False, None
                self._release()
            close_all(self)
        super().close()

    def _release(self) -> None:
        """Drop what a closed view need not keep, as the notebook's `Out` may hold on to it."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class Panel(View):
    """A view with a drawing. `shown` is the plain data of the latest frame."""

    _drawing: ClassVar[type[Drawing[Any]]]
    _alt_text: ClassVar[str]

    def __init__(self, run: Run | None, height: int) -> None:
        super().__init__(run)
        self.layout.max_width = "900px"
        self.surface = Surface(640, height, self._request_redraw)
        self.shown: Any = None
        self._visible = True
        self._rest_until = 0.0
        self._rested_on: Hashable = None
        self._kept: tuple[Hashable, Hashable, Any] | None = None
        self._renderer = FrameRenderer[Any](self._drawing)

    def _data(self) -> Any:
        raise NotImplementedError

    def _version(self) -> Hashable:
        return super()._version(), self.surface.viewport

    def _is_due(self) -> bool:
        run = self.run
        busy = run is not None and view_of(run).driver.busy
        wanted = self._visible and not busy and self.surface.wants_frame(self._urgent)
        return wanted and (self._urgent or not self._is_resting()) and super()._is_due()

    def _is_resting(self) -> bool:
        is_rewound = self._rested_on != self._branches()
        return time.monotonic() < self._rest_until and self._is_training() and not is_rewound

    def _branches(self) -> Hashable:
        """Return what changes when a run that is shown goes back. That ends a rest."""
        run = self.run
        return None if run is None else view_of(run).status.branch

    def _finish_work(self) -> None:
        self._rest_until = 0.0

    def _from_model(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return what the run's model gives for some choices, from memory if that will do.

        It will until the run changes, and during training until the panel has rested.
        """
        run, kept = self._live, self._kept
        key, version = (key, view_of(run).status.branch), version_of(run)
        if kept is None or kept[0] != key or (kept[1] != version and not self._is_resting()):
            self._kept = kept = key, version, compute()
        return kept[2]

    def _rest_after(self, seconds: float) -> None:
        """Put off the next frame during training, after the model has run for so long."""
        self._rest_until = time.monotonic() + min(seconds / MODEL_SHARE, LONGEST_REST)
        self._rested_on = self._branches()

    def _set_visible(self, visible: bool) -> None:
        self._visible, self.layout.display = visible, None if visible else "none"
        self._request_redraw()

    def _prepare(self) -> None:
        self.shown = self._data()  # The first frame is drawn while the browser sets up the page.

    def _update(self) -> None:
        self.shown = data = self._data()
        frame = self._renderer.frame(self._kind(data), data, self.surface.viewport)
        self.surface.show(frame, self._alt_text + self._kind(data).detail)

    def _kind(self, data: Any) -> type[Drawing[Any]]:
        return self._drawing

    def _redraw_on(self, *controls: Any) -> None:
        for control in controls:
            control.observe(lambda _: self._request_redraw(), "value")

    def _release(self) -> None:
        self._renderer, self._kept = FrameRenderer[Any](), None

    def _part(self, box: Box) -> tuple[type[Drawing[Any]], Any, Box]:
        """This panel's share of a still figure."""
        self._finish_work()
        with self._lock:
            data = self._data() if self._is_open else self.shown
            return self._kind(data), data, box

    def figure(self, figsize: tuple[float, float] | None = None) -> Figure:
        """Return the present state as a matplotlib figure, for a paper or a saved notebook.

        Args:
            figsize: The width and the height in inches, at least (3, 2). Text keeps its size.

        Example:
            >>> nk.LossPanel(run).figure(figsize=(3.5, 2.5)).savefig("loss.pdf")
        """
        return still([self._part(figure_box(figsize, (640, self.surface.viewport.height)))])


def _views() -> list[View]:
    return [view for view in refresher.views if isinstance(view, View)]


def _close_views_of(run: Run) -> None:
    for view in _views():
        if not view._owned and view._is_open and view._shows(run):
            view.close()
        else:
            view._forget(run)


registry.when_retired.append(_close_views_of)
