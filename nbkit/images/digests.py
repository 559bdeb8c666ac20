"""Hashes of files and arrays. A file's is remembered until its size or time of change differs."""

from __future__ import annotations

import hashlib
import itertools
import json
import operator
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.backend.cpu.threads import get_threads
from nbkit.base import files, interrupts, progress
from nbkit.images import origins, stores
from nbkit.images.formats.hierarchical import zarr_groups
from nbkit.images.formats.series import FormatError
from nbkit.images.origins import Origin
from nbkit.images.parts import Part, names_of, whole_of
from nbkit.images.pixels import stored

LARGE_BYTES = 2**30
WORTH_STORING = 2**25
"""Fewer bytes than this are hashed again by each process, which is as quick as looking them up."""
_BLOCK, _SAMPLE, _SMALL_FILE = 2**22, 8192, 2**16
_BATCH_BYTES, _BATCHES_AT_ONCE = 2**25, 128
"""A store's chunks are hashed and remembered in batches, whose size is part of the hash."""
_SETTLED = 0.05
"""Seconds after a change within which another might get the same time stamp."""

_Folder = tuple[stores.Store, str]
_known: dict[str, tuple[str, str]] = {}
"""A file's version and digest, by its path."""


class _Version(NamedTuple):
    path: str
    size: int
    stamp: str | None
    """Differs after any change to the file. None if it has only just been written."""


def _version(path: files.PathLike) -> _Version | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return _Version(os.fspath(path), found.st_size, _stamp(found))


def _stamp(found: os.stat_result) -> str | None:
    is_coarse = found.st_mtime_ns % 10**9 == 0  # FAT counts in two seconds.
    is_settled = abs(time.time() - found.st_ctime) > (2 if is_coarse else _SETTLED)
    stamp = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
    return stamp if is_settled else None


