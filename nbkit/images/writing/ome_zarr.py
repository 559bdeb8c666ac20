"""Writes one OME-Zarr image: its pyramid, and what its group says of it."""

from __future__ import annotations

import colorsys
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.images.boxes import Box, sides_of
from nbkit.images.formats.hierarchical import ome_zarr
from nbkit.images.formats.hierarchical.ome_zarr import Grid
from nbkit.images.formats.hierarchical.zarr_arrays import Json
from nbkit.images.writing import datasets, pyramids, zarr_arrays
from nbkit.images.writing.result import ResultStack

OLDEST = "0.4"
"""Earlier versions cannot say where a pixel is, so their results have this one."""
_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
_SHRUNK_VALUES = 2**22
"""So many values of a level are read at once, to make the next."""


def write(folder: Path, result: ResultStack) -> Json:
    """Write an image's arrays into a folder, and return its attributes that OME defines."""
    axes, shape = datasets.layout(result)
    if "C" in result.source.axes and not {*"CS"} & {*axes}:
        axes, shape = f"C{axes}", (1, *shape)
    values = result.array(axes, shape)
    axes = axes.replace("S", "C").replace("Q", "Z" if result.is_part else "Q")
    # OME-Zarr has this order, with any other axis beside the channels.
    order = sorted(range(len(axes)), key=lambda i: abs("TCZYX".find(axes[i])))
    axes, shape = "".join(axes[i] for i in order), tuple(shape[i] for i in order)
    ranges = _Ranges(axes, shape)

    def full_size(box: Box) -> np.ndarray:
        return ranges.seen(box, values[tuple(box[i] for i in np.argsort(order))].transpose(order))

    described, full = _axes(result, axes)
    is_new = result.metadata.array.zarr_format == 3
    options = {"dimension_names": [axis["name"] for axis in described]} if is_new else {}
    levels, array = dict[str, Grid](), None
    source = result.metadata
    paths = ome_zarr.level_paths(source.attributes)[: len(source.pyramid)]
    for path, (sides, factors, grid) in zip(
        paths, _levels(result, axes, shape, full), strict=False
    ):
        read = full_size if array is None else functools.partial(_shrunk, array, factors, result)
        array = zarr_arrays.create(folder / path, result, axes, sides, **options)
        zarr_arrays.fill(array, read)
        levels[path] = grid
    return _attributes(result, described, levels, ranges)


def _axes(result: ResultStack, axes: str) -> tuple[list[Json], Grid]:
    """Return what is said of each axis, and where the result's pixels are."""
    before, source = result.metadata.multiscale, result.source
    described, scales, shifts = [], [], []
    for axis in axes:
        at, scale, shift = source.axes.find(axis), 1.0, 0.0
        if at >= 0 and source.series.axes[at] == axis and (axis in "CYX" or not result.is_part):
            described.append(before.axes[at] | ({"type": _TYPES[axis]} if axis in _TYPES else {}))
            scale, shift = (side[at] for side in before.grids[0])
        else:
            described.append({"name": axis.lower(), "type": _TYPES.get(axis, "other")})
        scales.append(scale / result.scale_along(axis))
        # A coordinate is that of a pixel's centre, and the result covers what its source did.
        margin = result.margins_by_axis.get(axis, 0)
        shifts.append(shift + margin * scale + (scales[-1] - scale) / 2)
    return described, Grid(tuple(scales), tuple(shifts))


