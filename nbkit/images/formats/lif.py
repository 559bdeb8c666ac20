"""Leica's LIF and LOF, through liffile, which finds the description and the blocks of pixels.

The images are listed here, since liffile's own list opens other files that this one names, and in
some releases keeps only the last image of each name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO, Any
from xml.etree.ElementTree import Element

import numpy as np

from nbkit.images.formats import scenes, voxels
from nbkit.images.formats.extra import library
from nbkit.images.formats.scenes import Scene, Spans
from nbkit.images.formats.series import CUT_SHORT, FormatError, Series, UnknownFormatError

_AXES = {
    **dict(enumerate("XYZT", 1)),
    **{5: "emission", 6: "rotation", 7: "line", 8: "time slice", 9: "excitation", 10: "tile"},
    11: "loop",
}
_UNITS = voxels.MICROMETRES | {"s": 1, "ms": 1e-3, "Ks": 1e3}
_RGB_TAGS = ["1", "2", "3"]
_COARSEST_STEP = 1e4
"""In µm. LAS X gives some computed images pixels of 1 m."""


def is_lif(start: bytes) -> bool:
    return start[:4] == b"p\0\0\0" and start[8:9] == b"*"


def read_series(file: IO[bytes]) -> list[Series]:
    liffile, size = library("liffile", "Leica LIF"), file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        lif = liffile.LifFile(file)
    except (ValueError, SyntaxError):
        if file.tell() < size:
            raise
        raise FormatError(CUT_SHORT) from None
    if lif.type.name == "LIFEXT":  # Smaller copies and histograms of the images in a LIF.
        raise UnknownFormatError
    blocks = {key: b for key, b in lif.memory_blocks.items() if b.offset + b.size <= size}
    if lif.type.name == "LOF":
        image = next(lif.xml_element.iterfind(".//Data/Image"))
        return scenes.series_of([_scene("", image, next(iter(blocks.values()), None))])
    top = lif.xml_element.find("Element")
    return scenes.series_of(_scenes(top, "", blocks))


def _scenes(element: Element, name: str, blocks: Mapping[str, Any]) -> Iterator[Scene]:
    """Yield the image in an element of the project's tree, and those below it."""
    is_flim = element.find("Data/SingleMoleculeDetection[@IsImage='true']") is not None
    if is_flim:
        cause = "nbkit does not read the photon counts of FLIM"
        yield Scene(name, refusal=f"{cause}: name an image made of them, such as its '/Intensity'")
    elif (image := element.find("Data/Image")) is not None:
        block = next((blocks.get(m.get("MemoryBlockID", "")) for m in element.findall("Memory")), 0)
        is_preview = re.fullmatch(r"Preview\d*", element.get("Name", ""))
        yield replace(_scene(name, image, block), by_name_only=bool(is_preview))
    for child in element.iterfind("Children/Element"):
        for scene in _scenes(child, f"{name}/{child.get('Name', '')}", blocks):
            yield replace(scene, by_name_only=True) if is_flim else scene


