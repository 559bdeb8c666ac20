"""The sender's side of moving images and arrays: each goes at most once, in chunks."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import os
import pickle
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.base.threads import cached_property
from nbkit.images import digests, origins
from nbkit.images.formats.hierarchical import zarr_groups
from nbkit.images.parts import names_of, whole_of

CHUNK = 8 * 2**20
"""Bytes in one message: few enough that heartbeats pass between two."""


class Blob(NamedTuple):
    """A file or an array. `location` and `digest` let the receiver find a file by itself."""

    key: str
    size: int
    location: tuple[Path, str | None] | None = None
    digest: str | None = None
    array: tuple[str, tuple[int, ...]] | None = None
    names: tuple[str, ...] | None = None
    """For a store, which of its series are meant. Its bytes then come as pickled `Piece`s."""


Piece = tuple[str, int, bytes]
"""Some of a file in a store: its key, an offset and the bytes."""


Chunk = tuple[Blob, int]
"""Up to CHUNK bytes of a blob, from an offset."""


class _Chunks:
    """The files that some series of a store need, as if each followed the other and a byte."""

    def __init__(self, origin: origins.Origin) -> None:
        self.origin = origin
        self._store: Any = whole_of(origin)

    @cached_property
    def _files(self) -> tuple[list[str], list[int]]:
        """Their keys, and where each starts and the last one ends."""
        sizes: dict[str, int] = {}
        for record in map(zarr_groups.metadata_of, self.origin.series):
            for key in record.documents:
                with suppress(FileNotFoundError):
                    sizes[key] = sizes.get(key) or len(self._store.read(key))
            sizes |= {file.key: file.size for file in self._store.files(record.array.folder)}
        return list(sizes), [0, *itertools.accumulate(size + 1 for size in sizes.values())]

    @property
    def size(self) -> int:
        return self._files[1][-1]

    def read(self, offset: int) -> bytes:
        (keys, starts), pieces = self._files, list[Piece]()
        end = min(offset + CHUNK, self.size)
        for number in range(bisect.bisect(starts, offset) - 1, bisect.bisect_left(starts, end)):
            start = max(offset - starts[number], 0)
            length = min(end, starts[number + 1]) - starts[number] - start
            pieces.append((keys[number], start, self._store.read(keys[number], start, length)))
        return pickle.dumps(pieces)


def _key(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def _bytes_of(array: np.ndarray, offset: int) -> bytes:
    """Return one chunk in C order, without copying the whole of a strided array."""
    first, count = offset // array.itemsize, CHUNK // array.itemsize
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return flat[first : first + count].tobytes()


class Payload:
    """Pickled bytes, and the blobs that they name by key."""

    def __init__(self) -> None:
        self.pickled = b""
        self._blobs: dict[str, origins.EncodedFile | np.ndarray | _Chunks] = {}
        self._keys: dict[int, str] = {}

    def add_array(self, array: np.ndarray) -> str:
        if id(array) not in self._keys:
            chunks = (_bytes_of(array, offset) for offset in range(0, array.nbytes, CHUNK))
            key = f"{_key(chunks)}-{_key([repr((array.dtype.str, array.shape)).encode()])[:8]}"
            self._keys[id(array)], self._blobs[key] = key, array
        return self._keys[id(array)]

    def add_file(self, origin: origins.EncodedFile) -> str:
        if id(origin) not in self._keys:
            key = _key([_identity(origin)])
            self._keys[id(origin)], self._blobs[key] = key, origin
        return self._keys[id(origin)]

    def add_chunks(self, origin: origins.Origin) -> str:
        """Add a store or a part of one, without the wells, labels and levels that it leaves out."""
        if id(origin) not in self._keys:
            known = origin.location(), names_of(origin), digests.of_origin(origin)
            key = _key([repr(known).encode()])
            self._keys[id(origin)], self._blobs[key] = key, _Chunks(origin)
        return self._keys[id(origin)]

    def keys(self) -> list[str]:
        return list(self._blobs)

    def describe(self, keys: list[str]) -> list[Blob]:
        blobs: dict[str, Any] = {key: self._blobs[key] for key in keys}
        files: Any = {
            key: blob for key, blob in blobs.items() if isinstance(blob, origins.EncodedFile)
        }
        files |= {key: blob.origin for key, blob in blobs.items() if isinstance(blob, _Chunks)}
        hashes = dict(zip(files, digests.of_origins(list(files.values())), strict=True))
        return [self._describe(key, hashes.get(key)) for key in keys]

    def _describe(self, key: str, digest: str | None) -> Blob:
        blob: Any = self._blobs[key]
        if isinstance(blob, np.ndarray):
            return Blob(key, blob.nbytes, array=(blob.dtype.str, blob.shape))
        if isinstance(blob, _Chunks):
            return Blob(key, blob.size, blob.origin.location(), digest, None, names_of(blob.origin))
        return Blob(key, _size(blob), blob.location(), digest)

    def read(self, chunks: list[Chunk]) -> list[bytes]:
        return [self._read(self._blobs[blob.key], offset) for blob, offset in chunks]

    @staticmethod
    def _read(blob: origins.EncodedFile | np.ndarray | _Chunks, offset: int) -> bytes:
        if isinstance(blob, _Chunks):
            return blob.read(offset)
        if isinstance(blob, np.ndarray):
            return _bytes_of(blob, offset)
        try:
            with blob.open() as file:
                file.seek(offset)
                return file.read(CHUNK)
        except Exception as error:
            if not origins.is_damage(error):
                raise
            return b""  # The worker cannot decode it either, and replaces it by the same rule.

    def read_pickled(self, offset: int) -> bytes:
        return self.pickled[offset : offset + CHUNK]


def _identity(origin: origins.EncodedFile) -> bytes:
    """Return bytes that change whenever the content does, without reading a file on disk."""
    if isinstance(origin, origins.Bytes):
        return origin.data
    if isinstance(origin, origins.ZipMember):
        return repr((origin.location(), digests.of_origin(origin))).encode()
    assert isinstance(origin, origins.File | origins.Copy)
    found = origin.path.stat() if origin.path.exists() else None
    version = found and (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return repr((socket.gethostname(), origin.path, version)).encode()


def _size(origin: origins.EncodedFile) -> int:
    if isinstance(origin, origins.ZipMember):
        return origin.archive.getinfo(origin.member).file_size
    with origin.open() as file:
        return file.seek(0, os.SEEK_END)


def in_messages(blobs: list[Blob]) -> Iterator[list[Chunk]]:
    """Yield the blobs' chunks in groups of about CHUNK bytes."""
    message: list[Chunk] = []
    size = 0
    for blob in blobs:
        for offset in range(0, max(blob.size, 1), CHUNK):
            message.append((blob, offset))
            if (size := size + min(blob.size - offset, CHUNK)) >= CHUNK:
                yield message
                message, size = [], 0
    if message:
        yield message
