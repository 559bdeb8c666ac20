"""A run's data as JSON: enough to notice that it has changed, and to find its files again.

Under "content" is all that the batches depend on. Under "place" is where the files were.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import weakref
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import checks, code
from nbkit.batches.arrays import Arrays
from nbkit.batches.batches import Batches, are_equal
from nbkit.batches.crops import Crops
from nbkit.batches.cutting import sampler
from nbkit.batches.labelled_images import LabelledImages
from nbkit.batches.layout import leaves, written
from nbkit.batches.preprocessing import Preprocessing
from nbkit.images import digests, origins, stores
from nbkit.images.cache import Cache
from nbkit.images.parts import names_of, selected
from nbkit.images.sets import samples
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry

Json = dict[str, Any]
_REBUILT = {"Crops": Crops, "LabelledImages": LabelledImages}
_SETS = {"images": "images", "targets": "targets", "unlabelled": "images without masks"}


class DataNeededError(ValueError):
    pass


_described: weakref.WeakKeyDictionary[Batches, bytes] = weakref.WeakKeyDictionary()


def compressed(data: Batches) -> bytes:
    """Return the manifest as compressed JSON. It is made once, unless a file could not be read."""
    if (packed := _described.get(data)) is not None:
        return packed
    described = _describe(data)
    packed = zlib.compress(json.dumps(described, separators=(",", ":")).encode(), 1)
    sets = [described["content"].get(role) or {"entries": []} for role in _SETS]
    if all(entry[1] is not None for images in sets for entry in images["entries"]):
        _described[data] = packed
    return packed


def unpacked(packed: bytes) -> Json:
    return json.loads(zlib.decompress(packed))


def _describe(data: Batches) -> Json:
    content: Json = data._description() | data.constructor_arguments()
    if (transform := data.preprocessing.transform) is not None:
        content["transform"] = code.name_of(transform)
    if isinstance(data, Arrays):
        sides = {"x": data.x} | ({} if data.y is None else {"y": data.y})
        for (side, *path), array in leaves(sides).items():
            content[written(side, tuple(path))] = _array_hash(array)
    if not isinstance(data, Crops | LabelledImages):
        return {"content": content, "place": None}
    sets = {"images": data.images, "targets": data.images.targets}
    sets["unlabelled"] = data.unlabelled if isinstance(data, Crops) else None
    present = {role: images for role, images in sets.items() if images is not None}
    content |= {"sampler": sampler.VERSION} | {
        r: content_of(images) for r, images in present.items()
    }
    places = {role: _place(images) for role, images in present.items()}
    return {
        "content": content,
        "place": places if type(data) in _REBUILT.values() and all(places.values()) else None,
    }


def _array_hash(array: np.ndarray) -> str:
    whole = digests.of_array(array)
    is_large = array.nbytes > digests.LARGE_BYTES
    return f"{digests.of_array(array, whole=False)}:{whole}" if is_large else whole


def _hashes(files: list[origins.Origin]) -> list[str | None]:
    wholes = digests.of_origins(files)
    arrays = (o.array.size * 4 for o in files if isinstance(o, origins.Decoded))
    has_large_files = sum(origin.nbytes() for origin in files) > digests.LARGE_BYTES
    if not has_large_files and max(arrays, default=0) <= digests.LARGE_BYTES:
        return wholes
    return [
        f"{digests.of_origin(origin, whole=False)}:{whole}"
        if whole and (has_large_files or isinstance(origin, origins.Decoded))
        else whole
        for origin, whole in zip(files, wholes, strict=True)
    ]


def _is_same(stored: str | None, now: str | None) -> bool:
    """Return whether two hashes agree, as far as the stored one goes.

    The hash of large data is that of some samples, a colon, and that of the whole. A stored one may
    end before the colon.
    """
    return stored in (now, now and now.partition(":")[0])


def content_of(images: ImageSet) -> Json:
    """Return the names, hashes and sizes of a set's images, and how they are read."""
    files = list(dict.fromkeys(entry.origin for entry in images.entries))
    if changed := _changed(images.entries):
        checks.warn(
            f"{changed[0]} and {len(changed) - 1} other files have been written to since they were "
            "read. If their pixels changed, this run cannot be replayed exactly."
        )
    hashes = dict(zip(files, _hashes(files), strict=True))
    entries = [
        [e.name, hashes[e.origin], e.page, e.height, e.width, e.channels, *_rare_fields(e)]
        for e in images.entries
    ]
    content: Json = {"mode": images.mode, "entries": entries}
    content |= {"axes": images.axes} if images.axes else {}
    as_pictures = images.mode == "native" and not images.as_planes
    return content | ({"as_planes": False} if as_pictures else {})


