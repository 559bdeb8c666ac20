"""A classifier's confusion matrix, beside pictures of its worst mistakes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgb

from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Display, Scale, channels_caption
from nbkit.plots.rendering.section import MIDDLE, Section
from nbkit.plots.rendering.sheet import SMALL, Box, Sheet, shorten_middle

MOST_CLASSES = 12
"""Of more classes, those that are most often confused are shown, and the rest as one."""
_TOP, _LINE, _CAPTION, _LEAST_SIDE = 40, 12, 27, 64


class Mistake(NamedTuple):
    name: str
    true: int
    found: int
    probability: float
    """That the model gave to the class that it found."""
    sample: np.ndarray | None
    """None if it is no image or volume."""


class Confusion(NamedTuple):
    """How a model at one step classifies some samples."""

    step: int
    samples: str
    """A few words on which they are, such as "held out"."""
    classes: tuple[str, ...]
    pairs: np.ndarray
    """For each sample, its class and the one that was found."""
    mistakes: tuple[Mistake, ...]
    """Those where the true class had the least probability, worst first."""
    display: Display

    def picture(self, mistake: Mistake, section: Section = MIDDLE) -> np.ndarray | None:
        """Return a mistake's sample as 8-bit RGB, if it can be drawn."""
        if (x := mistake.sample) is None:
            return None
        display = self.display.at(section)
        return display.fitted(display.inputs, x).rgb(x)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return next((m.sample.shape for m in self.mistakes if m.sample is not None), ())

    @property
    def channels(self) -> str:
        """Which channels the pictures show, unless that is all of them."""
        return channels_caption(Scale(depth=self.sample_shape[-1] if self.sample_shape else 0))

    def matrix(self, most: int = MOST_CLASSES) -> tuple[list[str], np.ndarray]:
        """Return some names, and the counts with a row for each true class."""
        count, names = len(self.classes), list(self.classes)
        places = np.arange(count)
        if count > most:
            wrong = self.pairs[self.pairs[:, 0] != self.pairs[:, 1]]
            errors = np.bincount(wrong.ravel(), minlength=count)
            kept = np.sort(np.argsort(-errors, kind="stable")[: most - 1])
            places = np.full(count, most - 1)
            places[kept] = np.arange(most - 1)
            names = [*(names[index] for index in kept), f"{count - most + 1:,} others"]
        counts = np.zeros((len(names),) * 2, int)
        np.add.at(counts, tuple(places[self.pairs].T), 1)
        return names, counts


class ConfusionData(NamedTuple):
    confusion: Confusion | None
    """None until the first has been measured."""
    first: int = 0
    """The number of mistakes to pass over."""
    section: Section = MIDDLE


