"""What the task "segment" chooses for images that have no masks, and so are painted on."""

from __future__ import annotations

from typing import Any

from nbkit.images import ImageSet
from nbkit.presets.earlier_run import EarlierRun

EMA = 0.97


def others(
    every: ImageSet, pairs: ImageSet, used: list[ImageSet | None], earlier: EarlierRun | None
) -> ImageSet | None:
    """Return those of `every` image that a run with masks has not `used`, but can be painted on.

    `pairs` are those that have a mask. An earlier run keeps to the images that it had.
    """
    taken = {entry.name for part in filter(None, used) for entry in part.entries}
    channels = max(entry.channels for entry in pairs.entries)
    fitting = {channels, 1} if channels == 3 and every.mode == "auto" else {channels}
    known: Any = every.names
    if earlier is not None:
        known = [name for name, *_ in earlier.data.get("unlabelled", {}).get("entries", [])]
    free = set(known) - taken
    kept = [i for i, e in enumerate(every.entries) if e.name in free and e.channels in fitting]
    return every[kept] if kept else None
