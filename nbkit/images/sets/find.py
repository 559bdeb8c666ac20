"""Finds images in folders, globs, zips and lists, and indexes them from their headers."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbkit.base import checks, progress
from nbkit.images import origins, stores
from nbkit.images.axes import Stack, checked_axes
from nbkit.images.cache import DEFAULT_BYTES, Cache
from nbkit.images.formats.pictures import preview_files
from nbkit.images.formats.pictures.pillow import pixels_of
from nbkit.images.formats.series import ONE_FRAME, Decoding, UnknownFormatError
from nbkit.images.pixels import MODES, own_copy
from nbkit.images.sets import listing, names, ome_sets, selection, unread
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.images.sets.lineage import Lineage
from nbkit.images.sets.listing import Found
from nbkit.images.sets.skipping import A_RESULT, describe, leave_out, list_skipped

_LONG_REASON = 100
"""A reason of more letters, such as a list of datasets, is given only for the first file."""
_FOR_SETS = "give all the set's files, or pass axes='ZYX' to take each file's pages as they are"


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
            files, bytes, PIL images or arrays. A path may go on into a file, to choose among its
            scenes, wells or datasets, as in "a.h5/raw" or "data/*.lif/Series 2".
        mode: "RGB", or "L" for one channel. "auto" keeps grey as one channel, colour as three, and
            all measured channels. "native" does too, and takes any plane that may be a measurement
            as one without a warning. "labels" is for masks whose values are class numbers.
        axes: A letter for each axis of the files or arrays, as in "ZYX" or "TCYX", overriding
            their tags. C gives channels, S colours, and any other letter separate images.
        strict: Raise for a file that cannot be read or is ambiguous, where otherwise it warns.
        cache_bytes: How much memory decoded images may take, at their files' bit depth.

    Example:
        >>> np.save("stack.npy", np.zeros((5, 32, 32), np.uint16))
        >>> nk.get_images("stack.npy", "auto", axes="ZYX")
        <ImageSet: 5 images, auto>
    """
    return _reported(source, mode, axes, strict, cache_bytes, ())


def _reported(
    source: Any, mode: str, axes: str | None, strict: bool, cache_bytes: int, apart: Sequence[Path]
) -> ImageSet:
    mode = checks.choice("get_images: mode", mode, MODES)
    images = index(source, mode, checked_axes("get_images: axes", axes), cache_bytes, apart=apart)
    images.strict = checks.flag("get_images: strict", strict)
    leave_out(images.skipped, strict)
    _report_ambiguities(images)
    return images


def _report_ambiguities(images: ImageSet) -> None:
    """Warn, once for each cause, of files that can be read in more than one way."""
    files: dict[str, list[str]] = {}
    for entry in images.entries:
        stack = images.page_of(entry).stack
        if entry.origin.series[0].has_more_frames:
            if images.strict:
                raise ValueError(f"{entry.name} {ONE_FRAME}.")
            files.setdefault(ONE_FRAME, []).append(entry.name)
        in_memory = isinstance(entry.origin, origins.Decoded)
        settled = images.mode == "native" and (stack.series.colour or in_memory)
        is_mask = (
            images.mode == "labels"
            and stack.colour
            and stack.axes[-1] == "S"
            and stack.samples == 4
        )
        ambiguity = stack.ambiguity or (stack.ambiguity_if_blended if images.mode == "L" else None)
        if entry.page or not ambiguity or settled or is_mask:
            continue
        name = entry.name.removesuffix("[0]")
        if images.strict and not (stack.is_probably_rgba or ambiguity.if_blended):
            raise ValueError(f"{name} is ambiguous, since {ambiguity}.")
        taken = "a picture" if stack.colour else f"{stack.channels}-channel measurements"
        files.setdefault(f"is read as {taken}, but {ambiguity}", []).append(name)
    for name, doubt in images._doubts.items():
        if images.strict:
            raise ValueError(f"{name} {doubt}: {_FOR_SETS}.")
        files.setdefault(f"{doubt}: {_FOR_SETS}", []).append(name)
    for text, (name, *more) in itertools.islice(files.items(), 3):
        checks.warn(f"{name}{f', like {len(more)} more,' * bool(more)} {text}.")


