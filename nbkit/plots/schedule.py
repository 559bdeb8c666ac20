"""Each optimizer's learning rate, as applied so far and as planned, above other settings."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from nbkit.plots.rendering.curves import Curve, EditMarks, limits, round_up, time_axes
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import SMALL, Box, Sheet, number, shorten_middle

STRIP = 56
"""The height of each small plot under the rates."""


class Rates(NamedTuple):
    applied: Curve
    planned: Curve
    """It starts at the present."""


class Strip(NamedTuple):
    """A setting other than the rate, over all the epochs."""

    title: str
    curves: Mapping[str, Curve]
    first_colour: int = 0

    @property
    def top(self) -> float:
        values = np.concatenate([curve.values for curve in self.curves.values()])
        return round_up(float(np.nanmax(values, initial=0)) or 1, (1, 2, 5))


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
    strips: tuple[Strip, ...] = ()


def _span(data: ScheduleData) -> tuple[float, float]:
    if data.held is not None:
        return data.held
    low, high = limits((curve for rates in data.groups.values() for curve in rates), data.log)
    return max(low, high * 1e-4) if data.log else -0.03 * high, high


class _StripDrawing:
    def __init__(self, sheet: Sheet, strip: Strip, horizon: float, top: float) -> None:
        theme = sheet.theme
        sheet.text(4, top + 8, strip.title, weight="bold", size=SMALL)
        colours = [theme.colour(strip.first_colour + i) for i in range(len(strip.curves))]
        entries = list(zip(strip.curves, colours, strict=True)) if len(colours) > 1 else []
        left = 4 + sheet.measure(strip.title, bold=True)
        right = sheet.width - 22 - min(36 * len(colours), sheet.width / 4)
        end = sheet.legend(left, entries, right, top + 8, shorten_middle).end
        self._sheet, self._room = sheet, sheet.width - 22 - end
        axes = sheet.axes(Box(52, top + 19, sheet.width - 66, STRIP - 24))
        axes.set(xlim=(0, horizon), ylim=(-0.08 * strip.top, 1.08 * strip.top))
        axes.set_yticks([0, strip.top])
        axes.tick_params(labelbottom=False)
        self._present = sheet.moves(axes.axvline(0, color=theme.faint, lw=0.8))
        self._lines = [sheet.curve(axes, color=c, lw=1.4) for c in colours]
        self._values = sheet.moves(sheet.text(sheet.width - 14, top + 8, ha="right", size=SMALL))

    def update(self, strip: Strip, now: float, shown: float) -> None:
        self._present.set_xdata([now] * 2)
        for line, curve in zip(self._lines, strip.curves.values(), strict=True):
            line.set_data(*curve)
        values = (number(float(np.interp(shown, *curve))) for curve in strip.curves.values())
        self._values.set_text(self._sheet.fit(", ".join(values), self._room))


class ScheduleDrawing(Drawing[ScheduleData]):
    @staticmethod
    def layout(data: ScheduleData) -> Hashable:
        strips = tuple((strip.title, tuple(strip.curves), strip.top) for strip in data.strips)
        has_loss = len(data.loss.values) > 0
        return tuple(data.groups), data.horizon, _span(data), data.log, has_loss, strips

    def __init__(self, sheet: Sheet, data: ScheduleData) -> None:
        super().__init__(sheet, data)
        theme, end = sheet.theme, sheet.title("Learning rate")
        colours = {name: theme.colour(index) for index, name in enumerate(data.groups)}
        entries = list(colours.items()) if len(colours) > 1 else []
        entries += [("loss", theme.faint)] * bool(len(data.loss.values))
        self._legend = sheet.legend(end, entries, sheet.width - 90, cut=shorten_middle)
        sheet.moving += self._legend.artists
        self._room = sheet.width - 22 - end
        bottom = sheet.height - STRIP * len(data.strips)
        self.axes = axes = time_axes(sheet, data.horizon, _span(data), data.log, bottom=bottom)
        self._strips = [
            _StripDrawing(sheet, strip, data.horizon, bottom + STRIP * index)
            for index, strip in enumerate(data.strips)
        ]
        self._loss = sheet.curve(axes, color=theme.faint, lw=0.7, alpha=0.6)
        self._loss.set_transform(axes.get_xaxis_transform())
        self._hover = sheet.moves(axes.axvline(0, color=theme.faint, lw=0.6, dashes=(2, 2)))
        self._present = sheet.moves(axes.axvline(0, color=theme.faint, lw=0.8))
        self._lines = {
            name: [
                sheet.curve(axes, color=colour, **style)
                for style in ({"lw": 1.8}, {"lw": 1.2, "dashes": (3, 2)}, {"marker": "o", "ms": 4})
            ]
            for name, colour in colours.items()
        }
        self._handles = sheet.curve(axes, marker="o", ls="", ms=5.5, mfc=theme.paper, mew=1.3)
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
        for drawing, strip in zip(self._strips, data.strips, strict=True):
            drawing.update(strip, data.epoch, data.epoch if data.hover is None else data.hover)
        self._edits.update(data.edits)
        self._handles.set(data=data.handles, mec=self._colours[data.selected])
        logs = np.log(np.maximum(data.loss.values, 1e-30))  # On a scale of its own.
        heights = (logs - logs.min(initial=np.inf)) / (np.ptp(logs) or 1) if len(logs) else logs
        self._loss.set_data(data.loss.epochs, 0.05 + 0.9 * heights)
        self._hover.set(xdata=[data.hover or 0] * 2, visible=data.hover is not None)
        self._now.set_text(text := self.sheet.fit(readout(data), self._room))
        for artist in self._legend.artists:  # The pointer's readout may need the legend's place.
            artist.set_visible(self._legend.end + self.sheet.measure(text) <= self.sheet.width - 20)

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
