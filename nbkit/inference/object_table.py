"""Measures the objects of a file, and writes their table one image or volume at a time."""

from __future__ import annotations

import csv
import io
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from nbkit.base.tables import as_text_cell
from nbkit.images.axes import Stack
from nbkit.images.boxes import sides_of
from nbkit.images.formats.tiff_metadata import TiffMetadata
from nbkit.images.formats.voxels import PIXEL, VoxelSize
from nbkit.images.objects import grid
from nbkit.images.objects.measuring import Columns, Sums
from nbkit.images.origins import Page
from nbkit.inference.objects import StackObjects
from nbkit.inference.read import InputFile

_HEADINGS = {"T": "time point", "Z": "slice", "C": "channel", "I": "page", "Q": "page"}


class ObjectTable:
    """The table for one input file, which it reads again. Decoded parts may wait in `folder`."""

    def __init__(
        self,
        file: InputFile,
        found: Sequence[StackObjects],
        folder: Path,
        on_block: Callable[[float], object],
    ) -> None:
        self._file, self._found, self._folder, self._on_block = file, found, folder, on_block
        stacks = dict.fromkeys(page.stack for page in file.pages)
        self._stacks = {stack: number for number, stack in enumerate(stacks)}
        self.warning: str | None = None
        """What the table assumes or lacks, to follow the file's name. Writing it sets this."""

    def write(self, file: IO[bytes]) -> None:
        """Write a row for each object, as CSV."""
        places, measured = dict[str, object](), dict[str, object]()
        for own in self._found:
            for index, volume in enumerate(own.stack.volumes):
                places |= self._place(volume)
                empty = Sums(own.shape(index), 0, volume[0].stack.channels)
                measured |= self._columns(volume, empty)
        # Without the byte order mark, Excel takes UTF-8 for another encoding.
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        (writer := csv.writer(text)).writerow([*places, *measured])
        for volume, sums in itertools.chain.from_iterable(map(self._sums, self._found)):
            place, columns = self._place(volume), self._columns(volume, sums)
            start = [place.get(name) for name in places]
            cells = (_cells(columns.get(name), len(columns["object"])) for name in measured)
            writer.writerows([*start, *row] for row in zip(*cells, strict=True))
        text.detach()

    def _sums(self, found: StackObjects) -> Iterator[tuple[list[Page], Sums]]:
        """Yield each volume with its sums. Those that are compressed together are read together."""
        stack, source = found.stack, found.stack.source
        channels, every = source.pages[0].stack.channels, enumerate(stack.volumes)
        for (shape, _), group in itertools.groupby(
            every, lambda each: (found.shape(each[0]), source.chunk_of(each[1][0]))
        ):
            sums = {index: Sums(shape, found.counts[index], channels) for index, _ in group}
            weight = len(sums) * channels
            blocks = sorted(grid.blocks(shape, weight), key=lambda box: [s.start for s in box])
            with source.spooled(sides_of(blocks[0]), self._folder):
                for block, index in itertools.product(blocks, sums):
                    if (labels := found.labels(index, block)[..., 0]).any():
                        sums[index].add(labels, stack.input(index, block).pixels, block)
                    self._on_block(labels.size / math.prod(shape[1:]))
            yield from ((stack.volumes[index], own) for index, own in sums.items())

    def _columns(self, volume: list[Page], sums: Sums) -> Columns:
        stack = volume[0].stack
        voxel = self._with_spacing(stack) if len(volume) > 1 else stack.voxel_size
        return sums.columns(voxel, _channel_names(stack))

    def _with_spacing(self, stack: Stack) -> VoxelSize | None:
        """Return a volume's calibration, and note a warning if that gives only its pixels' size."""
        if (voxel := stack.voxel_size) is None or voxel.z or voxel.unit == PIXEL:
            return voxel
        record, lack = self._file.metadata(stack), "gives no distance between its slices"
        if isinstance(record, TiffMetadata) and record.kind == "imagej" and voxel.unit == "µm":
            self.warning = (
                f"{lack}. That is how ImageJ saves a distance of 1 µm, so its table takes that. If "
                "it is another, set the voxel depth in Image > Properties, and save it again."
            )
            return voxel._replace(z=1.0)
        self.warning = (
            f"{lack}, so its table has volumes in voxels and not in {voxel.unit}³. Save it again "
            "with that distance, or multiply them by the volume of a voxel."
        )
        return voxel

    def _place(self, volume: list[Page]) -> dict[str, int | str]:
        """Return where in its file a volume begins, such as at which time point."""
        (stack, position), stacks = volume[0], self._stacks
        place = dict[str, int | str]()
        if stack.series.name or len(stacks) > 1:
            place["series"] = as_text_cell(stack.series.name) or stacks[stack]
        axes = stack.separate_axes
        indices = np.unravel_index(position, [length for _, length in axes])
        for number, ((letter, length), at) in enumerate(zip(axes, indices, strict=True)):
            if letter != self._file.axis_of(stack):
                is_named = letter in _HEADINGS and _HEADINGS[letter] not in place
                place[_HEADINGS[letter] if is_named else f"axis {number}"] = int(at)
            elif len(volume) < length:
                place["first slice"] = int(at)
        return place


def _cells(values: np.ndarray | None, count: int) -> Iterator[str | None]:
    """Yield the text of a column, which is empty for a volume that lacks it."""
    if values is None:
        return itertools.repeat(None, count)
    return map("{:.10g}".format if values.dtype.kind == "f" else str, values)


def _channel_names(stack: Stack) -> list[str]:
    if len(stack.channel_names) == (count := stack.channels):
        return list(stack.channel_names)
    if count == 3 and stack.colour:
        return ["red", "green", "blue"]
    return [f"channel {number + 1}" for number in range(count)] if count > 1 else [""]
