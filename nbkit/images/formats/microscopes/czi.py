"""Zeiss's CZI, through czifile: which subblocks make up each scene, and where in it they lie."""

from __future__ import annotations

import bisect
import functools
import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from nbkit.images.boxes import overlap, sides_of, within
from nbkit.images.cache import Cache
from nbkit.images.formats.extra import library
from nbkit.images.formats.microscopes import scenes
from nbkit.images.formats.microscopes.scenes import Scene, Spans
from nbkit.images.formats.opened import Opened
from nbkit.images.formats.series import DAMAGED, FormatError, Series

MAGIC = b"ZISRAWFILE"
_AXES = {"B": "block", "V": "view", "I": "illumination", "R": "rotation", "H": "phase", "M": "tile"}
_AXES |= {axis: axis for axis in "TZCYX"}
_IMAGE = "Metadata/Information/Image"
_RAW, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER = _COMPRESSIONS = 0, 4, 5, 6
_MASK = uuid.UUID("cbe3ea67-5bfc-492b-a16a-ece378031448").bytes_le
_off_grid = Cache(2**27)
"""Decoded subblocks that lie on no grid, and so cannot be chunks."""


class _Tile(NamedTuple):
    """A subblock, with its place and size in stored pixels by the letters of its axes."""

    number: int
    entry: Any
    start: Counter[str]
    size: dict[str, int]
    scale: tuple[float, float]
    """The stored pixels for each of the scene's, down and across."""


def _parse(file: Any) -> Any:
    czifile = library("czifile", "Zeiss CZI")
    header = czifile.Segment(file, 0).data()
    if header.update_pending or not header.directory_position:
        raise FormatError("it was not saved to the end: open it in ZEN, and save it again")
    for kind, at in (
        ("DIRECTORY", header.directory_position),
        ("METADATA", header.metadata_position),
    ):
        if at and czifile.Segment(file, at).sid != f"ZISRAW{kind}":  # `CziFile` would only warn.
            raise FormatError(DAMAGED)
    file.seek(0)
    entries = (czi := czifile.CziFile(file, multifile=False)).subblock_directory
    if header.file_part or any(entry.file_part for entry in entries):
        raise FormatError("it is one of several files of an image: save that as one file in ZEN")
    if entries:
        last = max(entries, key=lambda entry: entry.file_position).data_segment()
        if len(last.data(raw=True)) < last.data_size:
            raise EOFError
    return czi


def read_series(file: IO[bytes]) -> list[Series]:
    czi, by_scene = (opened := Opened(_parse)).through(file), defaultdict[int, list[_Tile]](list)
    for number, entry in enumerate(czi.subblock_directory):
        if not entry.pyramid_type:
            tile = _tile(number, entry)
            by_scene[tile.start["S"]].append(tile)
    text = czi.header.metadata_position and czi.metadata()
    xml = ElementTree.fromstring((text or "<ImageDocument/>").rstrip("\0"))
    distances = xml.iterfind("Metadata/Scaling/Items/Distance")
    steps: dict[str, Any] = {
        d.get("Id", ""): float(d.findtext("Value") or 0) * 1e6 for d in distances
    }
    steps["T"] = float(xml.findtext(f"{_IMAGE}/Dimensions/T/Positions/Interval/Increment") or 0)
    for entry in czi.attachment_directory if czi.header.attachment_directory_position else ():
        if entry.content_file_type == "CZTIMS":
            steps["T"] = scenes.usual_step(entry.data_segment().data())
    channels = [c.get("Name", "") for c in xml.iterfind(f"{_IMAGE}/Dimensions/Channels/Channel")]
    bits = max((int(e.text or 0) for e in xml.iterfind(f"{_IMAGE}//ComponentBitCount")), default=0)
    names = {int(s.get("Index", -1)): _name(s) for s in xml.iterfind(f"{_IMAGE}/*/S/Scenes/Scene")}
    found = list[Scene]()
    for number, tiles in sorted(by_scene.items()):
        name = names.get(number) or f"scene {number + 1}" * (len(by_scene) > 1)
        found += _scenes(opened, Scene(name, steps=steps, labels={"C": channels}, bits=bits), tiles)
    return scenes.series_of(found)


