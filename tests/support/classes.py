"""Folders of images in classes that a small network tells apart within a hundred steps."""

from pathlib import Path

import numpy as np
from PIL import Image


def pattern(kind, rng, shape):
    """Noisy stripes across, stripes down or dots, as floats in 0..1."""
    y, x = np.mgrid[: shape[0], : shape[1]] / np.reshape(shape, (2, 1, 1)) * rng.uniform(15, 30)
    down, across = np.sin(y + 6 * rng.random()), np.sin(x + 6 * rng.random())
    values = [down, across, down * across][kind % 3]
    return (0.5 + 0.25 * values[..., None] + rng.normal(0, 0.15, (*shape, 3))).clip(0, 1)


def write(folder, counts=None, seed=0, shape=None):
    """Write so many images of each class, by default in mixed sizes, and return the folder."""
    rng, folder = np.random.default_rng(seed), Path(folder)
    for kind, (name, count) in enumerate(
        (counts or {"across": 10, "down": 10, "spots": 10}).items()
    ):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            values = pattern(kind, rng, shape or rng.integers(20, 40, 2))
            Image.fromarray((255 * values).astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder
