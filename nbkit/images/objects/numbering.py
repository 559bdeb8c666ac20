"""Turns the values of a label image into one number for each object, block by block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nbkit.images.boxes import Box, widened, within
from nbkit.images.objects import grid
from nbkit.images.objects.basins import components

UNLABELLED = -1
CRUMB_SHARE, CRUMB_REACH = 0.05, 3
"""A piece is a crumb of another of its value if it is under this share of that, and this near."""


def boxes(labels: np.ndarray, margin: int) -> Iterator[tuple[int, Box]]:
    """Yield each object's number, and the box that holds it with a margin."""
    from scipy import ndimage

    for number, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            yield number, widened(box, margin, labels.shape)


class Numbering:
    """Numbers the objects of one label image or volume, given the integers in any box of it.

    Separate pieces of one value are separate objects, but for the crumbs that a brush leaves.
    0 is the background, and negative values are `UNLABELLED`.
    """

    def __init__(self, read: Callable[[Box], np.ndarray], shape: Sequence[int]) -> None:
        self._read, self._shape, self._count = read, shape, 0
        self._sizes = [np.zeros(1, np.int64)]
        self._same, self._near = ([np.zeros((2, 0), np.int32)] for _ in range(2))
        """Pairs of numbers for one piece in two blocks, and for a piece and another near it."""
        self._faces: dict[tuple[int, ...], np.ndarray] = {}
        """The pixels that two blocks' windows share, under the axis and the second's corner."""

    def pieces(self, block: Box) -> np.ndarray:
        """Return the piece of each pixel of a block. The `grid.blocks` must come in their order."""
        from skimage import measure

        values = self._read(window := widened(block, CRUMB_REACH, self._shape))
        own, count = measure.label(np.maximum(values, 0), return_num=True)
        own, core = own.astype(np.int32, copy=False), within(block, window)
        self._sizes.append(sizes := np.bincount(own[core].ravel(), minlength=count + 1)[1:])
        largest = sizes.max(initial=0) if window == block else np.inf
        self._near.append(_near(own, values, sizes < CRUMB_SHARE * largest) + self._count)
        pieces = np.where(own > 0, own + self._count, -(values < 0).astype(np.int32))
        self._count += count
        self._join_faces(pieces, block, window)
        return pieces[core]

    def _join_faces(self, pieces: np.ndarray, block: Box, window: Box) -> None:
        """Note which pieces the blocks before this one have too, and keep faces for those after."""
        corner = [span.start for span in block]

        def face(axis: int, at: int) -> np.ndarray:
            box = widened(
                (*block[:axis], slice(at, at), *block[axis + 1 :]), CRUMB_REACH, self._shape
            )
            return pieces[within(box, window)].flatten()

        for axis, span in enumerate(block):
            if span.start:
                pairs = np.stack([self._faces.pop((axis, *corner)), face(axis, span.start)])
                pairs = pairs[:, (pairs[0] > 0) & np.diff(pairs, prepend=0).any(axis=0)]
                self._same.append(np.unique(pairs, axis=1))
            if span.stop < self._shape[axis]:
                beyond = *corner[:axis], span.stop, *corner[axis + 1 :]
                self._faces[axis, *beyond] = face(axis, span.stop)

    def objects(self) -> np.ndarray:
        """Return each piece's object, once all blocks are done. `UNLABELLED` indexes itself."""
        first, second = np.hstack(self._same)
        whole = components(first, second, self._count + 1)
        sizes = np.bincount(whole, np.concatenate(self._sizes))
        crumbs, others = whole[np.hstack(self._near)]
        order = np.argsort(-sizes[others], kind="stable")
        order = order[sizes[crumbs[order]] < CRUMB_SHARE * sizes[others[order]]]
        largest = order[np.unique(crumbs[order], return_index=True)[1]]
        owners = components(crumbs[largest], others[largest], len(sizes))
        return np.append(owners[whole], np.int32(UNLABELLED))


def _near(pieces: np.ndarray, values: np.ndarray, may_be_crumb: np.ndarray) -> np.ndarray:
    """Return two rows: some pieces, and the others of their values within `CRUMB_REACH`."""
    from scipy import ndimage

    pairs = list[tuple[int, int]]()
    for number, box in boxes(pieces, CRUMB_REACH):
        if may_be_crumb[number - 1]:
            is_own = pieces[box] == number
            if (is_alike := (values[box] == values[box].flat[is_own.argmax()]) & ~is_own).any():
                is_alike &= ndimage.maximum_filter(is_own, 2 * CRUMB_REACH + 1)
                pairs += [(number, other) for other in set(pieces[box][is_alike].tolist())]
    return np.array(pairs, np.int32).reshape(-1, 2).T


def numbered(values: np.ndarray) -> np.ndarray:
    """Return int32 labels from 1 up, as `Numbering` gives them, for a whole array.

    Example:
        >>> numbered(np.array([[7, 7, 0, 7, 900, -1]])).tolist()
        [[1, 1, 0, 2, 3, -1]]
    """
    numbering, labels = Numbering(values.__getitem__, values.shape), np.empty_like(values, np.int32)
    for block in grid.blocks(values.shape):
        labels[block] = numbering.pieces(block)
    return numbering.objects()[labels]
