"""The two maps that a model learns from a label image: the foreground, and the depth.

The depth is a pixel's distance from the edge of its object, as a share of the greatest in that
object. It is 0 where two objects touch. Neither map changes when an image is flipped or turned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nbkit.images.boxes import Box, sides_of, widened, within
from nbkit.images.objects import grid
from nbkit.images.objects.numbering import CRUMB_REACH, UNLABELLED, boxes, numbered

CHANNELS = "foreground", "depth"
REACH = 12
"""The depth is 1 from this many pixels inwards, so that a model need not see all of an object."""
MARGINS, WINDOW_PIXELS = (REACH, 28, 64, 256), 2**22
"""The labels are read so far around a box: the first always, and the others in so many pixels."""
_BACKGROUND, _EDGE, _MIDDLE, _UNLABELLED = 0, 1, 254, 255
_MAPS = np.array(
    [(0, 0), *((1, depth) for depth in np.linspace(0, 1, _MIDDLE)), (np.nan, np.nan)], np.float32
)


def packed(
    labels: np.ndarray, spacing: Sequence[float] | None = None, box: Box | None = None
) -> np.ndarray:
    """Return both maps of some labels, or of a box of them, in one byte for each pixel.

    `spacing` is a pixel's length along each axis. An object does not end at the image's border,
    nor where pixels are unlabelled.
    """
    from scipy import ndimage

    sampling = np.ones(labels.ndim) if spacing is None else np.array(spacing, float)
    if len(labels) == 1 and labels.ndim > 2:  # A volume of one plane is quicker as a plane.
        return packed(labels[0], sampling[1:].tolist(), box and box[1:])[None]
    sampling /= sampling.min()
    inner, codes = labels.copy(), (labels > 0).astype(np.uint8)
    for first, second in grid.neighbours(labels.ndim):
        touch = (labels[first] != labels[second]) & (labels[first] > 0) & (labels[second] > 0)
        inner[first][touch] = inner[second][touch] = 0
    if box:
        inner[(inner > 0) & ~np.isin(inner, inner[box])] = 0
    for number, around in boxes(inner, 1):
        own = inner[around] == number
        if (inside := own | (inner[around] == UNLABELLED)).all():
            codes[around][own] = _MIDDLE
            continue
        distances = ndimage.distance_transform_edt(inside, sampling)[own].clip(max=REACH)
        codes[around][own] = _EDGE + np.ceil(distances / distances.max() * (_MIDDLE - _EDGE))
    codes[labels == UNLABELLED] = _UNLABELLED
    return codes[box or ...]


def packed_box(
    read: Callable[[Box], np.ndarray], box: Box, shape: Sequence[int], spacing: Sequence[float]
) -> np.ndarray:
    """Return the `packed` maps in a box of a volume, given the values of any window of its labels.

    The window grows until it holds all of each object in the box. If it cannot, the maps are still
    those of the whole for an object that reaches a depth of `REACH` in it.
    """
    steps = np.divide(spacing, min(spacing[shape[0] == 1 :]))
    windows = [
        widened(box, np.ceil(margin / steps).astype(int) + CRUMB_REACH, shape) for margin in MARGINS
    ]
    for window in windows[:1] + [w for w in windows[1:] if np.prod(sides_of(w)) <= WINDOW_PIXELS]:
        labels, inner = numbered(read(window)), within(box, window)
        is_cut = np.zeros(labels.max(initial=0) + 2, bool)
        for layers in grid.cuts(window, shape, CRUMB_REACH):
            is_cut[labels[layers]] = True
        is_cut[[0, UNLABELLED]] = False
        if not is_cut[labels[widened(inner, CRUMB_REACH, labels.shape)]].any():
            break
    return packed(labels, spacing, inner)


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
