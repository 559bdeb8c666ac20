"""The targets for finding single objects: the maps of each plane of the label images."""

from __future__ import annotations

import zlib
from collections.abc import Hashable

import numpy as np

from nbkit.batches.cutting.volumes import Volumes
from nbkit.images.objects import label_files, maps
from nbkit.images.sets.image_set import ImageSet


class ObjectTargets:
    """Takes the place of `TrainingImages`. The maps are made for a whole volume at once."""

    def __init__(self, pairs: ImageSet, volumes: Volumes, ignore: float | None) -> None:
        assert pairs.targets is not None
        self._pairs, self._masks = pairs, pairs.targets
        self._volumes, self._ignore = volumes, ignore
        self._compressed: dict[int, bytes] = {}
        """The packed maps of volumes' planes, as it would take long to make one again."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_compressed": {}}

    def __getitem__(self, index: int) -> np.ndarray:
        return self._masks.cache.get(self.key(index), lambda: maps.unpacked(self._packed(index)))

    def key(self, index: int) -> Hashable:
        """Return what the cache knows a plane's maps by. They depend on the rest of its volume."""
        planes, entries = self._volumes.of(index), self._masks.entries
        ends = entries[planes[0]], entries[planes[-1]], self._pairs.entries[index]
        return entries[index], *ends, self._ignore

    def _packed(self, index: int) -> np.ndarray:
        entry, planes = self._masks.entries[index], self._volumes.of(index)
        if (kept := self._compressed.get(index)) is not None:
            return np.frombuffer(zlib.decompress(kept), np.uint8).reshape(entry.height, entry.width)
        if not entry.unlabelled:
            self._masks.stored_pixels(index)  # It raises if this plane is damaged.
        labels = label_files.read(self._masks, planes, self._ignore)
        codes = maps.packed(labels, label_files.spacing(self._pairs.voxel_size(index)))
        if len(planes) > 1:
            each = zip(planes, codes, strict=True)
            self._compressed.update({at: zlib.compress(plane.tobytes(), 1) for at, plane in each})
        return codes[self._volumes.positions[index]]
