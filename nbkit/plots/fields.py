"""One slot of the loader as a table, with a row for each field of its batch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from nbkit.batches.layout import Field
from nbkit.batches.loading.loader import Slot
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import (
    Display,
    Scale,
    as_image,
    channels_caption,
    full_limits,
    side_by_side,
)
from nbkit.plots.rendering.section import MIDDLE, Section
from nbkit.plots.rendering.sheet import SMALL, Box, Sheet, number, shorten, shorten_middle

SAMPLES = 8
_TOP, _TEXT_ROW, _LETTER = 36, 28, 5.8
"""In pixels: where the rows start, the height of one without pictures, and a letter's width."""


class FieldsData(NamedTuple):
    slot: Slot
    """With all its samples."""
    section: Section = MIDDLE


def is_picture(field: Field) -> bool:
    """Return whether a field's samples have a height and a width."""
    return field.has_rows and len(field.shape) in (3, 4)


def summary(field: Field, values: np.ndarray) -> str:
    """Return a batch's type, shape and range, such as "int64 16×12, 0 to 99"."""
    shape = "×".join(map(str, field.as_given(values).shape)) or "scalar"
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if field.form.dtype == "float32":
        low, high = full_limits(values)
    ends = dict.fromkeys(_written(field, end) for end in (low, high))
    return f"{field.form.dtype} {shape}, {' to '.join(ends)}"


def _written(field: Field, value: float) -> str:
    return number(float(value)) if field.form.dtype == "float32" else str(int(value))


def _lines(field: Field, values: np.ndarray, width: float) -> list[str]:
    """Return a sample's first values, on up to two lines that fit a width."""
    letters, lines = int(width / _LETTER), [""]
    for value in values.flat[:letters]:
        word = _written(field, value)
        if lines[-1] and len(f"{lines[-1]} {word}") >= letters:
            if len(lines) == 2:
                lines[-1] += "…"
                break
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip()
    return [shorten(line, letters - (" " not in line)) for line in lines]


class FieldsDrawing(Drawing[FieldsData]):
    detail = ": the fields of one slot's batch"

    @staticmethod
    def layout(data: FieldsData) -> Hashable:
        return data.slot.index, data.slot.batch, data.section

    def __init__(self, sheet: Sheet, data: FieldsData) -> None:
        super().__init__(sheet, data)
        slot, room = data.slot, sheet.height - _TOP - 2
        sheet.title(f"Slot {slot.index}, batch {slot.batch:,}")
        rows = list(zip(slot.fields, slot.samples, strict=True))
        if len(rows) * _TEXT_ROW > room:
            room -= 14
            rows, rest = rows[: int(room // _TEXT_ROW)], rows[int(room // _TEXT_ROW) :]
            more = f"and {len(rest)} more: {', '.join(field.name for field, _ in rest)}"
            sheet.note(4, sheet.height - 8, sheet.fit(more, sheet.width - 8))
        left = min(240, 0.4 * sheet.width)
        lengths = [len(values) for field, values in rows if field.has_rows]
        count = min(SAMPLES, int((sheet.width - left) // 60) or 1, *lengths)
        pitch = min((sheet.width - left) / count, 120)
        pictures = sum(is_picture(field) for field, _ in rows)
        side = min((room - (len(rows) - pictures) * _TEXT_ROW) / max(pictures, 1), pitch - 4)
        for column in range(count if lengths else 0):
            sheet.note(left + column * pitch, _TOP - 9, f"sample {column}")
        top: float = _TOP
        for field, values in rows:
            sheet.add(Line2D([4, sheet.width - 4], [top, top], color=sheet.theme.grid, lw=0.75))
            name = sheet.fit(field.name, left - 10, bold=True, cut=shorten_middle)
            sheet.text(4, top + 9, name, size=SMALL, weight="bold")
            sheet.note(4, top + 21, sheet.fit(summary(field, values), left - 10))
            boxes = [Box(left + i * pitch, top + 2, pitch - 6, side - 4) for i in range(count)]
            if not field.has_rows:
                self._write(field, values, boxes[0]._replace(width=sheet.width - left))
            elif is_picture(field) and values.size:
                self._draw(field, values[:count].astype(np.float32), boxes, data.section)
            else:
                for sample, box in zip(values, boxes, strict=False):
                    self._write(field, sample, box)
            top += max(side, _TEXT_ROW) if is_picture(field) else _TEXT_ROW

    def _write(self, field: Field, values: np.ndarray, box: Box) -> None:
        for index, line in enumerate(_lines(field, values, box.width)):
            line = self.sheet.fit(line, box.width + 3)
            self.sheet.text(box.left, box.top + 7 + 12 * index, line, size=SMALL)

    def _draw(self, field: Field, samples: np.ndarray, boxes: list[Box], section: Section) -> None:
        """Draw a field's samples on one scale. That of integers has a grey for each of them."""
        low, high = full_limits(samples)
        scale = Scale(low, max(high, low + 1), section=section)
        if field.form.dtype == "float32":
            scale = Display(section=section).fitted(Scale(), side_by_side(samples))
        for sample, box in zip(samples, boxes, strict=False):
            self.sheet.picture(box).pixels = scale.rgb(sample)
        depth = as_image(samples[0]).shape[2]
        self.sheet.note(4, boxes[0].top + 31, channels_caption(Scale(depth=depth)))

    def update(self, data: FieldsData) -> None:
        pass
