"""Makes series of the scenes in a microscope's file, whichever maker's reader found them."""

from __future__ import annotations

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np

from nbkit.images.boxes import Box, sides_of
from nbkit.images.formats.series import DAMAGED, Colour, FormatError, Series
from nbkit.images.formats.tiff_metadata import SCENE, TiffMetadata
from nbkit.images.formats.voxels import VoxelSize

MOST_PLANES, MOST_SERIES = 10**7, 10**5
"""A header that claims more in one scene is taken to be damaged."""
SLIDE_SIDE, _TOP_SIDE = 8192, 1024
"""The result of a scene with a longer side is a pyramid, down to a level of so many pixels."""
_UNCOMPRESSED, _DEFLATE = 1, 8
_AXES = tuple("TZCYXS")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")

Spans = Mapping[str, slice]
"""A slice with a start and a stop for each axis of a scene, in the order of its `sizes`."""


class Scene(NamedTuple):
    """An array in a microscope's file, or the reason why it cannot be read."""

    name: str
    sizes: Mapping[str, int] = {}
    """By a letter of TZCYXS, or by a word such as "tile" for an axis that divides the scene."""
    dtype: np.dtype = np.dtype(np.uint8)
    read: Callable[[IO[bytes], Spans], np.ndarray] | None = None
    recorded: np.ndarray | None = None
    """Whether the file holds each plane, over the axes other than Y, X and S."""
    chunks: Mapping[str, int] | None = None
    """The sides of what is decoded whole, along any axes for which they are over 1."""
    steps: Mapping[str, float | None] = {}
    """Along each axis, in µm or seconds."""
    labels: Mapping[str, Sequence[str]] = {}
    """Names along C and along the axes that divide the scene. Empty where there is none."""
    bits: int | None = None
    """Those that the detector fills, such as 12 of 16."""
    is_compressed: bool = False
    by_name_only: bool = False
    refusal: str | None = None


def series_of(scenes: Iterable[Scene]) -> list[Series]:
    """Return the series of a file's scenes, each with a name of its own and the axes of ImageJ."""
    scenes = list(scenes)
    fallbacks = [f"scene {n + 1}" for n in range(len(scenes))] if len(scenes) != 1 else [""]
    names = _distinct(_path(s.name) or other for s, other in zip(scenes, fallbacks, strict=True))
    pairs = zip(scenes, names, strict=True)
    found = [series for scene, name in pairs for series in _divided(scene, name)]
    if not found or not any(series.name or not series.refusal for series in found):
        raise FormatError((found and found[0].refusal) or "it holds no image")
    names = _distinct(series.name for series in found)
    return [replace(series, name=name) for series, name in zip(found, names, strict=True)]


def not_read(what: str) -> str:
    """Return the refusal of something that its library cannot give."""
    return f"nbkit does not read {what}: export it as TIFF"


def _path(*names: str) -> str:
    """Join names that users have typed into a path that can follow the file's."""
    text = _UNPRINTABLE.sub(" ", unicodedata.normalize("NFC", "/".join(names)))
    steps = (step.strip() for step in text.split("/"))
    path = "/".join(step if step.strip(".") else "_" for step in steps if step)
    return re.sub(r"\[(\d+)\]$", r"(\1)", path)  # That is how the pages of a stack are named.


def _distinct(names: Iterable[str]) -> list[str]:
    """Number each name that repeats an earlier one."""
    names, seen = list(names), Counter[str]()
    taken = set(names)
    for place, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            numbered = (f"{name} ({n})" for n in itertools.count(seen[name]))
            names[place] = next(one for one in numbered if one not in taken)
            taken.add(names[place])
    return names


def _divided(scene: Scene, name: str) -> Iterator[Series]:
    """Yield a series for each position, tile, phase or the like, without its missing planes."""
    if scene.refusal:
        yield Series.refused(name, scene.refusal, by_name_only=scene.by_name_only)
        return
    dividing = {axis: n for axis, n in scene.sizes.items() if axis not in _AXES and n > 1}
    if math.prod(dividing.values()) > MOST_SERIES or min(scene.sizes.values()) < 1:
        raise FormatError(DAMAGED)
    names = []
    for axis, count in dividing.items():
        given = itertools.chain(scene.labels.get(axis, ()), itertools.repeat(""))
        own = zip(range(count), given, strict=False)
        names.append(_distinct(_path(label) or f"{axis} {n + 1}" for n, label in own))
    for at in np.ndindex(*dividing.values()):
        spans = {axis: slice(0, size) for axis, size in scene.sizes.items()}
        spans |= {axis: slice(i, i + 1) for axis, i in zip(dividing, at, strict=True)}
        path = _path(name, *(along[i] for along, i in zip(names, at, strict=True)))
        yield from _as_recorded(scene, spans, path)


