"""Writes a Zarr store, with each result where its source is: in the same well, or group."""

from __future__ import annotations

import copy
import json
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from nbkit.images.formats import ome
from nbkit.images.formats.extra import library
from nbkit.images.formats.hierarchical import zarr_groups
from nbkit.images.formats.hierarchical.ome_zarr import own
from nbkit.images.formats.hierarchical.zarr_arrays import Json
from nbkit.images.formats.hierarchical.zarr_groups import OME_XML, ZarrMetadata
from nbkit.images.writing import datasets, ome_zarr, zarr_arrays
from nbkit.images.writing.result import ResultStack

_OF_AN_IMAGE = "multiscales", "omero", "image-label", "_creator"
_OF_A_GROUP = "plate", "well", "labels", "bioformats2raw.layout"


def holds(results: Sequence[ResultStack]) -> bool:
    return isinstance(results[0].metadata, ZarrMetadata)


def write(path: Path, name: str, results: Sequence[ResultStack]) -> None:
    """Make a store at `path`: a folder, or a zip if the name is one's."""
    if not name.lower().endswith((".zip", ".ozx")):
        _write_folder(path, results)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        _write_folder(Path(folder), results)
        _zip(Path(folder), path, results[0].metadata)


def _write_folder(root: Path, results: Sequence[ResultStack]) -> None:
    zarr, first = library("zarr", "Zarr"), results[0].metadata
    by_folder = {result.metadata.folder: result for result in results}
    if len(by_folder) < len(results):
        raise ValueError("several levels of one pyramid are selected: choose one")
    above = {folder: result for result in results for folder in result.metadata.groups}
    held = {folder[:-1] for folder in (*by_folder, *above)}
    groups = {
        folder: _group(result, folder, held)
        for folder, result in above.items()
        if folder not in by_folder
    }
    for folder, result in by_folder.items():
        if result.metadata.multiscale:
            others = _other_attributes(result, result.metadata.attributes)
            groups[folder] = others | ome_zarr.write(root / folder, result)
        else:
            _write_array(root, result)
    if "bioformats2raw.layout" in (top := own(groups.get("", {}))) and first.multiscale:
        names = [folder[:-1] for folder in by_folder]
        listed = {"series": names} | ({"version": top["version"]} if "version" in top else {})
        groups["OME/"] = {"ome": listed} if "version" in top else listed
        _copy_xml(root, results)
    for level in (level for result in results for level in result.metadata.pyramid):
        for parent in PurePosixPath(level.folder).parents[:-1]:  # As "scale0" in "scale0/image".
            if (root / parent).is_dir():
                groups.setdefault(f"{parent}/", {})
    for folder, attributes in groups.items():
        zarr.create_group(root / folder, zarr_format=first.array.zarr_format, attributes=attributes)


def _other_attributes(result: ResultStack, attributes: Json) -> Json:
    defined = "ome", *_OF_AN_IMAGE, *_OF_A_GROUP
    return datasets.still_true(result, {k: v for k, v in attributes.items() if k not in defined})


def _group(result: ResultStack, folder: str, held: set[str]) -> Json:
    """Return the attributes of a group above a result. It lists only what the results hold."""
    before = result.metadata.groups[folder]
    kept = {key: copy.deepcopy(value) for key, value in own(before).items() if key in _OF_A_GROUP}
    absent = KeyError, TypeError, ValueError  # A group is one of these at most, and may be sloppy.
    for key, part in ("plate", "wells"), ("well", "images"):
        with suppress(*absent):
            kept[key][part] = [one for one in kept[key][part] if folder + one["path"] in held]
            kept[key] |= {} if "ome" in before else {"version": ome_zarr.OLDEST}
    with suppress(*absent):  # Early versions leave out the indices.
        rows, columns = ([one["name"] for one in kept["plate"][key]] for key in ("rows", "columns"))
        for well in kept["plate"]["wells"]:
            row, column = well["path"].split("/")
            well |= {"rowIndex": rows.index(row), "columnIndex": columns.index(column)}
    with suppress(*absent):
        kept["labels"] = [name for name in kept["labels"] if folder + name in held]
    if kept and "ome" in before:
        kept = {"ome": {"version": own(before).get("version", "0.5")} | kept}
    return _other_attributes(result, before) | kept


