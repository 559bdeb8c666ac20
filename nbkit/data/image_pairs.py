"""Which pixels are the input and which the target."""

from __future__ import annotations

import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nbkit.backend.windows import to_float
from nbkit.base.interrupts import uninterrupted
from nbkit.data.conversion import Converted
from nbkit.data.images import ImageSet, UnreadableImageError
from nbkit.data.pairs import check_sizes
from nbkit.data.pixels import resize
from nbkit.data.units import Units

_AS_READ = Units()


class ImagePairs:
    """Whole inputs and their targets, `scale` times as large and aligned at the top left.

    Without targets an image is its own, and its input is shrunk from it if there is a scale.
    """

    def __init__(
        self, images: ImageSet, scale: int, inputs: Units = _AS_READ, targets: Units = _AS_READ
    ) -> None:
        self.images = images
        self.targets = images if images.targets is None else images.targets
        self.scale = scale
        self.seconds = 0.0
        self.failed: dict[int, str] = {}
        self.excluded: Collection[int] = ()
        """The pairs that never take a damaged one's place."""
        self.notes: list[str] = []
        self._units = targets
        self._inputs = self._targets = Converted(images, inputs, self.notes)
        if images.targets is not None:
            self._targets = Converted(images.targets, targets, self.notes)
            check_sizes(images, scale)
        self.sizes = [
            (min(x.height, y.height // scale), min(x.width, y.width // scale))
            for x, y in zip(images._entries, self.targets._entries, strict=True)
        ]

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an input and its target as stored pixels."""
        target = self._targets[index]
        if self.targets is not self.images:
            return self._inputs[index], target
        if self.scale == 1:
            return target, target
        key = self.images._entries[index], self.scale, self._units
        return self.images._cache.get(key, lambda: self._shrink(index, target)), target

    def fetch(
        self, indices: set[int], workers: int
    ) -> dict[int, tuple[int, np.ndarray, np.ndarray]]:
        """Return `readable` for each index. Images that are not cached are decoded in parallel."""
        missing = [index for index in indices if self._inputs.key(index) not in self.images._cache]
        found = {index: self.readable(index) for index in indices.difference(missing)}
        start = time.perf_counter()
        if len(missing) < 2 or workers == 1:
            found |= {index: self.readable(index) for index in missing}
        else:
            found |= dict(zip(missing, self._in_parallel(missing, workers), strict=True))
        self.seconds += time.perf_counter() - start if missing else 0
        return found

    @uninterrupted
    def _in_parallel(
        self, indices: list[int], workers: int
    ) -> list[tuple[int, np.ndarray, np.ndarray]]:
        with ThreadPoolExecutor(workers, "nbkit-decoder") as pool:
            return list(pool.map(self.readable, indices))

    def _shrink(self, index: int, target: np.ndarray) -> np.ndarray:
        height, width = self.sizes[index]
        whole = to_float(target[: height * self.scale, : width * self.scale])
        return resize(whole, (height, width)).clip(min(whole.min(), 0), max(whole.max(), 1))

    def readable(self, index: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the pair at `index` or, if that is damaged, the next one that is not."""
        for step in range(len(self.sizes)):
            candidate = (index + step) % len(self.sizes)
            if candidate not in self.failed and not (step and candidate in self.excluded):
                try:
                    return candidate, *self.pair(candidate)
                except UnreadableImageError as error:
                    if self.images.strict:
                        raise
                    self.failed[candidate] = str(error)
        raise UnreadableImageError(f"None of the images can be read. {self.failed[index]}")
