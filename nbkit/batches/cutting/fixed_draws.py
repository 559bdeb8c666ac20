"""Windows that are the same each time: those of previews, and those that rank the images."""

from __future__ import annotations

import numpy as np

from nbkit.backend import Shape
from nbkit.base import random
from nbkit.batches.batches import FIXED_SEED
from nbkit.batches.cutting.cutter import Cutter
from nbkit.batches.cutting.sampler import Draw

PREVIEW_IMAGES = 32
GRID = 4
"""An image's own loss is measured on up to this many windows down and across, a slice's on two."""


def grid(cutter: Cutter) -> np.ndarray:
    """Return places from edge to edge: enough windows to cover the largest image, or `GRID`."""
    needed = np.ceil(np.max(cutter.pairs.sizes, axis=0) / cutter.span).astype(int).tolist()
    downs, acrosses = (
        [0.25, 0.75]  # The corners alone are often empty.
        if cutter.pairs.volumes.along and count > 2
        else np.linspace(0, 1 - 2**-30, min(count, GRID)).tolist()
        for count in needed
    )
    return np.array([(down, across) for down in downs for across in acrosses])


def on_image(cutter: Cutter, index: int, places: np.ndarray) -> list[Draw]:
    """Return windows at the places of a `grid` on one image, or as many on its labels.

    An image without labels has none.
    """
    which = (np.arange(len(places)) + 0.5) / len(places)
    if cutter.pairs.targets.entries[index].unlabelled:
        painting = cutter.painting
        places = painting.windows(index, which, cutter.span) if painting else places[:0]
    elif (anchors := cutter.sampler.anchors) is not None:
        places = anchors.windows(np.full(len(places), index), which, places, cutter.span)
    return [(index, down, across, 0, 0.5) for down, across in places.tolist()]


def for_preview(cutter: Cutter, count: int, size: Shape) -> list[Draw]:
    """Return the middles of evenly spaced images, and then other windows on the same ones."""
    anchors, order = cutter.sampler.anchors, np.arange(count)
    unlabelled = list(anchors.unlabelled if anchors else ())
    kept = np.delete(np.arange(len(cutter.pairs.sizes)), unlabelled)
    used = min(len(kept), count, PREVIEW_IMAGES)
    middle = len(kept) // 2 if cutter.pairs.volumes.along else 0  # A first plane is often empty.
    images = kept[(order % used * len(kept) + middle) // used]
    places = random.uniform(FIXED_SEED, random.Purpose.WINDOWS, 0, 2 * count).reshape(count, 2)
    places = 0.15 + 0.7 * places
    places[:used] = 0.5
    if anchors is not None:  # Show the rarest class.
        places = anchors.windows(images, 1 - (order + 1) / (16 * count), places, size)
    downs, acrosses = places.T.tolist()
    return list(zip(images.tolist(), downs, acrosses, [0] * count, [0.5] * count, strict=True))
