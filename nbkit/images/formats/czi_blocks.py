"""The blocks in which a CZI keeps its pixels, as czifile finds them.

Python 3.11 has only the czifile of 2019, which knows neither Zstandard nor masks, and whose names
differ from those of later releases. So both are asked for the segments alone.
"""

from __future__ import annotations

import math
import os
import struct
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.images.formats import scenes
from nbkit.images.formats.extra import library
from nbkit.images.formats.series import CUT_SHORT, DAMAGED, FormatError, Window

PIXEL_TYPES = {
    "gray8": ("u1", 1),
    "gray16": ("<u2", 1),
    "gray32": ("<i4", 1),
    "gray32float": ("<f4", 1),
    "bgr24": ("u1", 3),
    "bgr48": ("<u2", 3),
    "bgr96float": ("<f4", 3),
    "bgra32": ("u1", 4),
}
"""The type and the number of samples. ZEN makes no use of a fourth."""
RAW, _JPEG, _LZW, _LOSSLESS_JPEG, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER = COMPRESSIONS = range(7)
_MASK = bytes.fromhex("67eae3cbfc5b2b49a16aece378031448")


class Block(NamedTuple):
    """One or more planes of one tile."""

    position: int
    pixel_type: str
    compression: int
    start: dict[str, int]
    """By the letter of each axis, with S for the scene and M for the tile."""
    size: dict[str, int]
    """What it covers, from the slowest axis to the fastest."""
    height: int
    width: int
    """As stored, which differs from `size` in a pyramid and at super-resolution."""


def segment(file: IO[bytes], position: int, kind: str) -> Any:
    """Return czifile's object for the content of a segment, such as a "SUBBLOCK"."""
    import tifffile

    czifile, size = library("czifile", "Zeiss CZI"), file.seek(0, os.SEEK_END)
    if position + 32 > size:
        raise FormatError(CUT_SHORT)
    file.seek(position)
    if file.read(16).partition(b"\0")[0] != f"ZISRAW{kind}".encode():  # czifile would only warn.
        raise FormatError(DAMAGED)
    file.seek(0)
    if hasattr(czifile, "CziSegment"):
        found = czifile.CziSegment(czifile.CziFile(file), position)
    else:
        found = czifile.Segment(tifffile.FileHandle(file), position)
    if found.data_offset + found.used_size > size:
        raise FormatError(CUT_SHORT)
    return found.data()


def listed(file: IO[bytes], header: Any) -> list[Block]:
    """Return the blocks that are not in the smaller levels of a pyramid."""
    if header.update_pending or not header.directory_position:
        raise FormatError("it was not saved to the end: open it in ZEN, and save it again")
    entries = segment(file, header.directory_position, "DIRECTORY").entries
    if header.file_part or any(entry.file_part for entry in entries):
        raise FormatError("it is one of several files of an image: save that as one file in ZEN")
    if entries:  # It raises if the last is cut short.
        segment(file, max(entry.file_position for entry in entries), "SUBBLOCK")
    blocks = [_block(entry) for entry in entries if not entry.pyramid_type]
    for block in blocks:  # Before millions of planes are listed, the block itself must agree.
        if _planes(block) > 1:
            own = _block(segment(file, block.position, "SUBBLOCK").directory_entry)
            if own.size != block.size:
                raise FormatError(DAMAGED)
    return blocks


def _block(entry: Any) -> Block:
    if hasattr(entry, "dimension_entries"):
        axes = [(d.dimension, d.start, d.size, d.stored_size) for d in entry.dimension_entries]
    else:
        axes = [*zip(entry.dims[:-1], entry.start, entry.shape, entry.stored_shape, strict=False)]
        axes += [("S", entry.scene_index, 1, 1), ("M", entry.mosaic_index, 1, 1)]
    start, size, stored = ({axis[0]: axis[i] for axis in axes} for i in (1, 2, 3))
    start |= {axis: max(start.get(axis, 0), 0) for axis in "SM"}
    size = {axis: length for axis, length in size.items() if axis not in "SM"}
    kind = getattr(entry.pixel_type, "name", entry.pixel_type).lower()
    sides = stored.get("Y", 1), stored.get("X", 1)
    return Block(entry.file_position, kind, int(entry.compression), start, size, *sides)


def _planes(block: Block) -> int:
    return math.prod(length for axis, length in block.size.items() if axis not in "YX")


def _shape(block: Block) -> tuple[int, int, int, int]:
    return _planes(block), block.height, block.width, PIXEL_TYPES[block.pixel_type][1]


def raw_window(file: IO[bytes], found: Any, block: Block, plane: int, window: Window) -> np.ndarray:
    """Return a window of one plane of an uncompressed block, as grey or RGB."""
    shape, dtype = _shape(block), np.dtype(PIXEL_TYPES[block.pixel_type][0])
    if found.data_size < math.prod(shape) * dtype.itemsize:
        raise FormatError(DAMAGED)
    strides = [math.prod(shape[axis:]) * dtype.itemsize for axis in (1, 2, 3, 4)]
    box = slice(plane, plane + 1), *window, slice(0, shape[3])
    return scenes.strided(file, found.data_offset, box, strides, dtype)[0, ..., 2::-1]


def decoded(found: Any, block: Block) -> np.ndarray:
    """Return all of a compressed block, as (planes, rows, columns, grey or RGB)."""
    import imagecodecs

    shape, dtype = _shape(block), np.dtype(PIXEL_TYPES[block.pixel_type][0])
    data, nbytes = found.data(raw=True), math.prod(shape) * dtype.itemsize
    if len(data) == nbytes:  # ZEN stores a block as it is, if that is no larger.
        pass
    elif block.compression in (_JPEG, _LOSSLESS_JPEG, _JPEG_XR):
        is_xr = block.compression == _JPEG_XR
        pixels = (imagecodecs.jpegxr_decode if is_xr else imagecodecs.jpeg_decode)(data)
        if pixels.dtype != dtype or pixels.shape[1] != block.width:
            raise FormatError(DAMAGED)
        return pixels.reshape(shape)[..., :3]
    elif block.compression == _LZW:
        data = imagecodecs.lzw_decode(data, out=nbytes)
    else:
        header = data[: data[0]] if block.compression == _ZSTD_WITH_HEADER else b""
        data = imagecodecs.zstd_decode(data[len(header) :], out=nbytes)
        if header == b"\3\1\1" and dtype.itemsize == 2:  # All the low bytes come first.
            data = np.frombuffer(data, np.uint8).reshape(2, -1).T.tobytes()
    return np.frombuffer(data, dtype).reshape(shape)[..., 2::-1]


def validity(file: IO[bytes], found: Any) -> np.ndarray | None:
    """Return which of a block's pixels were recorded, if it has a mask that says so."""
    if not 0 <= found.attachment_size <= file.seek(0, os.SEEK_END):
        raise FormatError(DAMAGED)
    file.seek(found.data_offset + found.data_size)
    before, is_masked, mask = file.read(found.attachment_size).partition(_MASK)
    if not is_masked:
        return None
    mask = mask if before else mask[4:]  # As a first chunk it starts with its length.
    width, height, _, row = struct.unpack_from("<4I", mask)
    bits = np.frombuffer(mask, np.uint8, height * row, 16).reshape(height, row)
    return np.unpackbits(bits, axis=1, count=width).view(bool)
