"""Finds images in folders, globs, zips and lists, and indexes them from their headers."""

from __future__ import annotations

import glob
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbkit.base import checks, progress
from nbkit.data import origins
from nbkit.data.cache import DEFAULT_BYTES, Cache
from nbkit.data.formats.common import UnknownFormatError
from nbkit.data.formats.pillow import pixels_of
from nbkit.data.images import Entry, ImageSet, describe, leave_out, list_skipped
from nbkit.data.making import Making
from nbkit.data.pixels import MODES, stored

SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|tiff?|webp|bmp|gif|avif|hei[cf]|p[pg]m)$", re.I)

Found = tuple[str, origins.Origin, bool]
"""A name, where the image is, and whether it is worth a warning if it turns out not to be one."""


def get_images(
    source: Any, mode: str = "RGB", *, strict: bool = False, cache_bytes: int = DEFAULT_BYTES
) -> ImageSet:
    """Indexes images. They are decoded when they are used, and come out upright.

    `source` is a folder (searched to any depth), a glob, a zip, a file, or a list of paths, open
    files, bytes, PIL images or arrays. `mode` is "RGB", "L" for one channel, "native" for the
    file's own, or "labels" for masks whose values are class numbers.
    Files that cannot be read are left out with a warning, or raise if `strict`.
    """
    images = index(source, checks.choice("get_images: mode", mode, MODES), cache_bytes)
    images.strict = checks.flag("get_images: strict", strict)
    leave_out(images.skipped, strict)
    return images


def index(source: Any, mode: str, cache_bytes: int) -> ImageSet:
    """As `get_images`, but silent about what it skips."""
    cache = Cache(int(checks.number("get_images: cache_bytes", cache_bytes, at_least=0)))
    entries: list[Entry] = []
    skipped: dict[str, str] = {}
    seen: Counter[str] = Counter()
    for name, origin, expected in _with_progress(list(_find(source, mode == "labels"))):
        seen[name] += 1
        if seen[name] > 1:
            name = re.sub(r"(\.\w+)?$", lambda end: f" ({seen[end.string]}){end[0]}", name, count=1)
        try:
            entries += _index(name, origin, mode)
        except Exception as error:  # Decoders raise all kinds of errors on damaged files.
            if expected or not isinstance(error, UnknownFormatError | OSError):
                skipped[name] = describe(error)
    if not entries:
        where = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the source"
        detail = f" Could not read {list_skipped(skipped)}." if skipped else ""
        raise ValueError(
            f"No images in {where}.{detail} Give a folder with JPEG, PNG, TIFF or WebP files, "
            "or try nk.sample_images()."
        )
    making = _making(source, {} if mode == "RGB" else {"mode": mode})
    return ImageSet(entries, mode, cache, skipped, making=making)


def _with_progress(found: list[Found]) -> Iterable[Found]:
    if len(found) < 200:  # Not worth loading tqdm for.
        return found
    return progress.bar(len(found), iterable=found, desc="reading headers", unit="file", delay=1.5)


def _making(source: Any, options: dict[str, Any]) -> Making | None:
    sources = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in sources):
        return None
    paths = [str(Path(item).expanduser().absolute()) for item in sources]
    return ["files", paths if sources is source else paths[0], options]


def as_images(source: Any, mode: str = "RGB") -> ImageSet:
    return source if isinstance(source, ImageSet) else get_images(source, mode)


def mode_for(channels: int) -> str:
    return {1: "L", 3: "RGB"}.get(channels, "native")


def _index(name: str, origin: origins.Origin, mode: str) -> list[Entry]:
    sizes = origin.sizes()
    # A file's opacity is dealt with when it is read; an array's last channel may still be that.
    usual = (1, 2, 3, 4) if isinstance(origin, origins.Decoded) else (1, 3)
    entries = []
    for page, (height, width, channels) in enumerate(sizes):
        if channels not in usual and mode != "native":
            raise ValueError(f"it has {channels} channels: use mode='native', channels last")
        label = name if len(sizes) == 1 else f"{name}[{page}]"
        entries.append(Entry(label, origin, page, height, width, MODES[mode] or channels))
    return entries


