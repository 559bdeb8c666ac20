"""Made-up nuclei in images or calibrated stacks, each with its own number."""

import numpy as np

from tests.support.files import write

SPACING = 2
"""Slices are so many pixels apart."""


def balls(shape, radius=5, seed=0, apart=2.4):
    """Return a noisy 8-bit image and its labels. Centres lie at least `apart` radii apart."""
    rng, spacing = np.random.default_rng(seed), np.array([SPACING, 1, 1][-len(shape) :])
    places, centres = np.moveaxis(np.indices(shape), 0, -1) * spacing, []
    for centre in rng.random((200, len(shape))) * shape * spacing:
        if all(np.linalg.norm(centre - other) > apart * radius for other in centres):
            centres.append(centre)
    distances = np.stack([np.linalg.norm(places - centre, axis=-1) for centre in centres]) / radius
    labels = np.where(distances.min(axis=0) < 1, distances.argmin(axis=0) + 1, 0)
    light = np.where(labels > 0, 200 - 70 * distances.min(axis=0) ** 2, 30)
    return rng.normal(light, 10).clip(0, 255).astype(np.uint8), labels.astype(np.uint16)


def write_balls(folder, shape, count=3, **options):
    """Fills the folders nuclei and labels, and returns the labels."""
    tags = {"imagej": True, "resolution": (4, 4)}
    tags["metadata"] = {"axes": "ZYX"[-len(shape) :], "unit": "um", "spacing": SPACING / 4}
    pairs = [balls(shape, seed=seed, **options) for seed in range(count)]
    for number, pair in enumerate(pairs):
        for name, pixels in zip(("nuclei", "labels"), pair, strict=True):
            write(folder / f"{name}/well_{number}.tif", pixels, **tags)
    return [labels for _, labels in pairs]
