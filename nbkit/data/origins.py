"""Where an image's bytes or pixels are kept."""

from __future__ import annotations

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from nbkit.data import formats


class Encoded:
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


@dataclass(frozen=True, eq=False)
class Member(Encoded):
    """A file in a zip. Members share the open archive, whose directory is slow to read."""

    archive: zipfile.ZipFile
    member: str

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.archive.read(self.member))


@dataclass(frozen=True, eq=False)
class Bytes(Encoded):
    data: bytes

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.data)


@dataclass(frozen=True, eq=False)
class Decoded:
    array: np.ndarray

    def headers(self) -> list[formats.Header]:
        return [formats.Header(*self.array.shape)]

    def pixels(self, page: int) -> np.ndarray:
        return self.array


Origin = File | Member | Bytes | Decoded
