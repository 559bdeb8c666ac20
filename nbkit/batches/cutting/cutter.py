"""Cuts windows from images and their targets, for training, validation and previews alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.windows import Window, cut_windows
from nbkit.batches.cutting import self_supervision
from nbkit.batches.cutting.image_pairs import ImagePairs
from nbkit.batches.cutting.sampler import Draw, Sampler


class Cutter(NamedTuple):
    """How a `Crops` cuts its samples, with the settings that it has now."""

    pairs: ImagePairs
    sampler: Sampler
    x_shape: Shape
    """Of a sample before any transform, as `y_shape` is."""
    y_shape: Shape
    stride: int
    """A sample takes every so many rows and columns of its window."""
    augment: bool
    workers: int

    @property
    def span(self) -> Shape:
        """The rows and columns of an input's window."""
        return self_supervision.span(self.x_shape[:-1], self.stride)

    @property
    def turns(self) -> int:
        """The bits of a drawn turn that are used."""
        return (7 if self.x_shape[0] == self.x_shape[1] else 3) if self.augment else 0

    def empty(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = (np.empty((count, *shape), np.float32) for shape in (self.x_shape, self.y_shape))
        return x, y

    def cut(self, draws: Sequence[Draw], x: np.ndarray, y: np.ndarray) -> list[int]:
        """Fill `x` and `y` as for training, and return which image each crop is from."""
        if self.stride == 1:
            return self.cut_whole(draws, x, y)
        windows = np.empty((2, len(x), *self.span, x.shape[-1]), np.float32)
        images = self.cut_whole(draws, *windows)
        x[...], y[...] = windows[:, :, :: self.stride, :: self.stride]
        return images

    def cut_whole(self, draws: Sequence[Draw], x: np.ndarray, y: np.ndarray) -> list[int]:
        """As `cut`, with every pixel of each window."""
        scale, turns = self.pairs.scale, self.turns
        pairs = self.pairs.fetch({draw[0] for draw in draws}, self.workers)
        inputs: list[Window] = []
        height, width = x.shape[1:3]
        for image, down, across, turn in draws:
            index, source, _ = pairs[image]
            top, left = self.corner(index, down, across, height, width)
            inputs.append((source, top, left, turn & turns))
        if all(source is target for _, source, target in pairs.values()):
            cut_windows(x, inputs, twin=y)
        else:
            cut_windows(x, inputs)
            places = zip(draws, inputs, strict=True)
            cut_windows(y, [(pairs[d[0]][2], w[1] * scale, w[2] * scale, w[3]) for d, w in places])
        return [pairs[draw[0]][0] for draw in draws]

    def corner(
        self, index: int, down: float, across: float, height: int, width: int
    ) -> tuple[int, int]:
        """Return the top and the left of a window that lies so far (0 to 1) down and across."""
        rows, columns = self.pairs.sizes[index]
        return int(down * (rows - height + 1)), int(across * (columns - width + 1))
