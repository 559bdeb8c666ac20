"""Pixels that hold no measurement: finding them, and filling them in for a model."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_USUAL_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31))
"""Programs write these, or a float beyond `_HUGE`, for no data even where no tag says so."""
_HUGE = 1e19
FILL_REACH = 128
"""In an image that goes in tiles or pieces, missing data is filled from no further away, so that
each depends only on its surroundings."""


def find(
    pixels: np.ndarray,
    declared: float | None = None,
    ignore: float | None = None,
    of_whole: Callable[[], np.ndarray] | None = None,
) -> np.ndarray | None:
    """Return where stored pixels hold no data, or None if they all do.

    That is NaN, an infinity, the value that the file declares, or a usual value for the purpose
    that lies far from all others. It is also a pixel whose channels all equal `ignore`.
    If the pixels are a part of an image, `of_whole` gives its `extremes`. It is rarely called.
    """
    if ignore is not None and (equal := (pixels == ignore).all(axis=-1, keepdims=True)).any():
        others = find(pixels, declared, None, of_whole)
        return equal.repeat(pixels.shape[-1], axis=-1) if others is None else equal | others
    if pixels.dtype.kind == "u":
        missing = None if declared is None else pixels == declared
        return missing if missing is not None and missing.any() else None
    if declared is None and pixels.min() > max(_USUAL_VALUES) and pixels.max() < _HUGE:
        return None
    missing = _plainly_missing(pixels, declared)
    judged, valid = pixels, ~missing
    if of_whole is not None:
        is_usual = declared is None and np.isin(pixels, _USUAL_VALUES).any()
        if not is_usual and np.abs(pixels).max(initial=0, where=valid) <= np.float64(_HUGE):
            return missing if missing.any() else None
        valid = np.ones((judged := of_whole()).shape, bool)
    for extreme in np.min, np.max:
        value = float(extreme(judged, initial=0, where=valid))
        # A tag may hold a huge value with too few digits to match it.
        if abs(value) > _HUGE or (value in _USUAL_VALUES and declared is None):
            share = float(extreme(judged, initial=0, where=valid & (judged != value))) / value
            if share < (1e-6 if abs(value) > _HUGE else 0.5):
                missing |= pixels == value
    return missing if missing.any() else None


def _plainly_missing(pixels: np.ndarray, declared: float | None) -> np.ndarray:
    missing = ~np.isfinite(pixels)
    if declared is not None:
        with np.errstate(over="ignore"):
            missing |= pixels == pixels.dtype.type(declared)
    return missing


def extremes(pixels: np.ndarray, declared: float | None) -> np.ndarray:
    """Return the two lowest and highest values, or zeros, by which `find` judges float pixels.

    Those of an image are the extremes of those of its parts.
    """
    found, valid = [], ~_plainly_missing(pixels, declared)
    for extreme in np.min, np.max:
        value = extreme(pixels, initial=0, where=valid)
        found += [value, extreme(pixels, initial=0, where=valid & (pixels != value))]
    return np.array(found)


def carry_over(channels: np.ndarray, blend: np.ndarray, declared: float | None) -> None:
    """Mark in place the pixels of a one-channel `blend` that lack data in any of `channels`."""
    if declared is not None and (missing := find(channels, declared)) is not None:
        blend[missing.any(axis=2)] = channels[missing][0]


def filled(
    pixels: np.ndarray, missing: np.ndarray, otherwise: float, reach: int | None = None
) -> np.ndarray:
    """Return a copy in which each missing value is that of the nearest pixel with data.

    A model then sees no edge where the data ends. A channel with no data at all gets `otherwise`,
    as does a pixel with none within `reach`.
    """
    from scipy import ndimage

    result = pixels.copy()
    for plane, holes in zip(np.moveaxis(result, 2, 0), np.moveaxis(missing, 2, 0), strict=True):
        if holes.all():
            plane[...] = otherwise
        elif holes.any():
            nearest = ndimage.distance_transform_edt(holes, None, False, return_indices=True)
            rows, columns = nearest[0][holes], nearest[1][holes]
            plane[holes] = plane[rows, columns]
            if reach is not None:
                y, x = np.nonzero(holes)
                far = (y - rows) ** 2 + (x - columns) ** 2 > reach**2
                plane[y[far], x[far]] = otherwise
    return result


def avoid(image: np.ndarray, declared: float) -> None:
    """Move the values that equal `declared` to the nearest other one, in place."""
    with np.errstate(over="ignore"):
        taken = image == declared
    if not taken.any():
        return
    if image.dtype.kind == "f":
        image[taken] = np.nextafter(image[taken], image.dtype.type(declared == 0))
    else:
        image[taken] = declared + (1 if declared < np.iinfo(image.dtype).max else -1)