def _name(scene: ElementTree.Element) -> str:
    """Return a scene's name, after that of its well."""
    well = next((shape.get("Name") for shape in scene.iterfind("Shape")), None)
    names = well or scene.findtext("ArrayName"), scene.get("Name") or scene.findtext("Name")
    return "/".join(dict.fromkeys(filter(None, names)))


def _tile(number: int, entry: Any) -> _Tile:
    axes = {axis.dimension: axis for axis in entry.dimension_entries}
    scales = {a: axes[a].stored_size / axes[a].size if a in "YX" else 1 for a in axes}
    start = Counter({a: round(axis.start * scales[a]) for a, axis in axes.items()})
    size = {a: axes[a].stored_size if a in axes and a != "M" else 1 for a in _AXES}
    if (
        math.prod(scenes.plane_sizes(size).values()) > 1
        and entry.data_segment().shape != entry.shape
    ):
        raise FormatError(DAMAGED)
    return _Tile(number, entry, start, size, (scales.get("Y", 1), scales.get("X", 1)))


def _why_not(entry: Any) -> str | None:
    if "Complex" in entry.pixel_type or entry.pixel_type == "Gray64":
        return f"CZI of the pixel type {entry.pixel_type}"
    if entry.compression not in _COMPRESSIONS:
        kind = {1: "JPEG", 2: "LZW"}.get(entry.compression, entry.compression)
        return f"CZI with the compression {kind}"
    long = [axis for axis, n in zip(entry.axes[:-1], entry.shape, strict=False) if n > 1]
    if set(entry.axes) - {*_AXES, *"S0"} or long != [axis for axis in _AXES if axis in long]:
        return f"CZI with blocks of the axes {entry.axes[:-1]}"
    return None


def _scenes(opened: Opened, described: Scene, tiles: list[_Tile]) -> Iterator[Scene]:
    """Yield a scene, or one for each group of its channels if they were recorded differently."""
    if reason := next(filter(None, (_why_not(tile.entry) for tile in tiles)), None):
        yield described._replace(refusal=scenes.not_read(reason))
        return

    def place(tile: _Tile, axes: str) -> tuple[int, ...]:
        return tuple(tile.start[axis] for axis in axes)

    # Some programs do not mark the smaller levels of a pyramid.
    whole = {place(tile, "BVIRHTZC") for tile in tiles if tile.scale == (1, 1)}
    tiles = [t for t in tiles if min(t.scale) >= 1 or place(t, "BVIRHTZC") not in whole]
    tiles.sort(key=lambda tile: tile.start["M"])
    # Tiles at one place would hide each other: the file does not say how to stitch them.
    places = [len({place(tile, axes) for tile in tiles}) for axes in ("BVIRHTZCYX", "BVIRHTZCYXM")]
    # The last time point, which may lack planes, tells nothing of how a channel was recorded.
    times = {tile.start["T"] for tile in tiles}
    last = max(times) if len(times) > 1 else None
    by_channel, groups = defaultdict[Any, list[_Tile]](list), defaultdict[Any, list[_Tile]](list)
    for tile in tiles:
        for axis in "M" if places[0] == places[1] else "YX":
            tile.start[axis] = 0
        by_channel[tile.start["C"], tile.entry.dtype, tile.scale].append(tile)
    for (_, *kind), own in sorted(by_channel.items()):
        planes = Counter(place(tile, "BVIRHMTZ") for tile in own if tile.start["T"] != last)
        groups[*kind, frozenset(planes.items())] += own
    for own in groups.values():
        yield _scene(opened, described, own, is_one_of_several=len(groups) > 1)


