"""Writes .npy and MRC, which are a header and then the array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from nbkit.images.writing.pieces import Pieces
from nbkit.images.writing.result import ResultStack


def _bands(result: ResultStack, axes: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield the array in C order, never more than one image at a time."""
    array = Pieces.of(result, axes, shape)
    for at in np.ndindex(shape[: min(map(axes.index, "YX"))]):
        yield from array.bands(at)


def write_npy(file: BinaryIO, result: ResultStack) -> None:
    axes, shape = result.layout(channels_last=True)
    header = {"descr": result.dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for block in _bands(result, axes, shape):
        file.write(block.tobytes())


def write_mrc(file: BinaryIO, result: ResultStack) -> None:
    """Write the source's headers with the new size, type and statistics, and then the sections."""
    from mrcfile import utils

    header, extended = result.metadata.header.copy(), result.metadata.extended_header
    axes, shape = result.layout()
    dtype = result.dtype
    if dtype != result.source.dtype:
        has_mode = dtype.itemsize <= 2
        header.mode = utils.mode_from_dtype(dtype if has_mode else np.dtype(np.float32))
        dtype = utils.dtype_from_mode(header.mode)
    rows, columns = shape[-2:]
    # The pixel size is the cell's length over its number of samples.
    across, down, through = result.metadata.axis_names
    resized = [("x", across, columns), ("y", down, rows)]
    if result.stretch and not result.is_part and len(shape) == len(result.source.axes) > 2:
        resized.append(("z", through, math.prod(shape[:-2])))
    for name, axis, size in resized:
        header[f"n{name}"], scale = size, result.scale_along(name.upper())
        header[f"n{name}start"] = round(int(header[f"n{name}start"]) * scale)
        if samples := int(header[f"m{axis}"]):
            header[f"m{axis}"] = new = max(round(samples * scale), 1)
            header.cella[axis] *= new / (samples * scale)
    if (sections := math.prod(shape[:-2])) != header.nz:
        header.cella.z *= sections / max(int(header.mz), 1) / result.scale_along("Z")
        header.nz = header.mz = sections
        header.ispg, header.nsymbt, extended = min(int(header.ispg), 1), 0, b""

    file.write(header.tobytes() + extended)
    low, high, moments = math.inf, -math.inf, []
    for block in _bands(result, axes, shape):
        file.write(block.astype(dtype.newbyteorder(header.mode.dtype.byteorder)).tobytes())
        values = block[np.isfinite(block)].astype(np.float64)
        if values.size:
            low, high = min(low, values.min()), max(high, values.max())
            moments.append((values.size, values.mean(), values.var()))
    if moments:
        counts, means, variances = np.transpose(moments)
        mean = np.average(means, weights=counts)
        header.dmin, header.dmax, header.dmean = low, high, mean
        header.rms = math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
    file.seek(0)
    file.write(header.tobytes())
