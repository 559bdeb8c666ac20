"""Reads image files: first the header alone, and the pixels when they are needed.

A file's kind is told from its first bytes, never from its name.
"""

from __future__ import annotations

import logging
from typing import IO

from nbkit.images.formats import mrc, nifti, npy, tiff
from nbkit.images.formats.hierarchical import hdf5
from nbkit.images.formats.microscopes import czi, lif, nd2
from nbkit.images.formats.pictures import heif, jpeg, pillow
from nbkit.images.formats.series import Series, UnknownFormatError

# They would print from our background threads.
for _library in "czifile", "imagecodecs", "liffile", "ngff_zarr", "tifffile":
    logging.getLogger(_library).addHandler(logging.NullHandler())


def read_series(file: IO[bytes]) -> list[Series]:
    """Return a description of each array in the file, without reading its pixels."""
    start = file.read(256)
    file.seek(0)
    if start[:4] in tiff.MAGIC:
        return tiff.read_series(file)
    if start.startswith(npy.MAGIC):
        return [npy.read_series(file)]
    if start.startswith(czi.MAGIC):
        return czi.read_series(file)
    if nd2.is_nd2(start, file):
        return nd2.read_series(file)
    if lif.is_lif(start):
        return lif.read_series(file)
    if heif.is_heic(start[:64]):
        return [heif.read_series(file)]
    if start.startswith(hdf5.MAGIC):
        return hdf5.read_series(file)
    try:
        return [pillow.read_series(file)]
    except UnknownFormatError:
        if mrc.is_mrc(start):
            return [mrc.read_series(file)]
        if nifti.version(file):
            return [nifti.read_series(file)]
        # MATLAB's files are such too, but hold their arrays transposed.
        if hdf5.has_user_block(file) and not start.startswith(b"MATLAB"):
            return hdf5.read_series(file)
        return [jpeg.read_series(file)]