class ConfusionDrawing(Drawing[ConfusionData]):
    @staticmethod
    def layout(data: ConfusionData) -> Hashable:
        if (shown := data.confusion) is None:
            return None
        return shown.step, shown.pairs.tobytes(), tuple(m[:4] for m in shown.mistakes), data[1:]

    def __init__(self, sheet: Sheet, data: ConfusionData) -> None:
        super().__init__(sheet, data)
        self._readouts: list[tuple[Box, str]] = []
        self.page = 1
        """The number of mistakes that there is room for."""
        end = sheet.title("Classes")
        if (shown := data.confusion) is None:
            sheet.message("Classifying…")
            return
        right, total = int((shown.pairs[:, 0] == shown.pairs[:, 1]).sum()), len(shown.pairs)
        score = f"{right:,} of {total:,} right, {shown.samples}, step {shown.step:,}"
        fitted = sheet.fit(score, room := sheet.width - end - 22)
        sheet.note(sheet.width - 14, 11, fitted, ha="right")
        sheet.note(end + 8, 11, sheet.fit(shown.channels, room - sheet.measure(fitted) - 8))
        self.detail = f": {score}"
        left = self._draw_matrix(shown)
        self._draw_mistakes(shown, data.first, data.section, left + 14)

    def _draw_matrix(self, shown: Confusion) -> float:
        """Shade each count by its share of its row. Return the x at which the matrix ends."""
        sheet, theme = self.sheet, self.sheet.theme
        longest = min(max(map(sheet.measure, shown.classes)), sheet.width / 7, sheet.height / 4)
        margin = 8 + max(longest, sheet.measure("others"))
        side = min(0.53 * sheet.width - margin - 14, sheet.height - _TOP - margin)
        names, counts = shown.matrix(int(np.clip(side // _LINE, 2, MOST_CLASSES)))
        side = min(max(side, len(names)), 64 * len(names))
        left, cell = margin + 16, side / len(names)
        labels = [sheet.fit(name, margin - 6, cut=shorten_middle) for name in names]
        is_upright = max(map(sheet.measure, labels)) < cell - 3
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        paper, hit, miss = (np.array(to_rgb(c)) for c in (theme.grid, *theme.series[:2]))
        hues = np.where(np.eye(len(names), dtype=bool)[..., None], hit, miss)
        strength = np.where(counts > 0, 0.15 + 0.85 * shares, 0)[..., None]
        colours = paper + (hues - paper) * strength
        sheet.picture(Box(left, _TOP, side, side)).pixels = (255 * colours).astype(np.uint8)
        sheet.note(left + side / 2, _TOP - 10, "predicted", ha="center")
        sheet.note(8, _TOP + side / 2, "true", ha="center", rotation=90)
        for row, (name, label) in enumerate(zip(names, labels, strict=True)):
            middle = (row + 0.5) * cell
            sheet.text(left - 4, _TOP + middle, label, ha="right", size=SMALL)
            below = left + middle, _TOP + side + 4, label
            sheet.text(*below, ha="center", va="top", size=SMALL, rotation=0 if is_upright else 90)
            for column, count in enumerate(counts[row].tolist()):
                box = Box(left + column * cell, _TOP + row * cell, cell, cell)
                words = f"{count:,} of {counts[row].sum():,} {name} predicted as {names[column]}"
                self._readouts.append((box, words))
                if count and sheet.measure(str(count)) < cell:
                    ink = "#000000" if colours[row, column] @ (0.3, 0.6, 0.1) > 0.5 else "#ffffff"
                    at = box.left + cell / 2, box.top + cell / 2
                    sheet.text(*at, str(count), ha="center", size=SMALL, color=ink)
        return left + side

    def _draw_mistakes(self, shown: Confusion, first: int, section: Section, left: float) -> None:
        sheet = self.sheet
        width, height = sheet.width - left - 4, sheet.height - _TOP
        if not shown.mistakes:
            sheet.note(left + width / 2, _TOP + height / 3, "No mistakes", ha="center")
            return
        columns = int(np.clip(width // 100, 1, 6))
        rows = max(int(height // (max(_LEAST_SIDE, 0.8 * width / columns) + _CAPTION)), 1)
        pitch, down, self.page = width / columns, height / rows, rows * columns
        side, room = min(pitch - 6, down - _CAPTION - 3), pitch - 4
        mistakes = shown.mistakes[first:][: self.page]
        heading = f"worst mistakes, {first + 1} to {first + len(mistakes)}"
        plane = shown.display.at(section).section.label(shown.sample_shape)
        sheet.note(left, _TOP - 10, sheet.fit(", ".join(filter(None, [heading, plane])), width))
        for index, mistake in enumerate(mistakes):
            x, y = left + index % columns * pitch, _TOP + index // columns * down
            box, picture = Box(x, y, side, side), shown.picture(mistake, section)
            tall, wide = (1, 6) if picture is None else picture.shape[:2]
            if picture is None:
                name = sheet.fit(mistake.name, room, bold=True, cut=shorten_middle)
                sheet.text(x, y + 8, name, size=SMALL, weight="bold")
            sheet.picture(box).pixels = picture
            true, found = shown.classes[mistake.true], shown.classes[mistake.found]
            y, sure = y + side * min(tall / wide, 1), f"{mistake.probability:.0%}"
            sheet.text(x, y + 8, sheet.fit(true, room, cut=shorten_middle), size=SMALL)
            name = sheet.fit(found, room - sheet.measure(f"→  ({sure})"), cut=shorten_middle)
            sheet.note(x, y + 20, f"→ {name} ({sure})")
            self._readouts.append((box, f"{mistake.name}: {true} predicted as {found} ({sure})"))

    def update(self, data: ConfusionData) -> None:
        """Nothing moves: a new measurement is a new layout."""

    def readout(self, x: float, y: float) -> str:
        return next((text for box, text in self._readouts if box.contains(x, y)), "")
