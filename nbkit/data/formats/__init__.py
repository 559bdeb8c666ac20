"""Reads image files: first the header alone, and the pixels when they are needed.

A file's kind is told from its first bytes, never from its name.
"""

from __future__ import annotations

import logging
from typing import IO

from nbkit.data.formats import common, heif, jpeg12, pillow, tiff
from nbkit.data.formats.common import Header

MOST_PIXELS = 200_000_000

for _library in "imagecodecs", "tifffile":  # They would print from our background threads.
    logging.getLogger(_library).addHandler(logging.NullHandler())


def read_headers(file: IO[bytes]) -> list[Header]:
    """One header for each image in the file."""
    start = file.read(64)
    file.seek(0)
    if start[:4] in tiff.MAGIC:
        headers = tiff.read_headers(file)
    elif heif.is_heic(start):
        headers = [heif.read_header(file)]
    else:
        try:
            headers = [pillow.read_header(file)]
        except common.UnknownFormatError:
            headers = [jpeg12.read_header(file)]
    for header in headers:
        if header.height * header.width > MOST_PIXELS:
            raise ValueError(
                f"at {header.height}×{header.width} it is over the limit of "
                f"{MOST_PIXELS // 10**6} megapixels: cut it into pieces"
            )
    return headers
