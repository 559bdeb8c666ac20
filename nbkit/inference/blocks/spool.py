"""Keeps decoded parts of the input in a temporary file, where memory has no room for them.

A tile of a volume may need a little of 200 planes that are each compressed as one piece, and so
does the next tile.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

from nbkit.backend import Shape
from nbkit.images.boxes import Window, cells, overlap, sides_of, within
from nbkit.images.origins import Page

Read = Callable[[Sequence[Page], Window], np.ndarray]
"""Gives a window of some images, as (images, rows, columns, channels)."""
CELL = 2**18
"""Smaller chunks are kept together with those below them."""
READ_PIXELS = 2**22
"""The most that are read at once, unless one chunk has more."""


class Spool:
    """Reads images of these `sides` in cells, and keeps the last `capacity` of those in `file`."""

    def __init__(self, read: Read, sides: Shape, cell: Shape, capacity: int, file: IO[bytes]):
        self._read, self._sides, self._cell, self._capacity = read, sides, cell, capacity
        self._file: Any = file
        self._kept = OrderedDict[tuple[Page, Shape], tuple[int, Shape, np.dtype]]()
        self._free = defaultdict[int, list[int]](list)
        """The offsets of the cells that were dropped, by their number of bytes."""

    def read(self, pages: Sequence[Page], window: Window) -> np.ndarray:
        touched, images = dict(cells(window, self._cell, self._sides)), None
        for key in itertools.product(pages, touched):
            if key in self._kept:
                self._kept.move_to_end(key)
        for place, (rows, columns) in touched.items():
            self._load(pages, place, (rows, columns))
            part = overlap(window, (rows, columns))
            for index, page in enumerate(pages):
                values = self._recall((page, place), within(part, (rows, columns)))
                if images is None:
                    shape = len(pages), *sides_of(window), values.shape[-1]
                    images = np.empty(shape, values.dtype)
                images = images.astype(np.promote_types(images.dtype, values.dtype), copy=False)
                images[index][within(part, window)] = values
        assert images is not None
        return images

    def _load(self, pages: Sequence[Page], place: Shape, cell: Window) -> None:
        new = [page for page in pages if (page, place) not in self._kept]
        step = max(READ_PIXELS // math.prod(self._cell), 1)
        for some in (new[at : at + step] for at in range(0, len(new), step)):
            for page, values in zip(some, self._read(some, cell), strict=True):
                if len(self._kept) >= self._capacity:
                    offset, shape, dtype = self._kept.popitem(last=False)[1]
                    self._free[math.prod(shape) * dtype.itemsize].append(offset)
                free = self._free[values.nbytes]
                offset = self._file.seek(free.pop()) if free else self._file.seek(0, 2)
                self._file.write(np.ascontiguousarray(values).data)
                self._kept[page, place] = offset, values.shape, values.dtype

    def _recall(self, key: tuple[Page, Shape], part: Sequence[slice]) -> np.ndarray:
        (offset, shape, dtype), (rows, columns) = self._kept[key], part
        band = np.empty((rows.stop - rows.start, *shape[1:]), dtype)
        self._file.seek(offset + rows.start * band[0].nbytes)
        self._file.readinto(band.data)
        return band[:, columns]
