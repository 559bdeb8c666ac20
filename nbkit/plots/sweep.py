"""The curves of all of a sweep's trials, with the leaders in colour."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from nbkit.plots.rendering.curves import NOTHING, Curve, limits, time_axes
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import Sheet, number

LEADERS = 5


class TrialCurve(NamedTuple):
    number: int
    label: str
    score: float
    curve: Curve
    """Over steps, as trials' epochs may differ."""


class SweepData(NamedTuple):
    ranking: tuple[TrialCurve, ...]
    metric: str
    steps: int


def _is_log(data: SweepData) -> bool:
    return "loss" in data.metric


def _span(data: SweepData) -> tuple[float, float]:
    return limits((entrant.curve for entrant in data.ranking), _is_log(data), most=100)


class SweepDrawing(Drawing[SweepData]):
    @staticmethod
    def layout(data: SweepData) -> Hashable:
        return data.metric, data.steps, _span(data)

    def __init__(self, sheet: Sheet, data: SweepData) -> None:
        super().__init__(sheet, data)
        theme, left = sheet.theme, max(sheet.width - 250, 0.55 * sheet.width)
        sheet.title(data.metric, left - 12)
        sheet.text(left, 11, "Best so far", weight="bold", size=9)
        axes = time_axes(sheet, data.steps, _span(data), _is_log(data), left, "step")
        self._rest = LineCollection([], colors=theme.faint, linewidths=0.8, alpha=0.45)
        axes.add_collection(sheet.moves(self._rest), autolim=False)
        self._room = sheet.width - left - 20
        self._leaders: list[tuple[Any, ...]] = []
        pitch = min((sheet.height - 34) / LEADERS, 40)
        for place in reversed(range(LEADERS)):  # The best is drawn last, on top.
            colour, top = theme.colour(place), 36 + place * pitch
            parts = (
                axes.plot([], [], color=colour, lw=1.6, marker="o", ms=3.5, mew=0)[0],
                sheet.add(Line2D([left, left + 12], [top, top], color=colour, lw=3)),
                sheet.text(left + 18, top),
                sheet.note(left + 18, top + 14),
            )
            self._leaders.insert(0, tuple(map(sheet.moves, parts)))

    def update(self, data: SweepData) -> None:
        leaders = [entrant for entrant in data.ranking if not np.isnan(entrant.score)][:LEADERS]
        numbers = {entrant.number for entrant in leaders}
        rest = (entrant.curve for entrant in data.ranking if entrant.number not in numbers)
        self._rest.set_segments([np.column_stack(curve) for curve in rest])
        for place, (line, key, title, label) in enumerate(self._leaders):
            entrant = leaders[place] if place < len(leaders) else None
            line.set_data(*(entrant.curve if entrant else NOTHING))
            line.set_markevery([-1] if entrant and len(entrant.curve.values) else None)
            key.set_visible(entrant is not None)
            title.set_text(f"{number(entrant.score)} · trial {entrant.number}" if entrant else "")
            label.set_text(self.sheet.fit(entrant.label, self._room) if entrant else "")
