"""Inputs, what the model makes of them, their targets and the error."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.text import Text

from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.pictures import Display, Scale, as_image, channels_caption, values_at
from nbkit.plots.rendering.section import Section, resampled
from nbkit.plots.rendering.sheet import SMALL, Box, Picture, Sheet, shorten_middle

_TOP, _GAP, _CAPTION, _LEGEND = 40, 4, 17, 15


class Zoom(NamedTuple):
    """How to look: enlarged about a centre (down, across), and wiped at `split`, all in 0..1."""

    zoom: int = 1
    centre: tuple[float, float] = (0.5, 0.5)
    split: float | None = None

    def window(self, sides: tuple[int, ...]) -> Box:
        """Return the part that is seen of an image of so many rows and columns."""
        spans = [max(side // self.zoom, min(side, 8)) for side in sides]
        top, left = (
            min(max(round(at * side - span / 2), 0), side - span)
            for at, side, span in zip(self.centre, sides, spans, strict=True)
        )
        return Box(left, top, spans[1], spans[0])

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        left, top, width, height = map(int, self.window(pixels.shape[:2]))
        return pixels[top : top + height, left : left + width]


class ReconstructionData(NamedTuple):
    step: int
    held_out: bool
    names: tuple[str, ...]
    inputs: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray | None
    psnr: tuple[float | None, ...]
    baselines: tuple[float | None, ...]
    unit: str
    lens: Zoom
    display: Display
    tallies: tuple[outlines.Tally, ...] = ()
    """For each row, if the outputs and the targets are objects."""

    def at(self, section: Section) -> ReconstructionData:
        """Return the data for another plane of its volumes."""
        return self._replace(display=self.display.at(section))

    def scales(self, row: int) -> tuple[Scale, Scale]:
        """Return the scale of a row's input, and that of its result and target."""
        target = None if self.targets is None else self.targets[row]
        return self.display.scales(self.inputs[row], target, self.outputs[row])


def _input_of(data: ReconstructionData, row: int) -> np.ndarray:
    """Return an input with its pixels repeated to the output's size, so that the two line up."""
    x, result, section = data.inputs[row], data.outputs[row], data.display.section
    if x.ndim != result.ndim:
        return as_image(x, section)
    sides = as_image(result, section.regridded(x.shape, result.shape)).shape[:2]
    return resampled(as_image(x, section), sides)


def range_caption(inputs: Scale, targets: Scale) -> str:
    """Return the ranges that are drawn, in the files' units: once if they are the same."""
    return " → ".join(filter(None, dict.fromkeys([inputs.caption(), targets.caption()])))


