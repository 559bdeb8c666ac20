"""A run's data as JSON: enough to notice that it has changed, and to find its files again.

Under "content" is all that the batches depend on. Under "place" is where the files were.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import weakref
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import checks, code
from nbkit.data import origins, sampler, samples
from nbkit.data.arrays import Arrays
from nbkit.data.cache import Cache
from nbkit.data.crops import Crops
from nbkit.data.images import Entry, ImageSet
from nbkit.data.pixels import stored
from nbkit.data.preprocessing import Preprocessing
from nbkit.data.source import Batches

Json = dict[str, Any]

WHOLE_BYTES = 2**30
"""A larger set is hashed from samples of each file, which takes seconds and not hours."""


class DataNeededError(ValueError):
    pass


_described: weakref.WeakKeyDictionary[Batches, bytes] = weakref.WeakKeyDictionary()


def compressed(data: Batches) -> bytes:
    """Return the manifest as compressed JSON. It is made once, unless a file could not be read."""
    if (packed := _described.get(data)) is not None:
        return packed
    described = _describe(data)
    packed = zlib.compress(json.dumps(described, separators=(",", ":")).encode(), 1)
    sets = [described["content"].get(role) or {"entries": []} for role in ("images", "targets")]
    if all(entry[1] is not None for images in sets for entry in images["entries"]):
        _described[data] = packed
    return packed


def unpacked(packed: bytes) -> Json:
    return json.loads(zlib.decompress(packed))


def _describe(data: Batches) -> Json:
    content: Json = data._description() | data._settings()
    if (transform := data._preprocessing.transform) is not None:
        content["transform"] = code.name_of(transform)
    if isinstance(data, Arrays):
        content |= {"x": _array_hash(data.x), "y": _array_hash(data.y)}
    if not isinstance(data, Crops):
        return {"content": content, "place": None}
    sets = {"images": data.images, "targets": data.images.targets}
    present = {role: images for role, images in sets.items() if images is not None}
    content |= {"sampler": sampler.VERSION} | {
        r: content_of(images) for r, images in present.items()
    }
    places = {role: _place(images) for role, images in present.items()}
    return {
        "content": content,
        "place": places if type(data) is Crops and all(places.values()) else None,
    }


def _array_hash(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    every = -(-array.nbytes // WHOLE_BYTES)
    rows = max(2**24 * len(array) // array.nbytes, 1) * every
    for start in range(0, len(array), rows):
        digest.update(np.ascontiguousarray(array[start : start + rows : every]).tobytes())
    return digest.hexdigest()[:16]


def origin_hash(origin: origins.Origin, whole: bool) -> str | None:
    if isinstance(origin, origins.Decoded):
        array = origin.array
        return _array_hash(stored(array, "An array") if array.ndim <= 3 else array)
    if isinstance(origin, origins.Member):  # The archive has a checksum already.
        member = origin.archive.NameToInfo.get(origin.member)
        return f"{member.CRC:08x}{member.file_size:x}" if member else None
    if isinstance(origin, origins.Copy) and origin.checksum is not None:
        return origin.checksum
    try:
        with origin.open() as file:
            size = file.seek(0, os.SEEK_END)
            digest = hashlib.sha256(str(size).encode())
            for start in [0] if whole else [0, size // 2, max(size - 8192, 0)]:
                file.seek(start)
                digest.update(file.read(-1 if whole else 8192))
    except OSError:
        return None
    return digest.hexdigest()[:16]


def content_of(images: ImageSet) -> Json:
    """Return the names, hashes and sizes of a set's images, and how they are read."""
    files = list(dict.fromkeys(entry.origin for entry in images._entries))
    whole = sum(origin.nbytes() for origin in files) <= WHOLE_BYTES
    if changed := [e.name for e in images._entries if e.origin.has_changed()]:
        checks.warn(
            f"{changed[0]} and {len(changed) - 1} other files have been written to since they were "
            "read. If their pixels changed, this run cannot be replayed exactly."
        )
    hashes = {origin: origin_hash(origin, whole) for origin in files}
    entries = [
        [e.name, hashes[e.origin], e.page, e.height, e.width, e.channels] for e in images._entries
    ]
    return {"mode": images.mode, "entries": entries} | (
        {"axes": images.axes} if images.axes else {}
    )


