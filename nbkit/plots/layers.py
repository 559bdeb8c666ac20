"""Each layer's health over time, and the first layer's filters.

Rows never shrink. If they do not all fit, some are shown, under a bar for every layer.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import SMALL, Box, Sheet, number

_HEADINGS = "gradient norm", "update / weight", "dead units"
_SHORT_HEADINGS = "gradient", "update", "dead units"
_DEAD = 2
"""The column that is a share from 0 to 1. The others are logarithmic."""
TITLE, FILTERS, BAR = 22, 40, 27
"""The heights in pixels of the title, of the filters, and of each heading's bars."""
LEAST_PITCH, MOST_PITCH = 16, 30
ALWAYS_SHOWN = 16
"""A live panel grows to show up to this many rows at once."""
_ABOVE_ROWS = TITLE + 3 * BAR + 22
"""Where the rows begin, under the bars."""


class LayerRow(NamedTuple):
    name: str
    optimizer: str
    series: np.ndarray
    """For each step, a column for each of the three headings. NaN where there is no value."""


class Filters(NamedTuple):
    pixels: np.ndarray
    channels: str
    """Which input channels are drawn, unless that is all of them."""


class LayersData(NamedTuple):
    rows: tuple[LayerRow, ...]
    steps: np.ndarray
    filters: Filters | None
    first: int
    """The first row to show, if they do not all fit."""
    updated: int = -1
    """The index of the step whose updates are shown as the latest."""

    def latest(self, row: LayerRow) -> np.ndarray:
        gradient, _, dead = row.series[-1]
        return np.array([gradient, row.series[self.updated, 1], dead])

    @property
    def remark(self) -> str:
        return "" if self.updated == -1 else f"updates at step {self.steps[self.updated]:,}"


def least_height(count: int) -> int:
    """Return the height that a panel needs for so many layers."""
    if count <= ALWAYS_SHOWN:
        return TITLE + count * LEAST_PITCH + FILTERS
    return _ABOVE_ROWS + 10 * LEAST_PITCH + FILTERS


