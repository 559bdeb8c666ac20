"""The schedule panel."""

from __future__ import annotations

import html
from collections.abc import Hashable, Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.base.arguments import changed
from nbkit.optim import MultiOptimizer, Optimizer, Schedule
from nbkit.optim.multi import as_multi
from nbkit.panels.steering.controls import OptimizerControls, TrainingControls
from nbkit.panels.steering.dragging import dragged, handles
from nbkit.panels.steering.setting_curves import SettingCurves, momentum
from nbkit.panels.view import Panel, button, toggle
from nbkit.panels.widgets.closing import close_all
from nbkit.panels.widgets.surface import Pointer
from nbkit.plots.rate_search import RateSearchDrawing
from nbkit.plots.rendering.curves import NOTHING, Curve
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.schedule import STRIP, ScheduleData, ScheduleDrawing, Strip
from nbkit.run import Run, view_of
from nbkit.run.control.rate_search import RateSearch
from nbkit.run.io.expressions import as_code
from nbkit.run.reporting import figures
from nbkit.run.reporting.recovery import peaking_at
from nbkit.run.reporting.series import BinnedSeries, edit_epochs, horizon, natural_length
from nbkit.run.state.edits import SetArguments, SwapOptimizer
from nbkit.run.state.status import Status

GRIP = 12
"""How many pixels from a point a press still takes hold of it."""


