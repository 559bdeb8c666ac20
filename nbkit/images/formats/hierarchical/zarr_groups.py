"""Finds the images in a Zarr store: OME-Zarr's with their labels, and plain arrays.

It goes by the store's own folders. Of the paths in metadata it follows only a pyramid's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nbkit.base import sorting
from nbkit.images.formats import ome
from nbkit.images.formats.extra import library
from nbkit.images.formats.hierarchical import datasets, ome_zarr
from nbkit.images.formats.hierarchical.zarr_arrays import (
    DOCUMENTS,
    MARKERS,
    Files,
    Json,
    StoredArray,
    document,
)
from nbkit.images.formats.series import FormatError, Series

OME_XML = "OME/METADATA.ome.xml"
"""Where bioformats2raw keeps the OME-XML of a store's images."""
_NO_METADATA = (
    "it has no zarr.json, .zgroup or .zarray: if it is Zarr, copy it again with its hidden files"
)
_CHUNK = re.compile(r"c|(c\.)?\d[\d.]*")

Groups = Mapping[str, Json]
"""The attributes of the groups that lead to something, by their folders, from the top."""


class ZarrMetadata(NamedTuple):
    array: StoredArray
    groups: Groups
    attributes: Json
    """Those of an OME-Zarr image's group, or else of the array."""
    multiscale: ome_zarr.Multiscale | None = None
    """It describes the array and the levels after it."""
    pyramid: tuple[StoredArray, ...] = ()
    folder: str = ""
    """That of the image's group, or else of the array."""

    @property
    def documents(self) -> list[str]:
        """The keys of all the metadata that the array may need to be found and understood."""
        folders = *self.groups, self.folder, *(level.folder for level in self.pyramid)
        return [OME_XML, *(folder + name for folder in folders for name in DOCUMENTS)]


def metadata_of(series: Series) -> ZarrMetadata:
    read: Any = series.metadata
    return read(None)


def read_series(files: Files) -> list[Series]:
    if "attributes.json" in (entries := files.entries("")) and not {*MARKERS} & {*entries}:
        raise FormatError("nbkit does not read N5: export it as OME-Zarr")
    library("zarr", "Zarr")
    found = list(_found(files, "", {}))
    if not found:
        raise FormatError("it holds no array of numbers with rows and columns")
    if len(found) == 1 and found[0].refusal:
        raise FormatError(found[0].refusal)
    is_plain = {one: not metadata_of(one).multiscale for one in found if not one.refusal}
    if all(is_plain.values()):
        return datasets.mark_extras(found)
    # Other arrays beside OME-Zarr images are tables and the like.
    return [replace(one, by_name_only=True) if is_plain.get(one) else one for one in found]


def _reported(folder: str, find: Callable[[], Iterator[Series]]) -> Iterator[Series]:
    """Yield what is found, and in the place of any damage a series that tells of it."""
    try:
        yield from find()
    except FormatError as error:
        yield Series.refused(folder[:-1], str(error))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError):
        yield Series.refused(folder[:-1], "its metadata is damaged")


