"""The layout, the chunks and the attributes of a result that is an array in HDF5 or Zarr."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbkit.images.boxes import Box, cells, whole_box
from nbkit.images.formats.hierarchical import datasets
from nbkit.images.formats.hierarchical.datasets import Attributes
from nbkit.images.writing.result import ResultStack

PIECE_BYTES = 2**24
_STATISTICS = r"min|max|mean|median|std|var|sum|minimum|maximum|hist.*|checksum|hash|md5|sha\d*|crc"
_OF_VALUES = (
    r"d?range|minmaxrange|window|contrast|display|lut|colou?r.*|palette|fill.*|nodata|missing|"
    r"slope|intercept|factor|gain|bits?|dtype|type|class|subclass"
)
_OF_CHANNELS = r"channels?|wavelengths?|dyes?|interlace"
_OF_PLACE = (
    r"shape|.*size|dim.*|width|height|depth|res|resolution|spacing|scales?|offset|origin|roi|"
    r"extent|translat.*|transform.*|affine|pixel.*|voxel.*|n?slices|n?frames|[dn][xyz]"
)
_FLAGS = {"c": 1, "z": 2, "y": 2, "x": 2, "t": 8}
"""The kinds of axes, as ilastik numbers them."""


def layout(result: ResultStack) -> tuple[str, tuple[int, ...]]:
    """Return the axes and the shape to write. Each axis stays where the source has it."""
    source = result.source
    if result.same_planes or result.is_part:
        return result.layout(channels_last=source.series.is_bare)
    size = dict(zip("YX", result.stored_size, strict=True))
    pairs = zip(source.axes, source.series.shape, strict=True)
    sides = [(axis, size.get(axis, length)) for axis, length in pairs]
    place = min(source.axes.find(axis) % (len(sides) + 1) for axis in "ZYX")
    if source.image_axes[2:]:
        del sides[place := source.image_axes[2]]
    elif source.series.is_bare and source.axes == source.series.axes:
        place = len(sides)
    if result.samples > 1:
        is_last = result.is_colour or result.alpha or "C" in dict(sides)
        sides.insert(len(sides) if is_last else place, ("CS"[is_last], result.samples))
    if stretch := result.stretch:
        if stretch.axis not in dict(sides):
            sides.insert([axis for axis, _ in sides].index("Y"), (stretch.axis, 1))
        length, at = max((n, i) for i, (axis, n) in enumerate(sides) if axis == stretch.axis)
        sides[at] = stretch.axis, length * result.count // source.count
    return "".join(axis for axis, _ in sides), tuple(length for _, length in sides)


def chunks(result: ResultStack, axes: str, shape: Sequence[int]) -> tuple[int, ...] | None:
    """Return the source's chunks for a `layout`, or None if it has none."""
    if (stored := result.source.series.chunks) is None:
        return None
    if axes != result.source.axes:
        by_axis = dict(zip(result.source.axes, stored, strict=True))
        stored = tuple(by_axis.get(axis, 4 if axis == "S" else 1) for axis in axes)
    return tuple(map(min, stored, shape))


def boxes(shape: Sequence[int], chunks: Sequence[int] | None, itemsize: int) -> Iterator[Box]:
    """Yield boxes of whole chunks that cover an array. Without chunks they follow in C order."""
    sides = list(chunks or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        sides[axis] *= max(PIECE_BYTES // (math.prod(sides) * itemsize), 1)
        if sides[axis] < shape[axis]:
            break
        sides[axis] = shape[axis]
    return (box for _, box in cells(whole_box(shape), sides, shape))


def still_true(result: ResultStack, attributes: Attributes) -> dict[str, Any]:
    """Return the attributes of a source or its group, but for those that may no longer hold."""
    source, stale = result.source, [_STATISTICS]
    stale += [_OF_VALUES] * (not result.same_units)
    stale += [_OF_CHANNELS] * (not result.same_units or result.samples != source.samples)
    stale += [_OF_PLACE] * bool(not result.same_size or result.stretch or result.is_part)
    stale += ["shape"] * (not result.same_planes)

    def holds(key: str) -> bool:
        if key in ("scale_factor", "add_offset"):  # netCDF's and xarray's, which are of values.
            return result.same_units
        words = re.findall(r"[A-Z]?[a-z\d]+|[A-Z\d]+(?![a-z])", key)
        return not any(re.fullmatch("|".join(stale), word, re.I) for word in words)

    return {key: value for key, value in attributes.items() if holds(key)}


def attributes(result: ResultStack, before: Attributes, axes: str, key: str) -> dict[str, Any]:
    """Return a result's attributes, given its source's and the axes of its `layout`.

    If the axes are not the source's and no attribute names them, they are put under `key`.
    """
    source, series = result.source, result.source.series
    after = still_true(result, before)
    naming = [each for each in datasets.AXIS_KEYS if each in before]
    after |= {each: before[each] for each in naming}
    said, sides = series.voxel_size() and datasets.calibration(before, series.axes), {}
    if said:
        stated = dict(zip(series.axes, source.axes, strict=True))
        letters = {axis: stated.get(axis, axis) for axis in said.sides}
        sides = {own: said.sides[axis] / result.scale_along(own) for axis, own in letters.items()}
        if said.key != "axistags":
            values = [sides.get(axis, 1.0) for axis in letters.values()]
            has_every_axis = len(values) > len(re.sub("[^ZYX]", "", series.axes))
            if has_every_axis and said.key != "element_size_um":
                values = [sides.get(axis, 1.0) for axis in axes]
            is_same = values == list(said.sides.values())
            after[said.key] = before[said.key] if is_same else values
    is_new = axes != series.axes
    letters_of = ["" if axis in "QI" else axis.lower() for axis in axes]
    for each in (naming or [key]) if is_new else ():
        is_one_word = np.size(before.get(each, ())) == 1
        after[each] = axes.lower() if is_one_word else letters_of
    if "axistags" in before and (is_new or not result.same_size or result.stretch):
        tags = [
            {"key": own, "typeFlags": _FLAGS.get(own, 64), "description": ""}
            | {"resolution": sides.get(axis, 0) if said and said.key == "axistags" else 0}
            for axis, own in zip(axes, axes.lower().replace("s", "c"), strict=True)
        ]
        after["axistags"] = json.dumps({"axes": tags})
    return after | ({"channel_names": list(result.class_names)} if result.class_names else {})
