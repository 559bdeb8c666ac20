"""The schedule panel."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np

from nbkit.optim import MultiOptimizer, Optimizer
from nbkit.optim.multi import as_multi
from nbkit.panels.controls import OptimizerControls
from nbkit.panels.series import Thinned, edit_epochs, horizon, natural_length
from nbkit.panels.view import Panel, close_all
from nbkit.plots.curves import NOTHING, Curve
from nbkit.plots.schedule import Rates, ScheduleData, ScheduleDrawing
from nbkit.run import Run

PLANNED_POINTS = 200


class SchedulePanel(Panel):
    """Each optimizer's rate, as applied and as planned, with controls for its arguments.

    The controls change a run from its next step on. Given a bare optimizer they change that, and
    `epochs` says how far to draw.
    """

    drawing = ScheduleDrawing
    alt_text = "The learning rate over the epochs, as applied so far and as planned"

    def __init__(
        self,
        source: Run | Optimizer | MultiOptimizer,
        *,
        epochs: float | None = None,
        height: int = 240,
    ) -> None:
        bare = {} if isinstance(source, Run) else as_multi(source).mapping
        super().__init__(source if isinstance(source, Run) else None, height)
        self._bare = bare
        optimizers = self._optimizers()
        self._epochs = epochs or max(natural_length(o.schedule) for o in optimizers.values())
        self._applied = {name: Thinned(f"learning_rate/{name}") for name in optimizers}
        rates = [optimizer.learning_rate for optimizer in optimizers.values()]
        self.group = widgets.Dropdown(
            options=list(optimizers), description="group", layout={"flex": "0 1 160px"}
        )
        self.group.layout.display = None if len(optimizers) > 1 else "none"
        self.log_axis = _toggle("log axis", max(rates) > 8 * min(rates) > 0)
        self.more = _toggle("more", False)
        self._kind = widgets.HTML(layout={"flex": "1 1 0", "min_width": "0", "overflow": "hidden"})
        self._editor: OptimizerControls | None = None
        self._holder = widgets.VBox()
        self._in_controls: Hashable = None
        for control in self.group, self.log_axis, self.more:
            control.observe(self._chosen, "value")
        header = widgets.HBox([self.group, self._kind, self.log_axis, self.more])
        self._open(self.surface, header, self._holder)

    @property
    def controls(self) -> dict[str, Any]:
        """The chosen group's widgets, by argument."""
        assert self._editor is not None
        return {name: control.field for name, control in self._editor.controls.items()}

    def _optimizers(self) -> Mapping[str, Optimizer]:
        return self._bare if self.run is None else self.run._status.optimizers

    def _horizon(self) -> float:
        return self._epochs if self.run is None else horizon(self.run._status)

    def _version(self) -> Hashable:
        return super()._version(), repr(self._bare)

    def _chosen(self, event: Any) -> None:
        self._show_controls()
        self._hurry()

    def _change(self, name: str, value: Any) -> None:
        if self.run is None:
            optimizer = self._bare[self.group.value]
            setattr(optimizer, name, getattr(optimizer.changed({name: value}), name))
        else:
            self.run._driver.call("edit", "set", self.group.value, {name: value})
        self._show_controls()
        self._hurry()

    def _show_controls(self) -> None:
        with self._lock:
            optimizer = self._optimizers()[self.group.value]
            if self._editor is None or self._editor.kind is not type(optimizer):
                earlier, self._in_controls = self._editor, None
                self._editor = OptimizerControls(optimizer, self._change, self._horizon)
                self._holder.children = (self._editor,)
                self._kind.value = type(optimizer).__name__
                if earlier is not None:
                    close_all(earlier)
            self._editor.rest.layout.display = None if self.more.value else "none"
            # Only on a change, or each frame would undo what somebody is typing.
            if (described := (self.group.value, repr(optimizer))) != self._in_controls:
                self._in_controls = described
                self._editor.show(optimizer)

    def _prepare(self) -> None:
        self._show_controls()
        super()._prepare()

    def _update(self) -> None:
        self._show_controls()
        super()._update()

    def _data(self) -> ScheduleData:
        applied = dict.fromkeys(self._applied, NOTHING)
        optimizers, now, end = self._bare, 0.0, self._epochs
        edits: tuple[float, ...] = ()
        frozen: frozenset[str] = frozenset()
        if self.run is not None:
            status, history = self.run._driver.snapshot()
            applied = {
                name: series.curve(history, status) for name, series in self._applied.items()
            }
            optimizers, now, end = status.optimizers, status.epoch, horizon(status)
            edits, frozen = edit_epochs(status), status.frozen
        future = np.linspace(now, end, PLANNED_POINTS)
        groups = {}
        for name, optimizer in optimizers.items():
            planned = [0.0 if name in frozen else optimizer.rate(e) for e in future.tolist()]
            groups[name] = Rates(applied[name], Curve(future, np.array(planned)))
        return ScheduleData(groups, self.group.value, now, end, self.log_axis.value, edits)


def _toggle(label: str, value: bool) -> Any:
    return widgets.Checkbox(
        value, description=label, indent=False, layout={"width": "auto", "flex": "none"}
    )
