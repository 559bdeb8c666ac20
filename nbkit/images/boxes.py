"""Boxes of arrays, and the cells of a regular grid that they touch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

Box = tuple[slice, ...]
"""A slice for each axis, with a start and a stop within that axis, and no step."""
Window = tuple[slice, slice]
"""A box of the rows and columns of an upright image."""


def whole_box(shape: Iterable[int]) -> Box:
    return tuple(slice(0, side) for side in shape)


def sides_of(box: Iterable[slice]) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def overlap(box: Sequence[slice], other: Sequence[slice]) -> Box:
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def within(part: Sequence[slice], box: Sequence[slice]) -> Box:
    """Return the subscript of a part in an array that holds just `box`."""
    pairs = zip(part, box, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def widened(box: Box, margin: int | np.ndarray, shape: Sequence[int]) -> Box:
    """Return a box with a margin, or with one for each axis, as far as that lies within `shape`."""
    margins = margin.tolist() if isinstance(margin, np.ndarray) else [margin] * len(box)
    return tuple(
        slice(max(span.start - own, 0), min(span.stop + own, side))
        for span, own, side in zip(box, margins, shape, strict=True)
    )


def cell_ranges(box: Sequence[slice], sides: Sequence[int]) -> list[range]:
    """Return along each axis the indices of the cells with these `sides` that a box touches."""
    return [range(s.start // n, -(-s.stop // n)) for s, n in zip(box, sides, strict=True)]


def cell_box(indices: Sequence[int], sides: Sequence[int], shape: Sequence[int]) -> Box:
    """Return a cell of an array of `shape`. The last along each axis may be smaller."""
    ends = zip(indices, sides, shape, strict=True)
    return tuple(slice(i * n, min((i + 1) * n, length)) for i, n, length in ends)


def cells(
    box: Sequence[slice], sides: Sequence[int], shape: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Yield in C order the indices and the `cell_box` of each cell that a box touches."""
    for indices in itertools.product(*cell_ranges(box, sides)):
        yield indices, cell_box(indices, sides, shape)
