"""Lists the files of a folder, a glob or a zip, in an order that is the same on every machine."""

from __future__ import annotations

import functools
import glob
import os
import posixpath
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from nbkit.base import checks, sorting
from nbkit.images import origins, stores
from nbkit.images.formats.hierarchical.zarr_arrays import DOCUMENTS, MARKERS
from nbkit.images.formats.pictures import preview_files
from nbkit.images.sets import names, result_records

_WILD = re.compile(r"[*?[]")
_URL = re.compile(r"[a-z][a-z0-9+]+:/", re.I)
_HIDDEN = re.compile(
    r"/(\.(?!\./)|(__MACOSX|lost\+found|System Volume Information|\$RECYCLE\.BIN)/)"
)


class Found(NamedTuple):
    """A file or an array that may be an image."""

    name: str
    origin: origins.Origin
    is_named: bool = True
    """Whether the user gave it by itself, and not as one of the files in a folder, glob or zip."""
    is_result: bool = False
    """Whether `restore` wrote it, to a folder below the one that was asked for."""
    selection: str = ""
    """What the user wrote after the file's name: a scene, a well, a dataset, or a pattern."""


def on_disk(path: Path) -> list[Found]:
    if path.name in DOCUMENTS and path.is_file():  # All of a store that a file dialog can pick.
        path = path.parent
    if not path.is_file() and (inside := _selected(path)):
        return inside
    if path.is_dir():
        return _in_order(_walk(path.absolute()))
    if path.is_file() and path.suffix.lower() == ".zip":
        return _in_order(_members(path))
    if path.exists():
        return [Found(_tidy(path.name), _origin(path.absolute()))]
    if _URL.match(path.as_posix()):
        raise ValueError(
            f"{path.as_posix().replace(':/', '://', 1)} is a URL, and nbkit reads only local "
            "files. Download it, or mount it as a folder, and give that path."
        )
    if _WILD.search(str(path)):
        return _in_order(_matches(path))
    missing = (file for file in path.parents if not file.exists())
    path = next((file for file in missing if names.is_container(file.name)), path)
    beside = os.listdir(path.parent) if path.parent.is_dir() else []
    hint = checks.suggest(path.name, beside)
    raise FileNotFoundError(
        f"There is no file or folder {str(path)!r} (the working folder is {os.getcwd()}). "
        + (hint if hint.startswith("Did") else "Check the path.")
    )


def _selected(path: Path) -> list[Found]:
    """Return the files that a path such as "a.h5/raw" or "data/*.h5/raw" leads into, if any."""
    # A stray zarr.json in a home folder does not make a store of the plain folders below it.
    is_marked = _is_store(next(filter(os.path.exists, (path, *path.parents)), path))
    for file in reversed(path.parents):
        may_be_store = is_marked or file.name.lower().endswith(stores.ENDINGS)
        if file.is_file() or (may_be_store and _is_store(file)):
            found = on_disk(file)
        elif _WILD.search(str(file)) and names.is_container(file.name):
            found = _in_order(_matches(file))
        else:
            continue
        if found:
            steps = path.relative_to(file).parts
            return list(filter(None, (_leading_into(each, steps) for each in found)))
    return []


def _leading_into(found: Found, steps: tuple[str, ...]) -> Found | None:
    """Return a file with the rest of a path as its selection. In a zip, that names it first."""
    location = found.origin.location()
    is_member = location and location[1] and not found.name.endswith(_tidy(location[0].name))
    own = found.name.split("/") if is_member else []
    pairs = zip(own, steps, strict=False)
    if len(own) <= len(steps) and all(a == b or fnmatchcase(a, b) for a, b in pairs):
        return found._replace(selection="/".join(steps[len(own) :]))
    return None


def _is_store(folder: Path) -> bool:
    """Return whether a folder is one file in chunks."""
    has_marker = any(os.path.isfile(folder / marker) for marker in MARKERS)
    return has_marker or (folder.name.lower().endswith(stores.ENDINGS) and folder.is_dir())


def _origin(path: Path) -> origins.Origin:
    """Return a file as an origin, or the store that it is a zip of."""
    is_zipped = path.name.lower().endswith(stores.ZIP_ENDINGS)
    return stores.if_zipped(origins.File(path)) if is_zipped else origins.File(path)


def _folders(root: Path) -> Iterator[tuple[Path, str, list[os.DirEntry[str]] | None]]:
    """Yield each folder once, with its name and its entries.

    The entries are None for a folder that cannot be listed, or is one image in chunks.
    """
    top = Path(os.path.realpath(root))
    visited, waiting = set(map(str, top.parents)), [(root, "")]
    while waiting:
        folder, prefix = waiting.pop()
        if (real := os.path.realpath(folder)) in visited:  # Links can lead back up.
            continue
        visited.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name, reverse=True)
        except OSError:
            yield folder, prefix, None
            continue
        is_store = folder.name.lower().endswith(stores.ENDINGS)
        if is_store or any(entry.name in MARKERS for entry in entries):
            yield folder, prefix, None
            continue
        yield folder, prefix, entries
        # A listing tells files from folders, so most entries need no request of their own.
        for entry in entries:
            is_plain = entry.is_file(follow_symlinks=False)
            if not is_plain and os.path.isdir(entry.path) and not _hidden(entry.name):
                waiting.append((folder / entry.name, f"{prefix}{entry.name}/"))


