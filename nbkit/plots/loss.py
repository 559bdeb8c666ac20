"""Training and validation loss over time."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from nbkit.plots.curves import Curve, EditMarks, limits, time_axes
from nbkit.plots.drawing import Drawing
from nbkit.plots.sheet import SMALL, Sheet, number


class LossData(NamedTuple):
    training: Curve
    """Means over neighbouring steps."""
    validation: Curve
    horizon: float
    edits: tuple[float, ...]


def _is_log(data: LossData) -> bool:
    return bool((data.training.values > 0).all())


class LossDrawing(Drawing[LossData]):
    @staticmethod
    def layout(data: LossData) -> Hashable:
        log = _is_log(data)
        return data.horizon, limits(data[:2], log, 1e5), log, len(data.validation.values) > 0

    def __init__(self, sheet: Sheet, data: LossData) -> None:
        super().__init__(sheet, data)
        theme, log = sheet.theme, _is_log(data)
        entries = [("training", theme.colour(0)), ("held out", theme.colour(1))]
        shown = entries if len(data.validation.values) else entries[:1]
        sheet.legend(sheet.title("Loss"), shown, sheet.width - 100)
        axes = time_axes(sheet, data.horizon, limits(data[:2], log, 1e5), log)
        self._training = sheet.moves(axes.plot([], [], color=theme.colour(0), lw=1)[0])
        self._validation = sheet.moves(axes.plot([], [], color=theme.colour(1), lw=1.6)[0])
        self._edits = EditMarks(sheet, axes)
        self._now = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))

    def update(self, data: LossData) -> None:
        self._training.set_data(*data.training)
        self._validation.set_data(*data.validation)
        self._validation.set_marker("o" if len(data.validation.values) < 3 else "")
        self._edits.update(data.edits)
        latest = [number(curve.values[-1]) for curve in data[:2] if len(curve.values)]
        self._now.set_text(" / ".join(latest))
