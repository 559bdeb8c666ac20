"""Strokes of a round brush: their checks, and the pixels that they paint."""

from __future__ import annotations

import itertools
import numbers
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from nbkit.base import checks
from nbkit.images.boxes import Window

UNLABELLED = -1
"""What erasing leaves in a mask."""
LARGEST_RADIUS = 1024
MOST_POINTS, MOST_PATH = 100_000, 10**7
"""For one call of `label`. The path is the strokes' length, and a diameter for each point."""
_SLACK = 1e-8
"""Added to the radius, so that rounding never drops a pixel at exactly that distance."""
_SEGMENTS_AT_ONCE = 256
_EXAMPLE = "(1, 3, [(10, 20), (10, 40)])"


class Stroke(NamedTuple):
    """Paints every pixel whose centre is within `radius` of the line through the `points`."""

    value: int | None
    """A position in the classes. None erases."""
    radius: float
    points: tuple[tuple[float, float], ...]
    """Each is (y, x) on the upright image, whose pixels have their centres at whole numbers."""

    def box(self, shape: Sequence[int]) -> Window:
        """Return the part of an image of this height and width that the stroke may touch."""
        points, reach = np.array(self.points), self.radius + _SLACK
        starts = np.ceil(points.min(axis=0) - reach).clip(0, shape[:2]).astype(int)
        stops = np.floor(points.max(axis=0) + reach + 1).clip(0, shape[:2]).astype(int)
        return cast(Window, tuple(map(slice, starts.tolist(), stops.tolist())))


class Labelling(NamedTuple):
    """The strokes of one call of `label`, which hold from a step on."""

    step: int
    name: str
    """The image's or the slice's, as in its `ImageSet`."""
    strokes: tuple[Stroke, ...]


def common_start(first: Sequence[Labelling], second: Sequence[Labelling]) -> int:
    """Return how many labellings two lists begin with alike, whatever their steps."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a[1:] != b[1:])
    return next(differing, min(len(first), len(second)))


def paint(mask: np.ndarray, strokes: Iterable[Stroke], corner: Sequence[int] = (0, 0)) -> None:
    """Draw strokes, in order, into a box of a mask whose first pixel is at (y, x) = `corner`.

    The mask has a signed type, and gets each stroke's value, or `UNLABELLED` where one erases.
    """
    top, left = corner
    box = slice(top, top + mask.shape[0]), slice(left, left + mask.shape[1])
    for stroke in strokes:
        value = UNLABELLED if stroke.value is None else stroke.value
        for y, start, stop in spans(stroke, box):
            mask[y - top, start - left : stop - left] = value


def spans(stroke: Stroke, box: Window) -> Iterator[tuple[int, int, int]]:
    """Yield the row, the first column and the end of each run of a stroke's pixels in a box.

    The runs of a long stroke may overlap.
    """
    points, width = np.array(stroke.points, np.float64), box[1].stop + 1
    for first in range(0, max(len(points) - 1, 1), _SEGMENTS_AT_ONCE):
        part = points[first : first + _SEGMENTS_AT_ONCE + 1]
        rows, starts, stops = _crossings(part, stroke.radius + _SLACK, box)
        if not len(rows):
            continue
        # With the rows laid end to end, runs that overlap are next to each other once sorted.
        order = np.lexsort((starts, rows))
        starts, stops = ((rows * width + column)[order] for column in (starts, stops))
        stops = np.maximum.accumulate(stops)
        is_apart = starts[1:] > stops[:-1]
        rows, starts = np.divmod(starts[np.append(True, is_apart)], width)
        stops = stops[np.append(is_apart, True)] - rows * width
        yield from zip(rows.tolist(), starts.tolist(), stops.tolist(), strict=True)


def _crossings(points: np.ndarray, radius: float, box: Window) -> tuple[np.ndarray, ...]:
    """Return the row, the first column and the end of each segment's run of pixels in each row."""
    a, b = (points, points) if len(points) == 1 else (points[:-1], points[1:])
    lowest, highest = np.minimum(a, b) - radius, np.maximum(a, b) + radius
    top = np.ceil(lowest[:, 0]).clip(box[0].start).astype(np.int64)
    counts = (np.floor(highest[:, 0]).astype(np.int64) + 1).clip(None, box[0].stop) - top
    counts = counts.clip(0) * (highest[:, 1] >= box[1].start) * (lowest[:, 1] < box[1].stop)
    y = np.arange(counts.sum()) + np.repeat(top - (np.cumsum(counts) - counts), counts)
    (ay, ax), (by, bx) = np.repeat(a, counts, axis=0).T, np.repeat(b, counts, axis=0).T
    # A segment's shape is convex, so a row has one run, between the outermost places where it
    # meets the discs at the ends and the two straight sides. NaN is for one that it misses.
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        dy, dx, met = by - ay, bx - ax, []
        for side in radius, -radius:
            across = side / np.hypot(dy, dx)
            along = (y - ay - across * dx) / dy
            met.append(np.where(abs(along - 0.5) <= 0.5, ax - across * dy + along * dx, np.nan))
        for end_y, end_x in (ay, ax), (by, bx):
            half = np.sqrt(radius**2 - (y - end_y) ** 2)
            met += [end_x - half, end_x + half]
        starts = np.ceil(np.fmin.reduce(met)).clip(box[1].start)
        stops = (np.floor(np.fmax.reduce(met)) + 1).clip(None, box[1].stop)
        kept = starts < stops
    return y[kept], starts[kept].astype(np.int64), stops[kept].astype(np.int64)


