"""Several runs' curves and reconstructions."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D

from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.curves import Curve, limits, time_axes
from nbkit.plots.rendering.drawing import Drawing
from nbkit.plots.rendering.sheet import SMALL, Box, Sheet, number, shorten_middle
from nbkit.plots.rendering.theme import DISTINCT

LEAST_SIDE, MOST_SIDE = 140, 256
"""Of a picture, in pixels. A live panel grows until its pictures are large enough."""
GAP, CAPTION, KEY_HEIGHT, KEY_WIDTH = 6, 32, 16, 220
LEAST_PLOT = 300, 170
"""The width and the height that are kept for the curves."""

_TITLES = {
    "loss": "Training loss",
    "validation/loss": "Held-out loss",
    "validation/psnr": "Held-out PSNR",
    "validation/iou": "Held-out IoU",
    "validation/f1": "Held-out F1",
    "validation/accuracy": "Held-out accuracy",
}


class ComparedRun(NamedTuple):
    """One run, or several that differ only in seed."""

    label: str
    curve: Curve
    """The mean over the seeds, as far as all have come."""
    band: tuple[np.ndarray, np.ndarray]
    """The lowest and the highest seed, at each point of the curve."""
    rest: tuple[Curve, ...]
    """The seeds that have gone further."""
    seeds: Sequence[int]
    output: np.ndarray | None = None
    """The first seed's result, as 8-bit RGB."""
    psnr: float | None = None
    unit: str = ""
    tally: outlines.Tally = ()
    """Of the objects in the result, if it has those."""


class CompareData(NamedTuple):
    runs: tuple[ComparedRun, ...]
    target: np.ndarray | None
    metric: str
    caveat: str
    """Why the curves do not measure the same thing, and what they leave out."""
    unit: str
    """Of the time axis."""
    horizon: float


class Arrangement(NamedTuple):
    plot: tuple[float, float]
    """The width and the height of the curves, which are at the top left."""
    pictures: tuple[Box, ...]
    keys: tuple[Box, ...]
    """For the labels of the runs that have no picture."""


def _counts(data: CompareData) -> tuple[int, int]:
    pictures = sum(run.output is not None for run in data.runs)
    return pictures + (data.target is not None), len(data.runs) - pictures


def _foot(data: CompareData) -> int:
    """Return the height that is kept for a legend of objects."""
    return KEY_HEIGHT * any(run.tally for run in data.runs)


def _grid(count: int, width: float, height: float) -> tuple[float, int]:
    """Return the largest side at which so many pictures fit, and the most columns that give it."""
    return max(
        (
            min(width / columns - GAP, height / math.ceil(count / columns) - CAPTION, MOST_SIDE),
            columns,
        )
        for columns in range(1, count + 1)
    )


