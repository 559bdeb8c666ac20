"""What a browser has in view."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.images import boxes
from nbkit.images.boxes import Window
from nbkit.painting.pictures import Contrast
from nbkit.painting.stacks import SliceStack

WIDEST = 8192
"""The most pixels of an image that are in view along a side, as each is read and predicted."""
FIRST_SIDE = 1024
WATCHED_SECONDS = 1.0
"""Nothing more is computed for a browser that has been silent for so long."""


class Sight(NamedTuple):
    """The part of a slice that one browser shows."""

    plane: str
    """The browser's name for the slice: the stack's position and the slice's, as in "0/12"."""
    stack: SliceStack
    number: int
    level: int
    """A picture has one pixel for `2 ** level` of the image's, along each side."""
    box: Window
    focus: Sequence[float]
    """Where the latest stroke ended, or else the middle."""
    contrast: Contrast
    predicts: bool
    time: float

    @classmethod
    def of(cls, view: Mapping[str, Any], stacks: Sequence[SliceStack]) -> Sight:
        stack, number = find_plane(view["plane"], stacks)
        top, left, bottom, right = view["box"]
        rows = slice(top, min(bottom, stack.height, top + WIDEST + 2))
        box = rows, slice(left, min(right, stack.width, left + WIDEST + 2))
        contrast = Contrast(view["channel"], view["black"], view["white"])
        rest = view["level"], box, view["focus"], contrast, view["predicts"], time.monotonic()
        return cls(view["plane"], stack, number, *rest)

    @classmethod
    def first(cls, stacks: Sequence[SliceStack], position: int, number: int) -> Sight:
        """Return the middle of a slice, for as long as no browser has shown one."""
        stack = stacks[position]
        rows, columns = (
            slice(skipped := max(side - FIRST_SIDE, 0) // 2, side - skipped)
            for side in (stack.height, stack.width)
        )
        plane = f"{position}/{number}"
        return cls(plane, stack, number, 0, (rows, columns), (0, 0), Contrast(), True, -np.inf)

    @property
    def is_watched(self) -> bool:
        return time.monotonic() - self.time < WATCHED_SECONDS

    def cells(self, sides: Sequence[int]) -> list[Window]:
        """Return the cells of a grid that are in view, from the focus outwards."""

        def distance(cell: Window) -> float:
            ends = zip(cell, self.focus, strict=True)
            return sum((min(max(at, span.start), span.stop - 1) - at) ** 2 for span, at in ends)

        found = boxes.cells(self.box, sides, (self.stack.height, self.stack.width))
        return sorted(((rows, columns) for _, (rows, columns) in found), key=distance)


def corners(box: Sequence[slice]) -> list[int]:
    """Return a box's rows and columns as the browser takes them: top, left, bottom and right."""
    *_, rows, columns = box
    return [rows.start, columns.start, rows.stop, columns.stop]


def find_plane(plane: str, stacks: Sequence[SliceStack]) -> tuple[SliceStack, int]:
    position, number = map(int, plane.split("/"))
    return stacks[position], number
