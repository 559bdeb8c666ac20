"""The blocks of one stack: the task that computes each, and the result that they form."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.images.boxes import Box, Window, overlap, sides_of, within
from nbkit.images.origins import Page
from nbkit.images.writing import ResultStack
from nbkit.inference.blocks.layout import BlockLayout
from nbkit.inference.blocks.source import Source
from nbkit.inference.blocks.store import BlockStore
from nbkit.inference.blocks.task import BlockTask
from nbkit.inference.convert_back import Planned
from nbkit.inference.predictor import Predictor
from nbkit.inference.read import InputFile, InputImage


def layouts(predictor: Predictor, file: InputFile, source: Source) -> dict[int, BlockLayout]:
    """Return the layout for each depth of a stack's volumes. Raise if a tile has no room."""
    stack, found = source.pages[0].stack, {}
    # A model of planes takes a block of all those that are compressed together, one after another.
    shared = 1 if file.has_volumes else max(map(len, source.together.values()))
    for depth in set(map(len, source.volumes)):
        shape = *[depth] * file.has_volumes, stack.height, stack.width, predictor.channels
        found[depth] = BlockLayout(predictor, shape, shared * stack.samples)
    return found


class StackBlocks:
    """The blocks of a stack, which have the numbers from `first` on in their file's store.

    A plane counts as a volume with a depth of one.
    """

    def __init__(
        self, source: Source, layouts: dict[int, BlockLayout], planned: Planned, first: int
    ) -> None:
        self.volumes, self.planned, self.source = source.volumes, planned, source
        """The pages of each volume."""
        self._layouts = [layouts[len(volume)] for volume in self.volumes]
        self._firsts = list(itertools.accumulate(map(len, self._layouts), initial=first))
        self.numbers = range(first, self._firsts[-1])
        self._effects: dict[Page, np.ndarray] = {}

    def plan(self) -> list[Any]:
        """Return what the blocks depend on besides their provenance, as JSON."""
        back, levels = self.planned.back, self.planned.back.conversion.levels
        edges = [
            [[[span.read.start, span.read.stop] for span in along], [put.stop for put in puts]]
            for layout in dict.fromkeys(self._layouts)
            for along, puts in zip(layout.spans, layout.puts, strict=True)
        ]
        units = (
            back.full,
            back.conversion.divisor,
            levels and [np.ravel(v).tolist() for v in levels],
        )
        return [len(self.volumes), edges, back.dtype.str, back.channels, *units]

    def shares(self) -> Iterator[float]:
        """Yield the number of input images that each block stands for."""
        for volume, layout in zip(self.volumes, self._layouts, strict=True):
            yield from itertools.repeat(len(volume) / len(layout), len(layout))

    def tasks(self, store: BlockStore, folder: Path) -> Iterator[BlockTask]:
        """Yield a task for each block that `store` lacks, in the order that decodes least.

        Decoded input may wait in a temporary file in `folder`.
        """
        source, (rows, columns) = self.source, self.source.chunk
        chunks = {key: place for place, key in enumerate(source.together)}
        waiting = sorted(
            (chunks[source.chunk_of(volume[0])], z, y // rows, x // columns, number, index)
            for index, volume in enumerate(self.volumes)
            for number, (z, y, x) in enumerate(self._layouts[index].starts())
            if self._firsts[index] + number not in store
        )
        sides = np.max([layout.most_read for layout in set(self._layouts)], axis=0).tolist()
        with source.spooled(sides, folder):
            for *_, number, index in waiting:
                yield self._task(index, number)

    def _task(self, index: int, number: int) -> BlockTask:
        layout, back, source = self._layouts[index], self.planned.back, self.source
        block = layout[number]
        pages, window = self.volumes[index][block.read[0]], (block.read[1], block.read[2])
        image = source.image(pages, window)
        filled = source.filled(pages, window, image, back.conversion, layout.is_tiled)
        if back.damps and len(layout) > 1 and pages[0] not in self._effects:
            least = back.encoding.least_noise_as_read
            self._effects = source.noise_effects(pages[0], back.conversion, layout.is_tiled, least)
        effect = self._effects.get(pages[0])
        return BlockTask(self._firsts[index] + number, block, back, image, filled, effect)

    def input(self, index: int, box: Box) -> InputImage:
        """Return the planes, rows and columns `box` of the input's volume with this index."""
        return self.source.image(self.volumes[index][box[0]], (box[1], box[2]))

    def output(self, store: BlockStore, index: int, box: Box) -> np.ndarray:
        """Return the planes, rows and columns `box` of the result's volume with this index."""
        values = None
        for number, put in self._layouts[index].touching(box):
            part = overlap(box, put)
            piece = store.read(self._firsts[index] + number, within(part, put))
            if values is None:
                values = np.empty((*sides_of(box), piece.shape[-1]), piece.dtype)
            values[within(part, box)] = piece
        assert values is not None
        return values

    @functools.cached_property
    def _places(self) -> np.ndarray:
        """The volume and the plane in it of each of the result's images."""
        depths = [layout.output_sides[0] for layout in self._layouts]
        volumes = np.repeat(np.arange(len(depths)), depths)
        places = np.stack([volumes, np.arange(len(volumes)) - np.searchsorted(volumes, volumes)], 1)
        return places[np.argsort(self.planned.order)] if self.planned.order else places

    def result(self, read: Callable[[int, Box], np.ndarray]) -> ResultStack:
        """Return the planned result, whose pixels `read(index, box)` gives as `output` does."""

        def box(positions: Sequence[int], window: Window) -> np.ndarray:
            places = enumerate(self._places[list(positions)].tolist())
            parts = []
            for (index, _), run in itertools.groupby(places, lambda p: (p[1][0], p[1][1] - p[0])):
                planes = [plane for _, (_, plane) in run]
                parts.append(read(index, (slice(planes[0], planes[-1] + 1), *window)))
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        return replace(self.planned.result, read=box)

    def nbytes(self) -> int:
        """Return the size of the result, without compression."""
        result = self.planned.result
        sides = result.count, result.height, result.width, result.samples
        return math.prod(sides) * result.dtype.itemsize
