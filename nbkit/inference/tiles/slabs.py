"""Goes between the planes in which files hold a volume and the boxes in which a model takes it.

Each direction keeps one slab of whole planes, as deep as a tile. Beyond `IN_MEMORY` bytes that is
in a temporary file, so the memory depends neither on a stack's depth nor on the tile's.
"""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from nbkit.backend import Shape
from nbkit.inference.tiles.tiling import Box

IN_MEMORY = 2**21


@contextmanager
def spool(folder: Path) -> Iterator[IO[bytes]]:
    """Open a file that stays in memory while it is small, and leaves nothing in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.SpooledTemporaryFile(IN_MEMORY, dir=str(folder)) as file:
        yield file


def _read(file: Any, offset: int, shape: Shape, dtype: Any) -> np.ndarray:
    values = np.empty(shape, dtype)
    file.seek(offset)
    file.readinto(values.data)
    return values


class PlaneSource:
    """Gives boxes of a volume of `shape`, whose planes `read` gives one at a time, as float32.

    The planes of the last box are kept in `file`, so boxes that come in order read each one once.
    """

    def __init__(self, read: Callable[[int], np.ndarray], shape: Shape, file: IO[bytes]) -> None:
        self.shape, self._read, self._file = shape, read, file
        self._row_bytes = 4 * math.prod(shape[2:])
        self._slots: dict[int, int] = {}
        """For each plane that is kept, how many come before it in the file."""

    def __getitem__(self, box: Box, /) -> np.ndarray:
        planes, rows, columns = (range(n)[part] for n, part in zip(self.shape, box, strict=False))
        self._load(planes)
        pixels = np.empty((len(planes), len(rows), len(columns), self.shape[3]), np.float32)
        for plane, out in zip(planes, pixels, strict=True):
            offset = (self._slots[plane] * self.shape[1] + rows.start) * self._row_bytes
            band = _read(self._file, offset, (len(rows), *self.shape[2:]), np.float32)
            out[...] = band[:, box[2]]
        return pixels

    def _load(self, planes: range) -> None:
        self._slots = {plane: slot for plane, slot in self._slots.items() if plane in planes}
        free = itertools.filterfalse(set(self._slots.values()).__contains__, itertools.count())
        for plane in planes:
            if plane not in self._slots:
                values, slot = np.ascontiguousarray(self._read(plane), np.float32), next(free)
                self._file.seek(slot * self.shape[1] * self._row_bytes)
                self._file.write(values.data)
                self._slots[plane] = slot


def planes_of(
    boxes: Iterable[tuple[Box, np.ndarray]], sides: Shape, file: IO[bytes]
) -> Iterator[np.ndarray]:
    """Yield the planes of a volume with these `sides`, from its boxes in the order of its pixels.

    The boxes of a slab wait in `file` until the last of them has come.
    """
    waiting: list[tuple[Box, int, Shape]] = []
    for box, values in boxes:
        waiting.append((box[1:], file.tell() if waiting else file.seek(0), values.shape[1:]))
        file.write(np.ascontiguousarray(values).data)
        if tuple(part.stop for part in box[1:]) != sides[1:]:
            continue
        for index in range(len(values)):
            plane = np.empty((*sides[1:], values.shape[-1]), values.dtype)
            for where, offset, shape in waiting:
                start = offset + index * math.prod(shape) * plane.itemsize
                plane[where] = _read(file, start, shape, plane.dtype)
            yield plane
        waiting.clear()


def kept(
    images: Iterable[np.ndarray], order: Sequence[int], file: IO[bytes]
) -> Callable[[Sequence[int], Box], np.ndarray]:
    """Store images, which have these positions, and return the function that reads boxes."""
    offsets = {}
    for position, image in zip(order or itertools.count(), images, strict=False):
        offsets[position] = file.seek(0, 2)
        file.write(np.ascontiguousarray(image).data)

    def read(positions: Sequence[int], window: Box) -> np.ndarray:
        rows, columns = window
        start, shape = rows.start * image[0].nbytes, (rows.stop - rows.start, *image.shape[1:])
        bands = (_read(file, offsets[at] + start, shape, image.dtype) for at in positions)
        return np.stack([band[:, columns].copy() for band in bands])

    return read
