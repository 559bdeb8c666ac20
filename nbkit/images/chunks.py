"""Reads boxes of chunked arrays through one cache of decoded chunks, which all formats share."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import IO

import numpy as np

from nbkit.images.boxes import Box, cell_box, cell_ranges, overlap, sides_of, within
from nbkit.images.cache import Cache, Latest
from nbkit.images.formats.series import DAMAGED, FormatError, Series

READ_BYTES = 2**24
"""Neighbouring chunks are read in one call, up to this size."""
decoded = Cache(2**27, least=2**11)
_oversized = Latest[np.ndarray]()


def kept(owner: object, key: Hashable, nbytes: int, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Return what `make` decodes of a series or a stack. Do not change it."""
    if nbytes > decoded.budget:
        return _oversized.get(owner, key, make)
    return decoded.get((weakref.ref(owner), key), make)


def pieces(series: Series, file: IO[bytes], box: Box) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the parts of a box that lie in each chunk, with their places. Do not change them."""
    if (sides := series.chunks) is None:
        yield box, _read(series, file, box)
        return
    for whole, chunk in _chunks(series, file, sides, cell_ranges(box, sides)):
        part = overlap(box, whole)
        yield part, chunk[within(part, whole)]


def _read(series: Series, file: IO[bytes], box: Box) -> np.ndarray:
    assert series.read_box is not None
    array = series.read_box(file, box)
    if array.shape != sides_of(box):  # The file has shrunk.
        raise FormatError(DAMAGED)
    return array


def _chunks(
    series: Series, file: IO[bytes], sides: Sequence[int], cells: Sequence[range]
) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the chunks at a grid of positions, halving it until none is cached and it is small."""
    first, last = (cell_box([c[end] for c in cells], sides, series.shape) for end in (0, -1))
    box = tuple(slice(a.start, b.stop) for a, b in zip(first, last, strict=True))
    nbytes, owner = math.prod(sides_of(box)) * series.dtype.itemsize, weakref.ref(series)
    axis = next((i for i, along in enumerate(cells) if len(along) > 1), None)
    if axis is None:
        cell = tuple(along[0] for along in cells)
        yield box, kept(series, cell, nbytes, lambda: _read(series, file, box))
    elif nbytes > READ_BYTES or any((owner, c) in decoded for c in itertools.product(*cells)):
        middle = len(cells[axis]) // 2
        for half in cells[axis][:middle], cells[axis][middle:]:
            yield from _chunks(series, file, sides, [*cells[:axis], half, *cells[axis + 1 :]])
    else:
        array = _read(series, file, box)
        for cell in itertools.product(*cells):
            decoded.get((owner, cell), array[within(cell_box(cell, sides, series.shape), box)].copy)
        yield box, array