def _find(source: Any, labels: bool, position: int = 0) -> Iterator[Found]:
    unnamed = f"image {position}"
    if isinstance(source, str | os.PathLike):
        yield from _find_on_disk(Path(source).expanduser())
    elif isinstance(source, bytes | bytearray | memoryview):
        yield unnamed, origins.Bytes(bytes(source)), True
    elif isinstance(source, Image.Image):
        name = Path(getattr(source, "filename", "")).name or unnamed
        yield name, origins.Decoded(np.ascontiguousarray(pixels_of(source, labels))), True
    elif isinstance(source, np.ndarray) and source.ndim != 4:
        yield unnamed, origins.Decoded(stored(source, unnamed).copy()), True
    elif hasattr(source, "read"):
        yield _read_open_file(source, unnamed)
    elif isinstance(source, Iterable):
        for place, item in enumerate(source):
            yield from _find(item, labels, place)
    else:
        raise TypeError(
            "get_images takes a folder, glob, zip, file, or a list of paths, open files, bytes, "
            f"PIL images or arrays, but got {source!r}."
        )


def _read_open_file(file: Any, unnamed: str) -> Found:
    path = getattr(file, "name", None)
    name = Path(path).name if isinstance(path, str) else unnamed
    if hasattr(file, "encoding"):
        raise TypeError(f"{name} is open as text. Open it with mode 'rb'.")
    start = file.tell() if file.seekable() else None
    if start:
        file.seek(0)
    data = file.read()
    if start is not None:
        file.seek(start)
    return name, origins.Bytes(data), True


def _find_on_disk(path: Path) -> Iterator[Found]:
    if path.is_dir():
        yield from _in_order(_walk(path.absolute()))
    elif path.is_file() and path.suffix.lower() == ".zip":
        yield from _in_order(_members(path))
    elif path.exists():
        yield _tidy(path.name), origins.File(path.absolute()), True
    elif re.search(r"[*?[]", str(path)):
        root = next(parent for parent in path.parents if not re.search(r"[*?[]", str(parent)))
        yield from _in_order(_files(map(Path, glob.glob(str(path), recursive=True)), root))
    else:
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = checks.suggest(path.name, beside)
        raise FileNotFoundError(
            f"There is no file or folder {str(path)!r} (the working folder is {os.getcwd()}). "
            + (hint if hint.startswith("Did") else "Check the path.")
        )


def _walk(root: Path) -> Iterator[tuple[str, origins.Origin]]:
    visited = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # Links can form a loop.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _hidden(name))
        here = Path(folder)
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        yield from (
            (prefix + name, origins.File(here / name))
            for name in files
            if _is_file(f"{folder}/{name}")
        )


def _is_file(path: str | Path) -> bool:
    """A broken link counts, so that it is reported. A pipe does not, as opening it would hang."""
    return os.path.isfile(path) or not os.path.exists(path)


def _files(paths: Iterable[Path], root: Path) -> Iterator[tuple[str, origins.Origin]]:
    for path in paths:
        if _is_file(path):
            yield path.relative_to(root).as_posix(), origins.File(path.absolute())


def _members(path: Path) -> Iterator[tuple[str, origins.Origin]]:
    try:
        archive = zipfile.ZipFile(path.absolute())
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole zip file. Copy or download it again.") from error
    for member in archive.infolist():
        if not member.is_dir():
            yield member.filename, origins.Member(archive, member.filename)


def _hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def _tidy(name: str) -> str:
    """The same text on every system: macOS stores accents apart, and names may not be UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _in_order(files: Iterable[tuple[str, origins.Origin]]) -> list[Found]:
    """Sorted as a person would, with 2 before 10, and not by the machine's locale."""

    def key(found: Found) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]+)", found[0].casefold())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], found[0]

    found = [
        (_tidy(name), origin, bool(SUFFIX.search(name)))
        for name, origin in files
        if not _hidden(name)
    ]
    return sorted(found, key=key)
