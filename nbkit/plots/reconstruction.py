"""Inputs, what the model makes of them, their targets and the error."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps

from nbkit.plots.drawing import Drawing
from nbkit.plots.sheet import SMALL, Box, Sheet, displayable, shorten
from nbkit.run import metrics
from nbkit.run.validation import Preview

FULL_ERROR = 0.25
"""The error that gets the brightest colour. It is fixed, so that the map darkens with training."""

_COLUMNS = "input", "reconstruction", "target", f"error, 0 to {FULL_ERROR}"
_TOP, _GAP, _CAPTION = 40, 4, 17


class ReconstructionData(NamedTuple):
    step: int
    held_out: bool
    names: tuple[str, ...]
    inputs: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray
    psnr: tuple[float, ...]
    baselines: tuple[float | None, ...]
    unit: str

    @classmethod
    def of(cls, preview: Preview) -> ReconstructionData:
        outputs, targets = preview.pictures()
        plain = [
            None if preview.head else metrics.baseline(*p)
            for p in zip(preview.inputs, targets, strict=True)
        ]
        return cls(
            preview.step,
            preview.held_out,
            preview.names,
            preview.inputs,
            outputs,
            targets,
            tuple(map(preview.score, range(len(outputs)))),
            tuple(
                p if p is None else metrics.psnr(p, t) for p, t in zip(plain, targets, strict=True)
            ),
            preview.unit,
        )


@functools.cache
def _error_colours() -> np.ndarray:
    return colormaps["magma"](np.arange(256), bytes=True)[:, :3]


def error_map(output: np.ndarray, target: np.ndarray) -> np.ndarray:
    error = np.abs(output - target)
    if error.ndim == 3:
        error = error @ np.full(error.shape[2], 1 / error.shape[2], np.float32)
    return _error_colours().take(displayable(error / FULL_ERROR)[..., 0], axis=0)


class ReconstructionDrawing(Drawing[ReconstructionData]):
    @staticmethod
    def layout(data: ReconstructionData) -> Hashable:
        return data.names, data.held_out, data.inputs.shape

    def __init__(self, sheet: Sheet, data: ReconstructionData) -> None:
        super().__init__(sheet, data)
        faint = {"size": SMALL, "color": sheet.theme.faint}
        sheet.title("Held-out images" if data.held_out else "Training images")
        self._step = sheet.moves(sheet.text(sheet.width - 14, 11, ha="right", size=SMALL))
        tallest = (sheet.height - _TOP) / len(data.names) - _CAPTION
        side = max(int(min((sheet.width - 14) / 4 - _GAP, tallest)), 8)
        lefts = [4 + column * (side + _GAP) for column in range(4)]
        for left, label in zip(lefts, _COLUMNS, strict=True):
            sheet.text(left, _TOP - 9, label, **faint)
        self._rows = []
        for row, name in enumerate(data.names):
            top = _TOP + row * (side + _CAPTION)
            source, output, target, error = (sheet.picture(Box(x, top, side, side)) for x in lefts)
            source.pixels = displayable(data.inputs[row])
            target.pixels = displayable(data.targets[row])
            sheet.text(lefts[2], top + side + 8, shorten(name, side // 3), **faint)
            if (baseline := data.baselines[row]) is not None:
                how = "as it is" if data.inputs.shape == data.targets.shape else "bicubic"
                sheet.text(lefts[0], top + side + 8, f"{baseline:.1f} dB {how}", **faint)
            score = sheet.text(lefts[1], top + side + 8, size=SMALL)
            self._rows.append((sheet.moves(output), sheet.moves(error), sheet.moves(score)))

    def update(self, data: ReconstructionData) -> None:
        self._step.set_text(f"step {data.step:,}")
        for row, (output, error, score) in enumerate(self._rows):
            output.pixels = displayable(data.outputs[row])
            error.pixels = error_map(data.outputs[row], data.targets[row])
            score.set_text(f"{'PSNR ' * ('dB' in data.unit)}{data.psnr[row]:.1f}{data.unit}")
