"""Keeps a GeoTIFF in its place on the earth when a model changes its grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbkit.images.formats.tiff_metadata import GEO_KEYS, PIXEL_SCALE, TIEPOINTS, TRANSFORMATION

_RASTER_TYPE, _PIXEL_IS_POINT = 1025, 2


def tags(
    geo: Mapping[int, tuple[float, ...]], scales: tuple[float, float], margins: tuple[float, float]
) -> list[tuple[Any, ...]]:
    """Return the tags for a grid `scales` times as fine, less `margins`, both down and across."""
    scale = np.array(scales[::-1])
    values = {code: np.array(numbers, float) for code, numbers in geo.items() if code != GEO_KEYS}
    keys = geo.get(GEO_KEYS, ())
    is_point = any(
        (keys[at], keys[at + 3]) == (_RASTER_TYPE, _PIXEL_IS_POINT)
        for at in range(4, len(keys) - 3, 4)
    )
    # A raster position is `origin + new / scale` in the old grid. Points count from pixel centres.
    origin = np.array(margins[::-1]) + (0.5 / scale - 0.5 if is_point else 0)
    if PIXEL_SCALE in values:
        values[PIXEL_SCALE][:2] /= scale
    if TIEPOINTS in values:
        points = values[TIEPOINTS].reshape(-1, 6)
        points[:, :2] = (points[:, :2] - origin) * scale
    if TRANSFORMATION in values:
        matrix = values[TRANSFORMATION].reshape(4, 4)
        matrix[:, 3] += matrix[:, :2] @ origin
        matrix[:, :2] /= scale
    written: list[tuple[Any, ...]] = [
        (c, "d", v.size, v.tolist(), False) for c, v in values.items()
    ]
    return written + [(GEO_KEYS, "H", len(keys), keys, False)] * bool(keys)