def rows_shown(count: int, height: float) -> int:
    if TITLE + count * LEAST_PITCH + FILTERS <= height:
        return count
    return min(max(int((height - _ABOVE_ROWS - FILTERS) // LEAST_PITCH), 1), count)


def bars_box(width: float) -> Box:
    return Box(112, TITLE, width - 118, 3 * BAR)


def _text(column: int, value: float) -> str:
    return "–" if np.isnan(value) else f"{value:.0%}" if column == _DEAD else number(value, 2)


def _tail(name: str, most: int) -> str:
    """Return a path shortened at its start, since its end tells it from its neighbours."""
    return name if len(name) <= most else "…" + name[len(name) - max(most - 1, 1) :]


class _Bars:
    """The latest values of all layers, from the input on the left, and a frame around the rows."""

    def __init__(self, sheet: Sheet, count: int, shown: int) -> None:
        self._box = box = bars_box(sheet.width)
        self._pitch, theme = box.width / count, sheet.theme
        self._frame = Rectangle(
            (0, box.top), shown * self._pitch, box.height + 1, fc=theme.grid, ec=theme.faint, lw=0.6
        )
        sheet.moves(sheet.add(self._frame))
        self._parts = []
        for column, heading in enumerate(_HEADINGS):
            bottom, colour = box.top + (column + 1) * BAR, theme.colour(column)
            sheet.add(Line2D([box.left, box.left + box.width], [bottom] * 2, c=theme.grid, lw=1))
            sheet.note(4, bottom - 19, heading)
            bars = PolyCollection([], facecolors=colour, linewidths=0, snap=False)
            span = sheet.text(4, bottom - 7, size=SMALL)
            self._parts.append((sheet.moves(sheet.add(bars)), sheet.moves(span)))

    def update(self, latest: np.ndarray, first: int) -> None:
        box, pitch = self._box, self._pitch
        self._frame.set_x(box.left + first * pitch)
        for column, (bars, span) in enumerate(self._parts):
            values = latest[:, column]
            known = values[np.isfinite(values)]
            ends = (_text(column, end(known)) for end in (np.min, np.max))
            span.set_text(" to ".join(dict.fromkeys(ends)) if len(known) else "–")
            (drawn,) = np.nonzero(np.isfinite(values) & (values > 0))
            heights = values[drawn]
            if column != _DEAD and len(drawn):
                logs = np.log10(heights)
                heights = 1 - 0.9 * (logs.max() - logs) / max(np.ptp(logs), 1)
            left, bottom = (
                box.left + drawn * pitch,
                np.full(len(drawn), box.top + (column + 1) * BAR),
            )
            right, top = left + pitch - (pitch > 4), bottom - np.maximum((BAR - 4) * heights, 1)
            corners = [(left, bottom), (left, top), (right, top), (right, bottom)]
            bars.set_verts(list(np.transpose(corners, (2, 0, 1))))


class LayersDrawing(Drawing[LayersData]):
    @staticmethod
    def layout(data: LayersData) -> Hashable:
        return tuple(row[:2] for row in data.rows), data.remark

    def __init__(self, sheet: Sheet, data: LayersData) -> None:
        super().__init__(sheet, data)
        theme, count = sheet.theme, len(data.rows)
        shown, strip = rows_shown(count, sheet.height), 0 if data.filters is None else FILTERS
        self._bars = None if shown == count else _Bars(sheet, count, shown)
        top = _ABOVE_ROWS if self._bars else TITLE
        after_title = sheet.title("Layers") + 8
        # One optimizer for all is named once, which leaves its column to the layers' names.
        optimizers = {row.optimizer for row in data.rows}
        remarks = [data.remark] * bool(data.remark) + [*optimizers] * (len(optimizers) == 1)
        remarks += [f"all {count:,}, from the input on the left"] * (shown < count)
        left = max(0.36 * sheet.width, min(sheet.width - 300, 0.45 * sheet.width))
        room = (sheet.width if self._bars else left) - after_title
        sheet.note(after_title, 11, sheet.fit(" · ".join(remarks), room - 4))
        widest = min(max(map(sheet.measure, optimizers)), 60, left / 3)
        self._optimizer_room = 0 if len(optimizers) == 1 else widest
        names_end = left - 11 - self._optimizer_room
        self._name_room = names_end - 8
        width, pitch = (
            (sheet.width - left) / 3,
            min((sheet.height - top - strip) / shown, MOST_PITCH),
        )
        for column, heading in enumerate(_HEADINGS if width > 90 else _SHORT_HEADINGS):
            sheet.note(left + column * width, top - 10, heading)
        self._range = sheet.moves(sheet.note(4, top - 10))
        self._lines, self._dots = [], []
        for column in range(3):
            lines = LineCollection([], colors=theme.colour(column), linewidths=1)
            dots = Line2D([], [], ls="", marker="o", ms=2.5, mew=0, color=theme.colour(column))
            self._lines.append(sheet.moves(sheet.add(lines)))
            self._dots.append(sheet.moves(sheet.add(dots)))
        self._rows = []
        for place in range(shown):
            y = top + (place + 0.5) * pitch
            boxes = [
                Box(left + c * width, y - pitch / 2 + 2, width - 52, pitch - 4) for c in range(3)
            ]
            texts = [sheet.text(4, y, size=SMALL), sheet.note(names_end, y)]
            texts += [sheet.text(box.left + box.width + 4, y, size=SMALL) for box in boxes]
            self._rows.append((boxes, list(map(sheet.moves, texts))))
        self._filters = sheet.moves(
            sheet.picture(Box(70, sheet.height - strip + 2, sheet.width - 76, strip - 4))
        )
        if data.filters is not None:
            words = ["first filters", *data.filters.channels.split(maxsplit=1)]
            for index, line in enumerate(words):
                sheet.note(4, sheet.height - strip / 2 + 12 * index - 6 * (len(words) - 1), line)

    def update(self, data: LayersData) -> None:
        self._filters.pixels = data.filters and data.filters.pixels
        shown = len(self._rows)
        first = min(data.first, len(data.rows) - shown)
        if self._bars:
            self._bars.update(np.array(list(map(data.latest, data.rows))), first)
            self._range.set_text(f"{first + 1:,} to {first + shown:,}")
        across = 1 - (data.steps[-1] - data.steps) / max(np.ptp(data.steps), 1)
        curves: list[list[np.ndarray]] = [[], [], []]
        for row, (boxes, (name, optimizer, *texts)) in zip(
            data.rows[first:], self._rows, strict=False
        ):
            name.set_text(self.sheet.fit(row.name, self._name_room, cut=_tail))
            if self._optimizer_room:
                optimizer.set_text(self.sheet.fit(row.optimizer, self._optimizer_room))
            for column, (box, text) in enumerate(zip(boxes, texts, strict=True)):
                values = row.series[:, column]
                text.set_text(_text(column, data.latest(row)[column]))
                drawn = np.isfinite(values) & ((values > 0) | (column == _DEAD))
                if not drawn.any():
                    continue
                heights = values[drawn]
                if column != _DEAD:
                    logs = np.log10(heights)
                    heights = 0.5 + (logs - (logs.max() + logs.min()) / 2) / max(np.ptp(logs), 1)
                points = box.left + box.width * across[drawn], box.top + box.height * (1 - heights)
                curves[column].append(np.column_stack(points))
        for lines, dots, drawn_curves in zip(self._lines, self._dots, curves, strict=True):
            lines.set_segments(drawn_curves)
            dots.set_data(*np.reshape([curve[-1] for curve in drawn_curves], (-1, 2)).T)
