"""Inputs and targets of large images, which are read and converted in pieces."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.base import heap
from nbkit.batches.cutting.image_pairs import ImagePairs, in_parallel
from nbkit.batches.cutting.object_targets import ObjectTargets
from nbkit.batches.cutting.simulated_noise import SimulatedPairs
from nbkit.batches.cutting.volumes import Volumes
from nbkit.batches.stage_timer import stage
from nbkit.images import nodata, origins
from nbkit.images.cache import Cache
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.units import survey
from nbkit.images.units.training_images import TrainingImages
from nbkit.images.units.units import Units

MARGIN = 8
"""A window is converted with so many pixels around it, which is as far as any filter reaches."""


class Piece(NamedTuple):
    """A box of an image or a volume, in the input's pixels."""

    planes: tuple[int, ...]
    rows: range
    columns: range


def by_windows(images: ImageSet, inputs: Units) -> bool:
    """Return whether a set is read in pieces. An earlier release's run takes what it can whole."""
    if not images.is_large or inputs.allows_pieces:
        return images.is_large
    sides = filter(None, [images, images.targets])
    return any(e.height * e.width > origins.MOST_PIXELS for side in sides for e in side.entries)


class LargePairs(ImagePairs):
    """Pairs that give only windows. A window is a small set of its own, with the whole's units.

    A part that is damaged raises, as no other image could take the place of a large one.
    """

    is_large = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._may_lack_data = survey.may_lack_data(self.images)
        self.cache = Cache(0)
        """Holds the latest pieces."""

    def __reduce__(self) -> Any:
        return object.__new__, (LargePairs,), vars(self) | {"cache": Cache(0)}

    def __copy__(self) -> LargePairs:
        twin = object.__new__(LargePairs)
        vars(twin).update(vars(self))
        return twin

    def pieces(
        self, wanted: Collection[Piece], workers: int, budget: int
    ) -> dict[Piece, tuple[np.ndarray, np.ndarray]]:
        """Return `window` for each piece, keeping up to `budget` bytes of them for later calls."""
        self.cache.budget = min(budget, self.images.cache.budget)

        def key(piece: Piece) -> Any:
            return piece, self._simulates, tuple(i for i in piece.planes if i in self.excluded)

        def get(piece: Piece) -> tuple[np.ndarray, np.ndarray]:
            def joined() -> np.ndarray:
                return np.concatenate([side.ravel() for side in self.read(piece)])

            both, shape = self.cache.get(key(piece), joined), tuple(map(len, piece))
            size = math.prod(shape) * self.images.entries[0].channels
            scaled = shape[0], shape[1] * self.scale, shape[2] * self.scale
            return both[:size].reshape(*shape, -1), both[size:].reshape(*scaled, -1)

        missing = [piece for piece in wanted if key(piece) not in self.cache]
        found = {piece: get(piece) for piece in wanted if piece not in missing}
        if missing:
            with stage("decoding"):
                found |= zip(missing, in_parallel(get, missing, workers), strict=True)
        return found

    def window(
        self, planes: Sequence[int], rows: slice, columns: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        height, width = self.sizes[planes[0]]
        return self.read(Piece(tuple(planes), range(height)[rows], range(width)[columns]))

    def read(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """Return the input and the target as floats, each (planes, rows, columns, channels)."""
        heap.release_freed()
        part, corner = self._around(piece, MARGIN)
        places = range(len(piece.planes))
        if self._may_lack_data and any(part._inputs.gaps(at) is not None for at in places):
            part, corner = self._around(piece, MARGIN + nodata.FILL_REACH)
        sides: list[list[np.ndarray]] = [[], []]
        for at in places:
            for planes, pixels, scale in zip(
                sides, part.nearest(at)[1:], (1, self.scale), strict=True
            ):
                spans = zip(piece[1:], corner, strict=True)
                box = (slice((s.start - c) * scale, (s.stop - c) * scale) for s, c in spans)
                planes.append(to_float(pixels[*box]))
        if isinstance(self._targets, ObjectTargets):
            window = (slice(span.start, span.stop) for span in piece[1:])
            used = [piece.planes[part.nearest(at)[0]] for at in places]
            return np.stack(sides[0]), self._targets.window(used, *window)
        return np.stack(sides[0]), np.stack(sides[1])

    def _around(self, piece: Piece, margin: int) -> tuple[ImagePairs, tuple[int, int]]:
        """Return the pairs of a piece with a margin, in memory, and their top and left."""
        planes, sides = piece.planes, self.sizes[piece.planes[0]]
        (top, bottom), (left, right) = (
            (max(span.start - margin, 0), min(span.stop + margin, side))
            for span, side in zip(piece[1:], sides, strict=True)
        )

        def of(images: ImageSet, scale: int) -> ImageSet:
            return images.within(
                planes, np.s_[top * scale : bottom * scale, left * scale : right * scale]
            )

        part = object.__new__(ImagePairs)
        vars(part).update(vars(self), failed={}, _input_has_gaps={})
        part.images = part.targets = of(
            self.images, self.scale if self.targets is self.images else 1
        )
        if self.targets is not self.images and not self.has_objects:  # Those have their own margin.
            part.images.targets = part.targets = of(self.targets, self.scale)
        part.volumes = Volumes(part.images, self.volumes.along)
        part.sizes = [(bottom - top, right - left)] * len(planes)
        part.excluded = {at for at, index in enumerate(planes) if index in self.excluded}
        part._inputs = part._targets = with_gaps = self._inputs.of_part(part.images, planes)
        if isinstance(self._targets, TrainingImages) and self._targets is not self._inputs:
            part._targets = with_gaps = self._targets.of_part(part.targets, planes)
        if self._simulates:
            noise, seed = self.simulated.measured(planes[0])
            seed = zlib.crc32(str((self.volumes.positions[planes[0]], top, left)).encode(), seed)
            part.simulated = SimulatedPairs(part.images, part._inputs, with_gaps, part.volumes)
            part.simulated.known[0] = noise, seed
        return part, (top, left)
