"""What OME-XML says that tifffile does not pass on: channel names, and planes in other files."""

from __future__ import annotations

import functools
import html
import math
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from nbkit.images.formats import voxels

_PIXELS = re.compile(r"<(?:\w+:)?Pixels\s")
_UUID_ELEMENT = re.compile(r"<(?:\w+:)?UUID\b[^>]*>([^<]*)")
_BINARY_ONLY = re.compile(r"<(?:\w+:)?BinaryOnly\b")


def _number(name: str, xml: str) -> int:
    found = re.search(rf"""\b{name}\s*=\s*["'](\d+)""", xml)
    return max(int(found[1]), 1) if found else 1


def own_uuid(xml: str) -> str | None:
    found = re.search(r"""<(?:\w+:)?OME\b[^>]*\bUUID\s*=\s*["']([^"']*)""", xml)
    return found and found[1]


def is_part_of_set(xml: str) -> bool:
    """Return whether the XML refers to other files, or does not say which file it is in."""
    if "UUID" not in xml:
        return False
    own = own_uuid(xml)
    return any(found[1] != own for found in _UUID_ELEMENT.finditer(xml)) or bool(
        _BINARY_ONLY.search(xml)
    )


def declared_pages(xml: str) -> int:
    """Return the number of pages in all the images of one file's XML."""
    total = 0
    for pixels in _PIXELS.split(xml)[1:]:
        if "TiffData" in pixels:
            channels = max(_number("SizeC", pixels) // _number("SamplesPerPixel", pixels), 1)
            total += channels * _number("SizeZ", pixels) * _number("SizeT", pixels)
    return total


def declares_channels(xml: str) -> bool:
    return _number("SizeC", xml) > _number("SamplesPerPixel", xml)


@functools.lru_cache(8)
def _pixels_attributes(xml: str) -> list[dict[str, str]]:
    tags = (part.partition(">")[0] for part in _PIXELS.split(xml)[1:] if part)
    found = (re.findall(r"""(\w+)\s*=\s*["']([^"']*)""", tag) for tag in tags)
    return [{name: html.unescape(value) for name, value in pairs} for pairs in found]


def voxel_size(xml: str, number: int = 0) -> voxels.VoxelSize | None:
    """Return the calibration of one of the images that the XML describes."""
    every = _pixels_attributes(xml)
    return voxels.from_ome(every[number]) if number < len(every) else None


def image_count(xml: str) -> int:
    return len(_pixels_attributes(xml))


def channel_names(xml: str, number: int) -> tuple[str, ...]:
    """Return the name of each channel of one of the images that the XML describes."""
    pixels = ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")[number : number + 1]
    return tuple(channel.get("Name", "") for p in pixels for channel in p.iterfind("{*}Channel"))


class PageRun(NamedTuple):
    """Pages that follow one another in a file."""

    uuid: str | None
    file_name: str | None
    page: int
    plane: int
    """The first one's number in the image."""
    length: int | None
    """None for all the file's pages."""


class Image(NamedTuple):
    """An image's planes, and where they are."""

    axes: str
    """T, Z and C, from the slowest to the fastest."""
    shape: tuple[int, ...]
    channel_names: tuple[str, ...]
    runs: list[PageRun]
    xml: str
    """Its calibration and channels, without its planes."""


def images(xml: str) -> Iterator[Image]:
    """Yield each image that is stored in TIFF pages."""
    for pixels in ElementTree.fromstring(xml).iterfind("{*}Image/{*}Pixels"):
        axes, channels = pixels.attrib["DimensionOrder"][:1:-1], pixels.findall("{*}Channel")
        sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in axes}
        sizes["C"] //= int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
        shape, runs = tuple(sizes.values()), []
        for data in pixels.iterfind("{*}TiffData"):
            first = [int(data.get(f"First{axis}", 0)) for axis in axes]
            plane = sum(index * math.prod(shape[i + 1 :]) for i, index in enumerate(first))
            count = data.get("PlaneCount") or data.get("NumPlanes") or "IFD" in data.attrib
            uuid = data.find("{*}UUID")
            file = (None, None) if uuid is None else (uuid.text, uuid.get("FileName"))
            runs.append(PageRun(*file, int(data.get("IFD", 0)), plane, int(count) or None))
        if runs:
            pixels[:], names = channels, tuple(channel.get("Name", "") for channel in channels)
            yield Image(axes, shape, names, runs, ElementTree.tostring(pixels, "unicode"))
