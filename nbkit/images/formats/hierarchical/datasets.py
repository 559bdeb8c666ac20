"""What the attributes and the name of an array in an HDF5 file or a Zarr group say of it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import sorting
from nbkit.images.formats import npy
from nbkit.images.formats.series import Ambiguity, Colour, ReadBox, Series
from nbkit.images.formats.voxels import VoxelSize

Attributes = Mapping[str, Any]
AXIS_KEYS = (
    "axistags",
    "DIMENSION_LABELS",
    "dimension_names",
    "_ARRAY_DIMENSIONS",
    "axis_names",
    "axes",
)
"""The attributes that may name each axis."""
_WORDS = {
    "X": r"x|width|col(umn)?s?|lon(gitude)?|easting",
    "Y": r"y|height|rows?|lat(itude)?|northing",
    "Z": r"z|depth|slices?|planes?",
    "T": r"t|time(points?)?|frames?",
    "C": r"c\^?|ch|channels?|bands?",
    "S": r"s|rgba?",
}
_TABLE_SIDE = 8
"""An array with only one side longer than this is a table or a matrix."""
_LEVEL = re.compile(r"(?i)(?:^|(?<=/))((?:s|scale|level|res(?:olution)?)?[ _]?)(\d+)(?=/|$)")


class Calibration(NamedTuple):
    """An attribute that gives the size of a voxel."""

    key: str
    sides: dict[str, float]
    """By the letters of the axes, in the attribute's order."""
    unit: str


def text(value: Any) -> str:
    """Return an attribute as text, whether it is stored as that, as bytes, or letter by letter."""
    items = np.ravel(value).tolist()
    if not all(isinstance(item, bytes) for item in items):
        return "".join(map(str, items))
    try:
        return b"".join(items).decode()
    except UnicodeDecodeError:
        return b"".join(items).decode("latin-1")


def _tags(attributes: Attributes) -> list[dict[str, Any]]:
    """Return what ilastik says of each axis."""
    with suppress(KeyError, ValueError, TypeError):
        return [dict(tag) for tag in json.loads(text(attributes["axistags"]))["axes"]]
    return []


def _named_axes(attributes: Attributes, rank: int) -> str | None:
    for key in filter(attributes.__contains__, AXIS_KEYS):
        words = [text(word) for word in np.ravel(attributes[key])]
        if key == "axistags":
            words = [str(tag.get("key")) for tag in _tags(attributes)]
        elif len(words) == 1:
            words = list(re.sub(r"\W", "", words[0]))
        axes = "".join(
            next((a for a, forms in _WORDS.items() if re.fullmatch(forms, word, re.I)), "Q")
            for word in words
        )
        named = axes.replace("Q", "")
        if len(axes) == rank and len({*named}) == len(named) and {*"YX"} <= {*named}:
            return axes
    return None


def _sides(attributes: Attributes, key: str) -> list[float]:
    with suppress(KeyError, ValueError, TypeError):
        return np.ravel(attributes[key]).astype(float).tolist()
    return []


def calibration(attributes: Attributes, axes: str) -> Calibration | None:
    """Return the size of a voxel of an array with these axes, if its meaning is sure."""
    if len(sides := _sides(attributes, "element_size_um")) in (2, 3):
        by_axis = dict(zip("ZYX"[-len(sides) :], sides, strict=True))
        return Calibration("element_size_um", by_axis, "µm")
    spatial = re.sub("[^ZYX]", "", axes)
    units = [attributes[key] for key in ("unit", "units") if key in attributes]
    unit = {text(each) for each in np.ravel(units[0] if units else "")}
    for key in "resolution", "voxel_size":
        sides = _sides(attributes, key)
        letters = axes if len(sides) == len(axes) == len({*axes}) else spatial
        by_axis = dict(zip(letters, sides, strict=False))
        # Some programs list X first, whatever the array's order. Square pixels confirm the order.
        if len(sides) == len(letters) and by_axis["Y"] == by_axis["X"] and len(unit) == 1:
            return Calibration(key, by_axis, unit.pop())
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        by_axis = {tag["key"].upper(): float(tag["resolution"]) for tag in _tags(attributes)}
        named = json.loads(text(attributes.get("axis_units", "{}")))
        if by_axis["X"] and len(unit := {named.get(axis.lower(), "") for axis in spatial}) == 1:
            return Calibration("axistags", by_axis, unit.pop())
    return None


def series(
    shape: tuple[int, ...], dtype: np.dtype, read: ReadBox, attributes: Attributes, **described: Any
) -> Series:
    """Return the series of a dataset. `described` has further fields of that."""
    found = npy.unnamed_axes(shape, dtype, read)
    if axes := _named_axes(attributes, len(shape)):
        if axes.find("S") < len(axes) - 1 or shape[-1] > 4:  # A scene, or a sample of a batch.
            axes = axes.replace("S", "Q")
        colour = Colour.of_samples(shape[-1] if "S" in axes else 1)
        is_picture = "S" in axes or len(axes) == 2
        found = replace(found, axes=axes, colour=colour if is_picture else None)
        found = replace(found, ambiguity=None, is_bare=False)
    else:
        found = _as_volume(found, attributes)
    size = None
    if not (found.is_bare and found.ambiguity) and (said := calibration(attributes, found.axes)):
        size = VoxelSize.of([*map(said.sides.get, "ZYX")], [said.unit] * 3)
    names = tuple(map(text, np.ravel(attributes.get("channel_names", ()))))
    described = {"voxel_size": lambda: size, "channel_names": lambda: names} | described
    return replace(found, is_dataset=True, **described)


def _as_volume(bare: Series, attributes: Attributes) -> Series:
    """Return the series of an array without named axes, as a volume if its voxels have depth."""
    said, rank = calibration(attributes, "ZYX"), len(bare.shape) - bool(bare.colour)
    if said is None or "Z" not in said.sides or rank < 3:
        return bare
    if bare.colour:
        return replace(bare, axes=f"{bare.axes[:-4]}ZYXS", is_bare=False)
    ambiguity = None
    if math.prod(bare.shape[:-3]) > 1:
        more = "T" * (rank - 4)
        ambiguity = Ambiguity(
            f"an array of shape {bare.shape} does not say whether it has channels",
            f"axes='{more}CZYX' for channels first, '{more}ZCYX' for channels after the slices or "
            f"'{more}TZYX' for none",
        )
    return replace(bare, axes="ZYX".rjust(rank, "Q"), ambiguity=ambiguity, is_bare=False)


def mark_extras(found: Sequence[Series]) -> list[Series]:
    """Return a file's datasets, 2 before 10. Tables and pyramids' small levels need naming."""
    shapes = {one.name: one.shape for one in found}

    def is_extra(one: Series) -> bool:
        if one.shape and sorted(one.shape)[-2] <= _TABLE_SIDE:
            return True
        return any(
            _is_reduced(one.shape, shapes.get(f"{one.name[: m.start(2)]}0{one.name[m.end() :]}"))
            for m in _LEVEL.finditer(one.name)
        )

    ordered = sorted(found, key=lambda one: sorting.natural(one.name))
    return [replace(one, by_name_only=True) if is_extra(one) else one for one in ordered]


def _is_reduced(shape: Sequence[int], full: Sequence[int] | None) -> bool:
    """Return whether two or more sides are those of `full` over a whole number, and none is not."""
    if full is None or len(shape) != len(full):
        return False
    smaller = [(n, whole) for n, whole in zip(shape, full, strict=True) if n != whole]
    return len(smaller) > 1 and all(abs(w / max(round(w / n), 2) - n) < 1 for n, w in smaller)
