"""Writing files so that a crash or a full disk never leaves half of one."""

from __future__ import annotations

import errno
import functools
import itertools
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
PARTIAL = ".nbkit-*.partial"
"""What a killed process may leave behind."""
_BESIDE = ".pending"
"""The ending of a folder that belongs to such a file, and holds what is being written."""
_FULL = {
    errno.ENOSPC: "the disk is full",
    getattr(errno, "EDQUOT", errno.ENOSPC): "the disk is full",
    errno.EFBIG: "the disk is full, or allows no file of this size",
}
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")
"""How NumPy's `tofile`, which tifffile uses, reports a full disk. Its error has no number."""


class WriteError(OSError):
    """A file could not be written. `errno` is that of the cause, and `reason` puts it in words."""

    reason = ""

    @classmethod
    def caused_by(cls, cause: BaseException, message: str) -> Self:
        error, number = cls(message), getattr(cause, "errno", None)
        error.errno = errno.ENOSPC if number is None and is_disk_full(cause) else number
        error.reason, error.__cause__ = reason(cause), cause
        return error


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and (
        error.errno in _FULL or bool(_SHORT_WRITE.search(str(error)))
    )


def reason(error: BaseException) -> str:
    """Return why a file could not be written, as a clause such as "the disk is full"."""
    if isinstance(error, WriteError):
        return error.reason
    if isinstance(error, OSError) and is_disk_full(error):
        number = error.errno or errno.ENOSPC
        return f"{_FULL[number]} ({os.strerror(number)})"
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__


def state_folder(name: str) -> Path:
    """Return a folder under this user's state directory, which nobody else can read."""
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    folder = root / "nbkit" / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def as_path(label: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{label} must be a path, but got {value!r}.")
    return Path(value).expanduser().absolute()


def lock(file: BinaryIO, wait: bool) -> None:
    """Lock a file until it is closed. Windows needs no lock, as it deletes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def close_on_windows(file: BinaryIO) -> None:
    """Let a file be renamed or deleted. Elsewhere it stays open, and so keeps its lock."""
    if sys.platform == "win32":
        file.close()


def remove_partial(folder: Path) -> None:
    """Delete what killed writers left in a folder. A live writer holds a lock on its file."""
    for path in folder.glob(PARTIAL):
        with suppress(OSError), path.open("r+b") as file:
            found, beside = path.stat(), path.with_suffix(_BESIDE)
            has_begun = found.st_size or beside.exists()  # Else it may be about to lock.
            if has_begun or time.time() - found.st_mtime > 60:
                lock(file, wait=False)
                close_on_windows(file)
                path.unlink()
    for beside in folder.glob(Path(PARTIAL).stem + _BESIDE):
        if not beside.with_suffix(Path(PARTIAL).suffix).exists():
            shutil.rmtree(beside, ignore_errors=True)


_remove_partial_once = functools.cache(remove_partial)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on the disk.

    On a full disk it raises a `WriteError` that says so.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    with writing_to(path), _partial(path := path.resolve()) as file:  # Through a link, not over it.
        yield file
        file.flush()
        os.fsync(file.fileno())
        close_on_windows(file)
        os.replace(file.name, path)


@contextmanager
def replacing_path(path: Path) -> Iterator[Path]:
    """Give a new path. The file or folder that is made there takes the place of `path`.

    That happens once it is complete and on the disk, as with `replacing`.
    """
    with writing_to(path), _partial(path := path.resolve()) as file:
        (beside := Path(file.name).with_suffix(_BESIDE)).mkdir()
        try:
            yield (new := beside / "new")
            for each in itertools.chain(new.rglob("*"), [new]):
                _sync(each)
            if os.path.lexists(path) and (path.is_dir() or new.is_dir()):
                path.rename(beside / "old")  # Only a file can replace a file in one step.
            new.replace(path)
        finally:
            shutil.rmtree(beside, ignore_errors=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn the error of a full disk into a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error) or isinstance(error, WriteError):
            raise
        message = f"Could not write {path}: {reason(error)}. Free some space, or write elsewhere."
        raise WriteError.caused_by(error, message) from error


@contextmanager
def _partial(path: Path) -> Iterator[BinaryIO]:
    """Open and lock a new hidden file beside `path`, and delete it unless it has been renamed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_partial_once(path.parent)  # Listing a folder for each file in it would be quadratic.
    partial = path.with_name(PARTIAL.replace("*", secrets.token_hex(6)))
    try:
        with partial.open("x+b") as file:
            with suppress(OSError):  # Not every file system has locks.
                lock(file, wait=True)
            yield file
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    with suppress(*[OSError] * is_folder):  # Not every system can sync a folder.
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