def _remembered(version: _Version | None, compute: Callable[[], str]) -> str:
    if version is None or version.stamp is None:
        return compute()
    if (known := _known.get(version.path)) is None or known[0] != version.stamp:
        known = _known[version.path] = version.stamp, compute()
    return known[1]


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = files.state_folder("data") / "digests-1.sqlite"
    with closing(sqlite3.connect(path, timeout=1)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS digests (path PRIMARY KEY, stamp, digest)")
        yield database


@contextmanager
def _across_processes(versions: Iterable[_Version | None]) -> Iterator[int]:
    """Recall what earlier processes hashed, yield the bytes that are left, and store the new."""

    def is_known(version: _Version) -> bool:
        return version.path in _known and _known[version.path][0] == version.stamp

    wanted = [version for version in versions if version and not is_known(version)]
    if sum(version.size for version in wanted) < WORTH_STORING:
        yield 0
        return
    # Without a state folder that works, everything is hashed again.
    with suppress(OSError, sqlite3.Error), _database() as database:
        for version in wanted:
            query = "SELECT stamp, digest FROM digests WHERE path = ?"
            if row := database.execute(query, [os.fsencode(version.path)]).fetchone():
                _known[version.path] = row
    wanted = [version for version in wanted if not is_known(version)]
    try:
        yield sum(version.size for version in wanted)
    finally:
        if rows := [(os.fsencode(v.path), *_known[v.path]) for v in wanted if is_known(v)]:
            with suppress(OSError, sqlite3.Error), _database() as database:
                database.executemany("REPLACE INTO digests VALUES (?, ?, ?)", rows)


def of_file(file: IO[bytes], whole: bool = True) -> str:
    """Return the hash of an open file: of all its bytes, or of a few at its ends and middle."""
    size = file.seek(0, os.SEEK_END)
    digest = hashlib.sha256(str(size).encode())
    for start in range(0, size, _BLOCK) if whole else [0, size // 2, max(size - _SAMPLE, 0)]:
        file.seek(start)
        digest.update(file.read(min(_BLOCK if whole else _SAMPLE, size)))
    return digest.hexdigest()[:16]


def of_array(array: np.ndarray, whole: bool = True) -> str:
    """Return the hash of an array's type, shape and rows: all, or `LARGE_BYTES` of them."""
    every = 1 if whole else max(-(-array.nbytes // LARGE_BYTES), 1)

    def compute() -> str:
        digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
        rows = max(_BLOCK * len(array) // max(array.nbytes, 1), 1) * every
        for start in range(0, len(array), rows):
            interrupts.check()
            digest.update(np.ascontiguousarray(array[start : start + rows : every]).tobytes())
        return digest.hexdigest()[:16]

    version = _mapped_version(array, every)
    with _across_processes([version]):
        return _remembered(version, compute)


def _mapped_version(array: np.ndarray, every: int) -> _Version | None:
    """Return the version of a view on a read-only memory map, or None for any other array."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode != "r" or root.filename is None:
        return None
    # A map keeps showing a file that has been replaced, so the path must be checked against it.
    if (version := _version(root.filename)) is None or not _still_maps(root):
        return None
    start = root.offset + array.ctypes.data - root.ctypes.data
    view = start, array.dtype.str, array.shape, array.strides, every
    return version._replace(path=f"{version.path}{view}")


def _still_maps(array: np.memmap) -> bool:
    """Return whether the file at a map's path is the one that it shows."""
    if os.name == "nt":  # Windows replaces no file that is mapped.
        return True
    with suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= array.ctypes.data < high:
                return not line.rstrip().endswith("(deleted)")
    return False


def _version_of(origin: Origin) -> _Version | None:
    return _version(origin.path) if isinstance(origin, origins.File) else None


def _of_origin(origin: Origin, version: _Version | None, whole: bool) -> str | None:
    if isinstance(origin, origins.Decoded):
        array = origin.array
        return of_array(stored(array, "An array") if array.ndim <= 3 else array, whole)
    if isinstance(origin, origins.Joined):
        return _joined([of_origin(part, whole) for part in origin.parts])
    if isinstance(origin, origins.ZipMember):  # The archive has a checksum already.
        member = origin.archive.NameToInfo.get(origin.member)
        return f"{member.CRC:08x}{member.file_size:x}" if member else None
    if isinstance(origin, origins.Copy) and origin.checksum is not None:
        return origin.checksum

    def compute() -> str:
        with origin.open() as file:
            return of_file(file, whole)

    try:
        return _remembered(version, compute) if whole else compute()
    except OSError:
        return None


def of_origin(origin: Origin, whole: bool = True) -> str | None:
    """Return the hash of an image file or array, or None if it is out of reach.

    Without `whole` it is that of some samples.
    """
    if isinstance(origin, Part | stores.Store):
        return of_origins([origin])[0] if whole else _sample_of_part(origin)
    return _of_origin(origin, _version_of(origin) if whole else None, whole)


def of_origins(found: Sequence[Origin]) -> list[str | None]:
    """Return `of_origin` for each. What takes long is done in parallel, and kept on the disk.

    A part of a file has a hash of the whole file and its names. A part of a store has one of its
    own arrays alone, so labels that are added later leave an image the same.
    """
    arrays = {one: _arrays(one) for one in found if isinstance(whole_of(one), stores.Store)}
    folders = list(dict.fromkeys(folder for own in arrays.values() for folder, _ in own))
    of_folders = dict(zip(folders, _of_folders(folders), strict=True))
    wholes = list(dict.fromkeys(whole_of(origin) for origin in found if origin not in arrays))
    versions = list(map(_version_of, wholes))
    parts = [part for one in wholes if isinstance(one, origins.Joined) for part in one.parts]
    jobs = [partial(_of_origin, *pair, True) for pair in zip(wholes, versions, strict=True)]
    hashes = dict(zip(wholes, _computed(jobs, [*versions, *map(_version_of, parts)]), strict=True))

    def of(origin: Origin) -> str | None:
        if origin in arrays:
            return _joined([x for one, text in arrays[origin] for x in (of_folders[one], text)])
        whole = hashes[whole_of(origin)]
        return _joined([whole, *origin.names]) if isinstance(origin, Part) else whole

    return list(map(of, found))


def _joined(texts: Sequence[str | None]) -> str | None:
    is_known = bool(texts) and None not in texts
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16] if is_known else None


def _computed(
    jobs: Sequence[Callable[[], str | None]], versions: Iterable[_Version | None]
) -> list[str | None]:
    with _across_processes(versions) as nbytes:
        if nbytes < max(WORTH_STORING, len(jobs) * 2**18):  # Threads slow small files down.
            return [job() for job in jobs]
        digests, pool = [], ThreadPoolExecutor(get_threads(), "nbkit-hash")
        options: Any = {"desc": "hashing files, once", "unit": "file", "delay": 2}
        try:
            with progress.bar(len(jobs), disable=not interrupts.in_foreground(), **options) as bar:
                for digest in pool.map(operator.call, jobs):
                    interrupts.check()
                    bar.update()
                    digests.append(digest)
        finally:
            pool.shutdown(cancel_futures=True)
        return digests


def _arrays(origin: Origin) -> list[tuple[_Folder, str]]:
    """Return the folder of each array in some part of a store, and what is said of the array."""
    store: Any = whole_of(origin)
    with suppress(OSError, FormatError):
        records = map(zarr_groups.metadata_of, origin.series)
        return [
            ((store, r.array.folder), json.dumps(r.attributes, sort_keys=True)) for r in records
        ]
    return []


def _sample_of_part(origin: Origin) -> str | None:
    if not isinstance(whole_of(origin), stores.Store):
        return _joined([of_origin(whole_of(origin), False), *names_of(origin)])
    texts = []
    with suppress(OSError):
        for (store, folder), _ in _arrays(origin):
            first = itertools.islice(store.files(folder), 4)
            texts += [f"{file.key.removeprefix(folder)} {file.size}" for file in first]
    return _joined(texts)


def _batches(store: stores.Store, folder: str) -> Iterator[list[stores.StoredFile] | None]:
    """Yield a folder's files in the groups that are hashed together, and None if it is away."""
    batch, nbytes = list[stores.StoredFile](), 0
    try:
        for file in store.files(folder):
            batch.append(file)
            if (nbytes := nbytes + max(file.size, _SMALL_FILE)) >= _BATCH_BYTES:
                yield batch
                batch, nbytes = [], 0
        yield batch
    except OSError:
        yield None


def _batch_job(
    store: stores.Store, folder: str, batch: list[stores.StoredFile] | None
) -> tuple[Callable[[], str | None], _Version | None]:
    """Return what hashes some chunks, and their version, which a move of the store leaves alone."""
    if batch is None:
        return lambda: None, None

    def compute() -> str:
        digest = hashlib.sha256()
        for file in batch:
            with origins.in_plain_words(), store.open_file(file.key) as opened:
                digest.update(os.fsencode(file.key.removeprefix(folder)))
                digest.update(hashlib.file_digest(opened, "sha256").digest())
        return digest.hexdigest()[:16]

    def job() -> str | None:
        with suppress(OSError, FormatError):
            return _remembered(version, compute)
        return None

    stamps = [file.status and _stamp(file.status) for file in batch]
    stamp = _joined([folder, getattr(store, "root", ""), *(file.key for file in batch), *stamps])
    size = sum(max(file.size, _SMALL_FILE) for file in batch)
    version = _Version(f"chunks {stamp}", size, stamp) if stamp else None
    return job, version


def _of_folders(folders: Sequence[_Folder]) -> list[str | None]:
    """Return a hash of the names and the bytes of the files in each folder.

    Every file's time of change is looked at, but only the batches with a new one are read.
    """
    found: list[list[str | None]] = [[] for _ in folders]
    batches = ((n, batch) for n, folder in enumerate(folders) for batch in _batches(*folder))
    while some := list(itertools.islice(batches, _BATCHES_AT_ONCE)):
        interrupts.check()
        jobs, versions = zip(*(_batch_job(*folders[n], batch) for n, batch in some), strict=True)
        for (number, _), digest in zip(some, _computed(jobs, versions), strict=True):
            found[number].append(digest)
    return list(map(_joined, found))


def of_path(path: Path) -> str | None:
    """Return the hash of a file, or of all the files in a store's folder."""
    if path.is_dir():
        return _of_folders([(stores.Folder(path), "")])[0]
    return of_origin(origins.File(path))


def of_files(paths: Iterable[files.PathLike]) -> list[str | None]:
    """Return the hash of each file, or None for one that is out of reach."""
    return of_origins([origins.File(Path(path).absolute()) for path in paths])


def copies(found: Iterable[Origin]) -> list[list[Origin]]:
    """Return the groups of two or more files or arrays that have the same bytes."""

    def alike(group: Sequence[Origin], keys: Iterable[Hashable]) -> list[list[Origin]]:
        groups = defaultdict[Hashable, list[Origin]](list)
        for origin, key in zip(group, keys, strict=True):
            groups[key].append(origin)
        return [same for key, same in groups.items() if key is not None and len(same) > 1]

    sizes = {origin: origin.nbytes() for origin in found}
    left = list(itertools.chain(*alike(list(sizes), sizes.values())))
    # A small file is hashed whole as quickly as it is sampled, and a checkpoint needs that hash.
    if not 0 < sum(map(sizes.__getitem__, left)) <= _SMALL_FILE * len(left):
        left = list(itertools.chain(*alike(left, (of_origin(each, False) for each in left))))
    return alike(left, of_origins(left))