def _levels(
    result: ResultStack, axes: str, shape: tuple[int, ...], full: Grid
) -> Iterator[tuple[tuple[int, ...], list[int], Grid]]:
    """Yield each level's shape, its factors from the one before, and its grid."""
    grids = result.metadata.multiscale.grids
    shapes = [level.shape for level in result.metadata.pyramid[-len(grids) :]]
    steps, rounds_down = [[1] * len(axes) for _ in shapes], False
    for (i, axis), level in itertools.product(enumerate(axes), range(1, len(shapes))):
        at = result.source.axes.find(axis)
        old, new = shapes[level - 1][at], shapes[level][at]
        if at >= 0 and old > new > 0 and (axis in "YX" or not (axis == "C" or result.is_part)):
            factor = round(grids[level].scale[at] / (grids[level - 1].scale[at] or math.inf))
            if factor < 2 or new not in (old // factor, -(-old // factor)):
                factor = max(round(old / new), 2)
            steps[level][i], rounds_down = factor, rounds_down or new * factor < old
    for factors, totals in zip(steps, np.cumprod(steps, axis=0), strict=True):
        pairs = zip(shape, factors, strict=True)
        shape = tuple(max(n // f, 1) if rounds_down else -(-n // f) for n, f in pairs)
        scale = totals * full.scale
        shift = full.translation + (scale - full.scale) / 2
        yield shape, factors, Grid(tuple(scale.tolist()), tuple(shift.tolist()))


def _shrunk(finer: Any, factors: Sequence[int], result: ResultStack, box: Box) -> np.ndarray:
    """Return a box of the level after `finer`."""
    sides = sides_of(box)
    if math.prod(sides) * math.prod(factors) <= _SHRUNK_VALUES or max(sides) == 1:
        wide = (slice(s.start * f, s.stop * f) for s, f in zip(box, factors, strict=True))
        return pyramids.shrunk(finer[tuple(wide)], factors, result)
    # Halves along the axis with the most chunks share the fewest.
    counts = [(n > 1) * n * f / c for n, f, c in zip(sides, factors, finer.chunks, strict=True)]
    axis = counts.index(max(counts))
    middle = box[axis].start + sides[axis] // 2
    halves = slice(box[axis].start, middle), slice(middle, box[axis].stop)
    boxes = ((*box[:axis], half, *box[axis + 1 :]) for half in halves)
    return np.concatenate([_shrunk(finer, factors, result, one) for one in boxes], axis)


class _Ranges:
    """The least and the greatest value of each channel, from the boxes that pass."""

    def __init__(self, axes: str, shape: tuple[int, ...]) -> None:
        self._axis = axes.find("C")
        self.count = shape[self._axis] if self._axis >= 0 else 1
        self._ends: list[list[float]] = [[] for _ in range(self.count)]

    def seen(self, box: Box, values: np.ndarray) -> np.ndarray:
        first = box[self._axis].start if self._axis >= 0 else 0
        planes = np.moveaxis(values, self._axis, 0) if self._axis >= 0 else values[None]
        for ends, plane in zip(self._ends[first:], planes, strict=False):
            if (finite := plane[np.isfinite(plane)]).size:
                ends[:] = min([float(finite.min()), *ends]), max([float(finite.max()), *ends])
        return values

    def window(self, channel: int) -> Json:
        low, high = self._ends[channel] or (0.0, 1.0)
        return {"min": low, "max": high, "start": low, "end": high}


def _attributes(
    result: ResultStack, axes: list[Json], levels: dict[str, Grid], ranges: _Ranges
) -> Json:
    before = result.metadata.attributes
    version = max(result.metadata.multiscale.version, OLDEST)
    old = ome_zarr.own(before)["multiscales"][0]
    entry: Json = {"name": old["name"]} if isinstance(old.get("name"), str) else {}
    listed = []
    for path, grid in levels.items():
        steps: list[Json] = [
            {"type": "scale", "scale": list(grid.scale)},
            {"type": "translation", "translation": list(grid.translation)},
        ]
        if version >= "0.6":
            ends = {"input": {"path": path}, "output": {"name": "intrinsic"}}
            steps = [ends | {"type": "sequence", "transformations": steps}]
        listed.append({"path": path, "coordinateTransformations": steps})
    systems = [{"name": "intrinsic", "axes": axes}]
    entry |= {"axes": axes} if version < "0.6" else {"coordinateSystems": systems}
    entry |= {"datasets": listed, "type": "nearest" if result.is_labels else "mean"}
    own: Json = {"multiscales": [entry]}
    if result.is_labels and result.dtype.kind in "iu" and result.samples == 1:
        own["image-label"] = {}
    elif omero := _omero(result, ranges):
        own["omero"] = omero
    if version > OLDEST:
        return {"ome": {"version": version} | own}
    for part in entry, own.get("image-label", {}):
        part["version"] = version
    return own


def _omero(result: ResultStack, ranges: _Ranges) -> Json | None:
    """Return how to show the channels, if the source says so of the same ones or they are new."""
    omero, channels = {}, ome_zarr.channels(result.metadata.attributes)
    names = result.source.channel_names
    channels = channels or [{"label": name} for name in names]
    if result.class_names:
        window = {"min": 0, "max": 1, "start": 0, "end": 1}
        channels = [{"label": name, "window": window} for name in result.class_names]
    elif len(channels) != ranges.count or result.samples != result.source.samples:
        if not result.is_colour:
            return None
        channels = [{"label": name} for name in ("red", "green", "blue")]
    else:
        omero = dict(ome_zarr.own(result.metadata.attributes).get("omero") or {})
        for key in "version", *["rdefs"] * (not result.same_planes):
            omero.pop(key, None)
        if not result.same_units:
            channels = [{k: v for k, v in one.items() if k != "window"} for one in channels]

    def complete(number: int, channel: Json) -> Json:
        rgb = colorsys.hsv_to_rgb(number / len(channels), len(channels) > 1, 255)
        colour = str(channel.get("color")).lstrip("#")
        if not re.fullmatch("[0-9A-Fa-f]{6}", colour):
            colour = bytes(map(round, rgb)).hex().upper()
        window = channel["window"] if isinstance(channel.get("window"), dict) else {}
        given = {key: end for key, end in window.items() if isinstance(end, int | float)}
        kept = {k: str(v) if k == "label" else v for k, v in channel.items() if v is not None}
        return {"active": True} | kept | {"color": colour, "window": ranges.window(number) | given}

    return omero | {"channels": list(itertools.starmap(complete, enumerate(channels)))}
