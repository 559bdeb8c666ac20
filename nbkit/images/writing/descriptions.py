"""The description of a TIFF result: the input's own, changed only where it no longer holds."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any
from xml.dom import minidom

from nbkit.images.formats import voxels
from nbkit.images.formats.tiff_metadata import SCENE, TiffMetadata
from nbkit.images.writing.result import ResultStack

Options = dict[str, Any]
"""Arguments for `tifffile.TiffWriter.write`."""

_PLAIN_KINDS = ("generic", "uniform")
_PIXEL_SIZES = ("PhysicalSizeX", "PhysicalSizeY")
_OME_STEPS = {
    "PhysicalSizeX": "X",
    "PhysicalSizeY": "Y",
    "PhysicalSizeZ": "Z",
    "TimeIncrement": "T",
}
_STEPS = _OME_STEPS | {"spacing": "Z", "finterval": "T"}
"""The fields of OME and ImageJ that give a distance between pixels or planes, and its axis."""
_OME_TYPES = {"float16": "float", "float32": "float", "float64": "double"}
_IMAGEJ_BINARY = ("Info", "Labels", "Ranges", "LUTs", "Plot", "ROI", "Overlays", "Properties")
_IMAGEJ_SHAPE = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack")
_IMAGEJ_VALUES = ("min", "max", "Ranges", "LUTs", "cf", "vunit", *(f"c{i}" for i in range(8)))


def choose(
    results: Sequence[ResultStack], records: Sequence[TiffMetadata]
) -> tuple[bool, list[Options]]:
    """Return whether tifffile is to make OME-XML, and the arguments that describe each series."""
    pairs = list(zip(results, records, strict=True))
    if (xml := records[0].ome) is not None:
        fits = records[0].kind != "joined" and all(map(_has_same_axes, results))
        if fits and (edited := _edited_ome(xml, results, records)):
            first: Options = {"description": edited.encode(), "metadata": None}
            return False, [first, *({"metadata": None} for _ in results[1:])]
    has_imagej = len(pairs) == 1 and records[0].kind == "imagej"
    imagej = _imagej(*pairs[0]) if has_imagej else None
    wants_ome = xml is not None or records[0].needs_ome or (results[0].class_names and not imagej)
    if wants_ome and all(map(fits_ome, results)):
        return True, [_new_ome(xml, number, result) for number, result in enumerate(results)]
    if imagej:
        return False, [imagej]
    if all(_is_plain(*pair) for pair in pairs):
        return False, [{"description": r.description, "metadata": None} for r in records]
    return False, [_shaped(*pair) for pair in pairs]


def is_scene(result: ResultStack) -> bool:
    """Return whether the result is that of a scene in a microscope's own file."""
    return isinstance(result.metadata, TiffMetadata) and result.metadata.kind == SCENE


def _has_same_axes(result: ResultStack) -> bool:
    return result.same_planes and result.source.axes == result.source.series.axes


def fits_ome(result: ResultStack) -> bool:
    return bool(re.fullmatch("([TZC]*|[IQ]C?)(S?YX|YXS)", result.layout()[0]))


def _rescaled(fields: dict[str, Any], result: ResultStack) -> dict[str, Any]:
    """Return a description's fields with the result's distances between pixels and planes."""
    scales = {name: result.scale_along(axis) for name, axis in _STEPS.items()}
    scales["fps"] = 1 / result.scale_along("T")
    numbers = (name for name in scales if isinstance(fields.get(name), int | float))
    return fields | {name: fields[name] / scales[name] for name in numbers if scales[name] != 1}


def _is_plain(result: ResultStack, record: TiffMetadata) -> bool:
    """Return whether the pages alone give the axes, as they did in the input."""
    unnamed = re.fullmatch("I?(S?YX|YXS)" if result.samples > 1 else "I?YX", result.layout()[0])
    return bool(unnamed) and record.kind in _PLAIN_KINDS and record.ome is None


def _shaped(result: ResultStack, record: TiffMetadata) -> Options:
    """Return tifffile's own JSON description, which can name any axes."""
    fields = dict(record.fields or {}) if record.kind == "shaped" else {}
    if record.kind == "imagej":
        simple = (record.fields or {}).items()
        fields = {
            k: v for k, v in simple if k not in _IMAGEJ_SHAPE and isinstance(v, str | float | int)
        }
        fields |= {k: v for k, v in simple if k == "Labels" and result.same_planes}
    fields = {name: value for name, value in fields.items() if name not in ("shape", "truncated")}
    fields = _rescaled(fields, result)
    fields |= {"classes": list(result.class_names)} if result.class_names else {}
    if "axes" in fields or record.kind != "shaped" or not _has_same_axes(result):
        fields["axes"] = result.layout()[0]
    conflicting = record.kind == "imagej" or record.ome is not None
    return {"description": None if conflicting else record.description, "metadata": fields}


