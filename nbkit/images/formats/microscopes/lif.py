"""Leica's LIF and LOF, through liffile."""

from __future__ import annotations

import io
import math
import os
import re
from typing import IO, Any

import numpy as np

from nbkit.images.cache import Latest
from nbkit.images.formats.extra import library
from nbkit.images.formats.microscopes import scenes
from nbkit.images.formats.microscopes.scenes import Scene, Spans
from nbkit.images.formats.opened import Opened
from nbkit.images.formats.series import CUT_SHORT, FormatError, Series, UnknownFormatError

_AXES = {"λ": "emission", "Λ": "excitation", "A": "rotation", "M": "tile", "L": "loop"}
_AXES |= {"N": "line", "Q": "time slice"}
_DESCRIPTION = "Data/Image/ImageDescription"
_COARSEST_STEP = 1e4
"""In µm. LAS X gives uncalibrated images pixels of 1 m."""
WHOLE_BYTES = 2**30
"""The most that is read of a series that liffile gives only whole."""
_whole = Latest[Any]()


def is_lif(start: bytes) -> bool:
    return start[:4] == b"p\0\0\0" and start[8:9] == b"*"


def _parse(file: Any) -> list[Any]:
    lif = library("liffile", "Leica LIF").LifFile(file)
    if lif.type.name == "LIFEXT":  # Smaller copies and histograms of the images in a LIF.
        raise UnknownFormatError
    if lif.xml_element.find(".//Children/Reference") is not None:  # `images` would open them.
        raise FormatError("it refers to other files, which nbkit does not open: save it as one LIF")
    for number, element in enumerate(lif.xml_element.iter("Element")):
        element.set("Name", f"{element.get('Name', '')}\0{number}")  # It keeps one of each name.
    return list(lif.images)


def read_series(file: IO[bytes]) -> list[Series]:
    images, size = (opened := Opened(_parse)).through(file), file.seek(0, os.SEEK_END)
    found, of_flim = [], tuple(f"{image.path}/" for image in images if image.is_flim)
    for number, image in enumerate(images):
        try:
            scene = _scene(opened, number, image, size)
        except FormatError as error:
            scene = Scene("", refusal=str(error))
        name = re.sub(r"\x00\d+", "", image.path) if image.parent.type.name == "LIF" else ""
        is_aside = re.search(r"(^|/)Preview\d*$", name) or image.path.startswith(of_flim)
        found.append(scene._replace(name=name, by_name_only=bool(is_aside)))
    return scenes.series_of(found)