def _copy_xml(root: Path, results: Sequence[ResultStack]) -> None:
    """Keep bioformats2raw's OME-XML, if all of it still holds."""
    with suppress(FileNotFoundError):
        xml = results[0].metadata.array.files.read(OME_XML)
        is_same = ome.image_count(xml.decode(errors="replace")) == len(results) and all(
            one.same_planes and one.same_size and one.same_units
            and one.metadata.array is one.metadata.pyramid[0]
            for one in results
        )  # fmt: skip
        if is_same:
            (root / OME_XML).parent.mkdir()
            (root / OME_XML).write_bytes(xml)


def _write_array(root: Path, result: ResultStack) -> None:
    source, (axes, shape) = result.metadata, datasets.layout(result)
    key = "dimension_names" if source.array.zarr_format == 3 else "_ARRAY_DIMENSIONS"
    attributes = datasets.attributes(result, source.attributes, axes, key)
    names = list(source.attributes.get(key) or ())
    if key in attributes:
        before = dict(zip(result.source.axes, names, strict=False))
        if axes != result.source.axes or not names:
            unnamed = (a.lower() if axes.count(a) == 1 else f"dim_{i}" for i, a in enumerate(axes))
            attributes[key] = [
                before[axis] if axis in before and axes.count(axis) == 1 else name
                for axis, name in zip(axes, unnamed, strict=True)
            ]
        else:
            attributes[key] = names
        if source.folder:
            _write_coordinates(root, result, dict(zip(attributes[key], axes, strict=True)), shape)
    options = {key: attributes.pop(key, None)} if source.array.zarr_format == 3 else {}
    array = zarr_arrays.create(
        root / source.folder, result, axes, shape, attributes=attributes, **options
    )
    zarr_arrays.fill(array, result.array(axes, shape).__getitem__)


def _write_coordinates(
    root: Path, result: ResultStack, axes: dict[str, str], shape: tuple[int, ...]
) -> None:
    """Write the arrays beside a result that have the names of its axes, as xarray's do."""
    files, group = result.metadata.array.files, [*result.metadata.groups][-1]
    margins = result.margins_by_axis
    for (name, axis), length in zip(axes.items(), shape, strict=False):
        if not files.entries(group).get(name) or (root / group / name).exists():
            continue
        array, attributes = zarr_groups.node(files, f"{group}{name}/")
        if array is None or len(array.shape) != 1 or (axis in "CS" and not result.same_planes):
            continue
        if array.shape == (length,) and axis in result.source.axes:
            for file in files.files(array.folder):
                (root / file.key).parent.mkdir(parents=True, exist_ok=True)
                (root / file.key).write_bytes(files.read(file.key))
        elif axis in margins and array.shape[0] > 1 and array.dtype.kind in "iuf":
            old = array.read_box(None, (slice(None),)).astype(float)
            places = (np.arange(length) + 0.5) / result.scale_along(axis) - 0.5 + margins[axis]
            below = np.clip(places.astype(int), 0, len(old) - 2)
            library("zarr", "Zarr").create_array(
                root / array.folder,
                data=old[below] + (places - below) * np.diff(old)[below],
                fill_value=np.nan,
                zarr_format=array.zarr_format,
                attributes={k: v for k, v in (attributes or {}).items() if k != "_FillValue"},
                dimension_names=array.described.get("dimension_names"),
            )


def _zip(folder: Path, path: Path, source: ZarrMetadata) -> None:
    """Pack a store as an .ozx is: not compressed again, and with the metadata first."""
    keys = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    keys.sort(key=lambda key: (key.name != "zarr.json", len(key.parts), key.parts))
    with zipfile.ZipFile(path, "x") as archive:
        if source.multiscale and source.array.zarr_format == 3:
            layout = {"centralDirectory": {"jsonFirst": True}}
            comment = {"ome": {"version": source.multiscale.version, "zipFile": layout}}
            archive.comment = json.dumps(comment).encode()
        for key in keys:
            member = zipfile.ZipInfo(key.as_posix())  # It has a fixed date.
            with (folder / key).open("rb") as file, archive.open(member, "w") as packed:
                shutil.copyfileobj(file, packed)
            (folder / key).unlink()