def _arranged(pictures: int, keys: int, width: float, height: float) -> Arrangement:
    """Put the pictures beside the curves or under them, whichever makes them larger."""
    across = max(int(width // KEY_WIDTH), 1)
    top = max(height - math.ceil(keys / across) * KEY_HEIGHT, min(height, LEAST_PLOT[1]))
    pitch = (width - 4) / across
    places = tuple(
        Box(4 + i % across * pitch, top + i // across * KEY_HEIGHT, pitch, KEY_HEIGHT)
        for i in range(keys)
    )
    if not pictures:
        return Arrangement((width, top), (), places)
    beside = _grid(pictures, width - max(LEAST_PLOT[0], 0.4 * width), top - 4)
    under = _grid(pictures, width - 4, top - LEAST_PLOT[1])
    side, columns = max(beside, under)
    side, rows = max(int(side), 8), math.ceil(pictures / columns)
    if beside >= under:
        left, upper = width - columns * (side + GAP), 4.0
        plot = left, top
    else:
        left, upper = 4, top - rows * (side + CAPTION)
        plot = width, upper - 4
    boxes = (
        Box(left + i % columns * (side + GAP), upper + i // columns * (side + CAPTION), side, side)
        for i in range(pictures)
    )
    return Arrangement(plot, tuple(boxes), places)


@functools.lru_cache(64)
def _needed_height(pictures: int, keys: int, width: int, height: int) -> int:
    while True:
        _, boxes, places = _arranged(pictures, keys, width, height)
        fits = all(box.top + box.height <= height for box in places[-1:])
        if fits and all(box.width >= min(LEAST_SIDE, width // 2 - 2 * GAP) for box in boxes[:1]):
            return height
        height += 2


def needed_height(data: CompareData, width: int, least: int) -> int:
    """Return the height at which the pictures are large enough to judge."""
    return _needed_height(*_counts(data), width, least - _foot(data)) + _foot(data)


def _curves(data: CompareData) -> list[Curve]:
    return [
        curve
        for run in data.runs
        for curve in (*(Curve(run.curve.epochs, edge) for edge in run.band), *run.rest)
    ]


def _is_log(data: CompareData) -> bool:
    """Return whether the curves are losses that span enough for a logarithmic axis."""
    values = np.concatenate([curve.values for curve in _curves(data)])
    values = values[np.isfinite(values)]
    is_wide = len(values) == 0 or values.max() > 3 * values.min() >= 0
    return "loss" in data.metric and bool(is_wide)


def _span(data: CompareData) -> tuple[float, float]:
    if _is_log(data):
        return limits(_curves(data), log=True, most=300)
    # A score at step 0 is far from the rest, and would leave no room for their differences.
    curves, is_score = _curves(data), "loss" not in data.metric
    values = np.concatenate(
        [c.values[c.epochs > 0] if is_score and len(c.values) > 3 else c.values for c in curves]
    )
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    step = 10.0 ** math.floor(math.log10((high - low) / 2 or abs(high) / 10 or 1))
    return (math.ceil(low / step) - 1) * step, (math.floor(high / step) + 1) * step


class CompareDrawing(Drawing[CompareData]):
    @staticmethod
    def layout(data: CompareData) -> Hashable:
        runs = tuple(
            (run.label, len(run.seeds), run.output is None, bool(run.tally)) for run in data.runs
        )
        return runs, data.target is None, *data[2:], _span(data), _is_log(data)

    def __init__(self, sheet: Sheet, data: CompareData) -> None:
        super().__init__(sheet, data)
        theme = sheet.theme
        foot = _foot(data)
        (width, height), boxes, keys = _arranged(*_counts(data), sheet.width, sheet.height - foot)
        if foot:
            outlines.Legend(sheet, 4, sheet.height - foot / 2).show(outlines.NAMES)
        left = sheet.title(_TITLES.get(data.metric, data.metric), width - 8) + 6
        has_bands = any(len(run.seeds) > 1 for run in data.runs)
        remarks = filter(None, [data.caveat, "mean and range of seeds" * has_bands])
        sheet.note(left, 11, sheet.fit(" · ".join(remarks), width - left - 4))
        span = _span(data)
        axes = time_axes(sheet, data.horizon, span, _is_log(data), width, data.unit, bottom=height)
        free_boxes, free_keys = iter(boxes), iter(keys)
        self._target = None
        if data.target is not None:
            self._target = sheet.moves(sheet.picture(box := next(free_boxes)))
            sheet.note(box.left, box.top + box.height + 9, "target")
        self._parts, self._legends = [], {}
        for index, run in enumerate(data.runs):
            colour, dashes = theme.colour(index), (3, 1.2) if index >= DISTINCT else ()
            seeds, picture = "", None
            if run.output is None:
                seeds = f" · {len(run.seeds)} seeds" * (len(run.seeds) > 1)
                box = next(free_keys)
                y, room = box.top + box.height / 2, box.width - 72
                score = sheet.note(box.left + box.width - 10, y, ha="right")
            else:
                picture = sheet.moves(sheet.picture(box := next(free_boxes)))
                y, room = box.top + box.height + 9, box.width - 20 - 54 * bool(run.tally)
                score = sheet.note(box.left + 20, y + 12)
            ends = [box.left + 1, box.left + 15]
            sheet.add(Line2D(ends, [y, y], c=colour, lw=2.5, dashes=dashes and (1.7, 0.8)))
            label = sheet.fit(run.label, room - sheet.measure(seeds), cut=shorten_middle)
            sheet.text(box.left + 20, y, label + seeds, size=SMALL)
            band = PolyCollection([], facecolors=colour, linewidths=0, alpha=0.22)
            rest = LineCollection([], colors=colour, linewidths=0.7)
            for collection in band, rest:
                axes.add_collection(sheet.moves(collection), autolim=False)
            line = sheet.curve(axes, color=colour, lw=1.4, dashes=dashes, ms=3)
            if run.tally:
                self._legends[index] = outlines.Legend(
                    sheet, box.left + 2, y + 12, box.left + box.width
                )
                score.set(x=box.left + box.width, y=y, ha="right")
            self._parts.append((line, band, rest, picture, sheet.moves(score)))

    def update(self, data: CompareData) -> None:
        if self._target is not None:
            self._target.pixels = data.target
        for index, legend in self._legends.items():
            legend.show([f"{count:,}" for count in data.runs[index].tally])
        for (line, band, rest, picture, score), run in zip(self._parts, data.runs, strict=True):
            (times, values), (low, high) = run.curve, run.band
            line.set_data(times, values)
            line.set_marker("o" if len(values) < 3 else "")
            rest.set_segments([np.column_stack(curve) for curve in run.rest])
            if len(run.seeds) > 1:
                outline = np.column_stack([np.r_[times, times[::-1]], np.r_[low, high[::-1]]])
                band.set_verts([outline[np.isfinite(outline[:, 1])]])
            if picture is None:
                score.set_text(number(values[-1]) if len(values) else "")
                continue
            picture.pixels = run.output
            text = "" if run.psnr is None else f"{run.psnr:.1f}{run.unit}"
            several = f"{len(run.seeds)} seeds, first {text or 'shown'}"
            score.set_text(several if len(run.seeds) > 1 and not run.tally else text)
