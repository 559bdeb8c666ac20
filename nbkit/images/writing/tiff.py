"""Writes TIFF through tifffile, a piece at a time, stored as the input was."""

from __future__ import annotations

import itertools
import math
import os
import uuid
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nbkit.images import origins
from nbkit.images.boxes import Window
from nbkit.images.formats import tiff_metadata
from nbkit.images.formats.tiff_metadata import GDAL_NODATA, ORIENTATION, TiffMetadata
from nbkit.images.writing import descriptions, exif, geotiff, pyramids
from nbkit.images.writing.pieces import Pieces
from nbkit.images.writing.result import ResultStack

SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
LARGE_BYTES = 2**31
ENCODED_BYTES = 2**26
"""A larger page is compressed in tiles, so that it is never held whole."""
_BUFFER_BYTES = 2**23
_TILE, _LARGEST_TILE = (256, 256), 1024
_OF_EACH_LEVEL = ORIENTATION, GDAL_NODATA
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

    if results[0].source.series.is_mrc:  # Fiji shows an MRC's first row at the bottom.
        results = list(map(_upside_down, results))
    records = list(map(_record, results))
    has_tiles = any(map(_tile, results, records))
    size = sum(math.prod(result.layout()[1]) * result.dtype.itemsize for result in results)
    as_ome, described = descriptions.choose(results, records)
    if as_ome:  # tifffile would draw a random one.
        sizes = [result.layout() for result in results]
        identity = uuid.uuid5(uuid.NAMESPACE_OID, repr((sizes, described)))
        described[0]["metadata"] = {"UUID": identity.urn} | described[0]["metadata"]
    is_imagej = (described[0].get("description") or b"").startswith(b"ImageJ=")
    # Padded tiles and smaller levels take room too.
    is_large = size > LARGE_BYTES // (1 + has_tiles) or any(map(_is_huge, results))
    # ImageJ opens no BigTIFF. Of a large stack it writes one page's tags, and then all the pixels.
    in_one_piece = is_large and is_imagej and not has_tiles
    options: Any = {"byteorder": records[0].byteorder, "ome": as_ome}
    has_exif = not is_large and len(results) == 1
    with tifffile.TiffWriter(file, bigtiff=is_large and not in_one_piece, **options) as writer:
        for result, record, description in zip(results, records, described, strict=True):
            tile = _tile(result, record)
            array, dtype, row_axis, options = _stored(result, record, writer.tiff.byteorder)
            tags = [*description.pop("extratags", ()), *_tags(result, record)]
            tags += exif.tiff_tags(result) if has_exif else []
            options |= {} if in_one_piece else _compression(result, record, dtype)
            options |= {"dtype": dtype, "tile": tile, "buffersize": _BUFFER_BYTES}
            rank = len(array.shape) - row_axis + (options["planarconfig"] == "separate")
            places = np.ndindex(array.shape[:-rank])
            if tile:
                data = array.tiles(row_axis, *tile)
            elif options.get("compression") or dtype.kind == "b":
                data = map(array.box, places)  # tifffile encodes strips only from whole pages.
            else:
                first = itertools.islice(places, 1 if in_one_piece else None)
                data = itertools.chain.from_iterable(map(array.bands, first))
            writer.write(
                data,
                shape=array.shape[-rank:] if in_one_piece else array.shape,
                extratags=tags,
                software=tiff_metadata.FROM_MRC if result.source.series.is_mrc else "nbkit",
                subifds=len(record.levels) if tile else 0,
                **options,
                **_resolution(result, record),
                **description,
            )
            if tile:
                folder = Path(file.name).parent
                for level in pyramids.levels(array, row_axis, record.levels, result, folder):
                    reduced: Any = {"shape": level.shape, "subfiletype": 1}
                    reduced["metadata"] = None if as_ome else description["metadata"]
                    reduced["extratags"] = [tag for tag in tags if tag[0] in _OF_EACH_LEVEL]
                    writer.write(level.tiles(row_axis, *tile), **reduced, **options)
    if in_one_piece:
        file.seek(0, os.SEEK_END)
        file.writelines(band.tobytes() for at in places for band in array.bands(at))
    if has_exif:
        exif.append(file, results[0])


def _is_huge(result: ResultStack) -> bool:
    return result.height * result.width > origins.MOST_PIXELS


def _tile(result: ResultStack, record: TiffMetadata) -> tuple[int, int] | None:
    """Return the rows and columns of a result's tiles, or None for strips."""
    if record.tile and all(side % 16 == 0 and side <= _LARGEST_TILE for side in record.tile):
        return record.tile
    is_encoded = _compression(result, record, result.dtype) or result.source.series.dtype == bool
    is_together = result.layout()[0][-3:] in ("YXS", "YXC", "SYX")
    nbytes = result.height * result.width * result.dtype.itemsize * result.samples**is_together
    in_tiles = record.tile or record.levels or (is_encoded and nbytes > ENCODED_BYTES)
    return _TILE if in_tiles or _is_huge(result) else None


def _stored(
    result: ResultStack, record: TiffMetadata, byteorder: Any
) -> tuple[Pieces, np.dtype, int, dict[str, Any]]:
    """Return the array to store, its type, the axis of its pages' rows, and `_colours`."""
    axes, shape = result.layout()
    array, colours = Pieces.of(result, axes, shape), _colours(result, record, axes)
    has_samples = colours["planarconfig"] == "contig" or (shape[-1] == 1 and axes[-3:-1] == "YX")
    if colours["photometric"] == _WHITE_IS_ZERO and result.source.colour:
        array = array.mapped(np.invert)  # The reader inverted them.
    # A black-and-white page keeps its one bit, unless the model has made greys.
    was_bits = result.source.series.dtype == bool and result.count == result.samples == 1
    may_be_bits = was_bits and result.dtype == np.uint8 and not has_samples
    is_bits = may_be_bits and all(np.isin(band, (0, 255)).all() for band in array.bands())
    dtype = np.dtype(bool) if is_bits else result.dtype
    array = array.mapped(lambda values: values.astype(dtype.newbyteorder(byteorder), copy=False))
    return array, dtype, len(shape) - 2 - has_samples, colours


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
    if record.kind == "imagej" or record.ome is not None or record.needs_ome:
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
