"""The hidden file in which `restore` notes the model and the input of each result in a folder.

It has a line of JSON for each file that was written, and is only ever added to.
"""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from nbkit.images import digests
from nbkit.images.origins import Origin

NAME = ".nbkit-results.jsonl"
VERSION = 1


class Provenance(NamedTuple):
    """All that a result depends on."""

    model: str
    """A hash of the weights and the units."""
    probe: list[float]
    """Some numbers that sum up the model's output for a fixed input, and so stand for its code."""
    input: str | None
    """A hash of the input's bytes."""
    path: str | None
    """Where the input was, from the results' folder."""
    pages: list[int] | None
    """Which of its images were used, unless all were."""
    axes: str | None
    labels: bool
    probabilities: bool = False


class ResultRecord(NamedTuple):
    """One file or folder that was written, with what it held and when."""

    name: str
    digest: str
    size: int
    modified: int
    provenance: Provenance
    """It is stored as "recipe"."""

    @classmethod
    def of(cls, path: Path, name: str, provenance: Provenance) -> ResultRecord:
        """Return the record of what is at `path`, and is to get this name."""
        return cls(name, _digest(path), *_stamp(path), provenance)


def _digest(path: Path) -> str:
    if (digest := digests.of_path(path)) is None:
        raise OSError(f"{path} cannot be read")
    return digest


def _stamp(path: Path) -> tuple[int, int]:
    """Return the size and the time of change of a file, or of all the files in a folder."""
    size, modified = 0, -(2**63)
    for found in map(Path.stat, filter(Path.is_file, chain([path], path.rglob("*")))):
        size, modified = size + found.st_size, max(modified, found.st_mtime_ns)
    return size, modified


def _parsed(line: bytes) -> ResultRecord | None:
    """Return None for a line that a crash has cut, or a later nbkit has written."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        fields = json.loads(line)
        if fields.pop("version") == VERSION:
            return ResultRecord(provenance=Provenance(**fields.pop("recipe")), **fields)
    return None


def input_paths(records: Origin) -> dict[str, str | None]:
    """Return where the input was of each result that a file of records names."""
    with suppress(OSError, ValueError, BadZipFile), records.open() as file:
        return {record.name: record.provenance.path for record in filter(None, map(_parsed, file))}
    return {}


class ResultRecords:
    """The records of one folder, which other processes may add to at any time."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._read = folder, 0
        self._records = defaultdict[str, list[ResultRecord]](list)
        self._catch_up()
        self._at_first = {name: len(records) for name, records in self._records.items()}

    def _catch_up(self) -> None:
        with suppress(FileNotFoundError), (self._folder / NAME).open("rb") as file:
            file.seek(self._read)
            whole, _, _ = file.read().rpartition(b"}\n")
            self._read += len(whole)
            for record in filter(None, map(_parsed, (whole + b"}").splitlines())):
                self._records[record.name].append(record)

    def find(self, name: str) -> ResultRecord | None:
        """Return the record of the file that now has this name, or None if it has none."""
        self._catch_up()
        path, records = self._folder / name, self._records[name][::-1]
        if not records or not path.exists():
            return None
        if _stamp(path) == (records[0].size, records[0].modified):
            return records[0]
        digest = _digest(path)
        return next((record for record in records if record.digest == digest), None)

    def latest(self, name: str) -> ResultRecord | None:
        self._catch_up()
        return self._records[name][-1] if self._records[name] else None

    def is_new(self, record: ResultRecord) -> bool:
        """Return whether a record was added after these were first read."""
        return record not in self._records[record.name][: self._at_first.get(record.name, 0)]

    @contextmanager
    def locked(self) -> Iterator[Any]:
        """Keep other writers waiting, and yield the function that adds a record."""
        with (self._folder / NAME).open("a+b", buffering=0) as file:
            if sys.platform != "win32":
                import fcntl

                with suppress(OSError):  # Not every file system has locks.
                    fcntl.flock(file, fcntl.LOCK_EX)

            def add(record: ResultRecord) -> None:
                fields = record._asdict()
                fields["recipe"] = fields.pop("provenance")._asdict()
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                start = b"" if file.read(1) in (b"", b"\n") else b"\n"  # After a line that is cut.
                line = start + json.dumps({"version": VERSION} | fields).encode() + b"\n"
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())

            yield add
