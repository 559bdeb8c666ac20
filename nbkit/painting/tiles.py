"""What a browser has in view, and the small pictures that it is sent of that."""

from __future__ import annotations

import base64
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from nbkit.base import threads
from nbkit.images import boxes
from nbkit.images.boxes import Window
from nbkit.painting.pictures import Contrast
from nbkit.painting.stacks import SliceStack

TILE = 256
WIDEST = 8192
"""The most pixels of an image that are in view along a side, as each is read and predicted."""
FIRST_SIDE, KEPT_TILES = 1024, 2048
WATCHED_SECONDS = 1.0
"""Nothing more is computed for a browser that has been silent for so long."""
RETRY_SECONDS = 5.0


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


def find_plane(plane: str, stacks: Sequence[SliceStack]) -> tuple[SliceStack, int]:
    position, number = map(int, plane.split("/"))
    return stacks[position], number


class Wanted(NamedTuple):
    """A picture that a browser needs."""

    layer: str
    sight: Sight
    box: Window
    source: object
    """Whatever else it depends on. A picture is drawn again once this is no longer equal."""
    draw: Callable[[], np.ndarray | None]

    @property
    def key(self) -> str:
        sight, (rows, columns) = self.sight, self.box
        return f"{self.layer}/{sight.plane}/{sight.level}/{rows.start}/{columns.start}"

    def tile(self) -> dict[str, Any]:
        """Draw the picture, and return it as the browser takes it."""
        pixels, (rows, columns), data = self.draw(), self.box, b""
        if pixels is not None and self.layer == "image" and self.sight.level:
            data = bytes(imagecodecs.jpeg8_encode(pixels, level=92, subsampling="444"))
        elif pixels is not None:
            data = bytes(imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.UP))
        return {
            "key": self.key,
            "layer": self.layer,
            "plane": self.sight.plane,
            "level": self.sight.level,
            "box": [rows.start, columns.start, rows.stop, columns.stop],
            "version": f"{len(data)}-{zlib.crc32(data)}",
            "data": base64.b64encode(data).decode(),
        }


def combined(sight: Sight, wanted: Sequence[Wanted], opacities: Mapping[str, float]) -> np.ndarray:
    """Draw the pictures of a view, and return them as one. `opacities` start at the lowest."""

    def reduced(box: Sequence[slice]) -> boxes.Box:
        return tuple(slice(s.start >> sight.level, -(-s.stop >> sight.level)) for s in box)

    whole = reduced(sight.box)
    picture = np.zeros((*boxes.sides_of(whole), 3), np.float32)
    for layer, opacity in opacities.items():
        for each in wanted:
            if each.layer == layer and (pixels := each.draw()) is not None:
                shared = boxes.overlap(own := reduced(each.box), whole)
                part, over = picture[boxes.within(shared, whole)], pixels[boxes.within(shared, own)]
                is_covered = over[..., 3:].all(axis=2, keepdims=True)
                part += opacity * is_covered * (over[..., :3] - part)
    return picture.round().astype(np.uint8)


class Failures:
    """Errors of background work, each of which is shown for a while before it is tried again."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[float, str]] = {}

    def attempt(self, key: Hashable, work: Callable[[], object]) -> None:
        try:
            work()
            self._latest.pop(key, None)
        except Exception as error:  # Decoders and users' models raise all kinds of errors.
            self._latest[key] = time.monotonic(), str(error) or type(error).__name__

    def text(self, key: Hashable) -> str:
        return self._latest.get(key, (0, ""))[1]

    def is_recent(self, key: Hashable) -> bool:
        return time.monotonic() - self._latest.get(key, (-np.inf, ""))[0] < RETRY_SECONDS


class Worker:
    """Calls `step` on a thread until that returns False. Each request of a browser wakes it."""

    def __init__(self, name: str, step: Callable[[], bool]) -> None:
        self._name, self._step = name, step
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threads.start(self._name, self._work)

    def _work(self) -> None:
        while not threads.exiting.is_set() and self._step():
            pass


class Tiles:
    """Draws on a thread the pictures that browsers want, and keeps the latest."""

    def __init__(self) -> None:
        self._kept = OrderedDict[str, tuple[object, dict[str, Any]]]()
        self._missing: dict[str, Iterator[Wanted]] = {}
        """By browser."""
        self._lock, self._worker = threading.Lock(), Worker("tiles", self._draw_next)
        self.failures = Failures()
        """By layer and plane."""

    def ready(self, client: str, wanted: Sequence[Wanted]) -> tuple[list[dict[str, Any]], bool]:
        """Return the tiles that are up to date, and whether others are on their way."""
        tiles, missing = [], []
        with self._lock:
            for each in wanted:
                if (kept := self._kept.get(key := each.key)) and kept[0] == each.source:
                    self._kept.move_to_end(key)
                    tiles.append(kept[1])
                elif not self._has_failed(each):
                    missing.append(each)
            self._missing[client] = iter(missing)
            if missing:
                self._worker.wake()
        return tiles, bool(missing)

    def _has_failed(self, wanted: Wanted) -> bool:
        return self.failures.is_recent((wanted.layer, wanted.sight.plane))

    def _draw_next(self) -> bool:
        with self._lock:
            for client, missing in list(self._missing.items()):
                del self._missing[client]
                if (wanted := next(missing, None)) and wanted.sight.is_watched:
                    self._missing[client] = missing  # It is last in line now.
                    break
            else:
                return False
            kept = self._kept.get(wanted.key)
        if not ((kept and kept[0] == wanted.source) or self._has_failed(wanted)):
            self.failures.attempt((wanted.layer, wanted.sight.plane), lambda: self._keep(wanted))
        return True

    def _keep(self, wanted: Wanted) -> None:
        tile = wanted.tile()
        with self._lock:
            self._kept[wanted.key] = wanted.source, tile
            self._kept.move_to_end(wanted.key)
            if len(self._kept) > KEPT_TILES:
                self._kept.popitem(last=False)
