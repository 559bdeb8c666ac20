"""The hidden file in which the finished blocks of a result wait, so that a later call can go on.

It has a line of JSON and then a record for each block, and is only ever added to. Checksums show a
record that a crash has cut, so none needs to be synced. A block is compressed in small pieces, by
which any box of it can be read.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nbkit.base import files
from nbkit.images.boxes import Box, cells, overlap, sides_of, within
from nbkit.images.cache import Cache
from nbkit.images.sets.result_records import Provenance
from nbkit.inference import write

NAME, VERSION = ".nbkit-*.blocks", 1
CACHED_BYTES = 2**25
"""For decoded pieces of which a box took only a part."""
_ROWS, _COLUMNS = 64, 512
_HEAD = struct.Struct("<6Q4sI")
"""A block's number, its shape, and the length of its body. Then its type, and the body's CRC-32."""
_CHECK = struct.Struct("<I")
"""The CRC-32 of the file's first line and a head, which it follows."""
_ENDS = struct.Struct("<2Q")
"""A body begins with the offset in it of each piece, and of the end of the last."""
_LONGEST_LINE = 2**25


class BlockStore:
    """The blocks of a result, by their numbers. This one keeps them in memory."""

    def __init__(self) -> None:
        self._blocks: dict[int, Any] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, number: int, block: np.ndarray) -> None:
        self._blocks[number] = block

    def clear(self) -> None:
        self._blocks.clear()

    def read(self, number: int, box: Box) -> np.ndarray:
        """Return some planes, rows and columns of a block. Do not change them."""
        return self._blocks[number][box]


