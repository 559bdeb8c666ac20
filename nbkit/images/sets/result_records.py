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
    """One file that was written, with what it held and when."""

    name: str
    digest: str
    size: int
    modified: int
    provenance: Provenance
    """It is stored as "recipe"."""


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
        if not records or not path.is_file():
            return None
        found = path.stat()
        if (found.st_size, found.st_mtime_ns) == (records[0].size, records[0].modified):
            return records[0]
        with path.open("rb") as file:
            digest = digests.of_file(file)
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
