"""The two sizes of each preset, which of them a run takes, and how they shrink for little data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import checks, files
from nbkit.batches.cutting.image_pairs import usable_sizes
from nbkit.images import ImageSet
from nbkit.presets.earlier_run import EarlierRun
from nbkit.run.control.placement import training_device
from nbkit.run.io import label_file

SMALL, LARGE = "small", "large"
MODEL_SIZES = "auto", SMALL, LARGE


class Defaults(NamedTuple):
    steps: int
    size: int
    batch_size: int
    learning_rate: float = 2e-3
    depth: int | None = None
    """The number of slices in a crop, if that does not follow the voxel size."""
    wdecay: float = 0.0
    """AdamW's, if it is not 0."""
    full_pixels: int | None = None
    """In place of `FULL_PIXELS`."""


TASKS = {
    "autoencode": {SMALL: Defaults(10_000, 32, 8), LARGE: Defaults(40_000, 96, 32, 5e-4)},
    "denoise": {SMALL: Defaults(20_000, 32, 8), LARGE: Defaults(40_000, 96, 32, 5e-4)},
    "upscale": {SMALL: Defaults(15_000, 16, 8), LARGE: Defaults(40_000, 48, 32, 5e-4)},
    "pairs": {SMALL: Defaults(8_000, 48, 8), LARGE: Defaults(20_000, 96, 16, 5e-4)},
    "self-denoise": {SMALL: Defaults(20_000, 48, 8), LARGE: Defaults(20_000, 64, 16, 1e-3)},
    "segment": {SMALL: Defaults(2_000, 64, 8), LARGE: Defaults(10_000, 128, 16, 1e-3)},
    "instances": {SMALL: Defaults(5_000, 64, 8, 4e-3), LARGE: Defaults(20_000, 128, 16, 1e-3)},
    "classify": {SMALL: Defaults(3_000, 64, 32), LARGE: Defaults(20_000, 160, 64, 1e-3)},
}
VOLUMES = {
    "autoencode": {
        SMALL: Defaults(20_000, 32, 2, depth=4),
        LARGE: Defaults(40_000, 96, 4, 5e-4, 8),
    },
    "denoise": {SMALL: Defaults(15_000, 20, 2), LARGE: Defaults(20_000, 48, 4, 5e-4)},
    "upscale": {SMALL: Defaults(30_000, 16, 2, depth=4), LARGE: Defaults(30_000, 48, 4, 5e-4, 8)},
    "pairs": {SMALL: Defaults(12_000, 20, 2), LARGE: Defaults(15_000, 48, 4, 5e-4)},
    "self-denoise": {SMALL: Defaults(5_000, 20, 2), LARGE: Defaults(20_000, 32, 4, 1e-3)},
    "segment": {SMALL: Defaults(3_000, 32, 2), LARGE: Defaults(10_000, 80, 2, 1e-3)},
    # A million voxels hold only some dozens of objects, which a network soon learns by heart.
    "instances": {
        SMALL: Defaults(4_500, 32, 2, 4e-3, wdecay=0.5, full_pixels=2**23),
        LARGE: Defaults(20_000, 80, 2, 1e-3),
    },
}
"""Without a `depth`, `size` is the side of a cube with as many voxels as a crop."""
FINE_TUNING = Defaults(3_000, 224, 32, 1e-3)
FULL_PIXELS = {SMALL: 2**20, LARGE: 2**24}
"""With fewer training pixels than this, the default length shrinks."""
FEWEST_LARGE_STEPS = 500


def defaults_for(task: str, model_size: str, along: str | None) -> Defaults:
    """Return the defaults for images, or for volumes along an axis."""
    return (VOLUMES if along else TASKS)[task][model_size]


def default_steps(task: str, model_size: str, images: ImageSet, defaults: Defaults) -> int:
    """Return how long to train. A large model could learn few images by heart, so it gets less."""
    steps, images = defaults.steps, images.labelled()
    if task == "classify":
        return steps_to_classify(defaults, len(images))
    pixels = sum(entry.height * entry.width for entry in images.entries)
    share = min(pixels / (defaults.full_pixels or FULL_PIXELS[model_size]), 1)
    if model_size == LARGE:
        return int(round(max(steps * share, FEWEST_LARGE_STEPS), -2))
    return int(round(steps * max(math.sqrt(share), 0.1), -2))


def steps_to_classify(defaults: Defaults, images: int) -> int:
    """Return the steps of 60 epochs, or of 10 for a user's model, within limits."""
    epochs, fewest = (10, 100) if defaults is FINE_TUNING else (60, 400)
    return int(np.clip(round(epochs * images / defaults.batch_size, -2), fewest, defaults.steps))


def choose(
    model_size: Any, options: Mapping[str, Any], earlier: EarlierRun | None = None
) -> tuple[str, str]:
    """Return the size and the default precision for a run with these arguments of `Run`.

    A run that its directory holds already keeps both, on whatever device it goes on.
    """
    model_size = checks.choice("preset: model_size", model_size, MODEL_SIZES)
    if earlier is not None:
        recipe, directory = earlier.recipe, options["directory"]
        found = LARGE if recipe["model"].get("name") == LARGE else SMALL
        if model_size in ("auto", found):
            return found, recipe["precision"]
        if not label_file.read(files.as_path("directory", directory)):  # They go to the new run.
            raise ValueError(
                f"{directory} holds a different run, which does not have model_size="
                f"{model_size!r}. Nothing was changed. Use another directory."
            )
    if model_size == SMALL:
        return SMALL, "fp32"
    device = training_device(options.get("device", "auto"), options.get("on"))
    if not device.is_gpu:
        return LARGE if model_size == LARGE else SMALL, "fp32"
    return LARGE, "bf16" if device.has_bfloat16 else "fp32"


def crop_size(images: ImageSet, scale: int, preferred: int, stride: int) -> int:
    """Return `preferred`, or a smaller side if that would leave out much of the data."""
    sizes = -(-np.array(usable_sizes(images, scale)) // stride)
    sides, areas = sizes.min(axis=1), sizes.prod(axis=1)
    side = max(
        s for s in {0, *sides.clip(0, preferred)} if areas[sides >= s].sum() >= 0.9 * areas.sum()
    )
    return max(int(min(sides.min(), side) if 2 * sides.min() >= side else side), 1)