class FileStore(BlockStore):
    """Keeps the blocks in a file, and has those that it held for the same provenance and plan."""

    def __init__(self, file: BinaryIO, provenance: Provenance, plan: str) -> None:
        super().__init__()
        self._file, self._reading, self._pieces = file, threading.Lock(), Cache(CACHED_BYTES, 2**11)
        line, old, old_plan = _header(file)
        if old is not None and old_plan == plan and write.is_same(old, provenance):
            self._seed = zlib.crc32(line)
            file.truncate(self._find_blocks(len(line)))
        else:
            fields = {"version": VERSION, "provenance": provenance._asdict(), "plan": plan}
            self._seed = zlib.crc32(line := json.dumps(fields).encode() + b"\n")
            file.truncate(0)
            self._append(line)

    def _find_blocks(self, offset: int) -> int:
        """Note the records that are whole, and return where the last of them ends."""
        end = offset
        while (head := self._head_at(offset)) is not None:
            number, *_, length, _, checksum = head
            start, body = offset, self._file.read(length)
            offset = self._file.tell()
            if len(body) == length and zlib.crc32(body) == checksum:
                self._blocks[number], end = start, offset
        return end

    def _head_at(self, offset: int) -> tuple[Any, ...] | None:
        self._file.seek(offset)
        head, check = self._file.read(_HEAD.size), self._file.read(_CHECK.size)
        return _HEAD.unpack(head) if check == _CHECK.pack(zlib.crc32(head, self._seed)) else None

    def _append(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    def add(self, number: int, block: np.ndarray) -> None:
        import imagecodecs

        corners = itertools.product(*map(range, (0, 0, 0), block.shape, (1, _ROWS, _COLUMNS)))
        parts = (block[z, y : y + _ROWS, x : x + _COLUMNS].tobytes() for z, y, x in corners)
        pieces = [imagecodecs.zstd_encode(part, 1) for part in parts]
        ends = np.cumsum([8 * (len(pieces) + 1), *map(len, pieces)]).astype("<u8")
        body = b"".join([ends.tobytes(), *pieces])
        head = _HEAD.pack(
            number, *block.shape, len(body), block.dtype.str.encode(), zlib.crc32(body)
        )
        offset = self._file.seek(0, os.SEEK_END)
        self._append(head + _CHECK.pack(zlib.crc32(head, self._seed)) + body)
        self._blocks[number] = offset

    def read(self, number: int, box: Box) -> np.ndarray:
        with self._reading:
            head = self._head_at(self._blocks[number])
        if head is None or head[0] != number:  # Not every file system has locks.
            raise FileExistsError(write.ANOTHER_RESTORE.format("its result"))
        _, _, height, width, samples, _, kind, _ = head
        dtype, planes, window = np.dtype(kind.rstrip(b"\0").decode()), box[0], box[1:]
        values = np.empty((*sides_of(box), samples), dtype)
        down, across = -(-height // _ROWS), -(-width // _COLUMNS)
        for (y, x), cell in cells(window, (_ROWS, _COLUMNS), (height, width)):
            part, shape = overlap(window, cell), (*sides_of(cell), samples)
            inside, target = within(part, cell), within(part, window)
            for z, plane in enumerate(values, planes.start):
                key = number, (z * down + y) * across + x
                decode = functools.partial(self._piece, *key)
                piece = decode() if part == cell else self._pieces.get(key, decode)
                plane[target] = piece.view(dtype).reshape(shape)[inside]
        return values

    def _piece(self, number: int, index: int) -> np.ndarray:
        import imagecodecs

        body = self._blocks[number] + _HEAD.size + _CHECK.size
        with self._reading:
            self._file.seek(body + 8 * index)
            start, stop = _ENDS.unpack(self._file.read(_ENDS.size))
            self._file.seek(body + start)
            data = self._file.read(stop - start)
        return np.frombuffer(imagecodecs.zstd_decode(data), np.uint8)


def _header(file: BinaryIO) -> tuple[bytes, Provenance | None, str | None]:
    """Return the first line, and its provenance and plan unless it is cut or of another version."""
    file.seek(0)
    line = file.readline(_LONGEST_LINE)
    with suppress(ValueError, TypeError, KeyError):
        if line.endswith(b"\n") and (fields := json.loads(line))["version"] == VERSION:
            return line, Provenance(**fields["provenance"]), fields["plan"]
    return line, None, None


def path_for(folder: Path, name: str) -> Path:
    """Return the file of blocks for the input of this name."""
    return folder / NAME.replace("*", hashlib.sha256(os.fsencode(name)).hexdigest()[:16])


@contextmanager
def _locked(path: Path, mode: str) -> Iterator[Any]:
    """Open a file, or raise `BlockingIOError` if another restore has it."""
    with path.open(mode, buffering=0) as file:
        try:
            files.lock(file, wait=False)  # type: ignore[arg-type]
        except BlockingIOError:
            raise
        except OSError:  # Not every file system has locks.
            pass
        yield file


@contextmanager
def opened(path: Path, target: str, provenance: Provenance, plan: str) -> Iterator[BlockStore]:
    """Give the store for the result `target`. It stays if an error leaves blocks in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    store: BlockStore | None = None
    try:
        with files.writing_to(path.parent / target), _locked(path, "a+b") as file:
            store = FileStore(file, provenance, plan)
            if len(store):  # Half a result may take up the disk.
                files.remove_partial((path.parent / target).parent)
            yield store
        store.clear()
    except BlockingIOError:
        raise FileExistsError(write.ANOTHER_RESTORE.format(target)) from None
    finally:
        if store is not None and not len(store):
            remove(path)


def remove(path: Path) -> None:
    """Delete a file of blocks, if there is one that no restore is using."""
    with suppress(OSError), _locked(path, "r+b") as file:
        files.close_on_windows(file)
        path.unlink()


def remove_orphans(folder: Path) -> None:
    """Delete the blocks of inputs that are gone from a folder that is still there."""
    for path in folder.glob(NAME):
        with suppress(OSError):
            with path.open("rb") as file:
                _, provenance, _ = _header(file)
            if provenance and provenance.path:
                # The path of several arrays in a store lists them with commas.
                names = provenance.path, provenance.path.partition(",")[0]
                sources = [Path(os.path.normpath(folder / name)) for name in names]
                if sources[0].parent.is_dir() and not any(map(os.path.lexists, sources)):
                    remove(path)
