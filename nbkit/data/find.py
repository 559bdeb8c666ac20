"""Finds images in folders, globs, zips and lists, and indexes them from their headers."""

from __future__ import annotations

import glob
import itertools
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbkit.base import checks, progress
from nbkit.data import origins
from nbkit.data.axes import Stack, checked_axes
from nbkit.data.cache import DEFAULT_BYTES, Cache
from nbkit.data.formats.pillow import pixels_of
from nbkit.data.formats.series import Decoding, UnknownFormatError
from nbkit.data.images import Entry, ImageSet, describe, leave_out, list_skipped
from nbkit.data.lineage import Lineage
from nbkit.data.pixels import MODES, own_copy

SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|tiff?|webp|bmp|gif|avif|hei[cf]|p[pg]m|mrcs?)$", re.I)

Found = tuple[str, origins.Origin, bool]
"""A name, where the image is, and whether it is worth a warning if it turns out not to be one."""


def get_images(
    source: Any,
    mode: str = "RGB",
    *,
    axes: str | None = None,
    strict: bool = False,
    cache_bytes: int = DEFAULT_BYTES,
) -> ImageSet:
    """Index images from their headers. They are decoded when they are used, and come out upright.

    Args:
        source: A folder (searched to any depth), a glob, a zip, a file, or a list of paths, open
            files, bytes, PIL images or arrays.
        mode: "RGB", or "L" for one channel. "auto" keeps grey as one channel, colour as three, and
            all measured channels. "native" does too, and takes any plane that may be a measurement
            as one without a warning. "labels" is for masks whose values are class numbers.
        axes: A letter for each axis of the files or arrays, as in "ZYX" or "TCYX", overriding
            their tags. C gives channels, S colours, and any other letter separate images.
        strict: Raise for a file that cannot be read or is ambiguous, where otherwise it warns.
        cache_bytes: How much memory decoded images may take.

    Example:
        >>> np.save("stack.npy", np.zeros((5, 32, 32), np.uint16))
        >>> nk.get_images("stack.npy", "auto", axes="ZYX")
        <ImageSet: 5 images, auto>
    """
    mode = checks.choice("get_images: mode", mode, MODES)
    images = index(source, mode, checked_axes("get_images: axes", axes), cache_bytes)
    images.strict = checks.flag("get_images: strict", strict)
    leave_out(images.skipped, strict)
    _report_ambiguities(images)
    return images


def _report_ambiguities(images: ImageSet) -> None:
    """Warn, once for each cause, of files that can be read in more than one way."""
    files: dict[str, list[str]] = {}
    for entry in images._entries:
        stack = images._page(entry).stack
        in_memory = isinstance(entry.origin, origins.Decoded)
        settled = images.mode == "native" and (stack.series.colour or in_memory)
        ambiguity = stack.ambiguity or (stack.ambiguity_if_blended if images.mode == "L" else None)
        if entry.page or not ambiguity or settled:
            continue
        name = entry.name.removesuffix("[0]")
        if images.strict and not (stack.is_probably_rgba or ambiguity.if_blended):
            raise ValueError(f"{name} is ambiguous, since {ambiguity}.")
        taken = "a picture" if stack.colour else f"{stack.channels}-channel measurements"
        files.setdefault(f"read as {taken}, but {ambiguity}", []).append(name)
    for text, (name, *more) in itertools.islice(files.items(), 3):
        checks.warn(f"{name}{f', like {len(more)} more,' * bool(more)} is {text}.")


def index(source: Any, mode: str, axes: str | None, cache_bytes: int) -> ImageSet:
    """Do as `get_images` does, but without warnings."""
    images, _ = scan(source, mode, axes, cache_bytes)
    if not images:
        where = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the source"
        advice = "Give a folder with JPEG, PNG, TIFF or WebP files, or try nk.sample_images()."
        detail = f"Could not read {list_skipped(images.skipped)}." if images.skipped else advice
        raise ValueError(f"No images in {where}. {detail}")
    return images


