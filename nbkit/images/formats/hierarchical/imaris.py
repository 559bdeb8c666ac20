"""Imaris files: HDF5 with a padded volume for each level of a pyramid, time point and channel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO

import numpy as np

from nbkit.images.boxes import Box, sides_of
from nbkit.images.formats.hierarchical.datasets import Attributes, text
from nbkit.images.formats.series import FormatError, Series
from nbkit.images.formats.tiff_metadata import SCENE, TiffMetadata
from nbkit.images.formats.voxels import VoxelSize

FULL_SIZE = "DataSet/ResolutionLevel 0"
_DEFLATE = 8


def series(found: Mapping[str, Series], attributes: Callable[[str], Attributes]) -> Series:
    """Return the full size as one array, given a file's datasets and each group's attributes."""

    def name(time: int, channel: int) -> str:
        return f"{FULL_SIZE}/TimePoint {time}/Channel {channel}/Data"

    times = next(t for t in itertools.count() if name(t, 0) not in found)
    channels = next(c for c in itertools.count() if name(0, c) not in found)
    first = found[name(0, 0)]
    volumes = [[found[name(t, c)] for c in range(channels)] for t in range(times)]
    for volume in itertools.chain(*volumes):
        if volume.refusal or volume.read_box is None:
            raise FormatError(volume.refusal)
    own = attributes(name(0, 0).removesuffix("/Data"))
    sides = [int(text(own[f"ImageSize{axis}"])) for axis in "ZYX"]
    size, names = None, tuple[str, ...]()
    with suppress(KeyError, ValueError):
        image = attributes("DataSetInfo/Image")
        ends = [[float(text(image[f"Ext{end}{n}"])) for n in (2, 1, 0)] for end in ("Min", "Max")]
        size = VoxelSize.of(np.diff(ends, axis=0)[0] / sides, [text(image.get("Unit", "um"))] * 3)
    with suppress(KeyError):
        names = tuple(text(attributes(f"DataSetInfo/Channel {c}")["Name"]) for c in range(channels))
    lengths = {"T": times, "C": channels}
    leading = {axis: length for axis, length in lengths.items() if length > 1}
    readers = [[volume.read_box for volume in row] for row in volumes]

    def read(file: IO[bytes], box: Box) -> np.ndarray:
        along = dict.fromkeys("TC", slice(0, 1)) | dict(zip(leading, box, strict=False))
        chosen = (each for row in readers[along["T"]] for each in row[along["C"]] if each)
        parts = np.stack([each(file, box[-3:]) for each in chosen])
        return parts.reshape(sides_of(box))

    return Series.of_boxes(
        (*leading.values(), *sides),
        f"{''.join(leading)}ZYX",
        first.dtype,
        read,
        chunks=first.chunks and (*[1] * len(leading), *first.chunks),
        metadata=lambda _: TiffMetadata(SCENE, fields={}, compression=_DEFLATE, predictor=True),
        voxel_size=lambda: size,
        channel_names=lambda: names,
    )
