"""The small pictures that a browser is sent of what it has in view."""

from __future__ import annotations

import base64
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from nbkit.images import boxes
from nbkit.images.boxes import Window
from nbkit.painting.background import Failures, Worker
from nbkit.painting.sight import Sight, corners

TILE, KEPT_TILES = 256, 2048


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
        pixels, data = self.draw(), b""
        if pixels is not None and self.layer == "image" and self.sight.level:
            data = bytes(imagecodecs.jpeg8_encode(pixels, level=92, subsampling="444"))
        elif pixels is not None:
            data = bytes(imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.UP))
        return {
            "key": self.key,
            "layer": self.layer,
            "plane": self.sight.plane,
            "level": self.sight.level,
            "box": corners(self.box),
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