def _scene(opened: Opened, described: Scene, tiles: list[_Tile], is_one_of_several: bool) -> Scene:
    """Return the array of tiles that have one type and one scale. Between them it is zero."""
    steps, pixel = dict(described.steps), np.dtype(tiles[0].entry.dtype)
    for axis, scale in zip("YX", tiles[0].scale, strict=True):
        steps[axis] = (steps.get(axis) or 0) / scale
    places, starts = dict[str, Any](), []
    for axis in _AXES:
        ends = {(tile.start[axis], tile.size[axis]) for tile in tiles}
        places[axis] = range(min(ends)[0], max(map(sum, ends)))
        if axis not in "YX":
            places[axis] = found = sorted({at + i for at, n in ends for i in range(n)})
        if axis in "TZ":  # A channel may be taken at every other place, but must miss none.
            every = math.gcd(*(place - found[0] for place in found)) or 1
            places[axis] = range(found[0], found[-1] + 1, every)
            steps[axis] = every * (steps.get(axis) or 0)
        starts.append([bisect.bisect_left(places[axis], tile.start[axis]) for tile in tiles])
    first, sides = np.array(starts), np.array([[t.size[axis] for t in tiles] for axis in _AXES])
    last, largest, numbers = first + sides, sides.max(axis=1), [tile.number for tile in tiles]
    sizes = {_AXES[axis]: len(along) for axis, along in places.items()}
    sizes["S"] = 3 if pixel.shape else 1  # ZEN makes no use of a fourth.
    counts = np.zeros(list(scenes.plane_sizes(sizes).values()), np.int32)
    for start, stop in zip(first[:-2].T.tolist(), last[:-2].T.tolist(), strict=True):
        counts[*map(slice, start, stop)] += 1
    is_on_grid = not (first % largest[:, None]).any()

    def read(file: IO[bytes], spans: Spans) -> np.ndarray:
        entries, (*box, samples) = opened.through(file).subblock_directory, spans.values()
        array = np.zeros(sides_of(spans.values()), pixel.base)
        low, high = np.array([(span.start, span.stop) for span in box]).T[..., None]
        for i in np.flatnonzero(((first < high) & (low < last)).all(axis=0)):
            own, entry = tuple(map(slice, first[:, i], last[:, i])), entries[numbers[i]]
            part, decode = overlap(own, tuple(box)), functools.partial(_pixels, entry)
            target = array[within(part, box)]
            if not is_on_grid and target.any() and _MASK in entry.data_segment().attachments():
                raise FormatError(scenes.not_read("CZI whose overlapping tiles have masks"))
            pixels = decode() if is_on_grid else _off_grid.get((key, i), decode)
            target[...] = pixels.reshape(*sides[:, i], -1)[*within(part, own), samples]
        return array

    key, named = object(), dict(enumerate(described.labels["C"]))
    channels = " + ".join(named.get(n) or f"channel {n + 1}" for n in places["C"])
    return described._replace(
        name=f"{described.name}/{channels}" if is_one_of_several else described.name,
        sizes=sizes,
        dtype=pixel.base,
        read=read,
        recorded=counts == counts.max(),
        chunks=dict(zip(sizes, [*largest.tolist(), 3], strict=True)) if is_on_grid else None,
        steps=steps,
        labels={"C": [named.get(n, "") for n in places["C"]]},
        bits=min(described.bits or 0, 8 * pixel.base.itemsize),
        is_compressed=any(tile.entry.compression for tile in tiles),
    )


def _pixels(entry: Any) -> np.ndarray:
    """Return a subblock as grey or RGB. Zstandard is newer than czifile, and is decoded here."""
    import imagecodecs

    subblock, pixel = entry.data_segment(), np.dtype(entry.dtype)
    if (subblock.dtype, subblock.stored_shape) != (entry.dtype, entry.stored_shape):
        raise FormatError(DAMAGED)
    nbytes = math.prod(entry.stored_shape) * pixel.base.itemsize
    if subblock.data_size == nbytes:  # ZEN stores it as it is, if that is no larger.
        subblock.directory_entry.compression = _RAW
    if subblock.compression not in (_ZSTD, _ZSTD_WITH_HEADER):
        return subblock.data(resize=False)
    data = subblock.data(raw=True)
    header = data[: data[0]] if entry.compression == _ZSTD_WITH_HEADER else b""
    values = np.frombuffer(imagecodecs.zstd_decode(data[len(header) :], out=nbytes), np.uint8)
    if header == b"\3\1\1" and pixel.base.itemsize == 2:  # All the low bytes come first.
        values = np.stack(np.split(values, 2), axis=1)
    return values.view(pixel.base).reshape(entry.stored_shape)[..., 2::-1]
