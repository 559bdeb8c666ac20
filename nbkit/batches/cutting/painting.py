"""The strokes on a run's training images: what they do to targets, and where they put crops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.base import random
from nbkit.base.threads import cached_property
from nbkit.batches.cutting.image_pairs import ImagePairs
from nbkit.batches.cutting.large_pairs import Piece
from nbkit.batches.cutting.rotation import Pose
from nbkit.batches.cutting.sampler import Draw
from nbkit.images import painted_tiles
from nbkit.images.painted_tiles import PaintedTiles
from nbkit.images.strokes import Labelling, Stroke

NEW_SHARE, FADING = 0.4, 150
"""New strokes get at most this share of the crops. It falls to nothing over so many batches."""
MOST_BESIDE_MASKS = 0.5
"""Where there are masks, older strokes get at most this share of the other crops."""
PIECE_BYTES = 2**28
"""The memory for the parts of large images that lie around strokes."""


class _Anchors(NamedTuple):
    """A row for each stroke in each tile, in the order of their classes."""

    images: np.ndarray
    spots: np.ndarray
    since: np.ndarray
    """The first batch that has the stroke."""
    shares: np.ndarray
    """Of its stroke's pixels."""
    weights: np.ndarray
    """The classes have equal weights, and within one a stroke has the root of its area."""


class Painting:
    """The `labels` that lie on some pairs. Their steps count batches."""

    def __init__(self, labels: Sequence[Labelling], pairs: ImagePairs, masks: int) -> None:
        """`masks` is the number of pairs that have a mask and are not excluded."""
        self._pairs, self._masks = pairs, masks
        by_name = defaultdict[str, list[tuple[int, Stroke]]](list)
        for batch, name, strokes in labels:
            by_name[name] += [(batch, stroke) for stroke in strokes]
        self._tiles, self._since = dict[int, PaintedTiles](), dict[int, np.ndarray]()
        for index, entry in enumerate(pairs.images.entries):
            if entry.name in by_name:
                batches, strokes = zip(*by_name[entry.name], strict=True)
                self._tiles[index] = PaintedTiles(strokes, entry.window)
                self._since[index] = np.array(batches)

    def lay_over(self, target: np.ndarray, index: int, top: int, left: int) -> None:
        """Put the strokes into a window of a pair's target."""
        if index in self._tiles and index not in self._pairs.excluded:
            corner = np.add(self._corner(index), (top, left))
            self._tiles[index].lay_over(target[..., 0], corner.tolist(), np.nan)

    def _corner(self, index: int) -> np.ndarray:
        return np.array([span.start for span in self._pairs.images.entries[index].window])

    def windows(self, index: int, which: np.ndarray, size: Shape) -> np.ndarray:
        """Return how far down and across windows lie on a pair's strokes, if it has any.

        `which` chooses among its labelled pixels, from 0 to 1.
        """
        if (anchors := self._anchors) is None or index not in anchors.images:
            return np.empty((0, 2))
        spots = anchors.spots[anchors.images == index].reshape(-1, 2)
        return self.places(index, spots[(which * len(spots)).astype(int)], size)

    def places(self, index: int, spots: np.ndarray, size: Shape) -> np.ndarray:
        """Return how far down and across (0 to 1) the windows around some pixels of a pair lie."""
        room = np.subtract(self._pairs.sizes[index], size[-2:])
        corners = spots - np.floor_divide(size[-2:], 2)
        return (corners.clip(0, room) + 0.5) / (room + 1)

    @property
    def is_empty(self) -> bool:
        """Whether the strokes label no pixel that is trained on."""
        return self._anchors is None

    @cached_property
    def _anchors(self) -> _Anchors | None:
        rows = []
        for index, tiles in self._tiles.items():
            if index in self._pairs.excluded or not tiles.cells:
                continue
            found = [(np.array(own), tiles.tile(cell)) for cell, own in tiles.cells.items()]
            strokes = np.concatenate([own[tile.strokes] for own, tile in found])
            areas = np.concatenate([tile.areas for _, tile in found])
            spots = np.concatenate([tile.spots for _, tile in found]) - self._corner(index)
            classes = np.array([stroke.value or 0 for stroke in tiles.strokes])[strokes]
            wholes, since = np.bincount(strokes, areas)[strokes], self._since[index][strokes]
            rows.append((np.full(len(areas), index), spots, since, areas / wholes, wholes, classes))
        if not any(len(row[0]) for row in rows):
            return None
        *fields, shares, wholes, classes = map(np.concatenate, zip(*rows, strict=True))
        weights = shares * np.sqrt(wholes)
        weights /= np.bincount(classes, weights)[classes] * len(np.unique(classes))
        order = classes.argsort(kind="stable")
        return _Anchors(*(field[order] for field in (*fields, shares, weights)))

    def _weights(self, anchors: _Anchors, n: int) -> np.ndarray:
        """Return the share of batch n's crops for each anchor. The masks get the rest."""
        old, painted = 1.0, len(np.unique(anchors.images))
        if self._masks:
            old = min(painted / (painted + self._masks), MOST_BESIDE_MASKS)
        freshness = (1 - (n - anchors.since) / FADING).clip(0, 1)
        new = freshness**2 * anchors.shares
        share = NEW_SHARE * freshness.max()
        return (1 - share) * old * anchors.weights + (share and share / new.sum()) * new

    def redrawn(
        self, draws: list[Draw], seed: int, n: int, first: int, batch_size: int, size: Shape
    ) -> tuple[list[Draw], list[Pose]]:
        """Return the draws of batch n from row `first` on, with the first ones moved to strokes.

        Those are centred on a labelled pixel, and each comes with a pose around that.
        """
        if (anchors := self._anchors) is None:
            return draws, []
        words = random.bits(seed, random.Purpose.STROKES, n, 5 * len(draws), 5 * first)
        numbers = random.to_uniform(words).reshape(-1, 5).astype(float)
        ends = self._weights(anchors, n).cumsum()
        # Each row draws from its own stretch of the weights, so every batch has its share of each.
        shares = (first + np.arange(len(draws)) + numbers[:, 0]) / batch_size
        chosen = ends.searchsorted(shares if self._masks else shares * ends[-1], "right")
        draws, poses = list(draws), []
        for row, anchor in enumerate(chosen[chosen < len(ends)].tolist()):
            index, (_, _, _, turn, deep, *_) = int(anchors.images[anchor]), draws[row]
            spot = anchors.spots[anchor, int(numbers[row, 1] * painted_tiles.SPOTS)]
            pieces = [self._piece(index, spot, size)] if self._pairs.is_large else []
            down, across = self.places(index, spot, size).tolist()
            draws[row] = index, down, across, turn, deep, *pieces
            within = ((0.25 + numbers[row, 2:4] / 2) * size[-2:]).astype(int)
            poses.append(Pose(spot, within, 2 * numbers[row, 4] - 1))
        return draws, poses

    def _piece(self, index: int, spot: np.ndarray, size: Shape) -> Piece:
        """Return a part of a large image that holds twice a crop around any pixel of a tile."""
        volumes, side, depth = self._pairs.volumes, painted_tiles.SIDE, (1, *size)[-3]
        planes = {*volumes.slab(index, 0, depth), *volumes.slab(index, 1 - 0.5 / depth, depth)}
        spans = zip(
            (spot // side * side).tolist(), size[-2:], self._pairs.sizes[index], strict=True
        )
        rows, columns = (
            range(max(at - 2 * n, 0), min(at + side + 2 * n, end)) for at, n, end in spans
        )
        return Piece(tuple(sorted(planes, key=volumes.positions.__getitem__)), rows, columns)
