"""The EXIF of a result: the input's, changed where it no longer holds."""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import Any, BinaryIO

from PIL import ExifTags, Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from nbkit.images.formats.series import PictureMetadata
from nbkit.images.writing.result import ResultStack

_LARGEST = 65533
"""A JPEG's segment holds no more bytes."""
_TEXTS = (Tag.Make, Tag.Model, Tag.DateTime, Tag.Artist, Tag.Copyright)
_DIRECTORIES = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo)


def of(result: ResultStack) -> Image.Exif | None:
    """Return the input's EXIF for an upright result in sRGB, without the thumbnail."""
    if not (stored := getattr(result.metadata, "exif", None)):
        return None
    # Garbled EXIF does not spoil the picture.
    with suppress(SyntaxError, ValueError, TypeError, KeyError, struct.error, Warning):
        exif = Image.Exif()
        exif.load(stored)
        photo = exif.get_ifd(ExifTags.IFD.Exif)
        outdated: dict[int, float] = {
            Tag.Orientation: 1,
            Tag.ImageWidth: result.width,
            Tag.ImageLength: result.height,
        }
        if result.dpi:
            across, down = result.dpi
            outdated |= {Tag.XResolution: across, Tag.YResolution: down, Tag.ResolutionUnit: 2}
        exif.update({tag: value for tag, value in outdated.items() if tag in exif})
        size = {Tag.ExifImageWidth: result.width, Tag.ExifImageHeight: result.height}
        photo.update({tag: v for tag, v in (size | {Tag.ColorSpace: 1}).items() if tag in photo})
        if len(exif.tobytes()) > _LARGEST:
            photo.pop(Tag.MakerNote, None)
        return exif if len(exif.tobytes()) <= _LARGEST else None
    return None


def tiff_tags(result: ResultStack) -> list[tuple[Any, ...]]:
    """Return tifffile's `extratags` for the EXIF, with a place for each of its directories.

    tifffile refuses the tags that point to those, so they have the next lower code until `append`.
    """
    if (exif := of(result)) is None:
        return []
    texts = _TEXTS if isinstance(result.metadata, PictureMetadata) else ()
    tags: list[tuple[Any, ...]] = [
        (tag, "s", 0, exif[tag].encode(), True) for tag in texts if isinstance(exif.get(tag), str)
    ]
    return tags + [(code - 1, "I", 1, 0, True) for code in _DIRECTORIES if exif.get_ifd(code)]


def append(file: BinaryIO, result: ResultStack) -> None:
    """Add the directories that `tiff_tags` has left places for to a TIFF that is not BigTIFF."""
    import tifffile

    if (exif := of(result)) is None:
        return
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        places = {code: tiff.pages.first.tags.get(code - 1) for code in _DIRECTORIES}
    for code, tag in places.items():
        if tag is not None:
            prefix = b"II" if tiff.byteorder == "<" else b"MM"
            directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=prefix, group=code)
            directory.update(exif.get_ifd(code))
            directory.pop(ExifTags.IFD.Interop, None)
            file.write(bytes(file.seek(0, 2) % 2))
            offset = file.tell()
            file.write(directory.tobytes(offset))
            file.seek(tag.offset)
            file.write(struct.pack(f"{tiff.byteorder}HHII", code, 4, 1, offset))
