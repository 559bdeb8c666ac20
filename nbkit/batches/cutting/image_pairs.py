"""Which pixels are the input and which the target."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.base.interrupts import uninterrupted
from nbkit.batches.cutting.object_targets import ObjectTargets
from nbkit.batches.cutting.self_supervision import Lattice
from nbkit.batches.cutting.simulated_noise import SimulatedPairs
from nbkit.batches.cutting.volumes import Volumes
from nbkit.batches.stage_timer import stage
from nbkit.images.pixels import resize
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import UnreadableImageError
from nbkit.images.sets.pairs import check_sizes
from nbkit.images.units import survey
from nbkit.images.units.training_images import TrainingImages
from nbkit.images.units.units import Units

ReadPair = tuple[int, np.ndarray, np.ndarray]
"""The index of the pair that was read, with its input and its target."""
K = TypeVar("K")
V = TypeVar("V")


def in_parallel(read: Callable[[K], V], keys: list[K], workers: int) -> list[V]:
    return list(map(read, keys)) if len(keys) < 2 or workers == 1 else _in_pool(read, keys, workers)


@uninterrupted
def _in_pool(read: Callable[[K], V], keys: list[K], workers: int) -> list[V]:
    with ThreadPoolExecutor(workers, "nbkit-decoder") as pool:
        return list(pool.map(read, keys))


def usable_sizes(images: ImageSet, scale: int) -> list[tuple[int, int]]:
    """Return the rows and columns of each input that its target covers, or raise if they differ."""
    if images.targets is not None:
        check_sizes(images, scale)
    targets = images if images.targets is None else images.targets
    return [
        (min(x.height, y.height // scale), min(x.width, y.width // scale))
        for x, y in zip(images.entries, targets.entries, strict=True)
    ]


class ImagePairs:
    """Whole inputs and their targets, `scale` times as large and aligned at the top left.

    Without targets an image is its own, and its input is shrunk from it if there is a scale.
    With a `lattice` each pixel of the target is interpolated from its neighbours. If it
    `simulates`, images whose neighbours share their noise give `SimulatedPairs` instead.
    A pair is always one plane. `along` is the axis along which the planes make volumes, if they do.
    """

    is_large = False

    def __init__(
        self,
        images: ImageSet,
        scale: int,
        inputs: Units,
        targets: Units,
        lattice: Lattice | None,
        along: str | None = None,
        simulates: bool = False,
    ) -> None:
        self.volumes = Volumes(images, along)
        self.images = images
        self.targets = images if images.targets is None else images.targets
        self.scale = scale
        self.failed: dict[int, str] = {}
        self.excluded: Collection[int] = ()
        """The pairs that never take a damaged one's place."""
        self.notes: list[str] = []
        """Warnings, which the threads that decode must not print."""
        self._units, self.lattice, self._simulates = targets, lattice, simulates
        self.has_gaps = targets.ignore is not None or survey.may_lack_data(self.targets)
        """Whether a target may hold NaN."""
        is_paired = images.targets is not None and inputs.version > 1
        self._follows_gaps = is_paired and survey.may_lack_data(images)
        """Whether a target is ignored where its input has no data."""
        self.has_gaps |= self._follows_gaps or any(
            entry.unlabelled for entry in self.targets.entries
        )
        self._input_has_gaps: dict[int, bool] = {}
        self._inputs = TrainingImages(images, inputs, self.notes)
        self._targets: TrainingImages | ObjectTargets = self._inputs
        self.has_objects = targets.are_objects
        if self.has_objects:
            self._targets = ObjectTargets(images, self.volumes, targets.ignore)
        elif images.targets is not None:
            self._targets = TrainingImages(images.targets, targets, self.notes, as_targets=True)
        elif self.has_gaps:
            self._targets = TrainingImages(images, replace(inputs, ignore=targets.ignore), [], True)
        self.sizes = usable_sizes(images, scale)
        with_gaps = self._targets if isinstance(self._targets, TrainingImages) else self._inputs
        self.simulated = SimulatedPairs(
            images, self._inputs, with_gaps, self.volumes, self.is_large
        )

    def as_recorded(self) -> Self:
        """Return pairs whose inputs are the images themselves, and never simulated."""
        twin = copy.copy(self)
        twin._simulates = False
        return twin

    def fetch(
        self, indices: set[int], workers: int, in_volume: bool = False
    ) -> dict[int, ReadPair]:
        """Return `readable` or `nearest` for each index. What is not cached is decoded at once."""
        read = self.nearest if in_volume else self.readable
        missing = [index for index in indices if self._inputs.key(index) not in self.images.cache]
        found = {index: read(index) for index in indices.difference(missing)}
        if not missing:
            return found
        with stage("decoding"):
            return found | dict(zip(missing, in_parallel(read, missing, workers), strict=True))

    def readable(self, index: int) -> ReadPair:
        """Return the pair at `index` or, if that is damaged, the next one that is not."""
        if pair := self._tried(index):
            return pair
        following = ((index + step) % len(self.sizes) for step in range(len(self.sizes)))
        return self._first_of(index, (other for other in following if other not in self.excluded))

    def nearest(self, index: int) -> ReadPair:
        """Return a plane or, if it is damaged or excluded, the nearest usable one in its volume."""
        if index not in self.excluded and (pair := self._tried(index)):
            return pair
        positions = self.volumes.positions

        def rank(other: int) -> tuple[bool, int]:
            return other in self.excluded, abs(positions[other] - positions[index])

        return self._first_of(index, sorted(self.volumes.of(index), key=rank))

    def _first_of(self, index: int, candidates: Iterable[int]) -> ReadPair:
        for pair in filter(None, map(self._tried, candidates)):
            return pair
        raise UnreadableImageError(f"None of the images can be read. {self.failed[index]}")

    def _tried(self, index: int) -> ReadPair | None:
        """Return a pair, or note that it is damaged."""
        try:
            return None if index in self.failed else (index, *self.pair(index))
        except UnreadableImageError as error:
            if self.images.strict:
                raise
            self.failed[index] = str(error)
        return None

    def window(
        self, planes: Sequence[int], rows: slice, columns: slice
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return part of some planes of a volume as floats, or None if none of them can be read.

        The slices count the input's pixels. A damaged plane's target is NaN.
        """
        if not any(self.readable(index)[0] == index for index in planes):
            return None
        box = [range(n)[s] for n, s in zip(self.sizes[planes[0]], (rows, columns), strict=True)]
        sides: list[np.ndarray] = []
        for at, index in enumerate(planes):
            read, *pair = self.nearest(index)
            for side, (image, scale) in enumerate(zip(pair, (1, self.scale), strict=True)):
                part = image[tuple(slice(r.start * scale, r.stop * scale) for r in box)]
                if not at:
                    sides.append(np.empty((len(planes), *part.shape), np.float32))
                sides[side][at] = np.nan if side and read != index else to_float(part)
        return sides[0], sides[1]

    def readable_target(self, index: int) -> np.ndarray | None:
        """Return a pair's target, or None if the pair is damaged, without converting its input."""
        if self.targets is not self.images and index not in self.failed:
            with suppress(UnreadableImageError):  # `readable` notes it.
                self.images.stored_pixels(index)
                return self._target(index)
        readable, _, target = self.readable(index)
        return target if readable == index else None

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an input and its target as stored pixels."""
        source, cached = self._inputs[index], self.images.cache.get
        entry = self.images.entries[index]
        if lattice := self.lattice:
            if self._simulates and (pair := self.simulated.pair(index, lattice, self._units)):
                return pair
            key = entry, lattice.down, self._units
            return source, cached(key, lambda: lattice.interpolated(self._targets[index]))
        target = source if self._targets is self._inputs else self._target(index)
        if self.targets is not self.images or self.scale == 1:
            return source, target
        return cached((entry, self.scale, self._units), lambda: self._shrink(index, source)), target

    def _target(self, index: int) -> np.ndarray:
        target = self._targets[index]
        if self.targets.entries[index].unlabelled:
            return target
        if self._follows_gaps and index not in self._input_has_gaps:
            self._input_has_gaps[index] = self._inputs.gaps(index) is not None
        if not self._input_has_gaps.get(index):
            return target
        key = self.images.entries[index], self._targets.key(index), self._units, self.scale
        return self.images.cache.get(key, lambda: self._with_gaps(index, target))

    def _with_gaps(self, index: int, target: np.ndarray) -> np.ndarray:
        """Return a target with NaN where its input has no data, as `predict` gives it."""
        values, gaps = to_float(target), self._inputs.gaps(index)
        rows, columns = self.sizes[index]
        assert gaps is not None
        gaps = gaps[:rows, :columns].repeat(self.scale, axis=0).repeat(self.scale, axis=1)
        covered = values[: rows * self.scale, : columns * self.scale]
        covered[gaps if gaps.shape == covered.shape else gaps.any(axis=2)] = np.nan
        return values

    def _shrink(self, index: int, image: np.ndarray) -> np.ndarray:
        height, width = self.sizes[index]
        whole = to_float(image[: height * self.scale, : width * self.scale])
        # Pillow orders its two passes by the image's shape, which would round a piece another way.
        narrow = resize(whole, (len(whole), width)) if self._units.allows_pieces else whole
        return resize(narrow, (height, width)).clip(min(whole.min(), 0), max(whole.max(), 1))
