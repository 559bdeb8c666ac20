"""Strokes for tests, and a slow and plain way to draw them."""

import numpy as np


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
