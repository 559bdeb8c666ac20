"""Where an image's bytes or pixels are kept."""

from __future__ import annotations

import functools
import io
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from nbkit.data import formats


class _Origin:
    def location(self) -> tuple[Path, str | None] | None:
        """The file on disk, and the member if that is a zip."""
        return None

    def has_changed(self) -> bool:
        """Whether the file was written to after it was indexed."""
        return False

    def dtype(self, page: int) -> str | None:
        """The file's own type, if that may differ from the stored pixels'."""
        return None

    def nbytes(self) -> int:
        """How much must be read from disk to see all of it."""
        return 0


class Encoded(_Origin):
    """An image file, wherever it is."""

    def open(self) -> IO[bytes]:
        raise NotImplementedError

    @functools.cached_property
    def _headers(self) -> list[formats.Header]:
        with self.open() as file:
            return formats.read_headers(file)

    def sizes(self) -> list[tuple[int, int, int]]:
        """Of each image in the file."""
        return [(header.height, header.width, header.channels) for header in self._headers]

    def dtype(self, page: int) -> str | None:
        return self._headers[page].dtype

    def pixels(self, page: int, labels: bool) -> np.ndarray:
        header = self._headers[page]
        with self.open() as file:
            return header.decode(file, labels)


@dataclass(frozen=True)
class File(Encoded):
    path: Path
    found_at: float = field(default_factory=time.time, compare=False)

    def has_changed(self) -> bool:
        return self.path.exists() and self.found_at < self.path.stat().st_mtime <= time.time()

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def location(self) -> tuple[Path, None]:
        return self.path, None

    def nbytes(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


@dataclass(frozen=True, eq=False)
class Copy(Encoded):
    """A file from another machine, which checkpoints describe as the original."""

    path: Path
    original: tuple[Path, str | None] | None
    checksum: str | None
    """That of a zip's member."""
    folder: object
    """Whatever must live for the file to stay."""

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def location(self) -> tuple[Path, str | None] | None:
        return self.original

    def nbytes(self) -> int:
        return self.path.stat().st_size if self.original and self.checksum is None else 0


@dataclass(frozen=True, eq=False)
class Member(Encoded):
    """A file in a zip. Members share the open archive, whose directory is slow to read."""

    archive: zipfile.ZipFile
    member: str

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.archive.read(self.member))

    def location(self) -> tuple[Path, str]:
        return Path(str(self.archive.filename)), self.member


@dataclass(frozen=True, eq=False)
class Bytes(Encoded):
    data: bytes

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.data)


@dataclass(frozen=True, eq=False)
class Decoded(_Origin):
    array: np.ndarray

    def sizes(self) -> list[tuple[int, int, int]]:
        height, width, channels = self.array.shape
        return [(height, width, channels)]

    def pixels(self, page: int, labels: bool) -> np.ndarray:
        return self.array


Origin = File | Copy | Member | Bytes | Decoded