def _scene(name: str, image: Element, block: Any) -> Scene:
    if not block:
        return Scene(name, refusal=CUT_SHORT)
    described = image.findall("ImageDescription/Dimensions/DimensionDescription")
    channels = image.findall("ImageDescription/Channels/ChannelDescription")
    channels.sort(key=_offset)
    kinds = {(c.get("DataType"), int(c.attrib["Resolution"])) for c in channels}
    types = {f"<{'f' if kind == '1' else 'u'}{_bytes_for(bits)}" for kind, bits in kinds}
    if len(types) != 1 or "<u8" in types or any(int(e.get("BitInc", 0)) for e in channels):
        return Scene(name, refusal="nbkit does not read its kind of channels: export it as TIFF")
    dtype, axes = np.dtype(types.pop()), dict[str, Element]()
    for element in described:
        number = int(element.attrib["DimID"])
        axis = _AXES.get(number, f"axis {number}")
        axes[f"further {axis}" if axis in axes else axis] = element
    labels = {"C": _channel_names(image, channels)}
    for axis in {"emission", "excitation"} & axes.keys():
        labels[axis] = _wavelengths(axes[axis])
    if len(channels) == 1 and "emission" in axes:  # The bands of a spectrum are its channels.
        axes["C"], labels["C"] = axes.pop("emission"), labels.pop("emission")
    sizes = {axis: int(element.attrib["NumberOfElements"]) for axis, element in axes.items()}
    strides = {axis: _offset(element) for axis, element in axes.items()}
    colours = _colours(channels, dtype) if "C" not in axes else []
    starts = [_offset(channel) for channel in channels[:: len(colours) or 1]]
    sizes = {"C": len(starts), "Y": 1, "X": 1} | sizes | {"S": len(colours) or 1}
    strides = {"C": 0, "Y": 0, "X": 0} | strides | {"S": dtype.itemsize}
    if min(sizes.values()) < 1:
        return Scene(name, refusal="it is empty")
    planes = scenes.plane_sizes(sizes)
    starts, first = starts * (sizes["C"] // len(starts)), block.offset

    def read(file: IO[bytes], spans: Spans) -> np.ndarray:
        box, steps = [*spans.values()][1:-1], [*strides.values()][1:]
        box.append(slice(0, sizes["S"]))
        offsets = (first + starts[c] + c * strides["C"] for c in range(sizes["C"])[spans["C"]])
        array = np.stack([scenes.strided(file, at, box, steps, dtype) for at in offsets])
        return array[..., colours[spans["S"]]] if colours else array

    # A plane was recorded if its last byte is within the block.
    places = np.ix_(*(np.arange(n, dtype=float) * strides[axis] for axis, n in planes.items()))
    ends = sum(places[1:], places[0] + np.reshape(starts, places[0].shape))
    room = block.size - sum((sizes[axis] - 1) * strides[axis] for axis in "YXS") - dtype.itemsize
    steps = {axis: _step(axes[axis]) for axis in "TZYX" if axis in axes}
    bits = max(bits for _, bits in kinds)
    return Scene(name, sizes, dtype, read, ends <= room, None, steps, labels, bits)


def _offset(element: Element) -> int:
    """Return the bytes to a channel's first value, or from one place on an axis to the next."""
    return abs(int(element.attrib["BytesInc"]))


def _bytes_for(bits: int) -> int:
    return next((size for size in (1, 2, 4) if bits <= 8 * size), 8)


def _colours(channels: list[Element], dtype: np.dtype) -> list[int]:
    """Return where red, green and blue are in a pixel, or nothing for measured channels."""
    tags, first = [channel.get("ChannelTag", "") for channel in channels], _offset(channels[0])
    is_rgb = sorted(tags[:3]) == _RGB_TAGS and tags == tags[:3] * (len(tags) // 3)
    if is_rgb and _offset(channels[2]) - first == 2 * dtype.itemsize:
        return [tags.index(tag) for tag in _RGB_TAGS]
    return []


def _step(axis: Element) -> float | None:
    """Return the µm or seconds between two places. `Length` is from the first to the last."""
    gaps, unit = int(axis.attrib["NumberOfElements"]) - 1, axis.get("Unit", "")
    if gaps < 1 or unit not in _UNITS:
        return None
    step = float(axis.get("Length", 0)) / gaps * _UNITS[unit]
    return None if unit in voxels.MICROMETRES and abs(step) >= _COARSEST_STEP else step


def _wavelengths(axis: Element) -> list[str]:
    if not (step := _step(axis)) or (count := int(axis.attrib["NumberOfElements"])) > 4096:
        return []
    first = float(axis.get("Origin", 0)) * _UNITS[axis.attrib["Unit"]]
    return [f"{1000 * (first + n * step):.5g} nm" for n in range(count)]


def _channel_names(image: Element, channels: list[Element]) -> list[str]:
    """Return each channel's dye or filter, from the first record that has one for each."""
    dyes = [c.findtext("ChannelProperty[Key='DyeName']/Value") or "" for c in channels]
    setting = "Attachment[@Name='HardwareSetting']/"
    scans = image.findall(f"{setting}*/LDM_Block_Sequential_List/ATLConfocalSettingDefinition")
    detectors = [
        (scan.find(f"Spectro/MultiBand[@Channel='{int(one.get('Channel', 0))}']"), one.get("Name"))
        for scan in scans or image.findall(f"{setting}ATLConfocalSettingDefinition")
        for one in scan.iterfind("DetectorList/Detector[@IsActive='1']")
    ]
    # The detector of transmitted light has no band.
    bands = [name if band is None else band.get("DyeName") for band, name in detectors]
    cameras = f"{setting}ATLCameraSettingDefinition/*/WideFieldChannelInfo"
    filters = [
        one.get("UserDefName")
        or one.get("FluoCubeName" if "FLUO" in one.attrib.values() else "ContrastingMethodName")
        for one in image.iterfind(cameras)
    ]
    for names in dyes, bands, filters:
        if len(names) == len(channels) and all(names):
            return [str(name).removeprefix("Leica/") for name in names]
    return []
