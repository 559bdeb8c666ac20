"""Gathers a set's images by the files that they are in."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from nbkit.images import parts
from nbkit.images.origins import Origin
from nbkit.images.sets import names
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry


def file_name(entry: Entry) -> str:
    """Return the name of an image's file, without any scene, dataset or page."""
    part = "".join(parts.names_of(entry.origin))
    return re.sub(rf"(/{re.escape(part)})?(\[\d+\])?\Z", "", entry.name, count=1)


def entries_by_file(images: ImageSet) -> dict[str, list[Entry]]:
    """Return a set's images under the name of each file.

    Those of a file have one origin, which holds the scenes or datasets that the set has of it.
    """
    files = defaultdict[Origin, list[Entry]](list)
    for entry in images.entries:
        files[parts.whole_of(entry.origin)].append(entry)
    found = {}
    for whole, own in files.items():
        if type(own[0].origin) is parts.Part:
            found[file_name(own[0])] = _in_one_part(images, whole, own)
        else:
            found[names.split_page(own[0].name)[0] if len(own) > 1 else own[0].name] = own
    return found


def _in_one_part(images: ImageSet, whole: Origin, entries: list[Entry]) -> list[Entry]:
    own = defaultdict[str, list[Entry]](list)
    for entry in entries:
        own[parts.names_of(entry.origin)[0]].append(entry)
    part = parts.Part(whole, tuple(name for name in parts.by_name(whole) if name in own))
    joined, first = list[Entry](), 0
    for name in part.names:
        joined += [replace(entry, origin=part, page=first + entry.page) for entry in own[name]]
        first += len(images.pages_of(own[name][0]))
    return joined
