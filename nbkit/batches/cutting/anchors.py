"""Labelled pixels that crops are placed on, so that scribbles and rare classes are seen."""

from __future__ import annotations

import numpy as np

from nbkit.backend import Shape
from nbkit.base import random
from nbkit.batches.batches import FIXED_SEED
from nbkit.batches.cutting.image_pairs import ImagePairs

ALL_ANCHORS, FEWEST, MOST = 2**21, 64, 4096
"""The images share the first number, and each has between the other two."""


class Anchors:
    """Some labelled pixels of each image. Making them decodes every pair.

    The first half of an image's anchors is spread evenly over its labelled pixels. The classes that
    it has share the second half equally, with the rarest last.
    """

    def __init__(self, pairs: ImagePairs, has_classes: bool) -> None:
        self._sizes = np.array(pairs.sizes)
        count = int(np.clip(ALL_ANCHORS // len(self._sizes), FEWEST, MOST)) // 2 * 2
        self._pixels = np.zeros((len(self._sizes), count), np.int32)
        self.unlabelled = set[int]()
        for index, (rows, columns) in enumerate(pairs.sizes):
            is_blank = pairs.targets.entries[index].unlabelled
            if is_blank or (target := pairs.readable_target(index)) is None:
                self.unlabelled.add(index)
                continue
            if (scale := pairs.scale) > 1:  # One value for each input pixel, if any is labelled.
                cells = target[: rows * scale, : columns * scale].reshape(
                    rows, scale, columns, scale, -1
                )
                target = np.fmax.reduce(cells, axis=(1, 3))
            labelled = np.flatnonzero(~np.isnan(target).all(axis=-1))
            if not labelled.size:
                self.unlabelled.add(index)
                continue
            groups = [labelled]
            if pairs.has_objects or (has_classes and target.shape[-1] == 1):
                values = target[..., 0].ravel()[labelled]
                groups = [labelled[values == value] for value in np.unique(values)]
                groups.sort(key=len, reverse=True)
            shares = random.uniform(FIXED_SEED, random.Purpose.ANCHORS, index, count)
            parts = zip(groups, np.array_split(shares[count // 2 :], len(groups)), strict=True)
            self._pixels[index] = np.concatenate(
                [
                    group[(part * len(group)).astype(np.intp)]
                    for group, part in [(labelled, shares[: count // 2]), *parts]
                ]
            )

    def windows(
        self, images: np.ndarray, which: np.ndarray, places: np.ndarray, size: Shape
    ) -> np.ndarray:
        """Return how far down and across (0 to 1) windows of `size` lie that hold an anchor each.

        `which` chooses the anchors, and each row of `places` says where in its window one lies.
        Both go from 0 to 1.
        """
        anchors = self._spots(images, which)
        room = self._sizes[images] - size
        corners = (anchors - (places * size).astype(np.intp)).clip(0, room)
        return (corners + 0.5) / (room + 1)

    def _spots(self, images: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Return the row and the column of one anchor in each image."""
        pixels = self._pixels[images, (which * self._pixels.shape[1]).astype(np.intp)]
        return np.stack(np.divmod(pixels, self._sizes[images, 1]), axis=1)
