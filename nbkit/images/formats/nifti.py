"""NIfTI-1 and NIfTI-2, with nibabel's headers. Its axes i, j and k are X, Y and Z."""

from __future__ import annotations

import gzip
import logging
import math
import os
import zlib
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.images.boxes import Box
from nbkit.images.formats import gzipped
from nbkit.images.formats.extra import library
from nbkit.images.formats.series import CUT_SHORT, Colour, FormatError, Series, contiguous
from nbkit.images.formats.voxels import VoxelSize

AXES = "XYZTCQQ"
_UNITS = {1: "m", 2: "mm", 3: "µm"}
_CIFTI = range(3000, 3100)
_MOST_CHUNK_BYTES = 2**24
_mended = logging.Logger("nibabel", logging.CRITICAL + 1)
"""What nibabel mends in a header, it would otherwise print."""


class NiftiMetadata(NamedTuple):
    header: Any
    """nibabel's, with the extensions."""


def version(file: IO[bytes]) -> int | None:
    """Return 1 or 2 for a NIfTI file, which may be compressed with gzip."""
    with suppress(gzip.BadGzipFile, zlib.error, EOFError):
        start = _stream(file).read(348)
        return 1 if start[344:] == b"n+1\0" else 2 if start[4:8] == b"n+2\0" else None
    return None


def _stream(file: IO[bytes]) -> Any:
    file.seek(0)
    is_packed = file.read(2) == gzipped.MAGIC
    file.seek(0)
    return gzip.GzipFile(fileobj=file, mode="rb") if is_packed else file


def _metadata(file: IO[bytes]) -> NiftiMetadata:
    kind = getattr(library("nibabel", "NIfTI"), f"Nifti{version(file)}Header")
    header = kind.from_fileobj(_stream(file), check=False)
    header.check_fix(_mended)
    return NiftiMetadata(header)


def scaling(header: Any) -> tuple[float, float] | None:
    """Return the slope and the intercept that turn stored numbers into values, unless they are."""
    slope, intercept = header.get_slope_inter()
    is_plain = slope is None or (slope, intercept) == (1, 0) or header.get_data_dtype().names
    return None if is_plain else (slope, intercept)


def stored_axes(header: Any) -> list[int]:
    """Return which of a header's dimensions a series has: none of length 1 after the slices."""
    return [axis for axis, n in enumerate(header.get_data_shape()) if axis < 3 or n > 1][::-1]


def read_series(file: IO[bytes]) -> Series:
    header = _metadata(file).header
    sides, dtype, scale = header.get_data_shape(), header.get_data_dtype(), scaling(header)
    if dtype.kind == "c":
        raise FormatError("it holds complex numbers: save their parts as channels")
    if len(sides) < 2 or min(sides) < 1 or sides[1:3] == (1, 1) or header["intent_code"] in _CIFTI:
        raise FormatError(f"it holds values of shape {sides}, which are no image")
    shape = tuple(sides[axis] for axis in stored_axes(header))
    axes, colour = "".join(AXES[axis] for axis in stored_axes(header)), None
    if dtype.names:
        colour = Colour.of_samples(len(dtype.names))
        shape, axes, dtype = (*shape, len(dtype.names)), f"{axes}S", np.dtype(np.uint8)
    offset = max(header.get_data_offset(), header.single_vox_offset)
    end, packed, chunks = offset + math.prod(shape) * dtype.itemsize, None, None
    if _stream(file) is not file:
        packed = gzipped.Gzipped(file, end, "NIfTI")
        chunks = _stretches(shape, min(packed.spacing, _MOST_CHUNK_BYTES) // dtype.itemsize)
    elif file.seek(0, os.SEEK_END) < end:
        raise FormatError(CUT_SHORT)
    read_stored = contiguous(offset, shape, dtype)
    given = np.result_type(dtype, np.float32) if scale else dtype.newbyteorder("=")

    def read(file: IO[bytes], box: Box) -> np.ndarray:
        if packed is None:
            values = read_stored(file, box)
        else:
            with packed.opened(file) as unpacked:
                values = read_stored(unpacked, box)
        if scale:
            values = values * np.float64(scale[0]) + scale[1]
        return values.astype(given, copy=False)

    x, y, z = header["pixdim"][1:4]
    unit = _UNITS.get(int(header["xyzt_units"]) % 8, "")
    size = VoxelSize.of([z if "Z" in axes else None, y, x], [unit] * 3)
    is_placed = header["sform_code"] or header["qform_code"]
    return Series.of_boxes(
        shape,
        axes,
        given,
        read,
        chunks=chunks,
        colour=colour,
        step=abs(scale[0]) if scale and dtype.kind != "f" else 0,
        metadata=_metadata,
        voxel_size=lambda: size,
        affine=header.get_best_affine() if is_placed else None,
    )


def _stretches(shape: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Return the shape of the largest pieces with at most so many values that follow each other."""
    return tuple(min(max(most // math.prod(shape[i + 1 :]), 1), n) for i, n in enumerate(shape))
