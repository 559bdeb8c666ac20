"""The receiver's side of moving images and arrays, with the pixels decoded from them."""

from __future__ import annotations

import functools
import os
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.cluster.goods import PIECE, Good, Piece
from nbkit.data import ImageSet, manifest, origins
from nbkit.data.cache import Cache
from nbkit.data.images import Entry

MAPPED_BYTES = 256 * 2**20
"""A larger array stays on the disk."""


class Store:
    """Files that it is sent go to a temporary folder, which lasts while anything uses them."""

    def __init__(self, parent: str | None = None) -> None:
        self.cache = Cache(0)
        self.received = 0
        self._folder = tempfile.TemporaryDirectory(prefix="nbkit-", dir=parent)
        self._goods: dict[str, Any] = {}
        self._decoded: dict[str, origins.Decoded] = {}
        self._entries: dict[tuple[Any, ...], Entry] = {}

    def __getitem__(self, key: str) -> Any:
        return self._goods[key]

    def decoded(self, key: str) -> origins.Decoded:
        return self._decoded.setdefault(key, origins.Decoded(self._goods[key]))

    def images(self, entries: list[tuple[Any, ...]], budget: int, rest: dict[str, Any]) -> ImageSet:
        """The cache knows an image by its entry, so an image that comes again gets the same one."""
        self.cache.budget = max(self.cache.budget, budget)
        reading = rest["mode"], rest["axes"]
        known = [self._entries.setdefault((*reading, id(e[1]), *e), Entry(*e)) for e in entries]
        images = object.__new__(ImageSet)
        vars(images).update(rest, _entries=tuple(known), _cache=self.cache)
        return images

    def lacking(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self._goods]

    def look_for(self, goods: list[Good]) -> list[Good]:
        """Takes the files that this machine has at the same path. Gives the other goods."""
        archive = functools.cache(zipfile.ZipFile)
        for good in goods:
            if good.location is None or good.digest is None:
                continue
            path, member = good.location
            with suppress(OSError, zipfile.BadZipFile):
                origin = origins.Member(archive(path), member) if member else origins.File(path)
                if manifest.origin_hash(origin, good.whole) == good.digest:
                    self._goods.setdefault(good.key, origin)
        return [good for good in goods if good.key not in self._goods]

    def write(self, pieces: list[Piece], contents: list[bytes]) -> None:
        """Two senders of one good write the same bytes, so they need not take turns."""
        for (good, offset), content in zip(pieces, contents, strict=True):
            path = Path(self._folder.name, good.key)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(offset)
                file.write(content)
            self.received += len(content)
            if offset + PIECE >= good.size:
                self._goods.setdefault(good.key, self._opened(good, path))

    def _opened(self, good: Good, path: Path) -> Any:
        if good.array is None:
            in_zip = good.location is not None and good.location[1] is not None
            return origins.Copy(path, good.location, good.digest if in_zip else None, self._folder)
        dtype, shape = good.array
        if good.size > MAPPED_BYTES:
            return np.memmap(path, dtype, "r", shape=shape)
        return np.fromfile(path, dtype).reshape(shape)
