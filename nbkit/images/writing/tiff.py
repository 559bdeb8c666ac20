"""Writes TIFF through tifffile, a page at a time, stored as the input was."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from nbkit.images.formats import tiff_metadata
from nbkit.images.formats.series import Window
from nbkit.images.formats.tiff_metadata import GDAL_NODATA, ORIENTATION, TiffMetadata
from nbkit.images.writing import descriptions, exif, geotiff
from nbkit.images.writing.result import ResultStack

SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
LARGE_BYTES = 2**31
_NONE, _ZLIB = 1, 8
_LOSSLESS = (5, _ZLIB, 32946, 32773, 34925, 50000)
"""LZW, both codes of Deflate, PackBits, LZMA and Zstandard."""
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE = 0, 1, 2, 3
_STRAIGHT_ALPHA, _NO_UNIT = 2, 1
_INCH = 2
_UNITS = {_INCH: "inch", 3: "cm"}
_TIMES = "finterval", "fps", "tunit"


def write(file: BinaryIO, results: Sequence[ResultStack]) -> None:
    import tifffile

    if from_mrc := results[0].source.series.is_mrc:  # Fiji shows an MRC's first row at the bottom.
        results = list(map(_upside_down, results))
    records = list(map(_record, results))
    size = sum(math.prod(result.layout()[1]) * result.dtype.itemsize for result in results)
    as_ome, described = descriptions.choose(results, records)
    is_imagej = (described[0].get("description") or b"").startswith(b"ImageJ=")
    # ImageJ opens no BigTIFF. Of a large stack it writes one page's tags, and then all the pixels.
    in_one_piece, is_big = (size > LARGE_BYTES and is_imagej == wanted for wanted in (True, False))
    options: Any = {"bigtiff": is_big, "byteorder": records[0].byteorder, "ome": as_ome}
    has_exif = size <= LARGE_BYTES and len(results) == 1
    with tifffile.TiffWriter(file, **options) as writer:
        for result, record, description in zip(results, records, described, strict=True):
            axes, shape = result.layout()
            colours = _colours(result, record, axes)
            rank = 3 if colours["planarconfig"] or (shape[-1] == 1 and axes[-3:-1] == "YX") else 2
            pages, dtype = result.array(axes, shape).pieces(rank), result.dtype
            if colours["photometric"] == _WHITE_IS_ZERO and result.source.colour:
                pages = map(np.invert, pages)  # The reader inverted them.
            if result.source.series.dtype == bool and result.count == result.samples == 1:
                pages, dtype = _as_bits(next(pages), rank)
            tags = [*description.pop("extratags", ()), *_tags(result, record)]
            stored_type = dtype.newbyteorder(writer.tiff.byteorder)
            pages = (page.astype(stored_type, copy=False) for page in pages)
            writer.write(
                itertools.islice(pages, 1 if in_one_piece else None),
                shape=shape[-rank:] if in_one_piece else shape,
                dtype=dtype,
                extratags=tags + (exif.tiff_tags(result) if has_exif else []),
                software=tiff_metadata.FROM_MRC if from_mrc else "nbkit",
                **colours,
                **({} if in_one_piece else _compression(result, record, dtype)),
                **_resolution(result, record),
                **description,
            )
    if in_one_piece:
        file.seek(0, os.SEEK_END)
        file.writelines(page.tobytes() for page in pages)
    if has_exif:
        exif.append(file, results[0])


def _upside_down(result: ResultStack) -> ResultStack:
    def read(positions: Sequence[int], window: Window) -> np.ndarray:
        rows = slice(result.height - window[0].stop, result.height - window[0].start)
        return result.box(positions, (rows, window[1]))[:, ::-1]

    return replace(result, read=read)


def _record(result: ResultStack) -> TiffMetadata:
    """Return a TIFF's own record, or one that Fiji understands for an MRC and for probabilities."""
    metadata, size = result.metadata, result.source.series.voxel_size()
    record = metadata if isinstance(metadata, TiffMetadata) else TiffMetadata()
    if not (result.class_names or (result.source.series.is_mrc and size)):
        return record
    if record.kind == "imagej" or record.ome is not None:
        return record
    fields = {name: value for name, value in (record.fields or {}).items() if name in _TIMES}
    record = replace(record, kind="imagej", byteorder=record.byteorder or "<", description=None)
    if size is None:
        unit = _UNITS.get(_INCH if result.dpi else record.resolution_unit or _NO_UNIT)
        return replace(record, fields=fields | ({"unit": unit} if unit else {}))
    size = (result.source.series.is_mrc and size.in_unit("nm")) or size
    across, down = (Fraction(1 / side).limit_denominator(10**6) for side in (size.x, size.y))
    resolution = across.as_integer_ratio(), down.as_integer_ratio()
    unit = size.unit.replace("µ", "u").encode("unicode_escape").decode().replace("\\x", "\\u00")
    fields |= {"unit": unit} | ({"spacing": size.z} if size.z else {})
    return replace(record, fields=fields, resolution=resolution, resolution_unit=_NO_UNIT)


