"""Origins that are many files: a Zarr store in a folder or in a zip."""

from __future__ import annotations

import errno
import io
import os
import posixpath
import re
import struct
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

from nbkit.base.threads import cached_property
from nbkit.images import origins
from nbkit.images.formats.hierarchical import zarr_groups
from nbkit.images.formats.hierarchical.zarr_arrays import DOCUMENTS, MARKERS
from nbkit.images.formats.series import FormatError, Series

ENDINGS, ZIP_ENDINGS = (".zarr", ".n5"), (".zarr.zip", ".ozx")
_ENDING = re.compile(r".*?\.(zarr|n5)/", re.I)
_ZIP_HEADER = struct.Struct("<26xHH")
"""What comes before a member's name, its extra field and its bytes: the first two's lengths."""


class StoredFile(NamedTuple):
    key: str
    """Its path in the store."""
    size: int
    status: os.stat_result | None
    """That of the file on disk that holds it."""


@dataclass(frozen=True)
class Store(origins.EncodedFile):
    """Files under their keys, which are paths with slashes. A folder's key ends in a slash."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the open arrays."""
        return {one.name: getattr(self, one.name) for one in fields(self)}

    @cached_property
    def series(self) -> list[Series]:
        with origins.in_plain_words():
            return zarr_groups.read_series(self)

    def entries(self, folder: str) -> Mapping[str, bool]:
        """Return the names in a folder, and for each whether it is a folder too."""
        raise NotImplementedError

    def files(self, folder: str) -> Iterator[StoredFile]:
        """Yield the files at any depth under a folder, in the same order wherever it is."""
        raise NotImplementedError

    def open_file(self, key: str) -> Any:
        """Open a file for a `with` block, or raise `FileNotFoundError`."""
        raise NotImplementedError

    def read(self, key: str, start: int = 0, length: int = -1) -> bytes:
        """Return a file's bytes, or some of them. A negative `start` counts from the end."""
        with self.open_file(key) as file:
            if start:
                file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
            return file.read(length)


def _is_data(name: str) -> bool:
    """Return whether a name is not one of those that file managers leave in every folder."""
    return name in DOCUMENTS or not (name.startswith(".") or name in ("Thumbs.db", "desktop.ini"))