def _scene(opened: Opened, number: int, image: Any, size: int) -> Scene:
    if image.is_flim:
        cause = "nbkit does not read the photon counts of FLIM"
        raise FormatError(f"{cause}: name an image made of them, such as its '/Intensity'")
    try:
        block, shape, dtype = image.memory_block, image.shape, image.dtype
    except LookupError:
        raise FormatError(CUT_SHORT) from None
    except (ValueError, AssertionError):
        raise FormatError(scenes.not_read("its kind of channels or rows")) from None
    if block.offset + block.size > size:
        raise FormatError(CUT_SHORT)
    axes = image.xml_element.findall(f"{_DESCRIPTION}/Dimensions/DimensionDescription")
    if not shape or not block.size or any(axis.get("NumberOfElements") == "0" for axis in axes):
        raise FormatError("it is empty")
    channels = image.xml_element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    channels.sort(key=lambda channel: int(channel.get("BytesInc")))
    tags = "".join(channel.get("ChannelTag") for channel in channels[:3])
    is_rgb = image.sizes.get("S") == 3 and tags in ("123", "321")
    # liffile takes any gaps between the rows for pixels, except in `asarray` of colours.
    dense = {str(math.prod(shape[n + 1 :]) * dtype.itemsize) for n in range(len(shape))}
    has_gaps = any(a.get("BytesInc") not in dense for a in axes if a.get("NumberOfElements") != "1")
    if has_gaps and not (is_rgb and image.nbytes < block.size <= WHOLE_BYTES):
        raise FormatError(scenes.not_read("its padded rows"))
    if dtype == np.uint64 or ("S" in image.sizes and "C" in image.sizes and not is_rgb):
        raise FormatError(scenes.not_read("its kind of channels"))
    names = _AXES | ({} if is_rgb else {"S": "C"})
    if len(channels) == 1:  # The bands of a spectrum are its channels.
        names["λ"] = "C"
    sizes = {names.get(axis, axis): n for axis, n in image.sizes.items()}
    sizes |= {axis: 1 for axis in "YX" if axis not in sizes}
    planes = scenes.plane_sizes(sizes)
    count = min(shape[0], block.size * shape[0] // image.nbytes)  # Fewer if it was stopped early.
    recorded = np.ones(list(planes.values()), bool)
    if count < shape[0]:
        if image.dims[0] in "YX":
            raise FormatError("it was stopped early, within its first plane")
        recorded[count:] = False
    stored = (count, *shape[1:])

    def read(file: IO[bytes], spans: Spans) -> np.ndarray:
        array = _array(opened.through(file)[number], file, stored, has_gaps)
        array = array[..., ::-1] if is_rgb and tags == "321" and not has_gaps else array
        return np.array(array.reshape(count, *[*sizes.values()][1:])[*spans.values()])

    is_one_each = len(channels) == sizes.get("C", 1)
    steps, labels = {}, {"C": _channel_names(image.xml_element, channels) if is_one_each else []}
    for axis, at in image.coords.items() if count else ():
        if axis in "λΛ":
            labels[names[axis]] = [f"{metres * 1e9:.5g} nm" for metres in at]
        elif axis == "T":
            steps[axis] = at[1] - at[0]
        elif axis in "ZYX" and (step := abs(at[-1] - at[0]) / (len(at) - 1) * 1e6) < _COARSEST_STEP:
            steps[axis] = step
    if {axis.get("Unit") for axis in axes if int(axis.get("DimID")) < 5} - {"m", "s", ""}:
        steps = {}  # `coords` does not convert other units of X, Y, Z and T.
    for settings in image.xml_element.iterfind("Data/Image/Attachment"):
        settings.clear()  # They are most of what stays in memory.
    bits = max(int(channel.get("Resolution")) for channel in channels)
    return Scene("", sizes, dtype, read, recorded, None, steps, labels, bits)


def _array(image: Any, file: IO[bytes], shape: tuple[int, ...], has_gaps: bool) -> np.ndarray:
    """Return a series as it is stored, or with gaps as RGB. Keep no map: it counts as memory."""
    if has_gaps:
        return _whole.get(image, image.shape, image.asarray)
    if isinstance(file, io.BytesIO):
        return np.ndarray(shape, image.dtype, _whole.get(image, None, image.memory_block.read))
    return image.memory_block.read_array(shape, image.dtype, out="memmap")


def _channel_names(xml: Any, channels: list[Any]) -> list[str]:
    """Return each channel's dye or filter, from the first record that has one for each."""
    dyes = [c.findtext("ChannelProperty[Key='DyeName']/Value") or "" for c in channels]
    setting = "Data/Image/Attachment[@Name='HardwareSetting']/"
    scans = xml.findall(f"{setting}*/LDM_Block_Sequential_List/ATLConfocalSettingDefinition")
    detectors = [
        (scan.find(f"Spectro/MultiBand[@Channel='{int(one.get('Channel', 0))}']"), one.get("Name"))
        for scan in scans or xml.findall(f"{setting}ATLConfocalSettingDefinition")
        for one in scan.iterfind("DetectorList/Detector[@IsActive='1']")
    ]
    # The detector of transmitted light has no band.
    bands = [name if band is None else band.get("DyeName") for band, name in detectors]
    cameras = f"{setting}ATLCameraSettingDefinition/*/WideFieldChannelInfo"
    filters = [
        one.get("UserDefName")
        or one.get("FluoCubeName" if "FLUO" in one.attrib.values() else "ContrastingMethodName")
        for one in xml.iterfind(cameras)
    ]
    for names in dyes, bands, filters:
        if len(names) == len(channels) and all(names):
            return [str(name).removeprefix("Leica/") for name in names]
    return []
