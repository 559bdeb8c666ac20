"""One Zarr array, which zarr decodes from the files that a store gives it."""

from __future__ import annotations

import asyncio
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, Protocol

import numpy as np

from nbkit.base.threads import cached_property
from nbkit.images.boxes import Box
from nbkit.images.formats.extra import library
from nbkit.images.formats.series import FormatError

MARKERS = ("zarr.json", ".zarray", ".zgroup")
"""A folder with one of these files is an array or a group."""
DOCUMENTS = (*MARKERS, ".zattrs")
CUT_CHUNK = "one of its chunks is cut short"
COMPRESSORS = ("blosc", "zstd", "gzip", "zlib", "bz2", "lzma", "lz4")
_CODECS = re.compile(
    rf"(numcodecs\.)?({'|'.join(COMPRESSORS)}|bytes|transpose|sharding_indexed|shuffle|delta|astype"
    "|packbits|bitround|quantize|fixedscaleoffset|crc32c?|adler32|fletcher32|jenkins_lookup3"
    "|zfpy|pcodec)|imagecodecs_(jpeg|jpeg2k|jpegls|jpegxl|jpegxr|png|webp|avif|lzw|deflate|zlib"
    "|zstd|lerc|delta|floatpred|bitshuffle)"
)
"""Those that only turn bytes into numbers. Others, such as `pickle`, could run a file's code."""

Json = dict[str, Any]


class Files(Protocol):
    """What is needed of an `images.stores.Store`."""

    def entries(self, folder: str) -> Mapping[str, bool]: ...
    def read(self, key: str, start: int = 0, length: int = -1) -> bytes: ...


def document(files: Files, key: str) -> Json:
    """Return a file of metadata."""
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(files.read(key)), dict):
            return content
    raise FormatError(f"its {key} is {'damaged' if files.read(key).strip() else 'empty'}")


class StoredArray:
    """An array's folder, and its .zarray or zarr.json."""

    def __init__(self, files: Files, folder: str, described: Json) -> None:
        self.files, self.folder, self.described = files, folder, described
        self.shape: tuple[int, ...] = tuple(described["shape"])
        self.zarr_format: int = described["zarr_format"]

    @property
    def codecs(self) -> list[Json]:
        """The name and the configuration of each codec, also of those in a shard."""

        def flat(codecs: list[Any]) -> Iterator[Json]:
            for given in codecs:
                codec: Json = {"configuration": {}}
                codec |= {"name": given} if isinstance(given, str) else given
                yield codec
                for inner in "codecs", "index_codecs":
                    yield from flat(codec["configuration"].get(inner, []))

        if self.zarr_format == 3:
            return list(flat(self.described["codecs"]))
        codecs = [*(self.described.get("filters") or ()), self.described.get("compressor")]
        return [{"name": codec["id"], "configuration": codec} for codec in codecs if codec]

    @cached_property
    def opened(self) -> Any:
        """The `zarr.Array`, which any thread and any fork may read."""
        zarr, names = library("zarr", "Zarr"), [codec["name"] for codec in self.codecs]
        if refused := [name for name in names if not _CODECS.fullmatch(name)]:
            raise FormatError(
                f"nbkit does not run its codec {refused[0]!r}: save it with Zstandard or Blosc"
            )
        if ours := [name for name in names if name.startswith("imagecodecs")]:
            library("imagecodecs.numcodecs", "Zarr").register_codecs(ours, verbose=False)
        described = dict(self.described)
        if self.zarr_format == 2:  # zarr warns of the empty list that other programs write.
            described["filters"] = described.get("filters") or None
        return zarr.Array.from_dict(zarr.storage.StorePath(_store_type()(self)), described)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.opened.dtype).newbyteorder("=")

    def read_box(self, _: IO[bytes] | None, box: Box) -> np.ndarray:
        return self.opened[box].astype(self.dtype, copy=False)

    def chunk(self, key: str, start: int = 0, length: int = -1) -> bytes | None:
        """Return some bytes of a chunk or shard, or None for one that holds only the fill value."""
        try:
            data = self.files.read(self.folder + key, start, length)
        except FileNotFoundError:
            # This raises if the whole store is away, which must not pass for a blank image.
            self.files.read(self.folder + ("zarr.json" if self.zarr_format == 3 else ".zarray"))
            return None
        if not data or len(data) < (length if length >= 0 else self._declared_size(data)):
            raise FormatError(CUT_CHUNK)
        return data

    def _declared_size(self, data: bytes) -> int:
        """Return the size that a whole file claims, where its decoder does not check that.

        Blosc would read whatever follows in memory, and zarr takes a shard's lost chunks as blank.
        """
        first, last = self._outer_codecs
        if first.get("configuration", {}).get("index_location") == "start":
            count = math.prod(self.opened.shards) // math.prod(self.opened.chunks)
            places = np.frombuffer(data, "<u8", 2 * count).reshape(-1, 2)
            return int(places[places[:, 0] != 2**64 - 1].sum(axis=1).max(initial=0))
        is_blosc = last.get("name", "").endswith("blosc") and not self.opened.shards
        return max(int.from_bytes(data[12:16], "little"), 16) if is_blosc else 0

    @cached_property
    def _outer_codecs(self) -> tuple[Json, Json]:
        codecs = self.codecs or [{}]
        return codecs[0], codecs[-1]


@functools.cache
def _store_type() -> Any:
    """Return the class through which zarr reads one array's chunks, and nothing else."""
    zarr = library("zarr", "Zarr")

    class ChunkStore(zarr.storage.MemoryStore):  # type: ignore[name-defined]
        def __init__(self, array: StoredArray) -> None:
            super().__init__(read_only=True)
            self._array = array

        def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Any:
            start, length = getattr(byte_range, "offset", 0), -1
            if isinstance(byte_range, zarr.abc.store.RangeByteRequest):
                start, length = byte_range.start, byte_range.end - byte_range.start
            elif isinstance(byte_range, zarr.abc.store.SuffixByteRequest):
                start, length = -byte_range.suffix, byte_range.suffix
            data = self._array.chunk(key, int(start), int(length))
            buffer = (prototype or zarr.buffer.default_buffer_prototype()).buffer
            return None if data is None else buffer.from_bytes(data)

        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            request = {"prototype": prototype, "byte_range": byte_range}
            return await asyncio.to_thread(self.get_sync, key, **request)

    return ChunkStore