class ReconstructionDrawing(Drawing[ReconstructionData]):
    @staticmethod
    def layout(data: ReconstructionData) -> Hashable:
        fixed = zlib.crc32(np.ascontiguousarray(data.inputs).data), repr(data.baselines)
        return (
            data.names,
            data.held_out,
            fixed,
            data.lens[:2],
            data.lens.split is None,
            data.display,
        )

    def __init__(self, sheet: Sheet, data: ReconstructionData) -> None:
        super().__init__(sheet, data)
        end = sheet.title("Held-out images" if data.held_out else "Training images")
        self._step = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))
        self._scales = [data.scales(row) for row in range(len(data.names))]
        notes = (
            data.display.section.label(data.inputs.shape[1:]),
            channels_caption(*self._scales[0]),
        )
        sheet.note(end + 8, 11, sheet.fit(", ".join(filter(None, notes)), sheet.width - end - 100))
        self._whole_inputs = [
            scale.rgb(_input_of(data, row)) for row, (scale, _) in enumerate(self._scales)
        ]
        self._inputs = list(map(data.lens.apply, self._whole_inputs))
        self._data = data
        sides = self._inputs[0].shape[:2] if data.inputs.ndim == 5 else (1, 1)
        self._shares = [side / max(sides) for side in sides]
        """A box's height and width, as shares of the longer. A volume's plane fills its box."""
        self.boxes: list[Box] = []
        self._rows: list[tuple[Picture, Picture | None, Text]] = []
        self._legend: outlines.Legend | None = None
        (self._make_columns if data.lens.split is None else self._make_wipes)(data)

    def _picture(self, left: float, top: float, side: float) -> Picture:
        self.boxes.append(Box(left, top, side * self._shares[1], side * self._shares[0]))
        return self.sheet.picture(self.boxes[-1])

    def _drawn(self, row: int, values: np.ndarray) -> np.ndarray:
        """Return a row's result or target as it is seen."""
        return self._data.lens.apply(self._scales[row][1].over(self._whole_inputs[row], values))

    def _make_columns(self, data: ReconstructionData) -> None:
        sheet = self.sheet
        tallest = (sheet.height - _TOP - _LEGEND * bool(data.tallies)) / len(data.names) - _CAPTION
        side = max(int(min((sheet.width - 14) / 4 - _GAP, tallest / self._shares[0])), 8)
        pitch = side * self._shares[0] + _CAPTION
        lefts = [4 + column * (side + _GAP) for column in range(4)]
        self._room: float = side + _GAP - 3
        has_scores = any(score is not None for score in data.psnr)
        has_errors = has_scores or bool(data.tallies)
        shown = 2 + data.display.shows_removed if data.targets is None else 3 + has_errors
        error = f"error, 0 to {self._scales[0][1].full_error:.0%}"
        columns = (
            "input",
            "reconstruction" if data.display.targets.has_range else "prediction",
            "removed" if data.targets is None else "target",
            "wrong" if data.display.targets.classes or data.tallies else error,
        )
        for left, label in zip(lefts[:shown], columns, strict=False):
            room = self._room if left < lefts[3] else sheet.width - left
            sheet.note(left, _TOP - 9, sheet.fit(label, room))
        for row, name in enumerate(data.names):
            top = _TOP + row * pitch
            source, output, *others = (self._picture(left, top, side) for left in lefts[:shown])
            source.pixels = self._inputs[row]
            if data.targets is not None:
                others[0].pixels = self._drawn(row, data.targets[row])
            wrong = sheet.moves(others[-1]) if len(others) > (data.targets is not None) else None
            limits, end = range_caption(*self._scales[row]), lefts[3] + side
            below = top + source.box.height + 8
            limits = sheet.fit(limits, end - lefts[2])
            room = end - lefts[2] - sheet.measure(limits) - 6
            sheet.note(lefts[2], below, sheet.fit(name, room, cut=shorten_middle))
            sheet.note(end, below, limits, ha="right")
            if (baseline := data.baselines[row]) is not None:
                how = "as it is" if data.inputs.shape == data.outputs.shape else "bicubic"
                texts = f"{baseline:.1f} dB {how}", f"{baseline:.1f} dB"
                sheet.note(lefts[0], below, sheet.first_that_fits(texts, self._room))
            score = sheet.text(lefts[1], below, size=SMALL)
            self._rows.append((sheet.moves(output), wrong, sheet.moves(score)))
        if data.tallies:
            y = _TOP + len(data.names) * pitch + _LEGEND / 2 - 1
            where = "In 3-D:" if data.inputs.ndim == 5 else "Objects:"
            sheet.note(4, y, where)
            self._legend = outlines.Legend(sheet, 10 + sheet.measure(where), y)

    def _make_wipes(self, data: ReconstructionData) -> None:
        sheet = self.sheet
        side = min((sheet.width - 14) / len(data.names) - _GAP, sheet.height - _TOP - _CAPTION)
        self._room = side + _GAP - 3
        sheet.note(4, _TOP - 9, "input | reconstruction: drag the line")
        for row in range(len(data.names)):
            picture = self._picture(4 + row * (side + _GAP), _TOP, side)
            score = sheet.text(picture.box.left, _TOP + picture.box.height + 8, size=SMALL)
            self._rows.append((sheet.moves(picture), None, sheet.moves(score)))

    def update(self, data: ReconstructionData) -> None:
        self._data = data
        self._step.set_text(f"step {data.step:,}")
        if self._legend is not None:
            self._legend.show(outlines.in_words(*data.tallies))
        for row, (output, error, score) in enumerate(self._rows):
            scale = self._scales[row][1]
            pixels = self._drawn(row, data.outputs[row])
            if data.lens.split is not None and pixels.shape == self._inputs[row].shape:
                edge = min(int(data.lens.split * pixels.shape[1]), pixels.shape[1] - 1)
                pixels[:, :edge], pixels[:, edge] = self._inputs[row][:, :edge], 255
            output.pixels = pixels
            if error is not None and data.targets is not None:
                wrong = scale.error(data.outputs[row], data.targets[row], self._whole_inputs[row])
                error.pixels = data.lens.apply(wrong)
            elif error is not None:
                error.pixels = data.lens.apply(scale.removed(data.inputs[row], data.outputs[row]))
            if (value := data.psnr[row]) is not None:
                bare = f"{value:.1f}{data.unit}"
                texts = "PSNR " * ("dB" in data.unit) + bare, bare
                score.set_text(self.sheet.first_that_fits(texts, self._room))

    def readout(self, x: float, y: float) -> str:
        data = self._data
        index = next((i for i, box in enumerate(self.boxes) if box.contains(x, y)), None)
        if index is None:
            return ""
        box, row = self.boxes[index], index * len(data.names) // len(self.boxes)
        source, result = _input_of(data, row), data.outputs[row]
        target = None if data.targets is None else data.targets[row]
        column = index % (len(self.boxes) // len(data.names)) + (data.lens.split is not None)
        drawn = target if column == 2 and target is not None else result if column else source
        rows, columns = as_image(drawn, self._scales[row][1].section).shape[:2]
        part = data.lens.window((rows, columns))
        zoom = max(box.width, box.height) / max(part.width, part.height)
        across, down = (x - box.left) // zoom, (y - box.top) // zoom
        if across >= part.width or down >= part.height:
            return ""
        place = (part.left + across + 0.5) / columns, (part.top + down + 0.5) / rows
        return values_at(self._scales[row], source, result, target, *place)