def node(files: Files, folder: str) -> tuple[StoredArray | None, Json | None]:
    """Return the array in a folder if it is one, and the attributes if it is that or a group."""

    def read(name: str) -> Json | None:
        try:
            return document(files, folder + name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    new, old = read("zarr.json"), read(".zattrs")
    if new is not None and new["node_type"] == "array":
        return StoredArray(files, folder, new), new.get("attributes") or {}
    if new is not None and old is None:  # Opening Zarr 2 to write can leave an empty zarr.json.
        return None, new.get("attributes") or {}
    if (array := read(".zarray")) is not None:
        return StoredArray(files, folder, array), old or {}
    is_group = old is not None or read(".zgroup") is not None
    return None, ((new or {}).get("attributes") or old or {}) if is_group else None


def _found(files: Files, folder: str, groups: Groups) -> Iterator[Series]:
    def find() -> Iterator[Series]:
        array, attributes = node(files, folder)
        if array is not None:
            yield from _plain(ZarrMetadata(array, groups, attributes or {}, folder=folder))
            return
        entries, own = files.entries(folder), ome_zarr.own(attributes or {})
        children = sorted((name for name in entries if entries[name]), key=sorting.natural)
        if "multiscales" in own:
            yield from _reported(folder, lambda: _image(files, folder, groups, attributes or {}))
            children = [name for name in children if name == "labels"]
        elif "plate" in own or "well" in own:
            children = [name for name in children if name != "tables"]
        above = {**groups, folder: attributes or {}}
        inside = [one for name in children for one in _found(files, f"{folder}{name}/", above)]
        is_lost = not folder or any(map(_CHUNK.fullmatch, entries))
        if attributes is None and is_lost and all(one.refusal == _NO_METADATA for one in inside):
            raise FormatError(_NO_METADATA)
        yield from inside
        listed = own.get("plate", {}).get("wells", []) + own.get("well", {}).get("images", [])
        held = {"/".join(s.name[len(folder) :].split("/")[:n]) for s in inside for n in (1, 2)}
        for path in (one["path"] for one in listed if one["path"] not in held):
            yield Series.refused(folder + path, "it is listed in its plate, but has no images")

    is_label = "labels" in folder.split("/") and any(map(_is_ome, groups.values()))
    for series in _reported(folder, find):
        yield replace(series, by_name_only=True) if is_label else series


def _is_ome(attributes: Json) -> bool:
    return bool({"multiscales", "spatialdata_attrs"} & {*attributes, *ome_zarr.own(attributes)})


def _is_image(array: StoredArray) -> bool:
    kind = array.described.get("data_type") or array.described["dtype"]
    is_numeric = re.fullmatch(r"bool|(u?int|float)\d+|[<>|][buif]\d+", str(kind))
    return bool(is_numeric) and len(array.shape) > 1 and 0 not in array.shape


def _image(files: Files, folder: str, groups: Groups, attributes: Json) -> Iterator[Series]:
    """Yield an OME-Zarr image at its full size, and each level under its own name."""
    paths, described = ome_zarr.level_paths(attributes), ome_zarr.multiscale(attributes)
    arrays = [node(files, f"{folder}{path}/")[0] for path in paths]
    if arrays[0] is None:
        raise FormatError(f"its full-size array {paths[0]!r} is missing")
    if not _is_image(arrays[0]):
        raise FormatError(f"its array of shape {arrays[0].shape} is not an image of real numbers")
    levels = arrays[: arrays.index(None)] if None in arrays else arrays
    if any(array and len(array.shape) != len(described.axes) for array in levels):
        raise FormatError(f"it names {len(described.axes)} axes for the shape {arrays[0].shape}")
    names = tuple(str(channel.get("label") or "") for channel in ome_zarr.channels(attributes))
    above = [ome_zarr.own(group) for group in groups.values()]
    is_listed = any(key in own for own in above for key in ("well", "bioformats2raw.layout"))
    if folder[:-1].isdigit() and "bioformats2raw.layout" in above[0] and described.version < "0.4":
        described, names = _from_xml(files, int(folder[:-1]), described, names)
    title = ome_zarr.own(attributes)["multiscales"][0].get("name")

    def level(number: int, name: str, by_name_only: bool) -> Series:
        own = described._replace(grids=described.grids[number : len(levels)])
        whole: Any = tuple(levels)
        rest = whole[number:]
        record = ZarrMetadata(rest[0], groups, attributes, own, whole, folder)
        return Series.of_boxes(
            rest[0].shape,
            own.letters,
            rest[0].dtype,
            rest[0].read_box,
            chunks=rest[0].opened.chunks,
            name=name,
            is_dataset=not is_listed,
            by_name_only=by_name_only,
            metadata=lambda _: record,
            channel_names=lambda: names,
            voxel_size=own.voxel_size,
        )

    yield level(0, folder[:-1], is_listed and title in ("label image", "macro image"))
    for number, path in enumerate(paths[: len(levels)]):
        yield level(number, folder + path, True)


def _from_xml(
    files: Files, number: int, described: ome_zarr.Multiscale, names: tuple[str, ...]
) -> tuple[ome_zarr.Multiscale, tuple[str, ...]]:
    """Add the voxel size and the channels' names, which early versions leave to the OME-XML."""
    try:
        xml = files.read(OME_XML).decode(errors="replace")
    except FileNotFoundError:
        return described, names
    if (size := ome.voxel_size(xml, number)) and (size := size.in_unit("µm")):
        sides = [dict(zip("ZYX", size[:3], strict=True)).get(axis) for axis in described.letters]
        units = [{"unit": "micrometer"} if side else {} for side in sides]
        grid = described.grids[0]._replace(scale=tuple(side or 1.0 for side in sides))
        axes = [axis | unit for axis, unit in zip(described.axes, units, strict=True)]
        described = described._replace(axes=axes, grids=[grid, *described.grids[1:]])
    return described, names or ome.channel_names(xml, number)


def _plain(record: ZarrMetadata) -> Iterator[Series]:
    if not _is_image(array := record.array):
        return
    attributes, fill = record.attributes, record.attributes.get("_FillValue")
    if names := array.described.get("dimension_names"):
        attributes = attributes | {"dimension_names": [name or "" for name in names]}
    if "_ARRAY_DIMENSIONS" in attributes:  # xarray's missing value. To others a 0 is just blank.
        fill = array.described.get("fill_value") or None
    record = record._replace(attributes=attributes)
    yield datasets.series(
        array.shape,
        array.dtype,
        array.read_box,
        attributes,
        chunks=array.opened.chunks,
        name=array.folder[:-1],
        nodata=fill if isinstance(fill, int | float) else None,
        metadata=lambda _: record,
    )
