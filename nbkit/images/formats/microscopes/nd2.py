"""Nikon's ND2, through nd2."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from typing import IO, Any

import numpy as np

from nbkit.images.boxes import sides_of
from nbkit.images.formats.extra import library
from nbkit.images.formats.microscopes import scenes
from nbkit.images.formats.microscopes.scenes import Scene, Spans
from nbkit.images.formats.opened import Opened
from nbkit.images.formats.series import CUT_SHORT, FormatError, Series, flat_index

_MAGIC, _JPEG_2000 = b"\xda\xce\xbe\x0a", b"\0\0\0\x0cjP  "
_END_MARKS = b"ND2 CHUNK MAP SIGNATURE 0000001!", b"LABORATORY IMAGING ND BOX MAP 00"
_LOOPS = {"T": "T", "Z": "Z", "P": "position", "U": "loop"}
MAPPED_BYTES = 2**25
"""Of a larger plain frame, nd2 maps each box anew. That costs more than reading a smaller one."""


def is_nd2(start: bytes, file: IO[bytes]) -> bool:
    """Return whether a file is an ND2. The oldest are JPEG 2000 files with a map at their end."""
    return start.startswith(_MAGIC) or (start.startswith(_JPEG_2000) and _has_end(file))


def _has_end(file: IO[bytes]) -> bool:
    file.seek(max(file.seek(0, os.SEEK_END) - 40, 0))
    mark = file.read(32)
    file.seek(0)
    return mark in _END_MARKS


def read_series(file: IO[bytes]) -> list[Series]:
    if not _has_end(file):
        raise FormatError(CUT_SHORT)
    nd2 = (opened := Opened(_parse)).through(file)
    found, channels, samples = nd2.attributes, nd2.metadata.channels, nd2.components_per_channel
    frame = {"C": len(channels), "Y": found.heightPx, "X": found.widthPx, "S": samples}
    loops = {_LOOPS[axis]: n for axis, n in nd2.sizes.items() if axis not in frame}
    dtype, planned = nd2.dtype, math.prod(scenes.plane_sizes(loops).values())
    nbytes = math.prod(frame.values()) * dtype.itemsize
    if found.compressionType == "lossy":
        raise FormatError(scenes.not_read("ND2 with lossy compression"))
    is_dense = not nd2.is_legacy and found.widthBytes * found.heightPx == nbytes
    is_scrambled = samples > 1 and len(channels) > 1 and not is_dense  # As nd2 gives it.
    if is_scrambled or samples * len(channels) != found.componentCount or samples not in (1, 3):
        raise FormatError(scenes.not_read("its mix of colours and channels"))
    if (count := found.sequenceCount or planned) > planned:
        raise FormatError(f"it has {count} frames, but its experiment describes {planned}")
    is_compressed = nd2.is_legacy or found.compressionType == "lossless"
    is_mapped = not is_compressed and nbytes > MAPPED_BYTES
    to_rgb = slice(None, None, 1 if nd2.is_legacy else -1)

    def read(file: IO[bytes], spans: Spans) -> np.ndarray:
        nd2 = _parse(file) if is_mapped else opened.through(file)
        array = np.empty(sides_of(spans.values()), dtype)
        for at in np.ndindex(array.shape[: len(loops)]):
            indices = tuple(spans[axis].start + i for axis, i in zip(loops, at, strict=True))
            pixels = _frame(nd2, file, flat_index(indices, tuple(loops.values())))
            array[at] = pixels.reshape(*frame.values())[..., to_rgb][*map(spans.get, frame)]
        return array

    recorded = np.repeat(np.arange(planned) < count, len(channels)).reshape(*loops.values(), -1)
    scene = Scene("", loops | frame, dtype, read, recorded, None if is_mapped else frame)
    described = _described(nd2, loops, count)
    return scenes.series_of([scene._replace(is_compressed=is_compressed, **described)])


def _parse(file: Any) -> Any:
    nd2 = library("nd2", "Nikon ND2").ND2File(file)
    try:
        _ = nd2.sizes  # After this, `read_frame` reads nothing but its frame.
    except NotImplementedError:
        raise FormatError(scenes.not_read("its kind of experiment")) from None
    return nd2


def _frame(nd2: Any, file: IO[bytes], number: int) -> np.ndarray:
    """Return a frame. For a missing one nd2 makes zeros, which are neither mapped nor read."""
    size = file.seek(0, os.SEEK_END)
    try:
        frame = nd2.read_frame(number)
    except ValueError:  # Its zeros have the wrong shape if the rows are padded.
        if file.tell() < size:
            raise
    else:
        if not frame.flags.writeable or file.tell() < size:
            return frame
    raise FormatError(f"its frame {number + 1} was not recorded")


def _described(nd2: Any, loops: dict[str, int], count: int) -> dict[str, Any]:
    """Return the steps, labels and bits of a scene with so many frames."""
    volume = nd2.metadata.channels[0].volume
    labels = {"C": [channel.channel.name for channel in nd2.metadata.channels]}
    steps = {
        axis: nd2.voxel_size()[i]
        for i, axis in enumerate("XY")
        if volume.axesCalibrated[i] and volume.axesInterpretation[i] == "distance"
    }
    for loop in nd2.experiment:
        if loop.type == "ZStackLoop":
            steps["Z"] = loop.parameters.stepUm
        elif loop.type == "XYPosLoop":
            labels["position"] = [point.name or "" for point in loop.parameters.points]
    if "T" in loops and not nd2.is_legacy:
        stride = max(loops["T"] // 100, 1)
        between = math.prod([*loops.values()][[*loops].index("T") + 1 :])
        numbers = range(0, min(count, loops["T"] * between), stride * between)
        with suppress(IndexError):  # It has no time stamps.
            times = [nd2.frame_metadata(n).channels[0].time.relativeTimeMs for n in numbers]
            steps["T"] = scenes.usual_step(np.array(times) / 1000 / stride)
    return {"steps": steps, "labels": labels, "bits": nd2.attributes.bitsPerComponentSignificant}
