"""What the task "segment" chooses for images that have no masks, and so are painted on."""

from __future__ import annotations

from typing import Any

from nbkit.batches import Crops
from nbkit.images import ImageSet
from nbkit.nn import UNet
from nbkit.nn.losses import ColourPrior
from nbkit.presets.earlier_run import EarlierRun
from nbkit.presets.sizes import Defaults

DEFAULTS = Defaults(0, 40, 8, 1.5e-3)
"""For the small model of images. A step takes milliseconds, so that a stroke shows at once."""
EMA = 0.99
WARMUP = 0.1
"""In epochs. The rate then stays, as nobody knows when the last stroke will come."""
PRIOR_WEIGHT = 2


def is_asked_for(task: str, source: Any, targets: Any) -> bool:
    """Return whether these arguments of `preset` start a run without masks."""
    has_own = isinstance(source, ImageSet) and source.targets is not None
    return task == "segment" and targets is None and not has_own


def network(data: Crops) -> UNet:
    """Return a U-Net that sees some 40 pixels across. A larger one learns strokes by heart.

    It has no BatchNorm, whose statistics jump from one small batch of strokes to the next.
    """
    inputs, classes = data.x_shape[-1], len(data.classes or ())
    width = 16 if max(inputs, classes) <= 8 else 32
    return UNet([width, width, 2 * width], classes)


def loss() -> dict[Any, float]:
    return {"cross_entropy": 1, ColourPrior(): PRIOR_WEIGHT}


def others(
    every: ImageSet, pairs: ImageSet, used: list[ImageSet | None], earlier: EarlierRun | None
) -> ImageSet | None:
    """Return those of `every` image that a run has not `used`, but can be painted on.

    The `pairs` that it chose from tell the channels. An earlier run keeps to its own images.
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
