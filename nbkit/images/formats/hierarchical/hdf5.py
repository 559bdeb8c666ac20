"""HDF5, through h5py. Each array of numbers is a series, under its path. No other file is read."""

from __future__ import annotations

import functools
import itertools
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.images.boxes import Box
from nbkit.images.formats.extra import library
from nbkit.images.formats.hierarchical import datasets, imaris
from nbkit.images.formats.series import FormatError, Series

MAGIC = b"\x89HDF\r\n\x1a\n"
_ELSEWHERE = "another file, which nbkit does not follow: give that file"
_MOST_LINKS = 16
"""HDF5's own limit for the soft links in one path."""
_PLUGINS = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "Zstandard"}


class Hdf5Metadata(NamedTuple):
    """What a dataset has besides its values."""

    attributes: dict[str, Any]
    groups: dict[str, dict[str, Any]]
    """The attributes of each group that it is in, by the group's path."""
    filters: dict[str, Any]
    """Its lossless filters, as arguments of `create_dataset`."""


def has_user_block(file: IO[bytes]) -> bool:
    """Return whether a file is HDF5 after a block of other bytes."""
    for power in range(9, file.seek(0, os.SEEK_END).bit_length()):
        file.seek(2**power)
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return False


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[Any]:
    """Nothing stays open between two reads, so threads and forks share no state."""
    try:
        root = library("h5py", "HDF5").File(file, "r")
    except OSError as error:
        if "already open" not in str(error):
            raise
        raise FormatError("it is being written, or was not closed: then run h5clear -s") from error
    with root:
        yield root


def read_series(file: IO[bytes]) -> list[Series]:
    h5py = library("h5py", "HDF5")
    with _opened(file) as root:
        paths: list[bytes] = []
        root.id.links.visit(paths.append)  # It follows none but hard links.
        names = {path: datasets.text(path) for path in paths}
        found = {
            name: Series.refused(name, "its name is not in UTF-8: rename it", is_dataset=True)
            for path, name in names.items()
            if name.encode() != path
        }
        links = {name: root.get(name, getlink=True) for name in names.values() if name not in found}
        if "minc-2.0" in links:  # Each of its slices has a scale of its own.
            raise FormatError("nbkit does not read MINC: export it as NIfTI")
        hard = (name for name, link in links.items() if isinstance(link, h5py.HardLink))
        arrays = {name: one for name in hard if isinstance(one := root[name], h5py.Dataset)}
        seen = set[Any]()
        for name, link in links.items():
            if isinstance(link, h5py.ExternalLink):
                found[name] = Series.refused(name, f"it is a link to {_ELSEWHERE}", is_dataset=True)
            elif name in arrays and (one := _series(name, arrays)):
                found[name] = replace(one, by_name_only=arrays[name].id in seen)
                seen.add(arrays[name].id)
        if imaris.FULL_SIZE in links:
            return [imaris.series(found, lambda name: _attributes(root[name]))]
    if not found:
        others = f": only {', '.join(itertools.islice(arrays, 5))}" * bool(arrays)
        raise FormatError(f"it holds no array of numbers with two or more axes{others}")
    soft = {name: link.path for name, link in links.items() if isinstance(link, h5py.SoftLink)}
    return datasets.mark_extras([*found.values(), *_aliases(soft, found)])


def _aliases(soft: dict[str, str], found: dict[str, Series]) -> Iterator[Series]:
    """Yield the series that soft links lead to. HDF5 itself might follow them to another file."""
    for name in soft:
        path = name
        for _ in range(_MOST_LINKS):
            steps = itertools.accumulate(path.split("/"), posixpath.join)
            if (link := next((step for step in steps if step in soft), None)) is None:
                break
            target = posixpath.join("/", posixpath.dirname(link), soft[link]) + path[len(link) :]
            path = posixpath.normpath(target).lstrip("/")
        for own in [path] if path in found else [n for n in found if n.startswith(f"{path}/")]:
            yield replace(found[own], name=name + own[len(path) :], by_name_only=True)