def _walk(root: Path) -> Iterator[Found]:
    results = set[str]()
    for folder, prefix, entries in _folders(root):
        if entries is None:
            name = prefix[:-1] or Path(os.path.abspath(root)).name
            yield Found(name, stores.Folder(folder), False, _tidy(name) in results)
            continue
        if any(entry.name == result_records.NAME for entry in entries):
            results |= _results(origins.File(folder / result_records.NAME), prefix)
        for entry in entries:
            if entry.is_file(follow_symlinks=False) or _is_file(entry.path):
                name = prefix + entry.name
                yield Found(name, _origin(folder / entry.name), False, _tidy(name) in results)


def _results(records: origins.Origin, prefix: str) -> set[str]:
    """Return the names of the results in the folder `prefix`, given its file of records.

    In the folder that was asked for, only those count whose inputs are in it too.
    """
    paths = result_records.input_paths(records).items()
    return {
        _tidy(prefix + name)
        for name, path in paths
        if prefix or (path is not None and not path.startswith("../"))
    }


def _is_file(path: str | Path) -> bool:
    """A broken link counts, so that it is reported. A pipe does not, as opening it would hang."""
    return os.path.isfile(path) or not os.path.exists(path)


def _expanded(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """Yield what a pattern matches. `glob` itself would follow a link to a parent without end."""
    if "**" not in parts:
        matches = glob.glob(os.path.join(*parts), root_dir=folder)
        yield from (folder / match for match in matches)
        return
    at = parts.index("**")
    for start in filter(Path.is_dir, _expanded(folder, parts[:at]) if at else [folder]):
        for inner, _, entries in _folders(start):
            if entries is not None:
                yield from _expanded(inner, parts[at + 1 :] or ("*",))


def _matches(pattern: Path) -> Iterator[Found]:
    # A folder's own name may have brackets.
    root = next(p for p in pattern.parents if os.path.isdir(p) or not _WILD.search(str(p)))
    parts, root = pattern.relative_to(root).parts, root.absolute()

    @functools.cache
    def results_in(folder: str) -> set[str]:
        return _results(origins.File(root / folder / result_records.NAME), f"{folder}/")

    is_store = functools.cache(_is_store)
    for path in dict.fromkeys(_expanded(root, parts)):
        if not ((is_file := _is_file(path)) or _is_store(path)):
            continue
        above, selection = (root / one for one in path.relative_to(root).parents[-2::-1]), ""
        if store := next(filter(is_store, above), None):  # As in "data/*/labels/nuclei".
            path, selection = store, path.relative_to(store).as_posix()
            if is_file or {*parts[-len(selection.split("/")) :]} <= {"*", "**"}:
                continue
        name = path.relative_to(root).as_posix()
        steps = name.split("/")
        is_result = any(
            _tidy(name) in results_in("/".join(steps[:depth]))
            for depth in range(1, len(steps))
            if steps[depth - 1] not in parts  # Else the pattern names the folder.
        )
        origin = _origin(path) if is_file else stores.Folder(path)
        yield Found(name, origin, False, is_result, selection)


def _members(path: Path) -> Iterator[Found]:
    try:
        archive = zipfile.ZipFile(path.absolute())
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole zip file. Copy or download it again.") from error
    members = [(posixpath.normpath(m.filename.replace("\\", "/")), m) for m in archive.infolist()]
    zipped, results = stores.in_zip(origins.File(path.absolute()), archive), set[str]()
    if "" in zipped or (len(zipped) == 1 and path.name.lower().endswith(stores.ZIP_ENDINGS)):
        yield Found(path.name, next(iter(zipped.values())))
        return
    for name, member in members:
        if posixpath.basename(name) == result_records.NAME:
            records = origins.ZipMember(archive, member.filename)
            results |= _results(records, name.removesuffix(result_records.NAME))
    yield from (Found(name, store, False, _tidy(name) in results) for name, store in zipped.items())
    in_stores = {member for store in zipped.values() for member in store.members.values()}
    for name, member in members:
        if not member.is_dir() and member not in in_stores:
            yield Found(
                name, origins.ZipMember(archive, member.filename), False, _tidy(name) in results
            )


def _hidden(name: str) -> bool:
    return bool(_HIDDEN.search(f"/{name}/"))


def _tidy(name: str) -> str:
    """The same text on every system: macOS stores accents apart, and names may not be UTF-8."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _in_order(files: Iterable[Found]) -> list[Found]:
    """Return the files that are neither hidden nor previews, with 2 before 10."""
    shown = (f for f in files if not (_hidden(f.name) or f.name.endswith(preview_files.ENDING)))
    tidied = (f if f.name.isascii() else f._replace(name=_tidy(f.name)) for f in shown)
    return sorted(tidied, key=lambda found: sorting.natural(found.name))