def _imagej(result: ResultStack, record: TiffMetadata) -> Options | None:
    """Return an ImageJ description, or None if ImageJ has no such axes."""
    import tifffile

    fields, description = dict(record.fields or {}), record.description
    outdated = [*_IMAGEJ_SHAPE]
    outdated += [] if result.same_units else _IMAGEJ_VALUES
    outdated += (
        [] if result.same_planes else ["Labels", "Ranges", "LUTs", "mode", "ROI", "Overlays"]
    )
    outdated += ["spacing", "finterval", "fps"] if result.is_part else []
    outdated += [] if result.same_size else ["ROI", "Overlays"]
    fields = {name: value for name, value in fields.items() if name not in outdated}
    fields = _rescaled(fields, result)
    if result.class_names:
        fields |= {"Labels": list(result.class_names) * result.count, "min": 0.0, "max": 1.0}
        fields |= {"Ranges": [0.0, 1.0] * result.channels} if result.channels > 1 else {}
    binary = {name: fields.pop(name) for name in _IMAGEJ_BINARY if name in fields}
    if not (_has_same_axes(result) and result.same_size and result.same_units):
        axes, shape = result.layout()
        axes = re.sub("[IQ]", "Z", axes)
        if not re.fullmatch("T?Z?C?YX", axes) and not (axes[-1] == "S" and result.is_colour):
            return None
        lost = result.stretch.margin if result.stretch and result.stretch.axis != "T" else 0
        for axis, margin in zip("YXZ", (*result.margins, lost), strict=True):
            if (name := f"{axis.lower()}origin") in fields:
                fields[name] = (fields[name] - margin) * result.scale_along(axis)
        description = tifffile.imagej_description(shape, axes, **fields).encode()
    byteorder: Any = record.byteorder
    tags = tifffile.imagej_metadata_tag(binary, byteorder)
    return {"description": description, "metadata": None, "extratags": tags}


def _pixels_elements(document: minidom.Document) -> list[minidom.Element]:
    return list(document.getElementsByTagNameNS("*", "Pixels"))


def _edited_ome(
    xml: str, results: Sequence[ResultStack], records: Sequence[TiffMetadata]
) -> str | None:
    """Return the input's OME-XML for the results, or None if it describes other series."""
    pages = [page for record in records for page in record.pages]
    in_order = pages == list(range(len(pages)))
    if in_order and all(r.same_size and r.same_units for r in results):
        return xml
    document = minidom.parseString(xml)
    elements = _pixels_elements(document)
    if in_order and len(results) == 1 and records[0].kind != "ome":  # One of a set of files.
        for pixels in elements:
            _edit_pixels(pixels, results[0])
        return document.toxml("UTF-8").decode()
    if len(elements) != len(results) or any(record.kind != "ome" for record in records):
        return None
    first = 0
    for pixels, result, record in zip(elements, results, records, strict=True):
        _edit_pixels(pixels, result)
        # The pages now follow one another, in the order of the dimensions.
        for number, old in enumerate(pixels.getElementsByTagNameNS("*", "TiffData")):
            if number == 0:
                new = document.createElement(old.tagName)
                new.setAttribute("IFD", str(first))
                new.setAttribute("PlaneCount", str(len(record.pages)))
                pixels.insertBefore(new, old)
            pixels.removeChild(old)
        first += len(record.pages)
    return document.toxml("UTF-8").decode()


def _edit_pixels(pixels: minidom.Element, result: ResultStack) -> None:
    """Give an OME `Pixels` element the result's size and type."""
    for name, size in zip(("SizeY", "SizeX"), result.stored_size, strict=True):
        pixels.setAttribute(name, str(size))
    for name in _PIXEL_SIZES:
        if pixels.hasAttribute(name):
            step = float(pixels.getAttribute(name)) / result.scale_along(_STEPS[name])
            pixels.setAttribute(name, repr(step))
    if not result.same_units:
        pixels.setAttribute("Type", _OME_TYPES.get(result.dtype.name, result.dtype.name))
        pixels.setAttribute("SignificantBits", str(8 * result.dtype.itemsize))


def _new_ome(xml: str | None, number: int, result: ResultStack) -> Options:
    """Return the calibration from which tifffile makes OME-XML for other axes than the input's."""
    elements = [] if xml is None else _pixels_elements(minidom.parseString(xml))
    (axes, shape), series, names = result.layout(), result.source.series, []
    fields: Options = {"axes": re.sub("[IQ]", "Z", axes)}
    kept = _PIXEL_SIZES if result.is_part else tuple(_OME_STEPS)
    if elements:
        pixels = elements[min(number, len(elements) - 1)]
        for name, value in pixels.attributes.items():
            if name.startswith(kept):
                fields[name] = float(value) if name in _OME_STEPS else value
        names = [c.getAttribute("Name") for c in pixels.getElementsByTagNameNS("*", "Channel")]
    elif (size := series.voxel_size()) and size.unit in voxels.MICROMETRES:
        for name, side in zip((f"PhysicalSize{axis}" for axis in "ZYX"), size[:3], strict=True):
            fields |= {name: side, f"{name}Unit": size.unit} if side and name in kept else {}
    if is_scene(result):
        outdated = ("Time",) * result.is_part + ("SignificantBits",) * (not result.same_units)
        own = result.metadata.fields.items()
        fields |= {name: value for name, value in own if not name.startswith(outdated)}
        fields |= {"Name": series.name} if series.name else {}
        names = list(series.channel_names())
    channels = math.prod(n for axis, n in zip(axes, shape, strict=True) if axis == "C")
    if len(names) == channels and all(names) and result.same_units:
        fields["Channel"] = {"Name": names}
    if result.class_names and "S" not in fields["axes"]:
        fields["Channel"] = {"Name": list(result.class_names)}
    return {"metadata": _rescaled(fields, result)}
