"""The receiver's side of moving images and arrays, with the pixels decoded from them."""

from __future__ import annotations

import math
import os
import pickle
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import interrupts
from nbkit.base.progress import bar
from nbkit.cluster.protocol.blobs import CHUNK, Blob, Chunk, Payload, in_messages
from nbkit.images import ImageSet, digests, origins, parts, stores
from nbkit.images.cache import Cache
from nbkit.images.sets.indexed import Entry

MAPPED_BYTES = 256 * 2**20
"""A larger array stays on the disk."""


class BlobStore:
    """Holds received blobs in a temporary folder, which lasts while anything uses them."""

    def __init__(self, parent: str | None = None) -> None:
        self.cache = Cache(0)
        self.received = 0
        self._folder = tempfile.TemporaryDirectory(prefix="nbkit-", dir=parent)
        self._blobs: dict[str, Any] = {}
        self._decoded: dict[str, origins.Decoded] = {}
        self._entries: dict[tuple[Any, ...], Entry] = {}

    def __getitem__(self, key: str) -> Any:
        return self._blobs[key]

    def decoded(self, key: str) -> origins.Decoded:
        return self._decoded.setdefault(key, origins.Decoded(self._blobs[key]))

    def images(self, entries: list[tuple[Any, ...]], budget: int, rest: dict[str, Any]) -> ImageSet:
        """Return a set on this store's cache. An image that comes again keeps its cached pixels."""
        self.cache.budget = max(self.cache.budget, budget)
        reading = rest["mode"], rest["axes"], rest["as_planes"]
        known = [self._entries.setdefault((*reading, id(e[1]), *e), Entry(*e)) for e in entries]
        return ImageSet(known, cache=self.cache, **rest)

    def lacking(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self._blobs]

    def look_for(self, blobs: list[Blob]) -> list[Blob]:
        """Use the files that this machine has at the same path. Return the other blobs."""
        find, found = stores.finder(), dict[Blob, origins.Origin]()
        for blob in blobs:
            if blob.location is None or blob.digest is None:
                continue
            with suppress(OSError, zipfile.BadZipFile):
                found[blob] = parts.selected(find(*blob.location), blob.names or ())
        for blob, digest in zip(found, digests.of_origins(list(found.values())), strict=True):
            if digest == blob.digest:
                self._blobs.setdefault(blob.key, found[blob])
        return [blob for blob in blobs if blob.key not in self._blobs]

    def write(self, chunks: list[Chunk], contents: list[bytes]) -> None:
        """Store chunks. Two senders of one blob write the same bytes, so they need no lock."""
        for (blob, offset), content in zip(chunks, contents, strict=True):
            path = Path(self._folder.name, blob.key)
            pieces = [("", offset, content)] if blob.names is None else pickle.loads(content)
            for key, start, data in pieces:
                (path / key).parent.mkdir(parents=True, exist_ok=True)
                with open(os.open(path / key, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(start)
                    file.write(data)
            self.received += len(content)
            if offset + CHUNK >= blob.size:
                self._blobs.setdefault(blob.key, self._opened(blob, path))

    def _opened(self, blob: Blob, path: Path) -> Any:
        if blob.names is not None:
            copy = stores.FolderCopy(path, math.inf, blob.location, self._folder)
            return parts.selected(copy, blob.names)
        if blob.array is None:
            in_zip = blob.location is not None and blob.location[1] is not None
            return origins.Copy(path, blob.location, blob.digest if in_zip else None, self._folder)
        dtype, shape = blob.array
        if blob.size > MAPPED_BYTES:
            return np.memmap(path, dtype, "r", shape=shape)
        return np.fromfile(path, dtype).reshape(shape)


def transfer(payload: Payload, store: BlobStore) -> None:
    """Give a store the blobs of a payload that it lacks. Either may be in another process."""
    keys = payload.keys()
    if not keys or not (lacking := store.lacking(keys)):
        return
    missing = store.look_for(payload.describe(lacking))
    total, quiet = sum(blob.size for blob in missing), not interrupts.in_foreground()
    options: Any = {"unit": "B", "unit_scale": True, "delay": 2, "desc": "sending images"}
    with bar(total, disable=quiet, **options) as shown:
        for chunks in in_messages(missing):
            interrupts.check()
            contents = payload.read(chunks)
            store.write(chunks, contents)
            shown.update(sum(map(len, contents)))
