"""One slot of the loader, close up."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from nbkit.backend.windows import to_float
from nbkit.batches.batches import CropSource
from nbkit.batches.loading.loader import Slot
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Display, channels_caption, side_by_side
from nbkit.plots.rendering.sheet import DPI, SMALL, Box, Sheet, number, shorten_middle

CROPS = 8


class SlotData(NamedTuple):
    slot: Slot
    """With all its samples."""
    crop: int
    source: CropSource | None
    display: Display


class SlotDrawing(Drawing[SlotData]):
    detail = ": one slot, close up"

    @staticmethod
    def layout(data: SlotData) -> Hashable:
        return data.slot.index, data.slot.batch, data.crop, data.display

    def __init__(self, sheet: Sheet, data: SlotData) -> None:
        super().__init__(sheet, data)
        slot, theme, half = data.slot, sheet.theme, 0.6 * sheet.width
        end = sheet.title(f"Slot {slot.index}, batch {slot.batch:,}", half - 10)
        side = min((half - 50) / CROPS, (sheet.height - 90) / 2)
        self.crops = [
            Box(44 + i * side, 24, side - 2, 2 * side)
            for i in range(min(CROPS, len(slot.samples[0])))
        ]
        ranges, histograms = [], []
        strips = [side_by_side(samples[:CROPS]) for samples in slot.samples]
        scales = data.display.scales(strips[0], strips[1] if len(strips) > 1 else None)
        sheet.note(end + 8, 11, sheet.fit(channels_caption(*scales), half - end - 14))
        for row, (label, samples) in enumerate(
            zip(("input", "target"), slot.samples, strict=False)
        ):
            sheet.text(4, 24 + (row + 0.5) * side, label, size=SMALL, color=theme.colour(row))
            for box, sample in zip(self.crops, samples, strict=False):
                place = Box(box.left, 24 + row * side, side - 2, side - 2)
                sheet.picture(place).pixels = scales[row].rgb(np.asarray(sample))
            values = samples[np.isfinite(samples)].astype(np.float32)
            low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
            ranges.append(f"{label} {number(low)} to {number(high)}")
            histograms.append(np.histogram(values, 48))
        self._chart(histograms, Box(44, 44 + 2 * side, half - 54, sheet.height - 64 - 2 * side))
        sheet.note(4, 34 + 2 * side, sheet.fit(", ".join(ranges), half - 8))
        if data.source is not None:
            self._outline(self.crops[data.crop]._replace(height=2 * side - 2))
            self._show_source(
                data.source, data.display, Box(half, 24, sheet.width - half - 6, sheet.height - 28)
            )

    def _chart(self, histograms: list[tuple[np.ndarray, np.ndarray]], box: Box) -> None:
        """Draw histograms without an Axes, which would double the time from click to picture."""
        sheet, bottom = self.sheet, box.top + box.height
        low = min(float(edges[0]) for _, edges in histograms)
        high = max(float(edges[-1]) for _, edges in histograms)
        for tick in MaxNLocator(max(int(box.width / 60), 2), steps=[1, 2, 5, 10]).tick_values(
            low, high
        ):
            if low <= tick <= high:
                x = box.left + box.width * (tick - low) / (high - low)
                sheet.add(Line2D([x, x], [box.top, bottom], color=sheet.theme.grid, lw=0.75))
                sheet.note(x, bottom + 9, number(tick, 6), ha="center")
        for row, (counts, edges) in enumerate(histograms):
            xs = box.left + box.width * (edges.repeat(2) - low) / (high - low)
            shares = np.pad(counts.repeat(2), 1) / max(counts.max(), 1)
            sheet.add(
                Line2D(xs, bottom - 0.95 * box.height * shares, color=sheet.theme.colour(row), lw=1)
            )

    def _outline(self, box: Box) -> None:
        colour = self.sheet.theme.colour(4)
        self.sheet.add(Rectangle(box[:2], box.width, box.height, fill=False, ec=colour, lw=1.5))

    def _show_source(self, source: CropSource, display: Display, box: Box) -> None:
        name = self.sheet.fit(source.name, box.width, cut=shorten_middle)
        self.sheet.text(box.left, 11, name, size=SMALL)
        rows, columns = source.pixels.shape[:2]
        every = max(
            int(max(rows / box.height, columns / box.width) / self.sheet.figure.dpi * DPI), 1
        )
        values = to_float(source.pixels[::every, ::every])
        self.sheet.picture(box).pixels = display.fitted(display.inputs, values).rgb(values)
        zoom = min(box.width / columns, box.height / rows)
        top, left, height, width = (zoom * value for value in source.window)
        self._outline(Box(box.left + left, box.top + top, width, height))

    def update(self, data: SlotData) -> None:
        pass
