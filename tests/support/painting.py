"""Strokes for tests, runs to paint on, and a slow and plain way to draw strokes."""

import numpy as np

import nbkit as nk
from nbkit.run import view_of
from tests.support import small

FIRST = [(0, 2, [(3, 3), (4, 20)]), (1, 1.5, [(15, 5), (18.5, 22.25)])]
SECOND = [(1, 3, [(10, 10)]), (None, 1, [(0, 10), (20, 10)])]
THIRD = [(0, 2, [(20, 2), (12, 6)])]


def crops(images=None, names=("background", "cell"), **arguments):
    images = small.pictures() if images is None else images
    classes = {"classes": list(range(len(names))), "class_names": names}
    return nk.Crops(images, 8, 4, sampling="labels", steps_per_epoch=5, **classes, **arguments)


def run(data=None, optimizer=None, width=4, **arguments):
    """Return a run without masks, unless the data has some."""
    data = data or crops()
    model = nk.Sequential(nk.Conv(width, 3), nk.ReLU(), nk.Conv(len(data.classes), 1))
    return nk.Run(model, data, optimizer or nk.Adam(1e-2), loss="cross_entropy", **arguments)


def labels(run):
    """Return the labels in force, as each was given to `label`."""
    return [
        (name, [(value, radius, list(points)) for value, radius, points in strokes])
        for _, name, strokes in view_of(run).overrides.labels
    ]


def drawn(mask, strokes):
    """Return a copy of a mask with strokes on it, by every pixel's distance to every segment."""
    mask, pixels = mask.copy(), np.stack(np.indices(mask.shape), axis=-1)
    for value, radius, points in strokes:
        points = np.array(points, float)
        for a, b in zip(points, [*points[1:], points[-1]], strict=True):
            along = np.clip((pixels - a) @ (b - a) / ((b - a) @ (b - a) or 1), 0, 1)
            distances = np.linalg.norm(pixels - a - along[..., None] * (b - a), axis=-1)
            mask[distances <= radius + 1e-9] = -1 if value is None else value
    return mask


def random_strokes(rng, shape, on_grid=False, count=6):
    """Return strokes of two classes and the eraser. Each starts on the image, and may leave it."""
    strokes = []
    for _ in range(count):
        first = rng.uniform(0, np.subtract(shape, 1))
        points = np.cumsum([first, *rng.normal(0, 9, (rng.integers(4), 2))], axis=0)
        points, radius = points.round(0 if on_grid else 5), rng.uniform(1, 6)
        value = [0, 1, 1, None][rng.integers(4)]
        strokes.append((value, round(radius, 0 if on_grid else 5), list(map(tuple, points))))
    return strokes