def _changed(entries: Sequence[Entry]) -> list[str]:
    """Return the name of the first image of each file that was written to after it was indexed."""
    firsts = {entry.origin: entry.name for entry in entries[::-1]}
    return [name for origin, name in firsts.items() if origin.has_changed()][::-1]


def _rare_fields(entry: Entry) -> list[Any]:
    """Return an entry's later fields, as far as any is in use."""
    fields = [entry.is_deep, entry.flipped, entry.unlabelled, entry.top, entry.left]
    if entry.top is not None:
        return fields
    return fields[: 3 if entry.unlabelled else 2 if entry.is_deep or entry.flipped else 0]


def _place(images: ImageSet) -> Json | None:
    files = [entry.origin.location() for entry in images.entries]
    known = [file for file in files if file is not None]
    if len(known) < len(files):
        return None
    sets = {e.origin: None for e in images.entries if isinstance(e.origin, origins.Joined)}
    parts: dict[origins.Joined, list[Any]] = {s: [p.location() for p in s.parts] for s in sets}
    every = itertools.chain(known, *parts.values())
    root = Path(os.path.commonpath(list({os.path.dirname(path) for path, _ in every})))
    skipped = len(os.path.join(root, ""))  # `relative_to` would take most of the time.

    def listed(places: list[tuple[Path, str | None]]) -> list[list[str | None]]:
        return [[path.as_posix()[skipped:], member] for path, member in places]

    joined = [{"parts": listed(own), "layout": one.layout} for one, own in parts.items()]
    return ({"joined": joined} if joined else {}) | {
        "root": None if samples.is_folder(root) else str(root),
        "files": [
            [*file, *names_of(entry.origin)]
            for file, entry in zip(listed(known), images.entries, strict=True)
        ],
        "making": images.lineage,
        "strict": images.strict,
        "cache_bytes": images.cache.budget,
    }


def rebuild(manifest: Json, label: str, types: Mapping[str, Any], units: Preprocessing) -> Batches:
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
    settings = {k: v for k, v in content.items() if k not in ("type", "sampler", "counts", *sets)}
    settings |= {"unlabelled": sets["unlabelled"]} if "unlabelled" in sets else {}
    if (name := settings.get("transform")) is not None:
        if types.get(name) is None:
            raise TypeError(
                f"The file needs your transform {name}: pass types=[{', '.join(types)}]."
            )
        settings["transform"] = types[name]
    settings["normalize"] = units
    return _REBUILT[content["type"]](images, **settings)


def _images(content: Json, place: Json, label: str) -> ImageSet:
    root = samples.folder() if place["root"] is None else Path(place["root"])
    find = stores.finder()

    @functools.cache
    def origin(name: str, member: str | None) -> origins.Origin:
        if not (path := root / name).exists():
            raise FileNotFoundError(
                f"This run's image {path} is missing. If the images have moved, read them "
                f"from their new place and pass Run.load(path, {label}=...)."
            )
        return find(path, member)

    joined = {
        tuple(one["parts"][0]): origins.Joined(
            tuple(origin(*part) for part in one["parts"]), origins.PlaneLayout(*one["layout"])
        )
        for one in place.get("joined", [])
    }

    @functools.cache
    def part(name: str, member: str | None, *names: str) -> origins.Origin:
        return joined.get((name, member)) or selected(origin(name, member), names)

    entries = [
        Entry(name, part(*file), *numbers)
        for (name, _, *numbers), file in zip(content["entries"], place["files"], strict=True)
    ]
    cache = Cache(place["cache_bytes"])
    options: Json = {name: content.get(name) for name in ("axes", "as_planes")}
    options |= {"strict": place["strict"], "lineage": place["making"]}
    return ImageSet(entries, content["mode"], cache, {}, **options)


