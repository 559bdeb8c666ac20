"""An image with its labels and the prediction over it, under the names of the classes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import Box, Sheet


class PaintingData(NamedTuple):
    name: str
    step: int
    classes: tuple[tuple[str, str], ...]
    """Each one's name and colour."""
    picture: np.ndarray


class PaintingDrawing(Drawing[PaintingData]):
    @staticmethod
    def layout(data: PaintingData) -> Hashable:
        return data.name, data.classes

    def __init__(self, sheet: Sheet, data: PaintingData) -> None:
        super().__init__(sheet, data)
        sheet.title(data.name, sheet.width - 100)
        self._caption = sheet.moves(sheet.note(sheet.width - 14, 11, ha="right"))
        self._picture = sheet.moves(sheet.picture(Box(4, 42, sheet.width - 18, sheet.height - 46)))
        left = 4.0
        for number, (name, colour) in enumerate(data.classes):
            name = sheet.fit(name, 140)
            if (right := left + 24 + sheet.measure(name)) > sheet.width - 70:
                sheet.note(left, 30, f"and {len(data.classes) - number} more")
                break
            sheet.text(left, 30, "■", color=colour)
            sheet.note(left + 13, 30, name)
            left = right

    def update(self, data: PaintingData) -> None:
        self._picture.pixels = data.picture
        self._caption.set_text(f"step {data.step:,}")