def _series(name: str, arrays: dict[str, Any]) -> Series | None:
    """Return a dataset's series, or None if it is no image."""
    dataset = arrays[name]
    if dataset.ndim < 2 or 0 in dataset.shape or dataset.dtype.kind not in "buifc":
        return None
    if refusal := _refusal(dataset, arrays):
        return Series.refused(name, refusal, is_dataset=True)
    attributes, dtype = _attributes(dataset), dataset.dtype.newbyteorder("=")
    dtype = np.dtype(dtype.str)  # Without the names of an enumeration.
    if name.endswith("/cells") and f"{''.join(name.split('/')[1:2])}/resolutions" in arrays:
        # BigDataViewer stores unsigned counts as signed ones.
        attributes, dtype = {"axes": "zyx"}, np.dtype(np.uint16) if dtype == np.int16 else dtype

    def read(file: IO[bytes], box: Box) -> np.ndarray:
        with _opened(file) as root:
            return root[name][box].astype(dtype, copy=False)

    chunks = dataset.chunks and tuple(map(min, dataset.chunks, dataset.shape))
    metadata = functools.partial(_metadata, name)
    return datasets.series(
        dataset.shape, dtype, read, attributes, name=name, chunks=chunks, metadata=metadata
    )


def _refusal(dataset: Any, arrays: dict[str, Any]) -> str | None:
    if dataset.dtype.kind == "c":
        return "it holds complex numbers: save their parts as channels"
    sources = [dataset]
    if dataset.is_virtual:
        # What a virtual dataset cannot find, it fills in without a word.
        sources = [
            arrays.get(one.dset_name.lstrip("/")) if one.file_name == "." else None
            for one in dataset.virtual_sources()
        ]
    if any(one is None or one.is_virtual or one.external for one in sources):
        return f"its values are kept in {_ELSEWHERE}"
    for settings in (one.id.get_create_plist() for one in sources):
        for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
            if not _has_filter(number):
                known = _PLUGINS.get(number, f"the filter {number}")
                return f"it is compressed with {known}, which h5py lacks: pip install hdf5plugin"
    return None


def _has_filter(number: int) -> bool:
    is_known = library("h5py", "HDF5").h5z.filter_avail
    if not is_known(number):
        with suppress(FormatError):
            library("hdf5plugin", "HDF5")  # Importing it registers its filters.
    return is_known(number)


def _attributes(item: Any) -> dict[str, Any]:
    """Return the attributes that h5py can read, without those that point into the file."""
    found = {}
    for key in item.attrs:
        with suppress(OSError, TypeError):
            dtype = item.attrs.get_id(key).dtype
            if not dtype.hasobject or library("h5py", "HDF5").check_string_dtype(dtype):
                value = item.attrs[key]
                found[key] = _as_text(value) if dtype.hasobject else value
    return found


def _as_text(value: Any) -> Any:
    """Return strings that h5py can write again, also if they were not in UTF-8."""
    if isinstance(value, str):
        return datasets.text(value.encode(errors="surrogateescape"))
    return [*map(_as_text, value)] if isinstance(value, np.ndarray) else value


def _metadata(name: str, file: IO[bytes]) -> Hdf5Metadata:
    with _opened(file) as root:
        dataset, settings = root[name], root[name].id.get_create_plist()
        filters = {key: getattr(dataset, key) for key in ("shuffle", "fletcher32")}
        numbers = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
        if dataset.compression in ("gzip", "lzf"):
            filters |= {key: getattr(dataset, key) for key in ("compression", "compression_opts")}
        elif len(numbers) > sum(filters.values()):  # It may be lossy, or unfit for another type.
            filters["compression"] = "gzip"
        above = itertools.accumulate(["/", *name.split("/")[:-1]], posixpath.join)
        groups = {path: _attributes(root[path]) for path in above}
        return Hdf5Metadata(_attributes(dataset), groups, filters)