def index(source: Any, mode: str, axes: str | None, cache_bytes: int, **options: Any) -> ImageSet:
    """Return a source's images without warnings, or raise for none. `options` are for `scan`."""
    images, _ = scan(source, mode, axes, cache_bytes, **options)
    if not images:
        where = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the source"
        detail = "Give a folder with JPEG, PNG, TIFF or WebP files, or try nk.sample_images()."
        if skipped := images.skipped:
            most = 1 if min(map(len, skipped.values())) > _LONG_REASON else 5
            detail = f"Could not read {list_skipped(skipped, most)}."
        raise ValueError(f"No images in {where}. {detail}")
    return images


def scan(
    source: Any,
    mode: str,
    axes: str | None,
    cache_bytes: int,
    apart: Sequence[Path] = (),
    join: bool = True,
) -> tuple[ImageSet, list[str]]:
    """Return the images, which may be none, and the names of the files that are no images.

    Files under the folders in `apart` are passed over. Without `join`, the files of an OME-TIFF
    set that hold one channel each are read by themselves.
    """
    cache = Cache(int(checks.number("get_images: cache_bytes", cache_bytes, at_least=0)))
    entries: dict[str, list[Entry]] = {}
    skipped: dict[str, str] = {}
    others: dict[str, origins.Origin] = {}
    previews: dict[str, str] = {}
    decoding = Decoding.LABELS if mode == "labels" else Decoding.ON_WHITE
    found = list(_find(source, decoding, axes))
    kept = [item for item in found if not _is_under(item.origin, apart)] if apart else found
    named = _with_own_names(kept)
    beside = {item.name.rpartition("/")[2] for item in kept}

    @contextmanager
    def reporting(name: str, item: Found) -> Iterator[None]:
        try:
            yield
        except preview_files.PreviewError as error:
            previews[name] = str(error)
        except Exception as error:  # Decoders raise all kinds of errors on damaged files.
            if reason := _why_left_out(item, error, beside):
                skipped[name] = reason
            else:
                others[name] = item.origin

    def add(item: Found) -> None:
        chosen = {}
        with reporting(item.name, item):
            chosen = selection.chosen(item.name, item.origin, item.selection)
        for name, origin in chosen.items():
            with reporting(name, item):
                entries[name] = _index(name, origin, mode, axes)

    for item in _with_progress([item for item in named if not item.is_result]):
        add(item)
    results = [item for item in named if item.is_result]
    if entries:
        skipped |= {item.name: A_RESULT for item in results}
    else:  # A folder of nothing but results is meant as it is.
        for item in _with_progress(results):
            add(item)
    # Among other images, those of a report are passed over without a word.
    meant = {item.name for item in named if item.is_named or not entries}
    skipped |= {name: reason for name, reason in previews.items() if name in meant}
    doubts = {}
    if axes is None:
        companions = {name: o for name, o in others.items() if name.endswith(ome_sets.COMPANION)}
        sets = ome_sets.OmeSets(
            {name: own[0].origin for name, own in entries.items()}, companions, join
        )
        skipped, doubts = skipped | sets.refused, sets.doubts
        for parts, origin in sets.joined.items():
            entries |= {name: [] for name in parts}
            add(Found(parts[0], origin))
    lineage = _lineage(source, mode, axes) if len(kept) == len(found) else None
    usable = [entry for name, own in entries.items() if name not in skipped for entry in own]
    images = ImageSet(usable, mode, cache, skipped, axes=axes, lineage=lineage)
    images._doubts = doubts
    return images, list(others)


def _with_own_names(found: Sequence[Found]) -> list[Found]:
    """Number the files that have the name of an earlier one, unless they are other parts of it."""
    taken, seen, named = {item.name for item in found}, Counter[str](), []
    firsts: dict[origins.Origin, Found] = {}
    for item in found:
        if (first := firsts.get(item.origin)) and first.selection != item.selection:
            named.append(first._replace(selection=item.selection))
            continue
        seen[item.name] += 1
        if seen[item.name] > 1:
            numbered = (names.numbered(item.name, n) for n in itertools.count(seen[item.name]))
            item = item._replace(name=next(name for name in numbered if name not in taken))
            taken.add(item.name)
        named.append(item)
        firsts.setdefault(item.origin, item)
    return named


