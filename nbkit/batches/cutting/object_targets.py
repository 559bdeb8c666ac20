"""The targets for finding single objects: the maps of each plane of the label images."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nbkit.batches.cutting.volumes import Volumes
from nbkit.images.formats.voxels import proportions
from nbkit.images.objects import label_files, maps
from nbkit.images.sets.image_set import ImageSet


class ObjectTargets:
    """Takes the place of `TrainingImages`. A plane's maps are made with all of its volume's."""

    def __init__(self, pairs: ImageSet, volumes: Volumes, ignore: float | None) -> None:
        assert pairs.targets is not None
        self._pairs, self._masks = pairs, pairs.targets
        self._volumes, self._ignore = volumes, ignore
        self._compressed: dict[int, bytes] = {}
        """The packed maps of volumes' planes, as it would take long to make one again."""
        self._making = threading.Lock()
        """Without it, each thread that decodes a plane would make the maps of the whole volume."""

    def __reduce__(self) -> Any:
        return ObjectTargets, (self._pairs, self._volumes, self._ignore)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._masks.cache.get(self.key(index), lambda: maps.unpacked(self._packed(index)))

    def window(self, planes: Sequence[int], rows: slice, columns: slice) -> np.ndarray:
        """Return the maps in a window of some planes of one volume, from the labels around it."""
        volume, positions = self._volumes.of(planes[0]), self._volumes.positions[list(planes)]
        entry, first = self._masks.entries[planes[0]], int(positions.min())
        shape = len(volume), entry.height, entry.width
        spans = slice(first, int(positions.max()) + 1), rows, columns
        codes = maps.packed_box(
            lambda box: label_files.values_of(
                self._masks, volume[box[0]], self._ignore, (box[1], box[2])
            ),
            tuple(slice(*s.indices(side)[:2]) for s, side in zip(spans, shape, strict=True)),
            shape,
            proportions(self._pairs.voxel_size(planes[0])),
        )
        return maps.unpacked(codes[positions - first])

    def key(self, index: int) -> Hashable:
        """Return what the cache knows a plane's maps by. They depend on the rest of its volume."""
        planes, entries = self._volumes.of(index), self._masks.entries
        ends = entries[planes[0]], entries[planes[-1]], self._pairs.entries[index]
        return entries[index], *ends, self._ignore

    def _packed(self, index: int) -> np.ndarray:
        if not self._masks.entries[index].unlabelled:
            self._masks.stored_pixels(index)  # It raises if this plane is damaged.
        if len(planes := self._volumes.of(index)) == 1:
            return self._packed_volume(index)[0]
        with self._making:
            if index not in self._compressed:
                codes = (zlib.compress(plane.tobytes(), 1) for plane in self._packed_volume(index))
                self._compressed.update(zip(planes, codes, strict=True))
        entry, stored = self._masks.entries[index], zlib.decompress(self._compressed[index])
        return np.frombuffer(stored, np.uint8).reshape(entry.height, entry.width)

    def _packed_volume(self, index: int) -> np.ndarray:
        labels = label_files.read(self._masks, self._volumes.of(index), self._ignore)
        return maps.packed(labels, proportions(self._pairs.voxel_size(index)))
