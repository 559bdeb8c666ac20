"""Turns the predicted maps of a stack into label images, block by block.

An object's number is known only when its volume is done, and the type of the label images only
when all are. So the basins of each block wait in a store, and become labels as they are read.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nbkit.backend import Shape
from nbkit.images.boxes import Box, overlap, sides_of, within
from nbkit.images.objects import grid
from nbkit.images.objects.watershed import Thresholds, Watershed
from nbkit.images.writing import ResultStack
from nbkit.inference.blocks.stack import StackBlocks
from nbkit.inference.blocks.store import BlockStore


class StackObjects:
    """The objects in each of a stack's volumes, whose `levels_of` are in the store `maps`.

    Their basins are added to `basins`. `on_block` is told how many planes' worth each block is.
    """

    def __init__(
        self,
        stack: StackBlocks,
        maps: BlockStore,
        basins: BlockStore,
        on_block: Callable[[float], object],
    ) -> None:
        self.stack, self._basins, self._firsts = stack, basins, list[int]()
        self._objects: list[np.ndarray] = []
        """For each volume, the object of each basin."""
        thresholds = stack.planned.back.encoding.thresholds or Thresholds()
        for index in range(len(stack.volumes)):
            found = Watershed(shape := self.shape(index), thresholds)
            self._firsts.append(len(basins))
            for block in grid.blocks(shape):
                levels = stack.output(maps, index, found.window(block))
                basins.add(len(basins), found.basins(block, levels)[..., None])
                on_block(math.prod(sides_of(block)) / math.prod(shape[1:]))
            self._objects.append(found.objects())
        self.counts = [int(objects.max()) for objects in self._objects]
        """The number of objects in each volume."""
        self._dtype = np.promote_types(np.min_scalar_type(max(self.counts)), np.uint16)

    def shape(self, index: int) -> Shape:
        """Return a volume's planes, rows and columns."""
        result = self.stack.planned.result
        return len(self.stack.volumes[index]), result.height, result.width

    def labels(self, index: int, box: Box) -> np.ndarray:
        """Return a box of a volume's labels, with an axis for their one channel."""
        labels = np.empty((*sides_of(box), 1), self._dtype)
        for number, block in grid.touching(box, self.shape(index)):
            part = overlap(box, block)
            basins = self._basins.read(self._firsts[index] + number, within(part, block))
            labels[within(part, box)] = self._objects[index].take(basins)
        return labels

    def result(self) -> ResultStack:
        """Return the label images, in 16 bits if those hold every number."""
        return replace(self.stack.result(self.labels), dtype=self._dtype)
