"""Each optimizer's learning rate, as applied so far and as planned."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nbkit.plots.curves import Curve, EditMarks, limits, time_axes
from nbkit.plots.drawing import Drawing
from nbkit.plots.sheet import SMALL, Sheet, number


class Rates(NamedTuple):
    applied: Curve
    planned: Curve
    """It starts at the present."""


class ScheduleData(NamedTuple):
    groups: dict[str, Rates]
    selected: str
    epoch: float
    horizon: float
    log: bool
    edits: tuple[float, ...]
    loss: Curve
    handles: Curve
    """The chosen group's points that can be dragged."""
    hover: float | None
    held: tuple[float, float] | None
    """The rate axis's limits during a drag, when they must not move."""


def _span(data: ScheduleData) -> tuple[float, float]:
    if data.held is not None:
        return data.held
    low, high = limits((curve for rates in data.groups.values() for curve in rates), data.log)
    return max(low, high * 1e-4) if data.log else -0.03 * high, high


class ScheduleDrawing(Drawing[ScheduleData]):
    @staticmethod
    def layout(data: ScheduleData) -> Hashable:
        return tuple(data.groups), data.horizon, _span(data), data.log, len(data.loss.values) > 0

    def __init__(self, sheet: Sheet, data: ScheduleData) -> None:
        super().__init__(sheet, data)
        theme, end = sheet.theme, sheet.title("Learning rate")
        colours = {name: theme.colour(index) for index, name in enumerate(data.groups)}
        entries = list(colours.items()) if len(colours) > 1 else []
        sheet.legend(
            end, entries + [("loss", theme.faint)] * bool(len(data.loss.values)), sheet.width - 90
        )
        self.axes = axes = time_axes(sheet, data.horizon, _span(data), data.log)
        self._loss = sheet.moves(axes.plot([], [], color=theme.faint, lw=0.7, alpha=0.6)[0])
        self._loss.set_transform(axes.get_xaxis_transform())
        self._hover = sheet.moves(axes.axvline(0, color=theme.faint, lw=0.6, dashes=(2, 2)))
        self._present = sheet.moves(axes.axvline(0, color=theme.faint, lw=0.8))
        self._lines = {
            name: [
                sheet.moves(axes.plot([], [], color=colour, **style)[0])
                for style in ({"lw": 1.8}, {"lw": 1.2, "dashes": (3, 2)}, {"marker": "o", "ms": 4})
            ]
            for name, colour in colours.items()
        }
        self._handles = sheet.moves(axes.plot([], [], "o", ms=5.5, mfc=theme.paper, mew=1.3)[0])
        self._colours = colours
        self._edits = EditMarks(sheet, axes)
        self._now = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))

    def update(self, data: ScheduleData) -> None:
        self._present.set_xdata([data.epoch] * 2)
        for name, (applied, planned, dot) in self._lines.items():
            rates = data.groups[name]
            applied.set_data(*rates.applied)
            planned.set_data(*rates.planned)
            dot.set_data(rates.planned.epochs[:1], rates.planned.values[:1])
        self._edits.update(data.edits)
        self._handles.set(data=data.handles, mec=self._colours[data.selected])
        logs = np.log(np.maximum(data.loss.values, 1e-30))  # On a scale of its own.
        heights = (logs - logs.min(initial=np.inf)) / (np.ptp(logs) or 1) if len(logs) else logs
        self._loss.set_data(data.loss.epochs, 0.05 + 0.9 * heights)
        self._hover.set(xdata=[data.hover or 0] * 2, visible=data.hover is not None)
        self._now.set_text(readout(data))

    def to_data(self, x: float, y: float) -> tuple[float, float]:
        """The epoch and rate at a place in the frame."""
        epoch, rate = (self.sheet.transform - self.axes.transData).transform((x, y))
        return float(epoch), float(rate)

    def to_frame(self, curve: Curve) -> np.ndarray:
        return (self.axes.transData - self.sheet.transform).transform(np.column_stack(curve))


def readout(data: ScheduleData) -> str:
    applied, planned = data.groups[data.selected]
    if data.hover is None:
        return f"now {number(planned.values[0])}"
    curve = applied if data.hover < data.epoch and len(applied.values) else planned
    text = f"epoch {data.hover:.3g}: {number(float(np.interp(data.hover, *curve)))}"
    if data.hover <= data.epoch and len(data.loss.values):
        text += f", loss {number(float(np.interp(data.hover, *data.loss)))}"
    return text
