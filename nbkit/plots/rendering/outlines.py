"""Draws objects as outlines, and marks those that a model got wrong.

A *marked* label image has two channels: each object's number, and the `Kind` of what became of it.
Objects are matched in a whole image or volume, and any plane of that can then be drawn.
"""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters

import numpy as np
from matplotlib.patches import Rectangle

from nbkit.images.objects.matching import Kind, match
from nbkit.plots.rendering.sheet import SMALL, Sheet, shorten

TINT = 0.4
"""The opacity of the colour that fills a wrong object, so that hue is not the only sign."""
DIMMED = 0.7
PLAIN = 0x2F, 0xE0, 0xA8
"""The colour of an outline that says nothing of right or wrong."""
COLOURS = {
    Kind.MATCHED: "#ffffff",
    Kind.MISSED: "#56b4e9",
    Kind.FALSE: "#d55e00",
    Kind.MERGED: "#f0d000",
    Kind.SPLIT: "#6a3de8",
}
"""They stay apart with each kind of colour blindness."""
NAMES = tuple(kind.name.lower() for kind in COLOURS)
UNIT = "% F1"
_OF_TRUTH = Kind.MISSED, Kind.MERGED
"""For these the true objects are drawn and counted, and for the others the found ones."""
_SWATCH = 8

Tally = tuple[int, ...]
"""The number of objects in each of the `COLOURS`."""


def _with_kinds(labels: np.ndarray, kinds: np.ndarray | int) -> np.ndarray:
    both = np.empty((*labels.shape, 2), np.float32)
    both[..., 0], both[..., 1] = labels, kinds
    both[labels < 0] = np.nan
    return both


def marked(found: np.ndarray, true: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return label images without a channel axis as marked ones, with NaN where unlabelled."""
    if true is None:
        return _with_kinds(found, Kind.NONE), None
    matches = match(found, true)
    return _with_kinds(found, matches.found[found]), _with_kinds(true, matches.true[true.clip(0)])


def numbers(labels: np.ndarray, kind: Kind) -> int:
    """Return how many objects of a kind a marked label image has."""
    return len(np.unique(labels[..., 0][(labels[..., 1] == kind) & (labels[..., 0] > 0)]))


def tally(found: np.ndarray, true: np.ndarray) -> Tally:
    """Count the objects that `mistakes` draws of two marked label images."""
    return tuple(numbers(true if kind in _OF_TRUTH else found, kind) for kind in COLOURS)


def f1(found: np.ndarray, true: np.ndarray) -> float | None:
    """Return the F1 of two marked label images in percent, unless neither has an object."""
    total = sum(numbers(side, kind) for side in (found, true) for kind in COLOURS)
    return (
        100 * sum(numbers(side, Kind.MATCHED) for side in (found, true)) / total if total else None
    )


def _edges(labels: np.ndarray) -> np.ndarray:
    """Return where a pixel's neighbour has another number."""
    edges = np.zeros(labels.shape, bool)
    for view, values in (edges, labels), (edges.T, labels.T):
        differs = values[1:] != values[:-1]
        view[1:] |= differs
        view[:-1] |= differs
    return edges


def outlined(picture: np.ndarray, plane: np.ndarray) -> np.ndarray:
    """Return an RGB picture with the outlines of a marked plane's objects, on their own pixels."""
    result = picture.copy()
    result[_edges(plane[..., 0]) & (plane[..., 0] > 0)] = PLAIN
    return result


def mistakes(picture: np.ndarray, found: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return an RGB picture with each object outlined by its kind, and filled if it is wrong."""
    result, drawn = picture * np.float32(DIMMED), []
    sides = [(side[..., 1], _edges(side[..., 0])) for side in (found, true)]
    for kind, name in COLOURS.items():
        kinds, edges = sides[kind in _OF_TRUTH]
        inside, colour = kinds == kind, np.frombuffer(bytes.fromhex(name[1:]), np.uint8)
        if kind != Kind.MATCHED:
            result[inside] += TINT * (colour - result[inside])
        drawn.append((inside & edges, colour))
    for edges, colour in drawn:
        result[edges] = colour
    return (result + 0.5).astype(np.uint8)


def described(pixel: np.ndarray) -> str:
    """Return the object at one pixel of a marked label image, in words."""
    number, kind = pixel.tolist()
    if not number > 0:
        return "background" if number == 0 else "unknown"
    return f"object {number:.0f}" + f" ({Kind(kind).name.lower()})" * bool(kind)


def in_words(*tallies: Tally) -> list[str]:
    """Return a text such as "3 missed" for each of the `COLOURS`, of all tallies together."""
    totals = map(sum, zip(*tallies, strict=True))
    return [f"{total:,} {name}" for total, name in zip(totals, NAMES, strict=True)]


class Legend:
    """A row with a swatch for each of the `COLOURS`, and a text that may change in each frame."""

    def __init__(self, sheet: Sheet, left: float, y: float, right: float | None = None) -> None:
        self._sheet, self._left, self._right, self._parts = sheet, left, right or sheet.width, []
        for colour in COLOURS.values():
            swatch = Rectangle((left, y - _SWATCH / 2), _SWATCH, _SWATCH, fc=colour, lw=0.5)
            swatch.set_edgecolor(sheet.theme.faint)
            text = sheet.text(left, y, size=SMALL)
            self._parts.append((sheet.moves(sheet.add(swatch)), sheet.moves(text)))

    def show(self, texts: Sequence[str]) -> None:
        """Take a text for each colour, or none. A colour with an empty one is left out."""
        sheet, left, texts = self._sheet, self._left, texts or [""] * len(COLOURS)
        count = max(sum(map(bool, texts)), 1)
        room = self._right - left - (_SWATCH + 3) * count
        for most in range(max(map(len, texts)), -1, -1):  # Words are cut, and numbers are not.
            shown = [shorten(t, max(most, len(t.rstrip(ascii_letters)) + 2)) for t in texts]
            if (gap := (room - sum(map(sheet.measure, shown))) / count) >= 3:
                break
        for (swatch, text), words in zip(self._parts, shown, strict=True):
            swatch.set(x=left, visible=bool(words))
            text.set(x=left + _SWATCH + 3, text=words)
            left += (_SWATCH + 3 + sheet.measure(words) + min(max(gap, 1), 7)) * bool(words)
