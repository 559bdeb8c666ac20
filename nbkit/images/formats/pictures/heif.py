"""HEIC, through the extra "heif". Of several images in a file, the primary one."""

from __future__ import annotations

from dataclasses import replace
from typing import IO, Any

import numpy as np

from nbkit.images.formats import colour
from nbkit.images.formats.pictures.pillow import SPARE_ZEROS, coded_end
from nbkit.images.formats.series import (
    CUT_SHORT,
    Colour,
    Decoding,
    FormatError,
    PictureMetadata,
    Series,
    picture,
)
from nbkit.images.pixels import stored

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS and b"avif" not in start


def _open(file: IO[bytes]) -> Any:
    try:
        import pillow_heif
    except ImportError:
        raise FormatError("HEIC needs an extra: pip install '.[heif]' in nbkit's folder") from None
    return pillow_heif.open_heif(file, convert_hdr_to_8bit=False)


def read_series(file: IO[bytes]) -> Series:
    image = _open(file)  # The library turns it upright.
    colour.check_transfer(image.info.get("nclx_profile", {}).get("transfer_characteristics", 0))
    dtype = np.dtype(np.uint16 if ";16" in image.mode else np.uint8)
    meaning = Colour(3 if image.mode.startswith("RGB") else 1, image.has_alpha, dtype)
    series = picture(image.size[1], image.size[0], meaning, _decode, metadata=_metadata)
    return replace(series, has_more_frames=len(image) > 1)


def _metadata(file: IO[bytes]) -> PictureMetadata:
    return PictureMetadata(_open(file).info.get("exif"))


def _check_end(file: IO[bytes], exif: bytes) -> None:
    """Raise if the file's data end in zeros that are not the EXIF's. HEVC has no three in a row."""
    file.seek(0)
    data, allowed = file.read(), len(exif) - len(exif.rstrip(b"\0"))
    if data.endswith(SPARE_ZEROS + bytes(allowed), 0, coded_end(data)):
        raise FormatError(CUT_SHORT)


def _decode(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    image = _open(file)
    _check_end(file, image.info.get("exif") or b"")
    pixels, profile = stored(np.array(image), "It"), image.info.get("icc_profile")
    decoding = Decoding.ON_WHITE if decoding is Decoding.LABELS else decoding
    pixels = colour.to_srgb(pixels, 3 if image.mode.startswith("RGB") else 1, profile, decoding)
    primaries = image.info.get("nclx_profile", {}).get("color_primaries", 1)
    return pixels if profile else colour.from_primaries(pixels, primaries)