def _as_recorded(scene: Scene, spans: Spans, name: str) -> Iterator[Series]:
    """Yield the series. Of one that was stopped early, yield the complete part and a refusal."""
    assert scene.recorded is not None
    axes = list(plane_sizes(scene.sizes))
    recorded = scene.recorded[tuple(spans[axis] for axis in axes)]
    if recorded.all():
        yield _series(scene, spans, name)
        return
    reason = f"it was stopped early, with {recorded.sum()} of its {recorded.size} planes recorded"
    if axis := next((axis for axis in "TZ" if scene.sizes.get(axis, 1) > 1), None):
        is_whole = np.moveaxis(recorded, axes.index(axis), 0).reshape(scene.sizes[axis], -1).all(1)
        if count := int(is_whole.argmin()):
            yield _series(scene, {**spans, axis: slice(0, count)}, _path(name, "complete"))
            unit = "time point" if axis == "T" else "slice"
            reason += f": those up to {unit} {count} are read as {_path(name, 'complete')!r}"
            name = _path(name, "incomplete")
    yield Series.refused(name, reason, by_name_only=scene.by_name_only)


def _series(scene: Scene, spans: Spans, name: str) -> Series:
    lengths = {axis: span.stop - span.start for axis, span in spans.items()}
    kept = {axis: axis for axis in _AXES if axis in "YX" or lengths.get(axis, 1) > 1}
    if lengths["Y"] == 1 and (rows := next((axis for axis in "ZT" if axis in kept), None)):
        kept["Y"] = kept.pop(rows)  # A line that was scanned in depth or in time is an image.
    stored = list(kept.values())
    order = sorted(range(len(spans)), key=lambda i: [*stored, *spans].index([*spans][i]))
    dtype = np.dtype(np.float32) if scene.dtype == np.float16 else scene.dtype  # OME has no half.

    def read_box(file: IO[bytes], box: Box) -> np.ndarray:
        assert scene.read is not None
        array = scene.read(file, {**spans, **dict(zip(stored, box, strict=True))})
        array = np.ascontiguousarray(array.transpose(order), dtype)
        return array.reshape(sides_of(box))

    steps = {axis: _rounded(scene.steps.get(source)) for axis, source in kept.items()}
    sides = [None if kept.get(axis) == "T" else steps.get(axis) for axis in "ZYX"]
    size, record = VoxelSize.of(sides, ["µm"] * 3), _record(scene, steps.get("T"))
    channels = tuple(_UNPRINTABLE.sub(" ", label) for label in scene.labels.get("C", ()))
    chunks = scene.chunks and tuple(scene.chunks.get(axis, 1) for axis in stored)
    return Series.of_boxes(
        tuple(lengths[axis] for axis in stored),
        "".join(kept),
        dtype,
        read_box,
        chunks=chunks,
        name=name,
        by_name_only=scene.by_name_only,
        colour=Colour(3) if "S" in kept else None,
        metadata=lambda _: record,
        channel_names=lambda: channels,
        voxel_size=lambda: size,
    )


def _record(scene: Scene, seconds: float | None) -> TiffMetadata:
    """Return what makes a scene's result an OME-TIFF, and that of a slide a pyramid."""
    fields: dict[str, Any] = {"TimeIncrement": seconds, "TimeIncrementUnit": "s"} if seconds else {}
    fields |= {"SignificantBits": scene.bits} if scene.bits else {}
    side = max(scene.sizes["Y"], scene.sizes["X"])
    is_slide = min(scene.sizes["Y"], scene.sizes["X"]) > _TOP_SIDE and side > SLIDE_SIDE
    levels = (2,) * math.ceil(math.log2(side / _TOP_SIDE)) if is_slide else ()
    compression = _DEFLATE if is_slide or scene.is_compressed else _UNCOMPRESSED
    return TiffMetadata(
        SCENE, fields=fields, compression=compression, predictor=True, levels=levels
    )


def _rounded(step: float | None) -> float | None:
    """Return a step without its sign, and without the digits that a change of unit adds."""
    return float(f"{abs(step):.12g}") if step and math.isfinite(step) else None


def plane_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes along which a scene has planes, or raise if they are absurd."""
    planes = {axis: size for axis, size in sizes.items() if axis not in ("Y", "X", "S")}
    if not 0 < math.prod(planes.values()) <= MOST_PLANES:
        raise FormatError(DAMAGED)
    return planes


def usual_step(times: np.ndarray) -> float | None:
    """Return the interval between time stamps, or None if it changes, as between two phases."""
    steps = np.diff(times[np.isfinite(times)].clip(-1e300, 1e300))
    if not (steps := steps[steps > 0]).size:
        return None
    short, usual, long = np.quantile(steps, [0.1, 0.5, 0.9])
    return float(usual) if long / 1.5 < short else None
