"""HEIC, through the extra "heif". Of several images in a file, the primary one."""

from __future__ import annotations

from typing import IO, Any

import numpy as np

from nbkit.data.formats import common
from nbkit.data.pixels import stored

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS and b"avif" not in start


def _open(file: IO[bytes]) -> Any:
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("HEIC needs an extra: pip install '.[heif]' in nbkit's folder") from None
    return pillow_heif.open_heif(file, convert_hdr_to_8bit=False)


def read_header(file: IO[bytes]) -> common.Header:
    image = _open(file)  # The library turns it upright.
    common.check_transfer(image.info.get("nclx_profile", {}).get("transfer_characteristics", 0))
    return common.Header(
        image.size[1], image.size[0], 3 if image.mode.startswith("RGB") else 1, _decode
    )


def _decode(file: IO[bytes], labels: bool) -> np.ndarray:
    image = _open(file)
    pixels, profile = stored(np.array(image), "It"), image.info.get("icc_profile")
    colours = 3 if image.mode.startswith("RGB") else 1
    pixels = common.finish(pixels, colours, profile, alpha=pixels.shape[2] > colours)
    primaries = image.info.get("nclx_profile", {}).get("color_primaries", 1)
    return pixels if profile else common.from_primaries(pixels, primaries)
