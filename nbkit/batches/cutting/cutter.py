"""Cuts windows from images and their targets, for training, validation and previews alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.cropping import SWAP_AXES
from nbkit.backend.windows import Window, cut_windows, turn_volumes
from nbkit.batches.cutting import self_supervision
from nbkit.batches.cutting.image_pairs import ImagePairs
from nbkit.batches.cutting.large_pairs import LargePairs, Piece
from nbkit.batches.cutting.painting import PIECE_BYTES, Painting
from nbkit.batches.cutting.rotation import Pose, rotated
from nbkit.batches.cutting.sampler import Draw, Sampler


class Cutter(NamedTuple):
    """How a `Crops` cuts its samples, with the settings that it has now."""

    pairs: ImagePairs
    sampler: Sampler
    x_shape: Shape
    """Of a sample before any transform, as `y_shape` is."""
    y_shape: Shape
    turns: list[int]
    """For each image, the bits of a drawn turn that are used."""
    workers: int
    painting: Painting | None = None

    @property
    def span(self) -> Shape:
        """The rows and columns of an input's window."""
        return self_supervision.span(self.x_shape[-3:-1], self.pairs.lattice)

    @property
    def depth(self) -> int:
        """The number of planes in a sample."""
        return math.prod(self.x_shape[:-3])

    def empty(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = (np.empty((count, *shape), np.float32) for shape in (self.x_shape, self.y_shape))
        return x, y

    def cut(self, draws: Sequence[Draw], x: np.ndarray, y: np.ndarray) -> list[int]:
        """Fill `x` and `y` as for training, and return which image each crop is from."""
        if (lattice := self.pairs.lattice) is None:
            return self.cut_whole(draws, x, y)
        sources, targets = (np.empty((*a.shape[:-3], *self.span, a.shape[-1]), "f") for a in (x, y))
        images = self.cut_whole(draws, sources, targets)
        x[...], y[...] = lattice.taken(sources), lattice.taken(targets)
        return images

    def cut_posed(self, draw: Draw, pose: Pose, x: np.ndarray, y: np.ndarray) -> None:
        """Fill one sample with a draw on a stroke. It is rotated if its axes may be swapped."""
        assert self.painting is not None
        index, turn = draw[0], draw[3]
        sides = np.minimum(np.multiply(self.span, 2), self.pairs.sizes[index]).tolist()
        down, across = self.painting.places(index, pose.spot, sides).tolist()
        around = [np.empty((1, *side.shape[:-3], *sides, side.shape[-1]), "f") for side in (x, y)]
        self.cut_whole([(index, down, across, 0, *draw[4:])], *around)
        corner, turn = self.corner(index, down, across, *sides), turn & self.turns[index]
        pose = pose if self.turns[index] & SWAP_AXES else pose._replace(tangent=0)
        for side, window in zip((x, y), around, strict=True):
            planes = np.ascontiguousarray(rotated(window[0], corner, pose, self.span))
            planes = planes.reshape(-1, *side.shape[-3:])
            cut_windows(side.reshape(planes.shape), [(plane, 0, 0, turn) for plane in planes])
            turn_volumes(side[None], [turn])

    def cut_whole(self, draws: Sequence[Draw], x: np.ndarray, y: np.ndarray) -> list[int]:
        """As `cut`, with every pixel of each window."""
        if isinstance(self.pairs, LargePairs):
            return self._cut_pieces(self.pairs, draws, x, y)
        scale, turns, (height, width) = self.pairs.scale, self.turns, x.shape[-3:-1]
        pairs = self.pairs.fetch({draw[0] for draw in draws}, self.workers)
        images, planes = [], [draw[0] for draw in draws]
        inputs: list[Window] = []
        for image, down, across, turn, *_ in draws:
            index, source, _ = pairs[image]
            top, left = self.corner(index, down, across, height, width)
            inputs.append((source, top, left, turn & turns[index]))
            images.append(index)
        whole_turns, sides = [], (x, y)
        if self.pairs.volumes.along is not None:  # The same window on each plane of a slab.
            depth, slab = x.shape[1], self.pairs.volumes.slab
            planes = [p for i, d in zip(images, draws, strict=True) for p in slab(i, d[4], depth)]
            pairs = self.pairs.fetch(set(planes), self.workers, in_volume=True)
            whole_turns = [window[3] for window in inputs]
            repeated = zip(planes, (w for w in inputs for _ in range(depth)), strict=True)
            inputs = [(pairs[p][1], top, left, turn) for p, (_, top, left, turn) in repeated]
            x, y = (side.reshape(-1, *side.shape[2:]) for side in sides)
        if all(source is target for _, source, target in pairs.values()):
            cut_windows(x, inputs, twin=y)
        else:
            cut_windows(x, inputs)
            targets = [
                self._painted((target, top * scale, left * scale, turn), index, y.shape[1:3])
                for (index, _, target), (_, top, left, turn) in zip(
                    map(pairs.__getitem__, planes), inputs, strict=True
                )
            ]
            cut_windows(y, targets)
        for side in sides if whole_turns else ():
            turn_volumes(side, whole_turns)
        return images

    def _cut_pieces(
        self, pairs: LargePairs, draws: Sequence[Draw], x: np.ndarray, y: np.ndarray
    ) -> list[int]:
        """Cut each window from the piece that its draw names, or else read just that window."""
        depth, (height, width), scale = math.prod(x.shape[1:-3]), x.shape[-3:-1], pairs.scale
        budget = self.sampler.nbytes + PIECE_BYTES * (self.painting is not None)
        found = pairs.pieces({p for d in draws for p in d[5:]}, self.workers, budget)
        inputs, targets, turns = list[Window](), list[Window](), []
        for index, down, across, turn, deep, *named in draws:
            slab = pairs.volumes.slab(index, deep, depth)
            top, left = self.corner(index, down, across, height, width)
            own = Piece(
                (*dict.fromkeys(slab),), range(top, top + height), range(left, left + width)
            )
            piece, (source, target) = (
                (named[0], found[named[0]]) if named else (own, pairs.read(own))
            )
            corner = piece.rows.start, piece.columns.start
            top, left = top - corner[0], left - corner[1]
            turns.append(turn := turn & self.turns[index])
            for plane in slab:
                inputs.append((source[at := piece.planes.index(plane)], top, left, turn))
                window = target[at], top * scale, left * scale, turn
                targets.append(self._painted(window, plane, y.shape[-3:-1], corner))
        for side, windows in (x, inputs), (y, targets):
            cut_windows(side.reshape(-1, *side.shape[-3:]), windows)
            turn_volumes(side, turns)
        return [draw[0] for draw in draws]

    def _painted(self, window: Window, index: int, sides: Shape, corner: Shape = (0, 0)) -> Window:
        """Return a window on a target with any strokes. Its pixels start at `corner` in a pair."""
        target, top, left, turn = window
        if self.painting is None and target.flags.c_contiguous:  # One without labels is not.
            return window
        part = target[top : top + sides[0], left : left + sides[1]].copy()
        if self.painting is not None:
            self.painting.lay_over(part, index, top + corner[0], left + corner[1])
        return part, 0, 0, turn

    def corner(
        self, index: int, down: float, across: float, height: int, width: int
    ) -> tuple[int, int]:
        """Return the top and the left of a window that lies so far (0 to 1) down and across."""
        rows, columns = self.pairs.sizes[index]
        return int(down * (rows - height + 1)), int(across * (columns - width + 1))
