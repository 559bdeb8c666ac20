"""Several runs' loss curves and reconstructions, side by side."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from nbkit.plots.curves import Curve, limits, time_axes
from nbkit.plots.drawing import Drawing
from nbkit.plots.sheet import SMALL, Box, Sheet, shorten


class ComparedRun(NamedTuple):
    label: str
    curve: Curve
    output: np.ndarray
    psnr: float | None
    unit: str


class CompareData(NamedTuple):
    runs: tuple[ComparedRun, ...]
    held_out: bool
    """Whether the curves are of the validation loss."""
    horizon: float


def _span(data: CompareData) -> tuple[float, float]:
    return limits((run.curve for run in data.runs), log=True, most=300)


class CompareDrawing(Drawing[CompareData]):
    @staticmethod
    def layout(data: CompareData) -> Hashable:
        return tuple(run.label for run in data.runs), data.held_out, data.horizon, _span(data)

    def __init__(self, sheet: Sheet, data: CompareData) -> None:
        super().__init__(sheet, data)
        sheet.title("Held-out loss" if data.held_out else "Training loss")
        count, room = len(data.runs), 0.5 * sheet.width

        def side_for(columns: int) -> float:
            return min(room / columns - 6, (sheet.height - 4) / math.ceil(count / columns) - 30)

        columns = max(range(1, count + 1), key=side_for)
        side, pitch = max(side_for(columns), 8), room / columns
        axes = time_axes(sheet, data.horizon, _span(data), True, sheet.width - room)
        self._parts = []
        for index, run in enumerate(data.runs):
            colour = sheet.theme.colour(index)
            left = sheet.width - room + index % columns * pitch
            top = 4 + index // columns * (side + 30)
            sheet.add(Line2D([left, left + 8], [top + side + 8] * 2, color=colour, lw=3))
            sheet.text(
                left + 13, top + side + 8, shorten(run.label, int(pitch / 5.6) - 2), size=SMALL
            )
            self._parts.append(
                (
                    sheet.moves(axes.plot([], [], color=colour, lw=1.4)[0]),
                    sheet.moves(sheet.picture(Box(left, top, side, side))),
                    sheet.moves(
                        sheet.text(left + 13, top + side + 20, size=SMALL, color=sheet.theme.faint)
                    ),
                )
            )

    def update(self, data: CompareData) -> None:
        for (line, picture, score), run in zip(self._parts, data.runs, strict=True):
            line.set_data(*run.curve)
            picture.pixels = run.output
            score.set_text("" if run.psnr is None else f"{run.psnr:.1f}{run.unit}")