class SchedulePanel(Panel):
    """Shows each optimizer's rate, as applied and as planned, with controls for its arguments.

    Drag a point to reshape the curve ahead. Under the rate are the momentum and the weights of
    the loss's terms, once they vary. *more* shows them anyway, with controls for the loss and the
    data.

    Args:
        source: A run, which the controls change from its next step on, or a bare optimizer.
        epochs: How far to draw for a bare optimizer.
        height: The drawing's height in pixels.
        loss: Draw the run's loss too.

    Example:
        >>> nk.SchedulePanel(nk.SGD(0.1, schedule=nk.CosineSchedule(10)), epochs=10)
        <SchedulePanel>
    """

    _drawing = ScheduleDrawing
    _alt_text = "The learning rate over the epochs, as applied so far and as planned"

    def __init__(
        self,
        source: Run | Optimizer | MultiOptimizer,
        *,
        epochs: float | None = None,
        height: int = 240,
        loss: bool = True,
    ) -> None:
        bare = {} if isinstance(source, Run) else as_multi(source).mapping
        super().__init__(source if isinstance(source, Run) else None, height)
        self._bare = bare
        optimizers = self._optimizers()
        self._epochs = epochs or max(natural_length(o.schedule) for o in optimizers.values())
        self._applied = {name: BinnedSeries(f"learning_rate/{name}") for name in optimizers}
        self.group = widgets.Dropdown(
            options=list(optimizers), description="group", layout={"flex": "0 1 160px"}
        )
        self.group.layout.display = None if len(optimizers) > 1 else "none"
        self.log_axis = toggle("log axis", figures.needs_log_axis(optimizers))
        self.more = toggle("more", False)
        self._title = widgets.HTML(layout={"flex": "1 1 0", "min_width": "0", "overflow": "hidden"})
        self._editor: OptimizerControls | None = None
        self._holder, self._height = widgets.VBox(), height
        self._settings: SettingCurves | None = None
        self._training: TrainingControls | None = None
        if self.run is not None:
            self._settings = SettingCurves(view_of(self.run).recipe)
            self._training = TrainingControls(view_of(self.run), self._request_redraw)
        self.group.observe(lambda _: setattr(self, "_search", None), "value")
        for control in self.group, self.log_axis, self.more:
            control.observe(self._chosen, "value")
        self._loss = BinnedSeries("loss") if loss else None
        self._hover: float | None = None
        self._drag: tuple[float, float] | None = None
        """The epoch of the point being dragged, and the rate that it has been dragged to."""
        self._held: tuple[float, float] | None = None
        self._gripped_at = 0.0
        self._search: RateSearch | None = None
        self._searched_at: Status | None = None
        self.find = button("Find rate", "search", lambda: self._in_background(self._find))
        self.find.layout.display = "none" if self.run is None else None
        self.use = button("Use it", "check", lambda: self._problem.attempt(self._use))
        self._in_code = ""
        self.code = widgets.HTML().add_class("nbkit-code")
        self.surface.listen(self._pointed, "moves")
        row = [self.group, self._title, self.use, self.find, self.log_axis, self.more]
        training = [self._training] if self._training else []
        self._open(self.surface, widgets.HBox(row), self._holder, self.code, *training)

    @property
    def controls(self) -> dict[str, Any]:
        """The chosen group's widgets, by argument."""
        assert self._editor is not None
        return {name: control.field for name, control in self._editor.controls.items()}

    def _optimizers(self) -> Mapping[str, Optimizer]:
        return self._bare if self.run is None else view_of(self.run).status.optimizers

    def _horizon(self) -> float:
        return self._epochs if self.run is None else horizon(view_of(self.run).status)

    def _version(self) -> Hashable:
        return super()._version(), repr(self._bare)

    def _find(self) -> None:
        """The same button goes back to the schedule."""
        group, self._searched_at = self.group.value, view_of(self._live).status
        search = None if self._search else self._live.find_learning_rate(group)
        self.group.value = group  # Another may have been chosen meanwhile.
        self._search = search
        self._chosen(None)

    def _drop_stale_search(self) -> None:
        """A search holds for its optimizer and weights, or for the training that it interrupted."""
        if (search := self._search) is None or (then := self._searched_at) is None:
            return
        now = view_of(self._live).status
        is_swapped = any(isinstance(e, SwapOptimizer) for e in now.edits[len(then.edits) :])
        holds = now.steps_done == search.step or then.state == now.state == "running"
        if now.branch != then.branch or is_swapped or not holds:
            self._search = None

    def _use(self) -> None:
        self._drop_stale_search()
        if self._search is not None:
            ((group, rate),), status = self._search.suggestions.items(), view_of(self._live).status
            if rate is None:
                return
            self._live.set(group, **peaking_at(status.optimizers[group], status, rate))
        self._search = None
        self._chosen(None)

    def _pointed(self, pointer: Pointer) -> None:
        with self._lock:
            drawing, shown = self._renderer.drawing, self.shown
            if not isinstance(drawing, ScheduleDrawing) or not isinstance(shown, ScheduleData):
                return
            epoch, rate = drawing.to_data(pointer.x, pointer.y)
            inside = pointer.phase != "leave" and 0 <= epoch <= shown.horizon
            self._hover = epoch if inside else None
            if pointer.phase == "down" and len(shown.handles.epochs):
                distances = np.hypot(*(drawing.to_frame(shown.handles) - pointer[1:]).T)
                if distances[nearest := int(np.nan_to_num(distances, nan=1e9).argmin())] <= GRIP:
                    self._drag = (
                        float(shown.handles.epochs[nearest]),
                        float(shown.handles.values[nearest]),
                    )
                    self._held, self._gripped_at = drawing.axes.get_ylim(), pointer.y
            elif self._drag is not None and pointer.phase in ("drag", "up"):
                self._drag, self._hover = (self._drag[0], rate), self._drag[0]
        if pointer.phase == "up" and self._drag is not None:
            if abs(pointer.y - self._gripped_at) > 1:  # A mere click changes nothing.
                self._problem.attempt(lambda: self._change("schedule", self._dragged()))
            self._drag = self._held = None
        self._request_redraw()

    def _dragged(self) -> Schedule:
        assert self._drag is not None
        now = 0.0 if self.run is None else self.run.epoch
        return dragged(self._optimizers()[self.group.value], now, self._horizon(), *self._drag)

    def _kind(self, data: Any) -> type[Drawing[Any]]:
        return RateSearchDrawing if isinstance(data, RateSearch) else ScheduleDrawing

    def _chosen(self, event: Any) -> None:
        self._show_controls()
        self._request_redraw()

    def _change(self, name: str, value: Any) -> None:
        if self.run is None:
            optimizer = self._bare[self.group.value]
            setattr(optimizer, name, getattr(changed(optimizer, {name: value}), name))
        else:
            view_of(self.run).edit(SetArguments({name: value}, group=self.group.value))
        self._show_controls()
        self._request_redraw()

    def _show_controls(self) -> None:
        with self._lock:
            self._drop_stale_search()
            optimizer = self._optimizers()[self.group.value]
            if self._editor is None or not self._editor.fits(optimizer):
                earlier = self._editor
                self._editor = OptimizerControls(optimizer, self._change, self._horizon)
                self._holder.children = (self._editor,)
                self._title.value = html.escape(optimizer.class_in_use.__name__)
                if earlier is not None:
                    close_all(earlier)
            self._editor.rest.layout.display = None if self.more.value else "none"
            occasion = self.group.value, self._rewinds
            self._editor.show(optimizer, occasion)
            if (described := repr(optimizer)) != self._in_code:
                self._in_code, code = described, html.escape(_code(optimizer))
                self.code.value = f'<code title="Click to select">{code}</code>'
            if self._training is not None:
                self._training.layout.display = None if self.more.value else "none"
                self._training.show(view_of(self._live).overrides, occasion)
            self.use.layout.display = None if self._search else "none"
            self.use.disabled = self._search is None or self._search.suggestion is None
            self.find.description = "Back" if self._search else "Find rate"

    def _prepare(self) -> None:
        self._show_controls()
        super()._prepare()

    def _update(self) -> None:
        self._show_controls()
        super()._update()

    def _release(self) -> None:
        self._settings = self._training = None
        super()._release()

    def _strips(self, momenta: Mapping[str, Curve], weights: Mapping[str, Curve]) -> list[Strip]:
        strips = [Strip("Momentum", momenta), Strip("Loss weights", weights, 2)]
        return [
            strip
            for strip in strips
            if any(self.more.value or _varies(curve) for curve in strip.curves.values())
        ]

    def _data(self) -> ScheduleData | RateSearch:
        self._drop_stale_search()
        if (search := self._search) is not None:
            return search
        loss = NOTHING
        applied = dict.fromkeys(self._applied, NOTHING)
        optimizers, now, end = self._bare, 0.0, self._epochs
        edits: tuple[float, ...] = ()
        status = None
        if self._settings is None:
            strips = self._strips({n: momentum([(0, o)], end) for n, o in optimizers.items()}, {})
        else:
            status, history = view_of(self._live).snapshot()
            applied = {
                name: series.curve(history, status) for name, series in self._applied.items()
            }
            optimizers, now, end = status.optimizers, status.epoch, horizon(status)
            loss = self._loss.curve(history, status) if self._loss else NOTHING
            edits = edit_epochs(status)
            strips = self._strips(*self._settings.curves(status, end))
        height = self._height + STRIP * len(strips)
        self.surface.viewport = self.surface.viewport._replace(height=height)
        chosen, points = self.group.value, handles(now, end)
        if self._drag is not None:
            optimizers = {
                **optimizers,
                chosen: changed(optimizers[chosen], {"schedule": self._dragged()}),
            }
        future = np.union1d(np.linspace(now, end, figures.PLANNED_POINTS), points)
        groups = figures.rates(optimizers, status, applied, future)
        grips = Curve(np.array(points), np.array([optimizers[chosen].rate(at) for at in points]))
        log = self.log_axis.value
        return ScheduleData(
            groups,
            chosen,
            now,
            end,
            log,
            edits,
            loss,
            grips,
            self._hover,
            self._held,
            tuple(strips),
        )


def _varies(curve: Curve) -> bool:
    return len(np.unique(curve.values[np.diff(curve.epochs, append=np.inf) > 0])) > 1


def _code(optimizer: Optimizer) -> str:
    try:
        return as_code(optimizer)
    except TypeError:  # A user's class with an argument that has no literal.
        return repr(optimizer)
