"""The images with the highest loss, each above its target and its error."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Display, channels_caption
from nbkit.plots.rendering.sheet import SMALL, Box, Sheet, number, shorten_middle

COLUMNS = 4
MARGIN = 18
"""The room on the left for the rows' labels."""
_TOP, _GAP, _CAPTION, _LEGEND = 24, 3, 30, 15


class Sample(NamedTuple):
    """An image's loss, and its crop with the highest loss."""

    name: str
    loss: float
    x: np.ndarray
    output: np.ndarray
    target: np.ndarray
    depth: float = 0.5
    """Where the image lies in a volume. That plane is drawn in the place of the middle one."""
    prefix: str = ""
    """The start of a held-out image's name, which is drawn beside its loss."""


class SamplesData(NamedTuple):
    samples: tuple[Sample, ...]
    excluded: frozenset[str]
    caption: str
    """What was measured or, if there are no samples yet, how far measuring is."""
    display: Display


class SamplesDrawing(Drawing[SamplesData]):
    @staticmethod
    def layout(data: SamplesData) -> Hashable:
        rows = tuple((s.name, repr(s.loss), s.name in data.excluded) for s in data.samples)
        return rows, data.display

    def __init__(self, sheet: Sheet, data: SamplesData) -> None:
        super().__init__(sheet, data)
        end = sheet.title("Hardest images")
        for sample in data.samples[:1]:
            channels = channels_caption(*data.display.scales(sample.x, sample.target))
            end += 8 + sheet.measure(channels := sheet.fit(channels, sheet.width - end - 100))
            sheet.note(end, 11, channels, ha="right")
        self._room = sheet.width - 22 - end
        self._caption = sheet.moves(sheet.note(sheet.width - 14, 11, ha="right"))
        pitch = (sheet.width - MARGIN) / COLUMNS
        has_objects = data.display.targets.objects and bool(data.samples)
        top: float = _TOP + _LEGEND * has_objects
        side = min(pitch - 2 * _GAP, (sheet.height - top - _CAPTION) / 3 - _GAP)
        tops = [top + row * (side + _GAP) for row in range(4)]
        if has_objects:
            tallies = (outlines.tally(sample.output, sample.target) for sample in data.samples)
            outlines.Legend(sheet, MARGIN, _TOP + 4).show(outlines.in_words(*tallies))
        for column, sample in enumerate(data.samples):
            middle = MARGIN + (column + 0.5) * pitch
            for top, (label, shown) in zip(tops, _rows(sample, data.display).items(), strict=False):
                if isinstance(shown, str):
                    text = sheet.fit(shown, pitch - 6, cut=shorten_middle)
                    sheet.text(middle, top + side / 2, text, ha="center", size=SMALL)
                else:
                    sheet.picture(Box(middle - side / 2, top, side, side)).pixels = shown
                if column == 0:
                    sheet.note(9, top + side / 2, label, ha="center", rotation=90)
            name = sheet.fit(sample.name.removeprefix(sample.prefix), pitch - 6, cut=shorten_middle)
            value, prefix = number(sample.loss), sample.prefix
            losses = f"{prefix}loss {value}", prefix + value, prefix.rstrip(": ") or value
            loss = sheet.first_that_fits(losses, pitch - 4)
            sheet.text(middle, tops[3] + 7, name, ha="center", size=SMALL)
            if sample.name in data.excluded:
                sheet.text(middle, tops[3] + 20, "excluded", ha="center", size=SMALL, weight="bold")
            else:
                sheet.note(middle, tops[3] + 20, loss, ha="center")

    def update(self, data: SamplesData) -> None:
        self._caption.set_text(self.sheet.fit(data.caption, self._room))


def _rows(sample: Sample, display: Display) -> dict[str, np.ndarray | str]:
    """Return a sample's pictures by label. A vector, such as a class, is given as text."""
    if (section := display.section).axis == 0:
        display = display.at(section._replace(place=max(section.place + sample.depth - 0.5, 0)))
    inputs, targets = display.scales(sample.x, sample.target)
    rows: dict[str, np.ndarray | str] = {"input": inputs.rgb(sample.x)}
    if sample.target.ndim == 1 and (targets.classes or sample.target.size <= 6):
        return rows | {
            "target": targets.value(sample.target),
            "result": targets.value(sample.output),
        }
    rows["target"] = targets.over(source := inputs.rgb(sample.x), sample.target)
    if sample.output.shape == sample.target.shape or targets.classes:
        return rows | {"error": targets.error(sample.output, sample.target, source)}
    return rows | {"result": targets.rgb(sample.output)}
