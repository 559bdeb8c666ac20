"""Inputs, what the model makes of them, their targets and the error."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.text import Text

from nbkit.plots.drawing import Drawing
from nbkit.plots.sheet import SMALL, Box, Picture, Sheet, displayable, shorten

FULL_ERROR = 0.25
"""The error that gets the brightest colour. It is fixed, so that the map darkens with training."""

_COLUMNS = "input", "reconstruction", "target", f"error, 0 to {FULL_ERROR}"
_TOP, _GAP, _CAPTION = 40, 4, 17


class Zoom(NamedTuple):
    """How to look: enlarged about a centre (down, across), and wiped at `split`, all in 0..1."""

    zoom: int = 1
    centre: tuple[float, float] = (0.5, 0.5)
    split: float | None = None

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        sides = pixels.shape[:2]
        spans = [max(side // self.zoom, min(side, 8)) for side in sides]
        top, left = (
            min(max(round(at * side - span / 2), 0), side - span)
            for at, side, span in zip(self.centre, sides, spans, strict=True)
        )
        return pixels[top : top + spans[0], left : left + spans[1]]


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


@functools.cache
def _error_colours() -> np.ndarray:
    return colormaps["magma"](np.arange(256), bytes=True)[:, :3]


def error_map(output: np.ndarray, target: np.ndarray) -> np.ndarray:
    error = np.abs(output - target)
    if error.ndim == 3:
        error = error @ np.full(error.shape[2], 1 / error.shape[2], np.float32)
    return _error_colours().take(displayable(error / FULL_ERROR)[..., 0], axis=0)


def _input_of(data: ReconstructionData, row: int) -> np.ndarray:
    """Return an input with its pixels repeated to the output's size, so that the two line up."""
    pixels, (height, width) = (
        displayable(data.inputs[row]),
        displayable(data.outputs[row]).shape[:2],
    )
    if data.inputs.ndim != data.outputs.ndim:
        return pixels
    rows, columns = (
        np.arange(new) * old // new for new, old in zip((height, width), pixels.shape, strict=False)
    )
    return pixels[np.ix_(rows, columns)]


class ReconstructionDrawing(Drawing[ReconstructionData]):
    @staticmethod
    def layout(data: ReconstructionData) -> Hashable:
        fixed = float(data.inputs[:, ::7].sum()), data.baselines
        return data.names, data.held_out, fixed, data.lens[:2], data.lens.split is None

    def __init__(self, sheet: Sheet, data: ReconstructionData) -> None:
        super().__init__(sheet, data)
        sheet.title("Held-out images" if data.held_out else "Training images")
        self._step = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))
        self._inputs = [data.lens.apply(_input_of(data, row)) for row in range(len(data.names))]
        self.boxes: list[Box] = []
        self._rows: list[tuple[Picture, Picture | None, Text]] = []
        (self._make_columns if data.lens.split is None else self._make_wipes)(data)

    def _faint(self, x: float, y: float, text: str) -> None:
        self.sheet.text(x, y, text, size=SMALL, color=self.sheet.theme.faint)

    def _picture(self, left: float, top: float, side: float) -> Picture:
        self.boxes.append(Box(left, top, side, side))
        return self.sheet.picture(self.boxes[-1])

    def _make_columns(self, data: ReconstructionData) -> None:
        sheet = self.sheet
        tallest = (sheet.height - _TOP) / len(data.names) - _CAPTION
        side = max(int(min((sheet.width - 14) / 4 - _GAP, tallest)), 8)
        lefts = [4 + column * (side + _GAP) for column in range(4)]
        shown = 2 if data.targets is None else 3 if data.psnr[0] is None else 4
        for left, label in zip(lefts[:shown], _COLUMNS, strict=False):
            self._faint(left, _TOP - 9, label)
        for row, name in enumerate(data.names):
            top = _TOP + row * (side + _CAPTION)
            source, output, *others = (self._picture(left, top, side) for left in lefts[:shown])
            source.pixels = self._inputs[row]
            if data.targets is not None:
                others[0].pixels = data.lens.apply(displayable(data.targets[row]))
            error = sheet.moves(others[1]) if shown == 4 else None
            self._faint(lefts[2], top + side + 8, shorten(name, side // 3))
            if (baseline := data.baselines[row]) is not None:
                how = "as it is" if data.inputs.shape == data.outputs.shape else "bicubic"
                self._faint(lefts[0], top + side + 8, f"{baseline:.1f} dB {how}")
            score = sheet.text(lefts[1], top + side + 8, size=SMALL)
            self._rows.append((sheet.moves(output), error, sheet.moves(score)))

    def _make_wipes(self, data: ReconstructionData) -> None:
        sheet = self.sheet
        side = min((sheet.width - 14) / len(data.names) - _GAP, sheet.height - _TOP - _CAPTION)
        self._faint(4, _TOP - 9, "input | reconstruction: drag the line")
        for row in range(len(data.names)):
            picture = self._picture(4 + row * (side + _GAP), _TOP, side)
            score = sheet.text(picture.box.left, _TOP + side + 8, size=SMALL)
            self._rows.append((sheet.moves(picture), None, sheet.moves(score)))

    def update(self, data: ReconstructionData) -> None:
        self._step.set_text(f"step {data.step:,}")
        for row, (output, error, score) in enumerate(self._rows):
            pixels = data.lens.apply(displayable(data.outputs[row]))
            if data.lens.split is not None and pixels.shape == self._inputs[row].shape:
                edge = min(int(data.lens.split * pixels.shape[1]), pixels.shape[1] - 1)
                pixels[:, :edge], pixels[:, edge] = self._inputs[row][:, :edge], 255
            output.pixels = pixels
            if error is not None and data.targets is not None:
                error.pixels = data.lens.apply(error_map(data.outputs[row], data.targets[row]))
            if (value := data.psnr[row]) is not None:
                score.set_text(f"{'PSNR ' * ('dB' in data.unit)}{value:.1f}{data.unit}")