@dataclass(frozen=True)
class Folder(Store):
    path: Path
    found_at: float = field(default_factory=time.time, compare=False)

    def _listing(self, folder: str) -> list[os.DirEntry[str]]:
        def leads_up(link: os.DirEntry[str]) -> bool:
            return (self.path / folder).resolve().is_relative_to(os.path.realpath(link))

        with os.scandir(self.path / folder) as found:
            kept = [e for e in found if _is_data(e.name) and not (e.is_symlink() and leads_up(e))]
        return sorted(kept, key=lambda entry: entry.name)

    def _walk(self, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        for entry in self._listing(folder):
            yield folder + entry.name, entry
            if entry.is_dir():
                yield from self._walk(f"{folder}{entry.name}/")

    def entries(self, folder: str) -> Mapping[str, bool]:
        return {entry.name: entry.is_dir() for entry in self._listing(folder)}

    def files(self, folder: str) -> Iterator[StoredFile]:
        for key, entry in self._walk(folder):
            if not entry.is_dir():
                yield StoredFile(key, entry.stat().st_size, entry.stat())

    def open_file(self, key: str) -> IO[bytes]:
        try:
            return open(path := os.path.join(self.path, key), "rb")
        except FileNotFoundError:
            if os.path.islink(path):  # As in a data set whose files have not been fetched yet.
                raise OSError(errno.EIO, "one of its files is a broken link") from None
            raise

    def location(self) -> tuple[Path, str | None] | None:
        return self.path, None

    def has_changed(self) -> bool:
        with suppress(OSError, FormatError):
            return self.has_changed_in(self.series)
        return False

    def has_changed_in(self, series: Sequence[Series]) -> bool:
        def times(folder: str) -> Iterator[float]:
            yield (self.path / folder).stat().st_mtime  # A folder's tells of deleted chunks.
            yield from (entry.stat().st_mtime for _, entry in self._walk(folder))

        with suppress(OSError):
            folders = (zarr_groups.metadata_of(one).array.folder for one in series if one.metadata)
            return any(self.found_at < t <= time.time() for one in folders for t in times(one))
        return False


@dataclass(frozen=True, eq=False)
class FolderCopy(Folder):
    """Some of a store from another machine, which checkpoints describe as the original."""

    original: tuple[Path, str | None] | None = None
    folder: object = None
    """Whatever must live for the files to stay."""

    def location(self) -> tuple[Path, str | None] | None:
        return self.original


@dataclass(frozen=True)
class ZippedFolder(Store):
    """A store in a zip. Each read opens the zip anew, so threads and forks share no position."""

    archive: origins.Origin
    root: str
    """The store's folder in the zip."""
    members: Mapping[str, zipfile.ZipInfo] = field(compare=False)
    """By their keys."""

    @cached_property
    def _folders(self) -> dict[str, dict[str, bool]]:
        folders = defaultdict[str, dict[str, bool]](dict)
        # A result or a worker's copy has each file under its key, which must not lead elsewhere.
        keys = (key for key in self.members if not PureWindowsPath(key).anchor)
        for steps in sorted(key.split("/") for key in keys):
            if all(map(_is_data, steps)) and steps[0] != "__MACOSX":
                for depth, name in enumerate(steps):
                    folders["/".join([*steps[:depth], ""])][name] = depth < len(steps) - 1
        return folders

    def entries(self, folder: str) -> Mapping[str, bool]:
        return self._folders.get(folder, {})

    def files(self, folder: str) -> Iterator[StoredFile]:
        status = self.archive.path.stat() if isinstance(self.archive, origins.File) else None
        for name, is_folder in self.entries(folder).items():
            if is_folder:
                yield from self.files(f"{folder}{name}/")
            else:
                yield StoredFile(folder + name, self.members[folder + name].file_size, status)

    @contextmanager
    def _at(self, key: str) -> Iterator[IO[bytes]]:
        """Open the zip at the first byte of a member."""
        if (member := self.members.get(key)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if member.flag_bits & 1:
            raise FormatError("it needs a password: unpack the zip first")
        with self.archive.open() as file:
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
            yield file

    @contextmanager
    def open_file(self, key: str) -> Iterator[io.BufferedIOBase]:
        with self._at(key) as file:
            try:
                yield zipfile.ZipExtFile(file, "r", self.members[key])
            except NotImplementedError:
                raise FormatError("Python lacks its compression: unpack the zip first") from None

    def read(self, key: str, start: int = 0, length: int = -1) -> bytes:
        member = self.members.get(key)
        if member is None or member.compress_type != zipfile.ZIP_STORED or length < 0:
            return super().read(key, start, length)
        with self._at(key) as file:  # zipfile would read all of a shard up to the wanted chunk.
            start = max(start + member.file_size, 0) if start < 0 else start
            file.seek(start, os.SEEK_CUR)
            return file.read(max(min(length, member.file_size - start), 0))

    def location(self) -> tuple[Path, str | None] | None:
        location = self.archive.location()
        return location and (location[0], f"{self.root or '.'}/")

    def has_changed(self) -> bool:
        return self.archive.has_changed()


def in_zip(file: origins.Origin, archive: zipfile.ZipFile) -> dict[str, ZippedFolder]:
    """Return the stores in a zip by their folders, where "" is the zip itself."""
    members = {
        posixpath.normpath(member.filename.replace("\\", "/")): member
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX/")
    }
    marked = {posixpath.dirname(n) for n in members if posixpath.basename(n) in MARKERS}
    marked |= {found[0][:-1] for found in map(_ENDING.match, members) if found}
    found = defaultdict[str, dict[str, zipfile.ZipInfo]](dict)
    for name, member in members.items() if marked else ():
        steps = name.split("/")
        if (
            depth := next((n for n in range(len(steps)) if "/".join(steps[:n]) in marked), -1)
        ) >= 0:
            found["/".join(steps[:depth])]["/".join(steps[depth:])] = member
    return {root: ZippedFolder(file, root, own) for root, own in found.items()}


def if_zipped(file: origins.Origin) -> origins.Origin:
    """Return the store that a file is a zip of, or else the file."""
    with suppress(OSError, zipfile.BadZipFile), file.open() as opened:
        if opened.read(2) == b"PK" and len(found := in_zip(file, zipfile.ZipFile(opened))) == 1:
            return next(iter(found.values()))
    return file


def finder() -> Callable[[Path, str | None], origins.Origin]:
    """Return a function from a `location` to its origin, which reads each zip's directory once."""
    found: dict[Path, Any] = {}

    def at(path: Path, member: str | None) -> origins.Origin:
        if path not in found and member is None:
            found[path] = Folder(path) if path.is_dir() else origins.File(path)
        elif path not in found:
            found[path] = (archive := zipfile.ZipFile(path)), in_zip(origins.File(path), archive)
        if member is None:
            return found[path]
        if not member.endswith("/"):
            return origins.ZipMember(found[path][0], member)
        root = "" if member == "./" else member[:-1]
        return found[path][1].get(root) or ZippedFolder(origins.File(path), root, {})

    return at
