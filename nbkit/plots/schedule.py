"""Each optimizer's learning rate, as applied so far and as planned."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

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


def _span(data: ScheduleData) -> tuple[float, float]:
    low, high = limits((curve for rates in data.groups.values() for curve in rates), data.log)
    return max(low, high * 1e-4) if data.log else -0.03 * high, high


class ScheduleDrawing(Drawing[ScheduleData]):
    @staticmethod
    def layout(data: ScheduleData) -> Hashable:
        return tuple(data.groups), data.horizon, _span(data), data.log

    def __init__(self, sheet: Sheet, data: ScheduleData) -> None:
        super().__init__(sheet, data)
        theme, end = sheet.theme, sheet.title("Learning rate")
        colours = {name: theme.colour(index) for index, name in enumerate(data.groups)}
        if len(colours) > 1:
            sheet.legend(end, list(colours.items()), sheet.width - 90)
        self.axes = axes = time_axes(sheet, data.horizon, _span(data), data.log)
        self._present = sheet.moves(axes.axvline(0, color=theme.faint, lw=0.8))
        self._lines = {
            name: [
                sheet.moves(axes.plot([], [], color=colour, **style)[0])
                for style in ({"lw": 1.8}, {"lw": 1.2, "dashes": (3, 2)}, {"marker": "o", "ms": 4})
            ]
            for name, colour in colours.items()
        }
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
        self._now.set_text(f"now {number(data.groups[data.selected].planned.values[0])}")
