"""Makes the smaller levels of a pyramid."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nbkit.images import nodata
from nbkit.images.formats.series import contiguous
from nbkit.images.writing.pieces import Pieces
from nbkit.images.writing.result import ResultStack


def shrunk(array: np.ndarray, factors: Sequence[int], result: ResultStack) -> np.ndarray:
    """Return a box of a result with one value for each block of `factors`, also at the edges.

    That is the mean of the block's values that hold data. For labels it is the first of them.
    """
    first = array[tuple(slice(None, None, factor) for factor in factors)]
    if result.is_labels or array.dtype == bool:
        return np.ascontiguousarray(first)
    sums, counts = np.zeros(first.shape), np.zeros(first.shape, np.int32)
    for starts in itertools.product(*map(range, factors)):
        part = array[tuple(map(slice, starts, itertools.repeat(None), factors))]
        has_data = np.isfinite(part)
        if result.nodata is not None:
            with np.errstate(over="ignore"):
                has_data &= part != result.nodata
        where = tuple(map(slice, part.shape))
        np.add(sums[where], part, out=sums[where], where=has_data)
        counts[where] += has_data
    sums /= np.maximum(counts, 1)
    means = (sums if array.dtype.kind == "f" else np.rint(sums)).astype(array.dtype)
    if result.nodata is not None:
        nodata.avoid(means, result.nodata)
    return np.where(counts > 0, means, first)


def levels(
    array: Pieces, row_axis: int, steps: Sequence[int], result: ResultStack, folder: Path
) -> Iterator[Pieces]:
    """Yield ever smaller copies of an array, with `steps` times fewer rows and columns each.

    Each is made from the one before, and is kept in a temporary file in `folder`.
    """
    with ExitStack() as files:
        for step in steps:
            file, shape = files.enter_context(tempfile.TemporaryFile(dir=folder)), [*array.shape]
            factors = [step, step, 1][: len(shape) - row_axis]
            for at in np.ndindex(array.shape[:row_axis]):
                for band in array.bands(at, multiple=step):
                    file.write(shrunk(band, factors, result).astype(band.dtype).tobytes())
            shape[row_axis:] = (-(-n // f) for n, f in zip(shape[row_axis:], factors, strict=True))
            read = contiguous(0, tuple(shape), band.dtype)
            yield (array := Pieces(tuple(shape), functools.partial(read, file)))
