"""A run's steps as a bar, with its edits and the chosen step marked."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from matplotlib.lines import Line2D

from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import Sheet

MARGIN = 8
_BAR = 22


class TimelineData(NamedTuple):
    steps_done: int
    end: int
    edits: tuple[tuple[int, str], ...]
    """Each one's step and description."""
    best: int | None
    chosen: int | None


def caption(data: TimelineData) -> str:
    if data.chosen is None:
        return "Timeline: click a step to rewind or fork there"
    here = [text for step, text in data.edits if step == data.chosen]
    if here:
        return f"step {data.chosen:,}, just before {', '.join(here)}"
    return f"step {data.chosen:,}" + ", the best validated" * (data.chosen == data.best)


class TimelineDrawing(Drawing[TimelineData]):
    @staticmethod
    def layout(data: TimelineData) -> Hashable:
        return None

    def __init__(self, sheet: Sheet, data: TimelineData) -> None:
        super().__init__(sheet, data)
        theme = sheet.theme
        sheet.add(Line2D([MARGIN, sheet.width - MARGIN], [_BAR] * 2, color=theme.grid, lw=4))
        styles: list[dict[str, object]] = [
            {"color": theme.colour(0), "lw": 4, "solid_capstyle": "butt"},
            {"color": theme.ink, "ls": "", "marker": "^", "ms": 6, "mew": 0},
            {"color": theme.colour(2), "ls": "", "marker": "*", "ms": 9, "mew": 0},
            {"color": theme.colour(1), "ls": "", "marker": "|", "ms": 13, "mew": 2},
        ]
        self._lines = [sheet.moves(sheet.add(Line2D([], []))) for _ in styles]
        for line, style in zip(self._lines, styles, strict=True):
            line.update(style)
        self._caption = sheet.moves(sheet.note(4, 7))

    def update(self, data: TimelineData) -> None:
        scale = (self.sheet.width - 2 * MARGIN) / data.end
        marks: tuple[Sequence[int | None], ...] = (
            [0, data.steps_done],
            [step for step, _ in data.edits],
            [data.best],
            [data.chosen],
        )
        for line, steps, y in zip(self._lines, marks, (_BAR, _BAR + 7, _BAR, _BAR), strict=True):
            xs = [MARGIN + scale * step for step in steps if step is not None]
            line.set_data(xs, [y] * len(xs))
        self._caption.set_text(self.sheet.fit(caption(data), self.sheet.width - 8))