def _why_left_out(found: Found, error: Exception, beside: set[str]) -> str | None:
    """Return why a file cannot be read, or None if it is no image and nobody took it for one."""
    if not isinstance(error, UnknownFormatError | OSError):
        return describe(error)
    try:
        reason = unread.why(found.name, found.origin, beside)
    except (OSError, ValueError) as failure:
        return describe(failure)
    return reason or (describe(error) if found.is_named else None)


def _is_under(origin: origins.Origin, folders: Sequence[Path]) -> bool:
    location = origin.location()
    return location is not None and any(map(location[0].is_relative_to, folders))


def _with_progress(found: list[Found]) -> Iterable[Found]:
    if len(found) < 200:  # Not worth loading tqdm for.
        return found
    return progress.bar(len(found), iterable=found, desc="reading headers", unit="file", delay=1.5)


def _lineage(source: Any, mode: str, axes: str | None) -> Lineage | None:
    options = ({} if mode == "RGB" else {"mode": mode}) | ({"axes": axes} if axes else {})
    sources = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(item, str | os.PathLike) for item in sources):
        return None
    paths = [str(Path(item).expanduser().absolute()) for item in sources]
    return ["files", paths if sources is source else paths[0], options]


def as_images(
    source: Any, mode: str = "RGB", axes: str | None = None, apart: Sequence[Path] = ()
) -> ImageSet:
    """Return a set as it is, or else `get_images` without the files under `apart`."""
    if isinstance(source, ImageSet):
        return source
    images = _reported(source, mode, axes, False, DEFAULT_BYTES, apart)
    # `get_pairs` will leave the same files out.
    images.lineage = _lineage(source, mode, images.axes)
    return images


def _index(name: str, origin: origins.Origin, mode: str, axes: str | None) -> list[Entry]:
    pages = origin.pages(axes, as_planes=MODES[mode] is None)
    entries = []
    for number, (stack, position) in enumerate(pages):
        if position == 0 and stack.colour is None:
            _check_measured(stack, mode)
        label, channels = name if len(pages) == 1 else f"{name}[{number}]", MODES[mode]
        size = stack.height, stack.width, channels or stack.channels
        entries.append(Entry(label, origin, number, *size, bool(stack.series.at_eight_bits)))
    return entries


def _check_measured(stack: Stack, mode: str) -> None:
    """Raise if reading in this mode would blend or drop measured channels."""
    is_unclear = stack.ambiguity and not stack.series.colour
    if mode == "labels" and (is_unclear or stack.channels not in (1, 3)):
        raise ValueError(
            f"its shape {stack.series.shape} is read as {stack.channels} channels, but labels have "
            "none: if those are slices, pass axes=, such as 'ZYX', or to a preset 'ZCYX' if the "
            "images have channels"
        )
    if is_unclear and mode != "native":
        raise ValueError(f"{stack.ambiguity}. For channels last, mode='native' will do as well")
    if MODES[mode] and stack.channels not in ((1,) if mode == "L" else (1, 3)):
        raise ValueError(
            f"it has {stack.channels} channels: use mode='native' or 'auto' to keep these "
            "measurements, or axes= if they are something else"
        )


def _find(source: Any, decoding: Decoding, axes: str | None, position: int = 0) -> Iterator[Found]:
    unnamed = f"image {position}"
    if isinstance(source, str | os.PathLike):
        yield from listing.on_disk(Path(source).expanduser())
    elif isinstance(source, bytes | bytearray | memoryview):
        yield Found(unnamed, stores.if_zipped(origins.Bytes(bytes(source))))
    elif isinstance(source, Image.Image):
        name = Path(getattr(source, "filename", "")).name or unnamed
        yield Found(name, origins.Decoded(np.ascontiguousarray(pixels_of(source, decoding))))
    elif isinstance(source, np.ndarray) and (source.ndim != 4 or len(axes or "") == 4):
        yield Found(unnamed, origins.Decoded(own_copy(source, unnamed, axes)))
    elif not isinstance(source, np.ndarray) and (
        len(getattr(source, "shape", ())) > 1 or hasattr(source, "create_group")
    ):  # Going through it would give its rows, or its members' names.
        raise TypeError(
            f"get_images takes no {type(source).__name__}. Give its path, such as 'a.h5/raw' or "
            "'a.zarr', which keeps its axes and voxel size, or else a NumPy array."
        )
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
    return Found(name, stores.if_zipped(origins.Bytes(data)))
