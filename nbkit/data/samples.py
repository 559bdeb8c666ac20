"""Real photos that need no download."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from nbkit.data.find import get_images
from nbkit.data.images import ImageSet

# Photos in scikit-image's wheel that it lists as CC0 or public domain; docs/data.md has the
# credits. The order makes `split` hold out colour photos first, which are nicer to watch.
NAMES = (
    "astronaut.png",
    "brick.png",
    "coffee.png",
    "camera.png",
    "grass.png",
    "gravel.png",
    "chelsea.png",
    "rocket.jpg",
    "hubble_deep_field.jpg",
    "retina.jpg",
)


def sample_images(mode: str = "RGB") -> ImageSet:
    """Ten photos, CC0 or in the public domain."""
    spec = importlib.util.find_spec("skimage")  # Finds the files without the slow import.
    if spec is None or spec.origin is None:
        raise ImportError("The sample photos come with scikit-image: pip install scikit-image")
    folder = Path(spec.origin).parent / "data"
    return get_images([folder / name for name in NAMES], mode)
