"""A model's prediction for a box of an image or a volume, just as it is for the whole."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nbkit.backend import Shape
from nbkit.backend.windows import to_float
from nbkit.batches.cutting.large_pairs import MARGIN
from nbkit.graph.receptive_field import EVERYWHERE, Fields, ReceptiveField
from nbkit.images import ImageSet, boxes, nodata
from nbkit.images.boxes import Box, Window
from nbkit.images.units.training_images import TrainingImages
from nbkit.inference.predictor import Predictor
from nbkit.inference.tiles.tiling import Span, Tile
from nbkit.painting.stacks import SliceStack
from nbkit.run.recipe import Recipe

BLOCK = {2: (1, 512, 512), 3: (8, 128, 128)}
"""The most slices, rows and columns that a model of images, or of volumes, predicts at a time."""
COARSEST_STEP = 32
"""Blocks start at multiples of this, so that they can be reduced one by one."""


class BoxPredictor:
    """Reads a box with all that the model sees around it. A box has slices, rows and columns."""

    def __init__(self, recipe: Recipe, images: ImageSet, predictor: Predictor) -> None:
        self._recipe, self._images, self._rank = recipe, images, len(recipe.data.x_shape) - 1
        self._inputs = TrainingImages(images, recipe.data.preprocessing.inputs, [])
        self._fields_by_shape: dict[Shape, Fields | None] = {}
        self.predictor = predictor
        """It may be replaced by one with other weights."""

    def _shape(self, stack: SliceStack) -> Shape:
        return (len(stack.planes), stack.height, stack.width)[-self._rank :]

    def _local_fields(self, stack: SliceStack) -> Fields | None:
        """Return how far the model sees, or None if it must be given all of an image."""
        if (shape := self._shape(stack)) not in self._fields_by_shape:
            if (fields := self.predictor.field) is None:
                raise ValueError("The model takes only one size, so it predicts no whole image.")
            padded = (n + -n % field.multiple for n, field in zip(shape, fields, strict=True))
            fields = self.predictor.local_fields((*padded, self.predictor.channels))
            is_local = fields and all(field.halo < EVERYWHERE for field in fields)
            self._fields_by_shape[shape] = fields if is_local else None
        return self._fields_by_shape[shape]

    def block(self, stack: SliceStack) -> Shape:
        """Return the sides of the equal boxes in which a stack is best predicted."""
        if self._local_fields(stack) is None:
            return (1, *self._shape(stack))[-3:]
        depth, *most = BLOCK[self._rank]
        sides = zip((stack.height, stack.width), most, strict=True)
        even = (side / math.ceil(side / limit) for side, limit in sides)
        return depth, *(math.ceil(side / COARSEST_STEP) * COARSEST_STEP for side in even)

    def probabilities(self, stack: SliceStack, box: Box) -> np.ndarray:
        """Return (slices, rows, columns, classes), with NaN where the image has no data."""
        shape, wanted = self._shape(stack), box[-self._rank :]
        tile, read = None, boxes.whole_box(shape)
        if fields := self._local_fields(stack):
            tile = Tile(*zip(*map(_span, wanted, shape, fields), strict=True))
            read = tile.read
        read = (box[0], *read)[-3:]
        x, missing = self._input(stack.planes[read[0]], (read[1], read[2]))
        x = x if self._rank == 3 else x[0]
        output = self.predictor.tile_output(x, tile) if tile else self.predictor.image(x)[wanted]
        found = self._recipe.task.predictions(output.reshape(*boxes.sides_of(box), -1))
        found[missing[boxes.within(box, read)]] = np.nan
        return found

    def _input(self, planes: Sequence[int], window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return a window of some slices as the model takes it, and where that has no data."""
        inputs, entry = self._inputs, self._images.entries[planes[0]]
        outer = boxes.whole_box(sides := (entry.height, entry.width))
        if self._images.has_windows(entry):
            outer = boxes.widened(window, MARGIN + nodata.FILL_REACH, sides)
            inputs = inputs.of_part(self._images.within(planes, (outer[0], outer[1])), planes)
            planes = range(len(planes))
        inner = boxes.within(window, outer)
        x = np.stack([to_float(inputs[index][inner]) for index in planes])
        self._recipe.data.preprocessing.ranges[0].apply(x)
        missing = np.zeros(x.shape[:-1], bool)
        for plane, index in zip(missing, planes, strict=True):
            if (gaps := inputs.gaps(index)) is not None:
                plane[...] = gaps[inner].all(axis=-1)
        return x, missing


def _span(wanted: slice, length: int, field: ReceptiveField) -> Span:
    """Return a tile's side. At an image's end it is no shorter, so that blocks share one plan."""
    unit, halo = field.multiple, math.ceil(field.halo)
    start, padded = (wanted.start - halo) // unit * unit, length + -length % unit
    size = min(math.ceil((wanted.stop + halo) / unit) * unit - start, padded)
    start = min(max(start, 0), padded - size)
    read = slice(start, min(start + size, length))
    (keep,) = boxes.within([wanted], [read])
    return Span(read, start + size - read.stop, keep, wanted)
