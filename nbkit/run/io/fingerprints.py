"""Recognises the images that were painted on, whatever they are called now."""

from __future__ import annotations

import weakref
import zlib

import numpy as np

from nbkit.batches.label_set import LabelSet

MIDDLE = 512
"""An image is recognised by its size, and by a square of this side in its middle."""
BLANK = "blank"
"""Ends the fingerprint of an image whose middle shows nothing. It is known only by its name."""

_known = weakref.WeakKeyDictionary[LabelSet, dict[str, str]]()


def fingerprint_of(label_set: LabelSet, name: str) -> str:
    """Return an image's fingerprint. Only the first call reads the image."""
    if name not in (known := _known.setdefault(label_set, {})):
        images, index = label_set.images, label_set.index(name)
        sides = images.entries[index].height, images.entries[index].width
        starts = [max(side - MIDDLE, 0) // 2 for side in sides]
        rows, columns = (slice(start, start + MIDDLE) for start in starts)
        # Only which pixels exceed their neighbours, as other images may change its bit depth.
        pixels = images.stored_window([index], (rows, columns))[0][..., 0]
        order = np.greater(pixels[:, 1:], pixels[:, :-1])
        middle = f"{zlib.crc32(order.tobytes()):08x}" if order.any() else BLANK
        known[name] = "{}x{}:{}".format(*sides, middle)
    return known[name]


def present_name(label_set: LabelSet, name: str, fingerprint: str) -> str | None:
    """Return what an image is called now, if it is there and has not changed."""
    entries = label_set.images.entries
    alike = [e.name for e in entries if fingerprint.startswith(f"{e.height}x{e.width}:")]
    for candidates in [name] * (name in alike), [] if fingerprint.endswith(BLANK) else alike:
        same = [each for each in candidates if fingerprint_of(label_set, each) == fingerprint]
        if len(same) == 1:
            return same[0]
    return None
