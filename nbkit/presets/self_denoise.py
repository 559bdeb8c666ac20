"""What "self-denoise" chooses from the noise in the images."""

from __future__ import annotations

import math
import statistics
from typing import Any

from nbkit.backend import Shape
from nbkit.base import checks
from nbkit.batches import Crops
from nbkit.images import ImageSet
from nbkit.images.units import noise_correlation, survey
from nbkit.presets.earlier_run import EarlierRun
from nbkit.presets.sizes import Defaults

MOST_SHARPNESS = 0.06
"""Up to this `sharpness`, diagonal crops lose less detail than they gain."""
MOST_STRIPES = 0.1
EARLIER_DEFAULTS = Defaults(10_000, 32, 8)
"""Those of version 0.2, which a run that it stored needs to go on."""


def supervision(images: ImageSet, size: Shape, earlier: EarlierRun | None) -> dict[str, Any]:
    """Return the arguments with which `Crops` makes the targets. An earlier run keeps its own."""
    if earlier and earlier.data.get("self_supervised"):
        return {k: earlier.data.get(k, False) for k in ("self_supervised", "simulate_noise")}
    count = noise_correlation.sample_size(max(e.height * e.width for e in images.entries))
    found = [
        noise_correlation.sharpness(pixels, images.has_windows(entry))
        for entry, pixels in survey.decoded(images, count)
    ]
    sharpness = statistics.median([value for value in found if not math.isnan(value)] or [math.inf])
    is_diagonal = sharpness <= MOST_SHARPNESS and size[-2] == size[-1]
    return {"self_supervised": "diagonal" if is_diagonal else True, "simulate_noise": True}


def check_for_stripes(data: Crops) -> None:
    """Warn of noise that reaches further than "self-denoise" can follow it."""
    found = data.window_cutter.pairs.simulated.sampled_noise()
    striped = {name: n.stripes for name, n in found.items() if n and n.stripes > MOST_STRIPES}
    if striped:
        name = max(striped, key=striped.__getitem__)
        checks.warn(
            f"In {len(striped)} of the {len(found)} images that were measured, such as {name}, the "
            f"noise has long stripes ({striped[name]:.0%} of its variance). The model weakens "
            "them, but broad ones stay, and faint lines of the scene that run the same way are "
            "weakened too. If you can, take the stripes out first, or train on pairs of images."
        )
