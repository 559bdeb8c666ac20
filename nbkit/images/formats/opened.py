"""Keeps what a library has parsed of a file, without keeping the file open."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable
from typing import IO, Any

from nbkit.images.formats.series import CUT_SHORT, FormatError


class ThreadsFile(threading.local):
    """Stands for whichever open file the calling thread has put in `file`."""

    file: IO[bytes] = io.BytesIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


class Opened:
    """What `parse` returns for a file. Each process makes its own, since it may hold a lock."""

    def __init__(self, parse: Callable[[Any], Any]) -> None:
        self._parse, self._handle, self._process = parse, ThreadsFile(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Opened, (self._parse,)

    def through(self, file: IO[bytes]) -> Any:
        """Return the library's object, which in this thread now reads from `file`."""
        self._handle.file = file
        if self._process != os.getpid():
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            try:
                self._parsed, self._process = self._parse(self._handle), os.getpid()
            except Exception as error:
                if isinstance(error, FormatError | OSError) or file.tell() < size:
                    raise
                raise FormatError(CUT_SHORT) from error
        return self._parsed