def _place(images: ImageSet) -> Json | None:
    files = [entry.origin.location() for entry in images._entries]
    known = [file for file in files if file is not None]
    if len(known) < len(files):
        return None
    root = Path(os.path.commonpath(list({os.path.dirname(path) for path, _ in known})))
    skipped = len(os.path.join(root, ""))  # `relative_to` would take most of the time.
    return {
        "root": None if samples.is_folder(root) else str(root),
        "files": [[path.as_posix()[skipped:], member] for path, member in known],
        "making": images._lineage,
        "strict": images.strict,
        "cache_bytes": images._cache.budget,
    }


def rebuild(manifest: Json, label: str, types: Mapping[str, Any], units: Preprocessing) -> Crops:
    """Return the data, from the files that it was read from and in the units that were stored."""
    content, place = manifest["content"], manifest["place"]
    if place is None:
        raise DataNeededError(
            f"This run's {label} ({content['type']}) did not come from files alone. Make it again "
            f"and pass it: Run.load(path, {label}=...)."
        )
    sets = {role: _images(content[role], place[role], label) for role in place}
    images = sets["images"]
    images.targets = sets.get("targets")
    settings = {k: v for k, v in content.items() if k not in ("type", "sampler", *sets)}
    if (name := settings.get("transform")) is not None:
        if types.get(name) is None:
            raise TypeError(
                f"The file needs your transform {name}: pass types=[{', '.join(types)}]."
            )
        settings["transform"] = types[name]
    settings["normalize"] = units
    return Crops(images, **settings)


def _images(content: Json, place: Json, label: str) -> ImageSet:
    root = samples.folder() if place["root"] is None else Path(place["root"])
    archive = functools.cache(zipfile.ZipFile)

    @functools.cache
    def origin(name: str, member: str | None) -> origins.Origin:
        if not (path := root / name).is_file():
            raise FileNotFoundError(
                f"This run's image {path} is missing. If the images have moved, read them "
                f"from their new place and pass Run.load(path, {label}=...)."
            )
        return origins.File(path) if member is None else origins.Member(archive(path), member)

    entries = [
        Entry(name, origin(*file), *numbers)
        for (name, _, *numbers), file in zip(content["entries"], place["files"], strict=True)
    ]
    cache = Cache(place["cache_bytes"])
    options = {"axes": content.get("axes"), "strict": place["strict"], "lineage": place["making"]}
    return ImageSet(entries, content["mode"], cache, {}, **options)


def differences(stored: Json | None, now: Json | None, label: str) -> list[str]:
    """How two descriptions differ, in words. A file's name and place do not matter."""
    if stored is None or now is None:
        return [] if stored is now else [f"{label} was {'not ' * (stored is None)}given before"]
    found = []
    before, after = stored["content"], now["content"]
    for key in dict.fromkeys([*before, *after]):
        old, new = before.get(key), after.get(key)
        if key in ("images", "targets") and old and new:
            found += _image_differences(old, new, f"{label}'s {key}")
        elif key == "means":  # Transforms may round differently on another machine.
            if old and new and not np.allclose(old, new, 1e-4, 1e-6):
                found.append(f"{label}'s samples changed")
        elif old != new and key in ("x", "y", "targets", "images"):
            found.append(f"{label}'s {key} changed")
        elif old != new:
            found.append(f"{label}'s {key} was {old!r} and is now {new!r}")
    return found


def _image_differences(old: Json, new: Json, label: str) -> list[str]:
    if old["mode"] != new["mode"]:
        return [f"{label} were read as {old['mode']!r} and are now {new['mode']!r}"]
    if old.get("axes") != new.get("axes"):
        return [f"{label} had axes={old.get('axes')!r} and now have {new.get('axes')!r}"]
    # No hash means that the file was out of reach when the run was saved.
    if len(old["entries"]) == len(new["entries"]) and all(
        a[1] in (None, b[1]) and a[2:] == b[2:]
        for a, b in zip(old["entries"], new["entries"], strict=True)
    ):
        return []
    before, after = ({name: rest for name, *rest in side["entries"]} for side in (old, new))
    changes = {
        "changed": [name for name in before if name in after and before[name] != after[name]],
        "gone": [name for name in before if name not in after],
        "new": [name for name in after if name not in before],
    }
    listed = [
        f"{what}: {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if names[3:] else "")
        for what, names in changes.items()
        if names
    ]
    return [f"{label} differ ({'; '.join(listed) or 'in their order'})"]
