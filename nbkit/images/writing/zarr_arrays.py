"""Makes and fills one Zarr array, with its source's chunks and compression."""

from __future__ import annotations

import functools
import gzip
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.images.boxes import Box
from nbkit.images.formats.extra import library
from nbkit.images.formats.hierarchical.zarr_arrays import COMPRESSORS, StoredArray
from nbkit.images.writing import datasets
from nbkit.images.writing.result import ResultStack

CHUNK_BYTES, SHARD_BYTES = 2**23, 2**25
"""The most that each holds before compression. A shard is put together in memory."""


def create(
    folder: Path, result: ResultStack, axes: str, shape: tuple[int, ...], **options: Any
) -> Any:
    """Return a new `zarr.Array`, for a `layout` of a result or for a level of its pyramid."""
    source, itemsize = result.metadata.array, result.dtype.itemsize
    chunks = _at_most(datasets.chunks(result, axes, shape) or shape, CHUNK_BYTES // itemsize)
    if source.opened.shards:
        counts = np.floor_divide(source.opened.shards, source.opened.chunks).tolist()
        by_axis = dict(zip(result.source.axes, counts, strict=True))
        sides = zip(axes, shape, chunks, strict=True)
        counts = [min(by_axis.get(axis, 1), -(-length // side)) for axis, length, side in sides]
        counts = _at_most(counts, SHARD_BYTES // (itemsize * math.prod(chunks)))
        options["shards"] = tuple(np.multiply(chunks, counts).tolist())
    if source.zarr_format == 2:
        separator = (
            "/" if result.metadata.multiscale else source.opened.metadata.dimension_separator
        )
        options["chunk_key_encoding"] = {"name": "v2", "separator": separator}
    fill_value: float | None = result.nodata if result.nodata is not None else 0
    if source.zarr_format == 2 and source.described.get("fill_value") is None:
        fill_value = None  # xarray would take a 0 for missing data.
    elif "_ARRAY_DIMENSIONS" in result.metadata.attributes and result.nodata is None:
        fill_value = math.nan if result.dtype.kind == "f" else None
    return library("zarr", "Zarr").create_array(
        folder,
        shape=shape,
        dtype=result.dtype,
        chunks=chunks,
        compressors=_compressors(source),
        fill_value=fill_value,
        zarr_format=source.zarr_format,
        config={"write_empty_chunks": fill_value is None},
        **options,
    )


def fill(array: Any, read: Callable[[Box], np.ndarray]) -> None:
    """Write all of an array, each chunk or shard once."""
    for box in datasets.boxes(array.shape, array.shards or array.chunks, array.dtype.itemsize):
        array[box] = read(box)


def _at_most(sides: Sequence[int], most: int) -> tuple[int, ...]:
    """Halve the longest side until their product is small enough."""
    halved = list(sides)
    while math.prod(halved) > max(most, 1):
        longest = halved.index(max(halved))
        halved[longest] = -(-halved[longest] // 2)
    return tuple(halved)


def _compressors(source: StoredArray) -> list[Any]:
    """Return a source's compressors. Zstandard takes the place of any that are lossy or rare."""
    is_old, kept = source.zarr_format == 2, []
    for codec in source.codecs:
        name, settings = codec["name"], dict(codec["configuration"])
        settings.pop("typesize", None)  # It follows from the result's type.
        if name == "gzip":
            kept.append(_gzip_type(is_old)(level=settings.get("level", 5)))
        elif name in COMPRESSORS:
            kept.append(settings if is_old else {"name": name, "configuration": settings})
    if not kept and any(c["name"] not in _UNCOMPRESSED for c in source.codecs):
        return [{"id": "zstd"} if is_old else library("zarr", "Zarr").codecs.ZstdCodec()]
    return kept[-1:]


_UNCOMPRESSED = "bytes", "transpose", "sharding_indexed", "crc32c"


@functools.cache
def _gzip_type(is_old: bool) -> Any:
    """Return a gzip codec that does not put the time into each chunk, as zarr's own does."""
    numcodecs: Any = library("numcodecs", "Zarr")
    zarr: Any = library("zarr", "Zarr")

    class Old(numcodecs.GZip):
        def encode(self, values: Any) -> bytes:
            data = numcodecs.compat.ensure_bytes(values)
            return gzip.compress(data, self.level, mtime=0)

    class New(zarr.codecs.GzipCodec):
        def _encode_sync(self, data: Any, spec: Any) -> Any:
            return spec.prototype.buffer.from_bytes(Old(self.level).encode(data.to_bytes()))

    return Old if is_old else New
