"""MRC, the format of electron microscopy. Each section is one image, with its rows as stored."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.images.formats.series import CUT_SHORT, FormatError, Series, contiguous
from nbkit.images.formats.voxels import VoxelSize

_HEADER_BYTES = 1024
_IMOD_STAMP = 1146047817


class MrcMetadata(NamedTuple):
    header: Any
    """A record array with the fields of `mrcfile.dtypes.HEADER_DTYPE`."""
    extended_header: bytes

    @property
    def axis_names(self) -> list[str]:
        """Which of x, y and z the columns, the rows and the sections run along."""
        header = self.header
        return ["xyz"[axis - 1] for axis in (header.mapc or 1, header.mapr or 2, header.maps or 3)]

    @property
    def voxel_nanometres(self) -> list[float] | None:
        """A voxel's sides across, down and between sections, if the header gives a pixel's."""
        cell, header = self.header.cella, self.header
        sides = [float(cell[a]) / max(int(header[f"m{a}"]), 1) / 10 for a in self.axis_names]
        return sides if min(sides[:2]) > 0 else None


def is_mrc(start: bytes) -> bool:
    return start[208:211] == b"MAP"


def _header(file: IO[bytes]) -> Any:
    """Parse the header with mrcfile, whose file classes would read all the data or need a path."""
    from mrcfile import dtypes, utils

    file.seek(0)
    raw = bytearray(file.read(_HEADER_BYTES))
    if len(raw) < _HEADER_BYTES:
        raise FormatError(CUT_SHORT)
    order = "<"
    with suppress(ValueError):  # Many programs leave the machine stamp empty.
        order = utils.byte_order_from_machine_stamp(raw[212:216])
    return np.frombuffer(raw, dtypes.HEADER_DTYPE.newbyteorder(order)).reshape(()).view(np.recarray)


def _metadata(file: IO[bytes]) -> MrcMetadata:
    header = _header(file)
    return MrcMetadata(header, file.read(int(header.nsymbt)))


def read_series(file: IO[bytes]) -> Series:
    from mrcfile import utils

    header = _header(file)
    shape, dtype = tuple(utils.data_shape_from_header(header)), utils.data_dtype_from_header(header)
    if dtype.kind == "c" or min(shape) < 1:
        raise FormatError(f"nbkit does not read this kind of MRC ({dtype} of shape {shape})")
    # IMOD stores unsigned bytes under the mode for signed ones, and says so in its own flags.
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, 152)
    if dtype == np.int8 and stamp == _IMOD_STAMP and not flags & 1:
        dtype = np.dtype(np.uint8)
    offset = _HEADER_BYTES + int(header.nsymbt)
    if file.seek(0, os.SEEK_END) < offset + math.prod(shape) * dtype.itemsize:
        raise FormatError(CUT_SHORT)
    read, axes = contiguous(offset, shape, dtype), "QZYX"[-len(shape) :]
    dtype = dtype.newbyteorder("=")
    sides = MrcMetadata(header, b"").voxel_nanometres
    size = VoxelSize.of(sides[::-1], ["nm"] * 3) if sides else None
    described: Any = {"metadata": _metadata, "voxel_size": lambda: size, "is_mrc": True}
    return Series.of_boxes(shape, axes, dtype, read, **described)
