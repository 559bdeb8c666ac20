"""NumPy arrays, in .npy files or in memory. They have no axis names, so channels come last."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import replace
from typing import IO

import numpy as np

from nbkit.images.formats.series import (
    CUT_SHORT,
    Ambiguity,
    Colour,
    FormatError,
    ReadBox,
    Series,
    UnknownFormatError,
    contiguous,
    three_channels,
)

MAGIC = b"\x93NUMPY"
MANY_CHANNELS = 24
"""A last axis this long is as likely to be a volume's columns."""


def read_series(file: IO[bytes]) -> Series:
    old = np.lib.format.read_magic(file) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = header(file)
    if dtype.kind == "c" and len(shape) > 1:
        raise FormatError("it holds complex numbers: save their parts as channels")
    if dtype.kind not in "buif" or len(shape) < 2 or 0 in shape:
        raise UnknownFormatError(f"it holds {dtype} of shape {shape}, which is not an image")
    offset = file.tell()
    if file.seek(0, os.SEEK_END) < offset + math.prod(shape) * dtype.itemsize:
        raise FormatError(CUT_SHORT)
    if not fortran_order:
        return unnamed_axes(shape, dtype, contiguous(offset, shape, dtype))
    transposed = contiguous(offset, shape[::-1], dtype)
    series = unnamed_axes(shape, dtype, lambda file, box: transposed(file, box[::-1]).T)
    return replace(series, indexable=0)


def unnamed_axes(shape: tuple[int, ...], dtype: np.dtype, read: ReadBox) -> Series:
    """Return the series of a bare array, with any ambiguity about its last axis."""
    series = functools.partial(Series.of_boxes, shape, from_viewer=False, is_bare=True)
    dtype = dtype.newbyteorder("=")
    if len(shape) == 2:
        return series("YX", dtype, read, colour=Colour(1))
    *_, height, width, last = shape
    more, ambiguity = "Z" * (len(shape) > 3), None
    leading = "Q" * (len(shape) - 3)
    if last > 4:
        if last >= min(height, width, MANY_CHANNELS):
            ambiguity = Ambiguity(
                f"an array of shape {shape} does not say which axes are rows and columns",
                f"axes='{'T' * len(more)}ZYX' for slices, '{more}CYX' for channels first or "
                f"'{more}YXC' for channels last",
            )
        return series(f"{leading}YXC", dtype, read, ambiguity=ambiguity)
    if last == 3 and dtype.kind in "iu" and dtype.itemsize > 1:
        ambiguity = three_channels(more)
    elif last in (2, 4):
        ambiguity = Ambiguity(
            f"the last of its {last} channels may be transparency or a measurement",
            f"axes='{more}YXS' for transparency, or mode='native' for measurements",
        )
    return series(f"{leading}YXS", dtype, read, colour=Colour.of_samples(last), ambiguity=ambiguity)