def checked_strokes(given: Any, classes: Sequence[str], shape: Sequence[int]) -> tuple[Stroke, ...]:
    """Return what a user gave as strokes on an image of this height and width, or raise."""
    if isinstance(given, str | bytes | dict) or not isinstance(given, Iterable):
        raise TypeError(
            f"strokes must be a list such as [{_EXAMPLE}], but got {reprlib.repr(given)}."
        )
    strokes, points, path = list[Stroke](), 0, 0.0
    for index, item in enumerate(given):
        value, radius, line = _parts(f"strokes[{index}]", item, classes)
        points += len(line)
        path += np.hypot(*np.diff(line, axis=0).T).sum() + 2 * radius * len(line)
        if points > MOST_POINTS or path > MOST_PATH:
            raise ValueError(
                f"One call takes up to {MOST_POINTS:,} points, and {MOST_PATH:,} pixels of length "
                "with a diameter counted for each point. Use several calls, or load whole masks "
                "with targets=."
            )
        stroke = Stroke(value, radius, tuple(map(tuple, line.tolist())))
        box = stroke.box(shape)
        if next(spans(stroke, box), None) is None:
            raise ValueError(
                f"strokes[{index}] covers the centre of no pixel. Points are (y, x), and the image "
                f"is {shape[0]:,} high and {shape[1]:,} wide, but it has a radius of {radius:g} "
                f"and starts at ({line[0, 0]:g}, {line[0, 1]:g})."
            )
        strokes.append(stroke)
    if not strokes:
        raise ValueError(f"strokes is empty. Give at least one, as in [{_EXAMPLE}].")
    return tuple(strokes)


def _parts(label: str, given: Any, classes: Sequence[str]) -> tuple[int | None, float, np.ndarray]:
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise TypeError(
            f"{label} must be (value, radius, points), but got {reprlib.repr(given)}. A single "
            f"stroke goes in a list too, as in [{_EXAMPLE}]."
        )
    value, radius, points = given
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and 0 <= value < len(classes)):
        known = ", ".join(f"{place} for {name!r}" for place, name in enumerate(classes[:12]))
        raise (ValueError if is_whole else TypeError)(
            f"{label}'s value must be a position in the classes, but got {reprlib.repr(value)}. "
            f"Use {known}{' and so on' * (len(classes) > 12)}, or None to erase."
        )
    radius = checks.number(f"{label}'s radius", radius, above=0, at_most=LARGEST_RADIUS)
    return None if value is None else int(value), radius, _points(label, points)


def _points(label: str, given: Any) -> np.ndarray:
    try:
        points = np.array(list(itertools.islice(given, MOST_POINTS + 1)))
    except (TypeError, ValueError):
        points = np.empty(0)
    if points.dtype.kind not in "iuf" or points.shape[1:] != (2,):
        raise TypeError(
            f"{label}'s points must be a list of (y, x) such as [(10, 20), (10, 40)], with at "
            f"least one, but got {reprlib.repr(given)}."
        )
    points = points.astype(np.float64)
    if len(wrong := points[~(abs(points) < 2**31).all(axis=1)]):
        y, x = wrong[0]
        raise ValueError(f"{label} has the point ({y:g}, {x:g}). Give finite positions in pixels.")
    return points
