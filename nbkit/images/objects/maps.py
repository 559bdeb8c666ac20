"""The two maps that a model learns from a label image: the foreground, and the depth.

The depth is a pixel's distance from the edge of its object, as a share of the greatest in that
object. It is 0 where two objects touch. Neither map changes when an image is flipped or turned.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbkit.images.objects.grid import neighbours
from nbkit.images.objects.numbering import UNLABELLED, boxes

CHANNELS = "foreground", "depth"
REACH = 12
"""The depth is 1 from this many pixels inwards, so that a model need not see all of an object."""
_BACKGROUND, _EDGE, _MIDDLE, _UNLABELLED = 0, 1, 254, 255
_MAPS = np.array(
    [(0, 0), *((1, depth) for depth in np.linspace(0, 1, _MIDDLE)), (np.nan, np.nan)], np.float32
)


def packed(labels: np.ndarray, spacing: Sequence[float] | None = None) -> np.ndarray:
    """Return both maps of some labels in one byte for each pixel.

    `spacing` is a pixel's length along each axis. An object does not end at the image's border,
    nor where pixels are unlabelled.
    """
    from scipy import ndimage

    sampling = np.ones(labels.ndim) if spacing is None else np.array(spacing, float)
    if len(labels) == 1 and labels.ndim > 2:  # A volume of one plane is quicker as a plane.
        return packed(labels[0], sampling[1:].tolist())[None]
    sampling /= sampling.min()
    inner, codes = labels.copy(), (labels > 0).astype(np.uint8)
    for first, second in neighbours(labels.ndim):
        touch = (labels[first] != labels[second]) & (labels[first] > 0) & (labels[second] > 0)
        inner[first][touch] = inner[second][touch] = 0
    for number, box in boxes(inner, 1):
        own = inner[box] == number
        if (within := own | (inner[box] == UNLABELLED)).all():
            codes[box][own] = _MIDDLE
            continue
        distances = ndimage.distance_transform_edt(within, sampling)[own].clip(max=REACH)
        codes[box][own] = _EDGE + np.ceil(distances / distances.max() * (_MIDDLE - _EDGE))
    codes[labels == UNLABELLED] = _UNLABELLED
    return codes


def unpacked(codes: np.ndarray) -> np.ndarray:
    """Return `packed` maps as float32 along a new last axis, with NaN where there is no label."""
    return _MAPS[codes]


def labels_of_target(maps: np.ndarray) -> np.ndarray:
    """Return the labels that a piece of true maps shows, but for single pixels where they touch."""
    from scipy import ndimage
    from skimage.segmentation import watershed

    foreground, depth = np.moveaxis(np.nan_to_num(maps), -1, 0)
    markers, _ = ndimage.label(depth > 0)
    labels = watershed(-depth, markers, mask=foreground > 0).astype(np.int32, copy=False)
    labels[np.isnan(maps[..., 0])] = UNLABELLED
    return labels
