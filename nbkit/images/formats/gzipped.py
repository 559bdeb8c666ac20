"""Reads any part of a gzip file, from the nearest of the points that an index keeps."""

from __future__ import annotations

import gzip
import io
import math
import os
from typing import IO, Any

import numpy as np

from nbkit.images.cache import Cache
from nbkit.images.formats.extra import library
from nbkit.images.formats.series import CUT_SHORT, FormatError

MAGIC = b"\x1f\x8b"
LEAST_SPACING = 2**20
_POINT_BYTES = 2**15
_indexes = Cache(2**27)


class Gzipped:
    """One file that holds at least `size` bytes when it is unpacked.

    The first read unpacks all of it, piece by piece, to check it and to make the index.
    """

    def __init__(self, file: IO[bytes], size: int, format_name: str) -> None:
        self._library, self._size = library("indexed_gzip", format_name), size
        self.spacing = max(LEAST_SPACING, math.isqrt(size * _POINT_BYTES))
        """The bytes between two points. The index is then no larger than one such stretch."""
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(4), "little") != size % 2**32:  # Or it has several members.
            self.opened(file).close()

    def opened(self, file: IO[bytes]) -> Any:
        """Return the unpacked content as a file. Each read of that starts at a point."""
        index = _indexes.get(self, lambda: self._index(file))
        unpacked = self._unpacked(file, skip_crc_check=True)
        unpacked.import_index(fileobj=io.BytesIO(index.data))
        return unpacked

    def _unpacked(self, file: IO[bytes], **options: bool) -> Any:
        file.seek(0)
        sizes = {"spacing": self.spacing, "buffer_size": 1, "readbuf_size": 2**18}
        return self._library.IndexedGzipFile(fileobj=_Methods(file), **sizes, **options)

    def _index(self, file: IO[bytes]) -> np.ndarray:
        with self._unpacked(file) as unpacked:
            unpacked.build_full_index()
            if (size := unpacked.seek(0, os.SEEK_END)) < self._size:
                raise FormatError(CUT_SHORT)
            unpacked.export_index(fileobj=(index := io.BytesIO()))
        # Zeros in the place of a stream's end unpack to something, and never reach the checksum.
        # gzip raises for that, but indexed_gzip does not.
        if size > self._size:
            file.seek(0)
            with gzip.GzipFile(fileobj=file, mode="rb") as checked:
                checked.seek(0, os.SEEK_END)
        return np.frombuffer(index.getvalue(), np.uint8)


class _Methods:
    """A file without its descriptor, of which indexed_gzip would leave a C stream open."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell, self.seekable = (
            file.read,
            file.seek,
            file.tell,
            file.seekable,
        )
