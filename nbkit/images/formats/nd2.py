"""Nikon's ND2, through nd2, which finds the description and the chunk of each frame.

A frame's pixels are read here, since nd2 gives only whole frames, and zeros for a missing one.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from nbkit.images.formats import scenes
from nbkit.images.formats.extra import library
from nbkit.images.formats.scenes import Scene, Spans
from nbkit.images.formats.series import CUT_SHORT, DAMAGED, Box, FormatError, Series, flat_index

_MAGIC, _JPEG_2000 = b"\xda\xce\xbe\x0a", b"\0\0\0\x0cjP  "
_END_MARKS = b"ND2 CHUNK MAP SIGNATURE 0000001!", b"LABORATORY IMAGING ND BOX MAP 00"
_LOOPS = {"TimeLoop": "T", "NETimeLoop": "T", "ZStackLoop": "Z", "XYPosLoop": "position"}
_FRAME, _TIMES = b"ImageDataSeq|", b"CustomData|AcqTimesCache!"
_STAMP_BYTES = 8
"""A frame's chunk starts with its time."""

ReadFrame = Callable[[IO[bytes], int, Box], np.ndarray]
"""Takes the open file, a frame's number, and a slice for each of Y, X, C and S."""


def is_nd2(start: bytes, file: IO[bytes]) -> bool:
    """Return whether a file is an ND2. The oldest are JPEG 2000 files with a map at their end."""
    return start.startswith(_MAGIC) or (start.startswith(_JPEG_2000) and _has_end(file))


def _has_end(file: IO[bytes]) -> bool:
    file.seek(max(file.seek(0, os.SEEK_END) - 40, 0))
    mark = file.read(32)
    file.seek(0)
    return mark in _END_MARKS


def read_series(file: IO[bytes]) -> list[Series]:
    nd2 = library("nd2", "Nikon ND2")
    if not _has_end(file):
        raise FormatError(CUT_SHORT)
    try:
        return scenes.series_of([_scene(nd2.ND2File(file), file)])
    except NotImplementedError:
        raise FormatError("nbkit does not read its kind of experiment: export it as TIFF") from None


