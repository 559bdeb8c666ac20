"""What a TIFF says besides its pixels, as a record from which a result is written."""

from __future__ import annotations

import itertools
import json
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from PIL import ExifTags, Image

PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, GEO_KEYS = 33550, 33922, 34264, 34735
ORIENTATION, GDAL_METADATA, GDAL_NODATA = 274, 42112, 42113
FROM_MRC = "nbkit, from MRC"
"""The software tag of an MRC's result, whose rows are in the order in which Fiji shows MRC."""
FOR_ONE_SIZE = (34118, 34682, 50844)
"""Calibrations that nbkit cannot rescale: Zeiss's and FEI's for microscopes, and RPC models."""
SLIDES = ("svs", "ndpi", "scn", "bif", "qpi", "philips")
"""tifffile's names for the formats of slide scanners."""
SCENE = "scene"
"""The kind of record that is made for a scene of a CZI, ND2 or LIF, with OME's `fields`."""
_TEXTS = (269, 271, 272, 285, 286, 287, 306, 315, 700, 33432)
"""The document's name, make, model, page name, position, time, artist, XMP and copyright."""
_COPIED = (*_TEXTS, *FOR_ONE_SIZE, 34736, 34737, GDAL_METADATA)
_DESCRIPTION, _RESOLUTION, _ROWS_RESOLUTION = 270, 282, 283


@dataclass(frozen=True)
class TiffMetadata:
    """The tags and descriptions of one series. The defaults are those of a file with none."""

    kind: str = "generic"
    """tifffile's name for the convention that gives the axes, such as "imagej" or "shaped"."""
    byteorder: str | None = None
    description: bytes | None = None
    fields: dict[str, Any] | None = None
    """The parsed description of an ImageJ file, or of one that tifffile wrote from an array."""
    ome: str | None = None
    pages: tuple[int, ...] = ()
    """Where the pages of an OME series are in the file."""
    resolution: tuple[tuple[int, int], tuple[int, int]] | None = None
    """Pixels for each unit, across and down, as fractions."""
    resolution_unit: int | None = None
    compression: int = 1
    predictor: bool = False
    photometric: int = 1
    extrasamples: tuple[int, ...] = ()
    colormap: Any = None
    geo: dict[int, tuple[float, ...]] | None = None
    """The GeoTIFF tags that place the pixels on the earth."""
    tags: tuple[tuple[Any, ...], ...] = ()
    """Further tags, as tifffile's `extratags`."""
    exif: bytes | None = None
    """The directories of a photo's exposure and position."""
    tile: tuple[int, int] | None = None
    levels: tuple[int, ...] = ()
    """How many times smaller each further level of a pyramid is than the one before."""

    @property
    def needs_ome(self) -> bool:
        """Whether it is a scene, a slide or a pyramid, for which QuPath and Fiji need OME-XML."""
        return self.kind in (SCENE, *SLIDES) or bool(self.levels and not self.geo)


def read(series: Any, file: IO[bytes]) -> TiffMetadata:
    """Return the record of one of tifffile's series."""
    page, tiff = series.keyframe, series.parent
    tags = page.tags
    description = tags[_DESCRIPTION].astuple()[3] if _DESCRIPTION in tags else None
    if series.kind == "shaped" and page.description == page.shaped_description:
        description = None
    across, down = (tags.valueof(code) for code in (_RESOLUTION, _ROWS_RESOLUTION))
    valid = all(isinstance(r, tuple) and len(r) == 2 and r[1] for r in (across, down))
    geo = (PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, GEO_KEYS)
    pages = (level.keyframe for level in series.levels[1:])
    widths = [page.imagewidth, *(p.imagewidth for p in pages if not is_false_level(series, p))]
    return TiffMetadata(
        series.kind,
        tiff.byteorder,
        description and description.rstrip(b"\0"),
        fields_of(series),
        tiff.ome_metadata,
        tuple(frame.index for frame in series.pages) if tiff.is_ome else (),
        (across, down) if valid else None,
        int(page.resolutionunit) if valid else None,
        int(page.compression),
        page.predictor > 1,
        int(page.photometric),
        tuple(map(int, page.extrasamples)),
        page.colormap,
        {code: tuple(tags[code].value) for code in geo if code in tags},
        tuple(_for_writing(tags[code]) for code in _COPIED if code in tags),
        _exif(page, file),
        (page.tilelength, page.tilewidth) if page.is_tiled else None,
        tuple(max(round(a / b), 2) for a, b in itertools.pairwise(widths)),
    )


def is_false_level(series: Any, page: Any) -> bool:
    """Return whether tifffile takes a page for part of a pyramid only because of its size."""
    return series.kind == "generic" and not (page.is_reduced or page.is_tiled or page.is_subifd)


def slide_fields(series: Any) -> dict[str, Any]:
    """Return the size of an Aperio slide's pixels, under OME's names."""
    found = series.kind == "svs" and re.search(r"\|MPP = ([\d.]+)", series.keyframe.description)
    return {"PhysicalSizeX": found[1], "PhysicalSizeY": found[1]} if found else {}


def fields_of(series: Any) -> dict[str, Any] | None:
    """Return the parsed description of an ImageJ file, or of one that tifffile wrote."""
    if series.kind == "shaped":
        text = series.keyframe.shaped_description
        return json.loads(text) if text.startswith("{") else {}
    return series.parent.imagej_metadata if series.kind == "imagej" else None


def _exif(page: Any, file: IO[bytes]) -> bytes | None:
    codes = [code for code in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo) if code in page.tags]
    if not codes or page.parent.is_bigtiff:
        return None
    # Garbled EXIF does not spoil the picture.
    with suppress(SyntaxError, ValueError, TypeError, KeyError, struct.error, Warning):
        stored, kept = Image.Exif(), Image.Exif()
        file.seek(0)
        stored.load_from_fp(file)
        for code in codes:
            kept[code] = {
                t: v for t, v in stored.get_ifd(code).items() if t != ExifTags.IFD.Interop
            }
        return kept.tobytes()
    return None


def _for_writing(tag: Any) -> tuple[Any, ...]:
    code, kind, count, packed, once = tag.astuple()
    is_rational = kind in (5, 10)  # tifffile miscounts these when they are packed.
    return code, kind, count, tag.value if is_rational else packed, once
