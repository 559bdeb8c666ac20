"""Small files that pass for large ones."""

import numpy as np
import pytest
import tifffile

from nbkit.batches.cutting import visits, whole_pairs
from nbkit.images import mosaic, origins
from nbkit.images.units import census


@pytest.fixture
def all_is_large(monkeypatch):
    """Have a plane of over 4,000 pixels read in small windows, and refuse to read it whole."""
    monkeypatch.setattr(mosaic, "LARGE_PLANE", 4000)
    monkeypatch.setattr(origins, "MOST_PIXELS", 4000)
    monkeypatch.setattr(census, "TILE", 32)
    monkeypatch.setattr(visits, "FLAT_CELL", (1, 32, 32))
    monkeypatch.setattr(visits, "DEEP_CELL", (4, 32, 32))
    monkeypatch.setattr(whole_pairs, "LARGE_BOX", {2: (64, 80), 3: (12, 80, 112)})


def scene(depth=(), sides=(150, 200), seed=0):
    """Return 16-bit counts of discs of two kinds, with their mask of 0, 1 and 2."""
    rng, mask = np.random.default_rng(seed), np.zeros(sides, np.uint8)
    rows, columns = np.indices(sides)
    for number, (y, x) in enumerate(rng.random((mask.size // 700, 2)) * sides):
        mask[np.hypot(rows - y, columns - x) < 6] = 1 + number % 2
    mask = np.broadcast_to(mask, (*depth, *sides)).copy()
    return np.uint16(10_000 + 9000.0 * mask + rng.normal(0, 600, mask.shape)), mask


def tiled(path, array):
    axes = {"axes": "ZYX"[-array.ndim :]}
    tifffile.imwrite(
        path, array, photometric="minisblack", tile=(48, 48), compression="zlib", metadata=axes
    )
    return path


def watch_boxes(monkeypatch):
    """Return a list that gets the number of pixels in each box that is read from now on."""
    sizes, box = [], origins.Origin.box

    def watched(*arguments):
        sizes.append((pixels := box(*arguments))[..., 0].size)
        return pixels

    monkeypatch.setattr(origins.Origin, "box", watched)
    return sizes
