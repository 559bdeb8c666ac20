"""Zeiss's CZI: which blocks make up each scene, and where in it they lie."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from nbkit.images.cache import Cache
from nbkit.images.formats import czi_blocks, scenes
from nbkit.images.formats.czi_blocks import Block
from nbkit.images.formats.scenes import Scene, Spans
from nbkit.images.formats.series import Series, overlap, within

MAGIC = b"ZISRAWFILE"
_AXES = {"B": "block", "V": "view", "I": "illumination", "R": "rotation", "H": "phase", "M": "tile"}
_AXES |= {axis: axis for axis in "TZC"}
_IMAGE = "Metadata/Information/Image"
_overlapping = Cache(2**27)
"""Decoded tiles that lie on no grid, and so cannot be chunks."""


class _Tile(NamedTuple):
    """One plane of a block."""

    block: Block
    plane: int
    at: tuple[int, ...]
    """Its place along `_AXES`."""
    top: int
    left: int
    """In stored pixels."""


def read_series(file: IO[bytes]) -> list[Series]:
    header = czi_blocks.segment(file, 0, "FILE")
    by_scene = defaultdict[int, list[Block]](list)
    for block in czi_blocks.listed(file, header):
        by_scene[block.start["S"]].append(block)
    position = header.metadata_position
    text = position and czi_blocks.segment(file, position, "METADATA").data()
    xml = ElementTree.fromstring((text or "<ImageDocument/>").rstrip("\0"))
    steps = {
        distance.get("Id", ""): float(distance.findtext("Value") or 0) * 1e6
        for distance in xml.iterfind("Metadata/Scaling/Items/Distance")
    }
    channels = [
        one.get("Name", "") for one in xml.iterfind(f"{_IMAGE}/Dimensions/Channels/Channel")
    ]
    described = Scene(
        "",
        steps=steps | {"T": _time_step(file, header, xml)},
        labels={"C": channels},
        bits=max(
            (int(e.text or 0) for e in xml.iterfind(f"{_IMAGE}//ComponentBitCount")), default=0
        ),
    )
    names = {int(s.get("Index", -1)): _name(s) for s in xml.iterfind(f"{_IMAGE}/*/S/Scenes/Scene")}
    return scenes.series_of(
        scene
        for number, blocks in sorted(by_scene.items())
        for name in [names.get(number) or f"scene {number + 1}" * (len(by_scene) > 1)]
        for scene in _scenes(replace(described, name=name), blocks)
    )


def _name(scene: ElementTree.Element) -> str:
    """Return a scene's name, after that of its well."""
    well = next((shape.get("Name") for shape in scene.iterfind("Shape")), None)
    names = well or scene.findtext("ArrayName"), scene.get("Name") or scene.findtext("Name")
    return "/".join(dict.fromkeys(filter(None, names)))


def _time_step(file: IO[bytes], header: Any, xml: ElementTree.Element) -> float | None:
    if position := header.attachment_directory_position:
        for entry in czi_blocks.segment(file, position, "ATTDIR").entries:
            if entry.name == "TimeStamps":
                stamps = czi_blocks.segment(file, entry.file_position, "ATTACH").data()
                return scenes.usual_step(stamps)
    return float(xml.findtext(f"{_IMAGE}/Dimensions/T/Positions/Interval/Increment") or 0)


def _scenes(described: Scene, blocks: Sequence[Block]) -> Iterator[Scene]:
    """Yield a scene, or one for each group of its channels if they were recorded differently."""
    if refusal := next(filter(None, map(_why_not, blocks)), None):
        yield replace(described, refusal=f"nbkit does not read {refusal}: export it as TIFF")
        return
    by_channel = defaultdict[tuple[Any, ...], list[_Tile]](list)
    for tile in (tiles := _tiles(blocks)):
        by_channel[tile.at[-1], tile.block.pixel_type, _scales(tile.block)].append(tile)
    # The last time point, which may lack planes, tells nothing of how a channel was recorded.
    times = {tile.at[-3] for tile in tiles}
    last = max(times) if len(times) > 1 else None
    groups = defaultdict[tuple[Any, ...], list[_Tile]](list)
    for (_, *kind), own in sorted(by_channel.items()):
        planes = Counter(tile.at[:-1] for tile in own if tile.at[-3] != last)
        groups[*kind, frozenset(planes.items())] += own
    for own in groups.values():
        scene = _scene(described, own)
        if len(groups) > 1:
            numbers = sorted({tile.at[-1] for tile in own})
            pairs = zip(scene.labels["C"], numbers, strict=True)
            channels = " + ".join(name or f"channel {number + 1}" for name, number in pairs)
            scene = replace(scene, name=f"{scene.name}/{channels}")
        yield scene


def _why_not(block: Block) -> str | None:
    if block.pixel_type not in czi_blocks.PIXEL_TYPES:
        return f"CZI of the pixel type {block.pixel_type}"
    if block.compression not in czi_blocks.COMPRESSIONS:
        return f"CZI with the compression {block.compression}"
    long = "".join(axis for axis, length in block.size.items() if length > 1)
    if block.size.keys() - {*_AXES, "Y", "X"} or long.lstrip("".join(_AXES)) not in "YX":
        return f"CZI with blocks of the axes {''.join(block.size)}"
    return None


def _scales(block: Block) -> tuple[float, float]:
    """Return the stored pixels for each of the scene's, down and across."""
    return block.height / block.size.get("Y", 1), block.width / block.size.get("X", 1)


