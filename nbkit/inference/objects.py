"""Turns the predicted planes of a file into label images and a table of their objects.

An object's number is known only when its volume is done, and the type of the label images only
when all are. So the basins of each block wait, compressed, in a temporary file.
"""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from nbkit.images.axes import Stack
from nbkit.images.formats.tiff_metadata import TiffMetadata
from nbkit.images.formats.voxels import PIXEL, VoxelSize
from nbkit.images.objects import grid
from nbkit.images.objects.measuring import Columns, Sums
from nbkit.images.objects.watershed import Thresholds, labels_of
from nbkit.images.origins import Page
from nbkit.images.writing import ResultStack
from nbkit.inference.read import InputFile, InputImage
from nbkit.inference.tiles import slabs

Plane = tuple[np.ndarray, InputImage]
"""A model's maps for one plane, and its input."""
_HEADINGS = {"T": "time point", "Z": "slice", "C": "channel", "I": "page", "Q": "page"}


class _Volume(NamedTuple):
    stack: Stack
    labels: np.ndarray
    columns: Columns


class FileObjects:
    """The objects in one input file."""

    def __init__(self, file: InputFile, thresholds: Thresholds | None, spool: IO[bytes]) -> None:
        self._file, self._thresholds, self._spool = file, thresholds or Thresholds(), spool
        self._stacks = list(dict.fromkeys(page.stack for page in file.pages))
        self._volumes: list[_Volume] = []
        self.warning: str | None = None
        """What the table assumes or lacks, to follow the file's name."""

    def add(self, volume: list[Page], planes: Iterable[Plane]) -> None:
        """Find and measure the objects in one of the file's `volumes`."""
        stack, plane = volume[0].stack, ... if len(volume) > 1 else 0
        pairs = zip(*itertools.starmap(_with_data, planes), strict=True)
        maps, pixels = (np.stack(side)[plane] for side in pairs)
        labels = labels_of(maps, self._thresholds)
        sums = Sums(labels.shape, count := int(labels.max()), pixels.shape[-1])
        for block in grid.blocks(labels.shape):
            sums.add(labels[block], pixels[block], block)
        voxel = self._with_spacing(stack) if len(volume) > 1 else stack.voxel_size
        columns = sums.columns(voxel, _channel_names(stack, pixels.shape[-1]))
        place = {name: np.full(count, at) for name, at in self._place(volume).items()}
        self._volumes.append(_Volume(stack, labels, place | columns))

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

    def _place(self, volume: list[Page]) -> dict[str, int]:
        """Return where in its file a volume begins, such as at which time point."""
        (stack, position), stacks = volume[0], self._stacks
        place = {"series": stacks.index(stack)} if len(stacks) > 1 else {}
        axes = stack.separate_axes
        indices = np.unravel_index(position, [length for _, length in axes])
        for number, ((letter, length), at) in enumerate(zip(axes, indices, strict=True)):
            if letter != self._file.axis_of(stack):
                is_named = letter in _HEADINGS and _HEADINGS[letter] not in place
                place[_HEADINGS[letter] if is_named else f"axis {number}"] = int(at)
            elif len(volume) < length:
                place["first slice"] = int(at)
        return place

    def filled(self, result: ResultStack, order: Sequence[int]) -> ResultStack:
        """Return a stack's result with its label images, in 16 bits if those hold every number."""
        volumes = [volume for volume in self._volumes if volume.stack is result.source]
        most = max(int(volume.labels.max()) for volume in volumes)
        dtype = np.promote_types(np.min_scalar_type(most), np.uint16)
        images = itertools.chain.from_iterable(self._labels(volume, dtype) for volume in volumes)
        return replace(result, dtype=dtype, read=slabs.kept(images, order, self._spool))

    def _labels(self, volume: _Volume, dtype: np.dtype) -> Iterator[np.ndarray]:
        yield from volume.labels.astype(dtype).reshape(-1, *volume.labels.shape[-2:], 1)

    def write_table(self, file: IO[bytes]) -> None:
        """Write a row for each object, as CSV."""
        # Without the byte order mark, Excel takes UTF-8 for another encoding.
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        headings = list(dict.fromkeys(name for volume in self._volumes for name in volume.columns))
        (writer := csv.DictWriter(text, headings)).writeheader()
        for volume in self._volumes:
            for row in zip(*volume.columns.values(), strict=True):
                writer.writerow({k: f"{v:.10g}" for k, v in zip(volume.columns, row, strict=True)})
        text.detach()


def _with_data(maps: np.ndarray, source: InputImage) -> tuple[np.ndarray, np.ndarray]:
    """Return a plane's maps, with the background wherever its input has no data, and its pixels."""
    if maps.shape[:-1] != source.pixels.shape[:-1]:
        raise ValueError("the model's output has another size, so its objects cannot be measured")
    if source.missing is not None:
        maps = np.where(source.missing.any(axis=-1, keepdims=True), 0, maps)
    return maps, source.pixels


def _channel_names(stack: Stack, count: int) -> list[str]:
    if len(stack.channel_names) == count:
        return list(stack.channel_names)
    if count == 3 and stack.colour:
        return ["red", "green", "blue"]
    return [f"channel {number + 1}" for number in range(count)] if count > 1 else [""]
