"""Where an image's bytes or pixels are kept."""

from __future__ import annotations

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from nbkit.data import formats


class _Origin:
    def location(self) -> tuple[Path, str | None] | None:
        """The file on disk, and the member if that is a zip."""
        return None

    def nbytes(self) -> int:
        """How much must be read from disk to see all of it."""
        return 0


class Encoded(_Origin):
    """An image file, wherever it is."""

    def open(self) -> IO[bytes]:
        raise NotImplementedError

    def headers(self) -> list[formats.Header]:
        with self.open() as file:
            return formats.read_headers(file)

    def pixels(self, page: int) -> np.ndarray:
        with self.open() as file:
            return formats.read_pixels(file, page)


@dataclass(frozen=True)
class File(Encoded):
    path: Path

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def location(self) -> tuple[Path, None]:
        return self.path, None

    def nbytes(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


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

    def headers(self) -> list[formats.Header]:
        return [formats.Header(*self.array.shape)]

    def pixels(self, page: int) -> np.ndarray:
        return self.array


Origin = File | Member | Bytes | Decoded
