"""The sender's side of moving images and arrays: each goes at most once, and in pieces."""

from __future__ import annotations

import hashlib
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbkit.base.progress import bar
from nbkit.data import manifest, origins

PIECE = 8 * 2**20
"""Bytes in one message: few enough that heartbeats pass between two."""


class Good(NamedTuple):
    """A file or an array. `location` and `digest` let the receiver find a file by itself."""

    key: str
    size: int
    location: tuple[Path, str | None] | None = None
    digest: str | None = None
    whole: bool = True
    """Whether the digest is of all the bytes."""
    array: tuple[str, tuple[int, ...]] | None = None


Piece = tuple[Good, int]
"""Up to PIECE bytes of a good, from an offset."""


def _key(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def _bytes_of(array: np.ndarray, offset: int) -> bytes:
    """In C order, without a copy of all of an array that has another."""
    first, count = offset // array.itemsize, PIECE // array.itemsize
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return flat[first : first + count].tobytes()


class Shipment:
    """Pickled bytes, and the goods that they name by key."""

    def __init__(self) -> None:
        self.payload = b""
        self._goods: dict[str, origins.Encoded | np.ndarray] = {}
        self._keys: dict[int, str] = {}

    def add_array(self, array: np.ndarray) -> str:
        if id(array) not in self._keys:
            pieces = (_bytes_of(array, offset) for offset in range(0, array.nbytes, PIECE))
            key = f"{_key(pieces)}-{_key([repr((array.dtype.str, array.shape)).encode()])[:8]}"
            self._keys[id(array)], self._goods[key] = key, array
        return self._keys[id(array)]

    def add_file(self, origin: origins.Encoded) -> str:
        if id(origin) not in self._keys:
            key = _key([_identity(origin)])
            self._keys[id(origin)], self._goods[key] = key, origin
        return self._keys[id(origin)]

    def keys(self) -> list[str]:
        return list(self._goods)

    def describe(self, keys: list[str]) -> list[Good]:
        files = [good for good in self._goods.values() if isinstance(good, origins.Encoded)]
        whole = sum(file.nbytes() for file in files) <= manifest.WHOLE_BYTES
        return [self._describe(key, whole) for key in keys]

    def _describe(self, key: str, whole: bool) -> Good:
        good: Any = self._goods[key]
        if isinstance(good, np.ndarray):
            return Good(key, good.nbytes, array=(good.dtype.str, good.shape))
        return Good(key, _size(good), good.location(), manifest.origin_hash(good, whole), whole)

    def read(self, pieces: list[Piece]) -> list[bytes]:
        return [self._read(self._goods[good.key], offset) for good, offset in pieces]

    @staticmethod
    def _read(good: origins.Encoded | np.ndarray, offset: int) -> bytes:
        if isinstance(good, np.ndarray):
            return _bytes_of(good, offset)
        try:
            with good.open() as file:
                file.seek(offset)
                return file.read(PIECE)
        except Exception:  # It cannot be decoded there either, and is replaced by the same rule.
            return b""

    def read_payload(self, offset: int) -> bytes:
        return self.payload[offset : offset + PIECE]


def _identity(origin: origins.Encoded) -> bytes:
    """Changes whenever the content does. For a file that needs no reading."""
    if isinstance(origin, origins.Bytes):
        return origin.data
    if isinstance(origin, origins.Member):
        return repr((origin.location(), manifest.origin_hash(origin, True))).encode()
    assert isinstance(origin, origins.File | origins.Copy)
    found = origin.path.stat() if origin.path.exists() else None
    version = found and (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return repr((socket.gethostname(), origin.path, version)).encode()


def _size(origin: origins.Encoded) -> int:
    if isinstance(origin, origins.Member):
        return origin.archive.getinfo(origin.member).file_size
    try:
        with origin.open() as file:
            return file.seek(0, os.SEEK_END)
    except OSError:
        return 0


def _loads(goods: list[Good]) -> Iterator[list[Piece]]:
    load: list[Piece] = []
    size = 0
    for good in goods:
        for offset in range(0, max(good.size, 1), PIECE):
            load.append((good, offset))
            if (size := size + min(good.size - offset, PIECE)) >= PIECE:
                yield load
                load, size = [], 0
    if load:
        yield load


def ship(shipment: Any, store: Any, quiet: bool) -> None:
    """Gives a Store the goods of a Shipment. Either may stand for one in another process."""
    keys = shipment.keys()
    if not keys or not (lacking := store.lacking(keys)):
        return
    missing = store.look_for(shipment.describe(lacking))
    options: Any = {"unit": "B", "unit_scale": True, "delay": 2, "desc": "sending images"}
    with bar(sum(good.size for good in missing), disable=quiet, **options) as shown:
        for pieces in _loads(missing):
            contents = shipment.read(pieces)
            store.write(pieces, contents)
            shown.update(sum(map(len, contents)))