def differences(stored: Json | None, now: Json | None, label: str) -> list[str]:
    """How two descriptions differ, in words. A file's name and place do not matter."""
    if stored is None or now is None:
        return [] if stored is now else [f"{label} was {'not ' * (stored is None)}given before"]
    found = []
    before, after = stored["content"], now["content"]
    for key in dict.fromkeys([*before, *after]):
        old, new = before.get(key), after.get(key)
        if key in _SETS and old and new:
            found += _image_differences(old, new, f"{label}'s {_SETS[key]}")
        elif key == "means":  # Transforms may round differently on another machine.
            if old and new and len(old) == len(new) and not np.allclose(old, new, 1e-4, 1e-6):
                found.append(f"{label}'s samples changed")
        elif key == "held":  # The arrays and files of a Dataset, each with a count and a hash.
            found += [
                f"{label}'s {name} changed"
                for name, (count, digest) in (new or {}).items()
                if (old or {}).get(name, [None])[0] == count and old[name][1] != digest
            ]
        elif key in ("x", "y") and isinstance(new, str) and _is_same(old, new):
            continue
        elif old != new and key.startswith("x[") and None in (old, new):
            found.append(f"{label}'s {key} is {'new' if old is None else 'gone'}")
        elif old != new and key.partition("[")[0] in ("x", "y", *_SETS):
            found.append(f"{label}'s {key} changed")
        elif old != new:
            found.append(f"{label}'s {key} was {old!r} and is now {new!r}")
    return found


def _is_same_entry(old: list[Any], new: list[Any]) -> bool:
    # No hash means that the file was out of reach when the run was saved.
    return (old[1] is None or _is_same(old[1], new[1])) and old[2:] == new[2:]


def _image_differences(old: Json, new: Json, label: str) -> list[str]:
    if old["mode"] != new["mode"]:
        return [f"{label} were read as {old['mode']!r} and are now {new['mode']!r}"]
    if old.get("axes") != new.get("axes"):
        return [f"{label} had axes={old.get('axes')!r} and now have {new.get('axes')!r}"]
    if len(old["entries"]) == len(new["entries"]) and all(
        map(_is_same_entry, old["entries"], new["entries"])
    ):
        return []
    before, after = ({entry[0]: entry for entry in side["entries"]} for side in (old, new))
    changes = {
        "changed": [n for n in before if n in after and not _is_same_entry(before[n], after[n])],
        "gone": [name for name in before if name not in after],
        "new": [name for name in after if name not in before],
    }
    listed = [
        f"{what}: {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if names[3:] else "")
        for what, names in changes.items()
        if names
    ]
    return [f"{label} differ ({'; '.join(listed) or 'in their order'})"]


def why_batches_differ(data: Batches, step: int, seed: int) -> list[str]:
    """Return the likely reasons why a batch is not what it was when it was first made."""
    sets = [] if data.image_set is None else filter(None, [data.image_set, data.image_set.targets])
    entries = [entry for images in sets for entry in images.entries]
    if changed := list(dict.fromkeys(_changed(entries))):
        more = f" and {len(changed) - 3:,} more" * (len(changed) > 3)
        return [f"files have changed since they were read: {', '.join(changed[:3])}{more}"]
    if data.tensor_forms is not None:
        is_pure = are_equal(data.batch_arrays(step, seed), data.batch_arrays(step, seed))
        return ["the Dataset's samples have changed" if is_pure else "the Dataset is impure"]
    reasons = []
    if (transform := data.preprocessing.transform) is not None:
        name = f"the transform {code.name_of(transform)}"
        if not are_equal(data.batch_arrays(step, seed), data.batch_arrays(step, seed)):
            return [f"{name} is impure: it must take all its random numbers from its rng"]
        reasons.append(f"{name} reads a value that has changed")
    if data.image_set is None or any(entry.origin.location() is None for entry in entries):
        reasons.append("the data's arrays have been changed in place")
    return reasons