def _scene(nd2: Any, file: IO[bytes]) -> Scene:
    found, channels, samples = nd2.attributes, nd2.metadata.channels, nd2.components_per_channel
    if found.compressionType == "lossy":
        raise FormatError("nbkit does not read ND2 with lossy compression: export it as TIFF")
    if samples * len(channels) != found.componentCount or samples not in (1, 3):
        raise FormatError("nbkit does not read its mix of colours and channels: export it as TIFF")
    frame = {"Y": found.heightPx, "X": found.widthPx, "C": len(channels), "S": samples}
    dtype, shape = nd2.dtype, tuple(frame.values())
    chunks = {} if nd2.is_legacy else nd2._rdr.chunkmap  # Nothing public says where frames are.
    offsets = {int(k[len(_FRAME) : -1]): at[0] for k, at in chunks.items() if k.startswith(_FRAME)}
    count = found.sequenceCount or max(offsets, default=0) + 1
    loops, labels = _loops(nd2.experiment, count)
    sizes = loops | frame
    is_there = np.arange(math.prod(scenes.plane_sizes(sizes).values()) // len(channels))
    is_there = (is_there < count) & (nd2.is_legacy or np.isin(is_there, list(offsets)))
    recorded = np.repeat(is_there, len(channels)).reshape(*loops.values(), -1)
    is_packed = nd2.is_legacy or found.compressionType == "lossless"
    read_frame = (
        _legacy_frames(shape)
        if nd2.is_legacy
        else _frames(offsets, shape, found.widthBytes, dtype, is_packed)
    )

    def read(file: IO[bytes], spans: Spans) -> np.ndarray:
        array = np.empty([span.stop - span.start for span in spans.values()], dtype)
        for at in np.ndindex(array.shape[: len(loops)]):
            indices = tuple(spans[axis].start + i for axis, i in zip(loops, at, strict=True))
            number = flat_index(indices, tuple(loops.values()))
            array[at] = read_frame(file, number, tuple(spans[axis] for axis in frame))
        return array

    volume = channels[0].volume
    steps: dict[str, float | None] = {
        axis: volume.axesCalibration[i]
        for i, axis in enumerate("XY")
        if volume.axesCalibrated[i] and volume.axesInterpretation[i] == "distance"
    }
    stacks = (loop.parameters.stepUm for loop in nd2.experiment if loop.type == "ZStackLoop")
    steps["Z"] = next(stacks, None)
    if "T" in loops and _TIMES in chunks:
        times = np.frombuffer(file.read(_enter(file, chunks[_TIMES][0])), "<f8")[:count]
        between = math.prod([*loops.values()][[*loops].index("T") + 1 :])
        step = scenes.usual_step(times[: between * loops["T"] : between])
        steps["T"] = step and step / 1000
    labels["C"] = [channel.channel.name for channel in channels]
    bits = found.bitsPerComponentSignificant
    return Scene(
        "", sizes, dtype, read, recorded, frame if is_packed else None, steps, labels, bits
    )


def _loops(experiment: list[Any], frames: int) -> tuple[dict[str, int], dict[str, list[str]]]:
    """Return the axes along which frames were taken, slowest first, and the positions' names."""
    sizes, labels = dict[str, int](), {}
    for loop in experiment:
        axis = _LOOPS.get(loop.type, "loop")
        while axis in sizes:
            axis = "loop" if axis != "loop" and "loop" not in sizes else f"inner {axis}"
        sizes[axis] = loop.count
        if loop.type == "XYPosLoop":
            labels[axis] = [point.name or "" for point in loop.parameters.points]
    if frames > (described := math.prod(sizes.values())):
        if next(iter(sizes), "T") != "T":
            raise FormatError(f"it has {frames} frames, but its experiment describes {described}")
        sizes["T"] = -(-frames * sizes.get("T", 1) // described)
    return sizes, labels


def _enter(file: IO[bytes], offset: int) -> int:
    """Go to the content of the chunk at an offset, and return its length."""
    size = file.seek(0, os.SEEK_END)
    file.seek(offset)
    magic, name_length, length = struct.unpack("<4sIQ", file.read(16))
    if magic != _MAGIC:
        raise FormatError(DAMAGED)
    if file.seek(name_length, os.SEEK_CUR) + length > size:
        raise FormatError(CUT_SHORT)
    return length


def _frames(
    offsets: Mapping[int, int], shape: tuple[int, ...], row: int, dtype: np.dtype, is_packed: bool
) -> ReadFrame:
    """Return the reader of frames whose rows are `row` bytes apart, with blue before red."""
    import imagecodecs

    strides = [row, *(math.prod(shape[axis:]) * dtype.itemsize for axis in (2, 3, 4))]
    if row < shape[1] * strides[1]:
        raise FormatError(DAMAGED)

    def read(file: IO[bytes], number: int, box: Box) -> np.ndarray:
        length = _enter(file, offsets[number]) - _STAMP_BYTES
        start, whole = file.seek(_STAMP_BYTES, os.SEEK_CUR), (*box[:3], slice(0, shape[3]))
        if is_packed:
            raw = imagecodecs.zlib_decode(file.read(length), out=shape[0] * row)
            frame = np.ndarray(shape, dtype, raw, strides=strides)[whole]
        elif length < shape[0] * row:
            raise FormatError(DAMAGED)
        else:
            frame = scenes.strided(file, start, whole, strides, dtype)
        return frame[..., ::-1][..., box[3]]

    return read


def _legacy_frames(shape: tuple[int, ...]) -> ReadFrame:
    """Return the reader of frames in JPEG 2000, which has red before blue."""

    def read(file: IO[bytes], number: int, box: Box) -> np.ndarray:
        frame = library("nd2", "Nikon ND2").ND2File(file)._rdr.read_frame(number)
        return np.moveaxis(frame.reshape(*shape[:2], shape[3], shape[2]), 3, 2)[box]

    return read