def scan(
    source: Any, mode: str, axes: str | None, cache_bytes: int, apart: Sequence[Path] = ()
) -> tuple[ImageSet, list[str]]:
    """Return the images, which may be none, and the names of the files that are no images.

    Files under the folders in `apart` are passed over.
    """
    cache = Cache(int(checks.number("get_images: cache_bytes", cache_bytes, at_least=0)))
    entries: list[Entry] = []
    skipped: dict[str, str] = {}
    others: list[str] = []
    seen: Counter[str] = Counter()
    decoding = Decoding.LABELS if mode == "labels" else Decoding.ON_WHITE
    found = list(_find(source, decoding, axes))
    kept = [item for item in found if not _is_under(item[1], apart)] if apart else found
    for name, origin, expected in _with_progress(kept):
        seen[name] += 1
        if seen[name] > 1:
            name = re.sub(r"(\.\w+)?$", lambda end: f" ({seen[end.string]}){end[0]}", name, count=1)
        try:
            entries += _index(name, origin, mode, axes)
        except Exception as error:  # Decoders raise all kinds of errors on damaged files.
            if expected or not isinstance(error, UnknownFormatError | OSError):
                skipped[name] = describe(error)
            else:
                others.append(name)
    options = ({} if mode == "RGB" else {"mode": mode}) | ({"axes": axes} if axes else {})
    lineage = _lineage(source, options) if len(kept) == len(found) else None
    return ImageSet(entries, mode, cache, skipped, axes=axes, lineage=lineage), others


def _is_under(origin: origins.Origin, folders: Sequence[Path]) -> bool:
    location = origin.location()
    return location is not None and any(map(location[0].is_relative_to, folders))


def _with_progress(found: list[Found]) -> Iterable[Found]:
    if len(found) < 200:  # Not worth loading tqdm for.
        return found
    return progress.bar(len(found), iterable=found, desc="reading headers", unit="file", delay=1.5)


def _lineage(source: Any, options: dict[str, Any]) -> Lineage | None:
    sources = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in sources):
        return None
    paths = [str(Path(item).expanduser().absolute()) for item in sources]
    return ["files", paths if sources is source else paths[0], options]


def as_images(source: Any, mode: str = "RGB", axes: str | None = None) -> ImageSet:
    return source if isinstance(source, ImageSet) else get_images(source, mode, axes=axes)


def _index(name: str, origin: origins.Origin, mode: str, axes: str | None) -> list[Entry]:
    pages = origin.pages(axes, as_planes=MODES[mode] is None)
    entries = []
    for number, (stack, position) in enumerate(pages):
        if position == 0 and stack.colour is None:
            _check_measured(stack, mode)
        label, channels = name if len(pages) == 1 else f"{name}[{number}]", MODES[mode]
        size = stack.height, stack.width, channels or stack.channels
        entries.append(Entry(label, origin, number, *size))
    return entries


def _check_measured(stack: Stack, mode: str) -> None:
    """Raise if reading in this mode would blend or drop measured channels."""
    if stack.ambiguity and not stack.series.colour and mode != "native":
        raise ValueError(f"{stack.ambiguity}. For channels last, mode='native' will do as well")
    if MODES[mode] and stack.channels not in ((1,) if mode == "L" else (1, 3)):
        raise ValueError(
            f"it has {stack.channels} channels: use mode='native' or 'auto' to keep these "
            "measurements, or axes= if they are something else"
        )


def _find(source: Any, decoding: Decoding, axes: str | None, position: int = 0) -> Iterator[Found]:
    unnamed = f"image {position}"
    if isinstance(source, str | os.PathLike):
        yield from _find_on_disk(Path(source).expanduser())
    elif isinstance(source, bytes | bytearray | memoryview):
        yield unnamed, origins.Bytes(bytes(source)), True
    elif isinstance(source, Image.Image):
        name = Path(getattr(source, "filename", "")).name or unnamed
        yield name, origins.Decoded(np.ascontiguousarray(pixels_of(source, decoding))), True
    elif isinstance(source, np.ndarray) and (source.ndim != 4 or len(axes or "") == 4):
        yield unnamed, origins.Decoded(own_copy(source, unnamed, axes)), True
    elif hasattr(source, "read"):
        yield _read_open_file(source, unnamed)
    elif isinstance(source, Iterable):
        for place, item in enumerate(source):
            yield from _find(item, decoding, axes, place)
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
    visited, waiting = set(), [(root, "")]
    while waiting:
        folder, prefix = waiting.pop()
        if (real := os.path.realpath(folder)) in visited:  # Links can form a loop.
            continue
        visited.add(real)
        # A listing tells files from folders, so most entries need no request of their own.
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in sorted(listing, key=lambda entry: entry.name, reverse=True):
                name, is_plain = prefix + entry.name, entry.is_file(follow_symlinks=False)
                if is_plain or _is_file(entry.path):
                    yield name, origins.File(folder / entry.name)
                elif os.path.isdir(entry.path) and not _hidden(entry.name):
                    waiting.append((folder / entry.name, f"{name}/"))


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
    return "/." in f"/{name}" or "/__MACOSX/" in f"/{name}/"


def _tidy(name: str) -> str:
    """The same text on every system: macOS stores accents apart, and names may not be UTF-8."""
    if name.isascii():
        return name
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
