"""What an OME-Zarr image says of its axes, its pyramid and its channels, through ngff-zarr."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from typing import Any, NamedTuple

import numpy as np

from nbkit.images.formats.extra import library
from nbkit.images.formats.hierarchical.zarr_arrays import Json
from nbkit.images.formats.series import FormatError
from nbkit.images.formats.voxels import VoxelSize

_STAND_IN = {"zarr_format": 2, "dtype": "|u1", "shape": [1], "chunks": [1], "order": "C"} | {
    "compressor": None,
    "filters": None,
    "fill_value": 0,
}


class Grid(NamedTuple):
    """Where the pixels of one level are: the centre of the first, and the step along each axis."""

    scale: tuple[float, ...]
    translation: tuple[float, ...]


class Multiscale(NamedTuple):
    version: str
    axes: list[Json]
    """Each has a name, and perhaps a type and a unit."""
    grids: list[Grid]

    @property
    def letters(self) -> str:
        """The axes as a `Series` names them. The last ones in space are rows and columns."""
        names = [axis["name"].upper() for axis in self.axes]
        free = [letter for letter in "ZYX" if letter not in names]
        letters = ""
        for name, kind in zip(names[::-1], (a.get("type") for a in self.axes[::-1]), strict=True):
            letter = {"time": "T", "channel": "C"}.get(kind or "")
            if letter is None and name in tuple("TCZYX"):
                letter = name
            elif letter is None and kind == "space" and free:
                letter = free.pop()
            letters = (letter if letter and letter not in letters else "Q") + letters
        if "Y" not in letters or "X" not in letters:
            raise FormatError(f"its axes {', '.join(names).lower()} have no rows and columns")
        return letters

    def voxel_size(self) -> VoxelSize | None:
        sides = dict(zip(self.letters, self.grids[0].scale, strict=True))
        units = dict(zip(self.letters, (axis.get("unit") for axis in self.axes), strict=True))
        if not units["X"] and len({sides[axis] for axis in "ZYX" if axis in sides}) == 1:
            return None  # Every image must have a scale, so programs write 1 for none.
        return VoxelSize.of([*map(sides.get, "ZYX")], [*map(units.get, "ZYX")])


def own(attributes: Json) -> Json:
    """Return the attributes of a group that OME defines. From 0.5 on they have their own key."""
    return attributes["ome"] if isinstance(attributes.get("ome"), dict) else attributes


def level_paths(attributes: Json) -> list[str]:
    """Return where an image's arrays are in its group, or raise if one would be elsewhere."""
    paths = [dataset["path"] for dataset in own(attributes)["multiscales"][0]["datasets"]]
    for path in paths:
        if re.search(r"^/|[:\\]|(^|/)\.\.(/|$)", path):
            raise FormatError(f"its pixels are said to be outside it, at {path!r}")
    return [re.sub(r"^(\./)+|/+$", "", path) for path in paths]


def multiscale(attributes: Json) -> Multiscale:
    """Return the first pyramid that a group's attributes describe."""
    first = own(attributes)["multiscales"][0]
    version = str(own(attributes).get("version") or first.get("version") or "")
    version = re.sub(r"^(0\.[1-6])\D.*", r"\1", version) or (
        "0.5" if "ome" in attributes else "0.4"
    )
    return _multiscale(version, json.dumps(first | {"name": ""}))


@functools.lru_cache(64)  # The images of a plate mostly have the same.
def _multiscale(version: str, text: str) -> Multiscale:
    """ngff-zarr gets stand-ins for the arrays: it would follow any path, and take any codec."""
    ngff_zarr, entry = library("ngff_zarr", "OME-Zarr"), json.loads(text)
    if version not in ngff_zarr.SUPPORTED_VERSIONS:
        raise FormatError(f"it is OME-Zarr {version}, which this ngff-zarr does not know")
    entry.pop("metadata", None)
    # ngff-zarr passes over the transformations that all levels share before 0.6.
    shared = (entry.pop("coordinateTransformations", None) or []) * (version < "0.6")
    for dataset in entry["datasets"]:
        dataset["path"] = "array"
    group: Json = {"multiscales": [entry]}
    documents = {".zgroup": {"zarr_format": 2}, "array/.zarray": _STAND_IN}
    documents[".zattrs"] = group if version < "0.5" else {"ome": group | {"version": version}}
    files = {key: json.dumps(content).encode() for key, content in documents.items()}
    read = ngff_zarr.from_ome_zarr(files, version=version)

    def grid(image: Any) -> Grid:
        scale = np.array([image.scale[name] for name in image.dims], float)
        shift = np.array([image.translation[name] for name in image.dims], float)
        for step in shared:
            scale = scale * step.get("scale", 1)
            shift = shift * step.get("scale", 1) + step.get("translation", 0)
        return Grid(tuple(scale.tolist()), tuple(shift.tolist()))

    axes = [
        {key: value for key, value in dataclasses.asdict(axis).items() if value is not None}
        for axis in read.metadata.axes
    ]
    return Multiscale(version, axes, list(map(grid, read.images)))


def channels(attributes: Json) -> list[Json]:
    """Return the name, the colour and the display range of each channel, as far as it has any."""
    omero = own(attributes).get("omero")
    found = omero.get("channels") if isinstance(omero, dict) else None
    return [one if isinstance(one, dict) else {} for one in found or ()]