def _as_bits(page: np.ndarray, rank: int) -> tuple[Iterator[np.ndarray], np.dtype]:
    """Keep a black-and-white page at one bit, unless the model has made greys."""
    if page.dtype == np.uint8 and rank == 2 and np.isin(page, (0, 255)).all():
        page = page > 0
    return iter([page]), page.dtype


def _colours(result: ResultStack, record: TiffMetadata, axes: str) -> dict[str, Any]:
    """Return the arguments that say what the samples of a page are."""
    source = result.source
    interleaved = len(axes) > 2 and axes[-3:-1] == "YX" and result.layout()[1][-1] > 1
    planar = "contig" if interleaved else "separate" if axes.endswith("SYX") else None
    unchanged = result.same_planes and result.same_units
    has_samples = planar and axes[-1 if interleaved else -3] in "SC" and result.samples >= 3
    as_tagged = result.same_planes and source.axes == source.series.axes
    rgb = has_samples and (result.is_colour or (as_tagged and record.photometric == _RGB))
    options: dict[str, Any] = {"planarconfig": planar, "photometric": _RGB if rgb else _GREY}
    if unchanged and result.dtype == source.dtype and not planar:
        if record.photometric == _WHITE_IS_ZERO:
            options["photometric"] = _WHITE_IS_ZERO
        elif record.photometric == _PALETTE and not source.colour and result.dtype.kind == "u":
            options |= {"photometric": _PALETTE, "colormap": record.colormap}
    if planar and (extra := result.layout()[1][-1 if interleaved else -3] - (3 if rgb else 1)):
        kept = len(record.extrasamples) == extra and (as_tagged or result.alpha)
        usual = [_STRAIGHT_ALPHA if result.alpha else 0] * extra
        options["extrasamples"] = record.extrasamples if kept else usual
    return options


def _compression(result: ResultStack, record: TiffMetadata, dtype: np.dtype) -> dict[str, Any]:
    """Return the input's compression if it is lossless, and otherwise Deflate."""
    if result.class_names:  # ImageJ drops the labels of a compressed stack.
        return {}
    source = result.source
    expanded = result.samples * dtype.itemsize > source.samples * source.series.dtype.itemsize
    if record.compression == _NONE and not (expanded and source.colour and record.byteorder):
        return {}
    kept = record.compression in _LOSSLESS
    can_predict = dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 4)
    wanted = record.predictor if kept else dtype.kind != "f" and record.photometric != _PALETTE
    return {
        "compression": record.compression if kept else _ZLIB,
        "predictor": wanted and can_predict,
    }


def _resolution(result: ResultStack, record: TiffMetadata) -> dict[str, Any]:
    if record.resolution is None:
        return {"resolution": result.dpi, "resolutionunit": _INCH} if result.dpi else {}
    ratios = [Fraction(*ratio) for ratio in record.resolution]
    has_unit = record.resolution_unit != _NO_UNIT or "unit" in (record.fields or {})
    if has_unit or ratios != [1, 1]:
        scales = (Fraction(result.scale_along(axis)).limit_denominator(1000) for axis in "XY")
        ratios = [ratio * scale for ratio, scale in zip(ratios, scales, strict=True)]
    exact = max(part for ratio in ratios for part in ratio.as_integer_ratio()) < 2**32
    values = [ratio.as_integer_ratio() if exact else float(ratio) for ratio in ratios]
    return {"resolution": tuple(values), "resolutionunit": record.resolution_unit}


def _tags(result: ResultStack, record: TiffMetadata) -> list[tuple[Any, ...]]:
    """Return the further tags that hold for the result."""
    outdated = [*([] if result.same_size else tiff_metadata.FOR_ONE_SIZE)]
    if not (result.same_planes and result.same_units):
        outdated.append(tiff_metadata.GDAL_METADATA)
    tags = [tag for tag in record.tags if tag[0] not in outdated]
    scales = result.scale_along("Y"), result.scale_along("X")
    tags += geotiff.tags(record.geo or {}, scales, result.margins)
    if (orientation := result.source.series.orientation) in range(2, 9):
        tags.append((ORIENTATION, "H", 1, int(orientation), False))
    if result.nodata is not None:
        tags.append((GDAL_NODATA, "s", 0, f"{result.nodata:.17g}", False))
    return tags