def _tiles(blocks: Sequence[Block]) -> list[_Tile]:
    """Return the planes of a scene's blocks, with those of a mosaic that lie on top last."""
    tiles = []
    for block in sorted(blocks, key=lambda block: block.start["M"]):
        planes, scales = scenes.plane_sizes(block.size), _scales(block)
        top, left = (round(block.start.get(a, 0) * s) for a, s in zip("YX", scales, strict=True))
        for plane, steps in enumerate(itertools.product(*map(range, planes.values()))):
            inside = dict(zip(planes, steps, strict=True))
            at = (0 if a == "M" else block.start.get(a, 0) + inside.get(a, 0) for a in _AXES)
            tiles.append(_Tile(block, plane, tuple(at), top, left))
    # Some programs do not mark the smaller levels of a pyramid.
    whole = {tile.at for tile in tiles if _scales(tile.block) == (1, 1)}
    tiles = [tile for tile in tiles if min(_scales(tile.block)) >= 1 or tile.at not in whole]
    if len({tile[2:] for tile in tiles}) == len({(*t[2:], t.block.start["M"]) for t in tiles}):
        return tiles
    # Tiles at one place would hide each other: the file does not say how to stitch them.
    return [_Tile(b, plane, (*at[:5], b.start["M"], *at[6:]), 0, 0) for b, plane, at, *_ in tiles]


def _scene(described: Scene, tiles: Sequence[_Tile]) -> Scene:
    """Return the array of tiles that have one type and one scale."""
    first = tiles[0].block
    places: dict[str, Sequence[int]] = {}
    steps = dict(described.steps)
    for number, axis in enumerate(_AXES.values()):
        places[axis] = found = sorted({tile.at[number] for tile in tiles})
        if axis in ("T", "Z"):  # A channel may be taken at every other place, but must miss none.
            every = math.gcd(*(place - found[0] for place in found)) or 1
            places[axis] = range(found[0], found[-1] + 1, every)
            steps[axis] = every * (steps.get(axis) or 0)
    for axis, scale in zip("YX", _scales(first), strict=True):
        steps[axis] = (steps.get(axis) or 0) / scale
    top, left = min(tile.top for tile in tiles), min(tile.left for tile in tiles)
    dtype, samples = czi_blocks.PIXEL_TYPES[first.pixel_type]
    sizes = {axis: len(along) for axis, along in places.items()}
    sizes["Y"] = max(tile.top + tile.block.height for tile in tiles) - top
    sizes["X"] = max(tile.left + tile.block.width for tile in tiles) - left
    sizes["S"] = min(samples, 3)
    counts = np.zeros(list(scenes.plane_sizes(sizes).values()), np.int32)
    planes = defaultdict[tuple[int, ...], list[_Tile]](list)
    for tile in tiles:
        at = tuple(map(bisect.bisect_left, places.values(), tile.at))
        planes[at].append(tile._replace(top=tile.top - top, left=tile.left - left))
        counts[at] += 1
    height, width = (max(getattr(t.block, side) for t in tiles) for side in ("height", "width"))
    is_chunked = any(tile.block.compression for tile in tiles) and not any(
        (tile.top - top) % height or (tile.left - left) % width or tile.plane for tile in tiles
    )
    names = dict(enumerate(described.labels["C"]))
    return replace(
        described,
        sizes=sizes,
        dtype=np.dtype(dtype),
        read=_Mosaic(planes, np.dtype(dtype), is_chunked).read,
        recorded=counts == counts.max(),
        chunks={"Y": height, "X": width, "S": 3} if is_chunked else None,
        steps=steps,
        bits=min(described.bits or 0, 8 * np.dtype(dtype).itemsize),
        labels={"C": [names.get(number, "") for number in places["C"]]},
    )


class _Mosaic:
    """Lays the tiles of each plane on one another. Where there is none, it is zero."""

    def __init__(self, planes: dict[Any, list[_Tile]], dtype: np.dtype, is_chunked: bool) -> None:
        self._planes, self._dtype, self._is_chunked = planes, dtype, is_chunked
        self._key = object()

    def read(self, file: IO[bytes], spans: Spans) -> np.ndarray:
        *leading, rows, columns, samples = spans.values()
        array = np.zeros([span.stop - span.start for span in spans.values()], self._dtype)
        for at in np.ndindex(array.shape[:-3]):
            plane = tuple(span.start + i for span, i in zip(leading, at, strict=True))
            for tile in self._planes[plane]:
                bottom, right = tile.top + tile.block.height, tile.left + tile.block.width
                is_level = rows.start < bottom and tile.top < rows.stop
                if is_level and columns.start < right and tile.left < columns.stop:
                    own = slice(tile.top, bottom), slice(tile.left, right)
                    part = overlap(own, (rows, columns))
                    target = array[at][within(part, (rows, columns))]
                    self._paste(file, tile, within(part, own), samples, target)
        return array

    def _paste(
        self, file: IO[bytes], tile: _Tile, window: Any, samples: slice, target: np.ndarray
    ) -> None:
        block, found = tile.block, czi_blocks.segment(file, tile.block.position, "SUBBLOCK")
        if block.compression == czi_blocks.RAW:
            pixels = czi_blocks.raw_window(file, found, block, tile.plane, window)
        else:
            decode = functools.partial(czi_blocks.decoded, found, block)
            key = self._key, block.position
            pixels = decode() if self._is_chunked else _overlapping.get(key, decode)
            pixels = pixels[tile.plane][window]
        valid = czi_blocks.validity(file, found)
        np.copyto(target, pixels[..., samples], where=valid is None or valid[window][..., None])
