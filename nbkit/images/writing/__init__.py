"""Writes results in the format of their input, with its axes and calibration."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from nbkit.images import origins
from nbkit.images.formats.hierarchical.hdf5 import Hdf5Metadata
from nbkit.images.formats.nifti import NiftiMetadata
from nbkit.images.writing import arrays, descriptions, hdf5, nifti, pictures, tiff, zarr_groups
from nbkit.images.writing.result import ResultStack, Stretch

__all__ = ["ADDED_ENDINGS", "ResultStack", "Stretch", "name_for", "write"]

ADDED_ENDINGS = ".png", ".tif", ".ome.tif", hdf5.SUFFIXES[0], nifti.SUFFIXES[0]
"""Those that `name_for` may add to an input's name."""


def _is_mrc(results: Sequence[ResultStack]) -> bool:
    return results[0].source.series.is_mrc and results[0].channels == 1


def name_for(name: str, results: Sequence[ResultStack]) -> str:
    """Return the input's file name, with an ending added if its format cannot hold the results."""
    suffix, first = Path(name).suffix.lower(), results[0]
    if zarr_groups.holds(results):
        return name
    if descriptions.is_scene(first):
        return f"{name}.ome.tif" if all(map(descriptions.fits_ome, results)) else f"{name}.tif"
    for kind, suffixes in (Hdf5Metadata, hdf5.SUFFIXES), (NiftiMetadata, nifti.SUFFIXES):
        if isinstance(first.metadata, kind):
            return name if name.lower().endswith(suffixes) else name + suffixes[0]
    if suffix in (*tiff.SUFFIXES, ".npy") or (_is_mrc(results) and suffix not in pictures.SUFFIXES):
        return name
    is_small = first.height * first.width <= origins.MOST_PIXELS  # A picture is written whole.
    if len(results) == first.count == 1 and suffix in pictures.SUFFIXES and is_small:
        for ending in "", ".png":
            if pictures.holds(ending or suffix, first):
                return name + ending
    return f"{name}.tif"


def write(path: Path, name: str, results: Sequence[ResultStack]) -> None:
    """Make a file or a folder at a new `path`, in the format of a name that `name_for` gave."""
    if zarr_groups.holds(results):
        zarr_groups.write(path, name, results)
        return
    suffix = Path(name).suffix.lower()
    with path.open("x+b") as file:
        if isinstance(results[0].metadata, Hdf5Metadata):
            hdf5.write(file, results)
        elif isinstance(results[0].metadata, NiftiMetadata):
            nifti.write(file, name, results[0])
        elif suffix in tiff.SUFFIXES:
            tiff.write(file, results)
        elif suffix in pictures.SUFFIXES:
            pictures.write(file, suffix, results[0])
        elif suffix == ".npy":
            arrays.write_npy(file, results[0])
        else:
            arrays.write_mrc(file, results[0])
