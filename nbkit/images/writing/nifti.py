"""Writes NIfTI, with its source's header."""

from __future__ import annotations

import gzip
from contextlib import nullcontext
from typing import Any, BinaryIO

import numpy as np

from nbkit.images.formats import nifti
from nbkit.images.formats.extra import library
from nbkit.images.writing import datasets
from nbkit.images.writing.result import ResultStack

SUFFIXES = ".nii", ".nii.gz"
_LONGEST_SIDE = 2**15 - 1
"""In NIfTI-1."""


class _BeyondTypeError(ValueError):
    """A value that the source's integers cannot hold at the source's scale."""


def write(file: BinaryIO, name: str, result: ResultStack) -> None:
    """Write values that mean what the source's do at its scale, and if they fit in its type."""
    source, is_packed = result.metadata.header, name.lower().endswith(".gz")
    scale = nifti.scaling(source) if result.same_units else None
    try:
        _write(file, is_packed, result, source.get_data_dtype() if scale else result.dtype, scale)
    except _BeyondTypeError:
        file.truncate(file.seek(0))
        _write(file, is_packed, result, result.dtype, scale)


def _write(file: Any, is_packed: bool, result: ResultStack, dtype: np.dtype, scale: Any) -> None:
    axes, shape, dimensions = _layout(result)
    header = _header(result, shape, dimensions)
    is_rgb = len(dimensions) < len(shape)
    header.set_data_dtype(("RGBA" if shape[-1] == 4 else "RGB") if is_rgb else dtype.name)
    header.set_slope_inter(*scale or (1, 0))
    dtype, array = dtype.newbyteorder(header.endianness), result.array(axes, shape)
    # The level is nibabel's. Without a name and a time, the same result has the same bytes.
    with gzip.GzipFile("", "wb", 1, file, 0) if is_packed else nullcontext(file) as out:
        header.write_to(out)
        out.write(bytes(header.get_data_offset() - out.tell()))
        for box in datasets.boxes(shape, None, 8):
            out.write(_stored(array[box], dtype, scale).tobytes())


def _stored(values: np.ndarray, dtype: np.dtype, scale: tuple[float, float] | None) -> np.ndarray:
    if scale is not None:
        values = (values.astype(np.float64) - scale[1]) / scale[0]
        if dtype.kind != "f":
            values, limits = np.rint(values), np.iinfo(dtype)
            if not limits.min <= values.min() <= values.max() < limits.max + 1:  # Also for NaN.
                raise _BeyondTypeError
    return values.astype(dtype, copy=False)


def _layout(result: ResultStack) -> tuple[str, tuple[int, ...], list[int]]:
    """Return the axes and the shape to write, and the header's dimension for each but RGB's."""
    axes, shape = datasets.layout(result)
    own = nifti.stored_axes(result.metadata.header)
    if result.same_planes and len(own) == len(axes):
        return axes, shape, own
    sides = list(zip(axes, shape, strict=True))
    channels = [sides.pop(axes.rfind("S" if "S" in axes else "C"))] if result.samples > 1 else []
    dimensions = list(range(len(sides)))[::-1]
    if result.is_colour and result.dtype == np.uint8:
        sides += channels
    elif channels:  # They follow the slices, and any time points.
        sides, dimensions = channels + sides, [max(len(sides), 3), *dimensions]
    return "".join(axis for axis, _ in sides), tuple(n for _, n in sides), dimensions


def _header(result: ResultStack, shape: tuple[int, ...], dimensions: list[int]) -> Any:
    source = result.metadata.header
    sides = np.ones(max(dimensions) + 1, int)
    if result.same_planes:
        sides = np.ones(max(len(sides), len(source.get_data_shape())), int)
    sides[dimensions] = shape[: len(dimensions)]
    header = source.copy()
    if sides.max() > _LONGEST_SIDE and source["sizeof_hdr"] == 348:
        header = library("nibabel", "NIfTI").Nifti2Header.from_header(source, check=False)
        header["sizeof_hdr"], header["magic"] = header.sizeof_hdr, header.single_magic
    header.set_data_shape(sides.tolist())
    header["pixdim"], header["vox_offset"] = source["pixdim"], 0
    if not result.same_units:
        header["cal_min"] = header["cal_max"] = 0
        header.set_intent("label" if result.is_labels and result.samples == 1 else "none")
    if result.is_part:  # Where its slices were is not known.
        header["qform_code"] = header["sform_code"] = 0
    if not result.same_size or result.stretch:
        _resample(header, result)
    return header


def _resample(header: Any, result: ResultStack) -> None:
    """Give a header the result's voxels, which fill the same space as the source's."""
    own = nifti.stored_axes(result.metadata.header)
    letters = {2: "Z"} | dict(zip(own, result.source.axes, strict=False))
    margins = result.margins_by_axis
    to_source, pixdim = np.eye(4), header["pixdim"].copy()
    for dimension, axis in letters.items():
        pixdim[dimension + 1] *= (step := 1 / result.scale_along(axis))
        if dimension < 3:
            to_source[dimension, [dimension, 3]] = step, margins.get(axis, 0) + (step - 1) / 2
    if header["sform_code"]:
        header.set_sform(header.get_sform() @ to_source, int(header["sform_code"]))
    if header["qform_code"]:
        corner = (header.get_qform() @ to_source)[:3, 3]
        header["qoffset_x"], header["qoffset_y"], header["qoffset_z"] = corner
    header["pixdim"] = pixdim
    if result.stretch:
        header["slice_code"] = header["slice_start"] = header["slice_end"] = 0
