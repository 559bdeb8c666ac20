"""Each layer's health over time, and the first layer's filters."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from nbkit.plots.drawing import Drawing
from nbkit.plots.sheet import SMALL, Box, Sheet, number, shorten

_HEADINGS = "gradient norm", "update / weight", "dead units"


class LayerRow(NamedTuple):
    name: str
    optimizer: str
    series: np.ndarray
    """Over time, a column for each of the three headings. NaN where there is no value."""


class LayersData(NamedTuple):
    rows: tuple[LayerRow, ...]
    filters: np.ndarray | None


class LayersDrawing(Drawing[LayersData]):
    @staticmethod
    def layout(data: LayersData) -> Hashable:
        return tuple(row[:2] for row in data.rows)

    def __init__(self, sheet: Sheet, data: LayersData) -> None:
        super().__init__(sheet, data)
        faint, strip = (
            {"size": SMALL, "color": sheet.theme.faint},
            0 if data.filters is None else 40,
        )
        sheet.title("Layers")
        left = 0.36 * sheet.width
        width, pitch = (
            (sheet.width - left) / 3,
            min((sheet.height - 22 - strip) / len(data.rows), 30),
        )
        for column, heading in enumerate(_HEADINGS):
            sheet.text(left + column * width, 11, heading, **faint)
        self._cells = []
        for index, row in enumerate(data.rows):
            top = 22 + index * pitch
            sheet.text(4, top + pitch / 2, shorten(row.name, int(left / 10)), size=SMALL)
            sheet.text(
                0.56 * left, top + pitch / 2, shorten(row.optimizer, int(left / 13)), **faint
            )
            for column in range(3):
                box = Box(left + column * width, top + 2, width - 52, pitch - 4)
                line = sheet.moves(
                    sheet.add(Line2D([], [], color=sheet.theme.colour(column), lw=1))
                )
                text = sheet.moves(
                    sheet.text(box.left + box.width + 3, top + pitch / 2, size=SMALL)
                )
                self._cells.append((index, column, box, line, text))
        self._filters = sheet.moves(
            sheet.picture(Box(70, sheet.height - strip + 2, sheet.width - 76, strip - 4))
        )
        if strip:
            sheet.text(4, sheet.height - strip / 2, "first filters", **faint)

    def update(self, data: LayersData) -> None:
        self._filters.pixels = data.filters
        for index, column, box, line, text in self._cells:
            values = data.rows[index].series[:, column]
            values = values[np.isfinite(values)]
            if len(values) == 0:
                line.set_data([], [])
                text.set_text("–")
                continue
            heights = values  # The share of dead units, from 0 to 1. The others are logarithmic.
            if column < 2:
                logs = np.log10(np.maximum(values, 1e-12))
                heights = 0.5 + (logs - (logs.max() + logs.min()) / 2) / max(np.ptp(logs), 1)
            xs = np.linspace(box.left, box.left + box.width, len(values))
            line.set_data(xs, box.top + box.height * (1 - heights))
            text.set_text(f"{values[-1]:.0%}" if column == 2 else number(values[-1], 2))
