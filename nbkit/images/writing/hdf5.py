"""Writes HDF5, with each result under the path of its source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, BinaryIO

from nbkit.images.formats.extra import library
from nbkit.images.writing import datasets
from nbkit.images.writing.result import ResultStack

SUFFIXES = ".h5", ".hdf5", ".hdf", ".he5"


def write(file: BinaryIO, results: Sequence[ResultStack]) -> None:
    # From HDF5 1.8 on, an attribute may be larger than 64 KiB.
    with library("h5py", "HDF5").File(file, "w", libver=("v108", "v108")) as root:
        for result in results:
            _write_dataset(root, result)


def _write_dataset(root: Any, result: ResultStack) -> None:
    name, metadata = result.source.series.name, result.metadata
    axes, shape = datasets.layout(result)
    chunks = datasets.chunks(result, axes, shape)
    above = root.require_group(name.rpartition("/")[0] or "/")
    for path, attributes in metadata.groups.items():
        if f"/{name}".startswith(f"{path.rstrip('/')}/"):  # Else a link led there.
            root[path].attrs.update(datasets.still_true(result, attributes))
    dataset = above.create_dataset(
        f"/{name}", shape, result.dtype, chunks=chunks, track_times=False, **metadata.filters
    )
    dataset.attrs.update(datasets.attributes(result, metadata.attributes, axes, "DIMENSION_LABELS"))
    array = result.array(axes, shape)
    for box in datasets.boxes(shape, chunks, result.dtype.itemsize):
        dataset[box] = array[box]
