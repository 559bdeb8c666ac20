"""Writes a run's labels as masks that `targets=` takes: a TIFF for each file of images."""

from __future__ import annotations

import hashlib
import itertools
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from nbkit.base import files
from nbkit.batches.label_set import LabelSet
from nbkit.images import boxes, mask_colours
from nbkit.images.formats.mask_legend import MaskLegend
from nbkit.images.formats.tiff_metadata import FROM_MRC, GDAL_NODATA, fields_of
from nbkit.images.sets import names
from nbkit.images.strokes import UNLABELLED, Labelling

LARGEST_PAGE, TILE = 2**25, (1024, 1024)
"""A page of more pixels is written in tiles, which Fiji opens only through Bio-Formats."""


def save(
    label_set: LabelSet,
    labels: Sequence[Labelling],
    earlier: Iterable[Labelling],
    folder: Path,
    overwrite: bool,
) -> None:
    """Write every image's mask, or none if one would replace other work.

    A file may be replaced if it holds nothing but the run's masks and its `earlier` labels.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"save_labels needs a folder, but {folder} is a file.")
    writer, paths = _Writer(label_set, labels), _paths(label_set, folder)
    _check_apart(label_set, paths, folder)
    known = {*map(_hash, earlier), *writer.sources(range(len(label_set.images)))}
    if not overwrite and (other := next((p for p in paths if _is_other(p, known)), None)):
        raise FileExistsError(
            f"{other} is there already, and may hold work that this run does not have. Nothing "
            "was written. Use another folder, or replace it with overwrite=True."
        )
    for path, indices in paths.items():
        with files.replacing(path) as file:
            writer.write(file, indices)


def unused_folder(home: Path) -> Path:
    """Return the first of labels, labels-2 and so on that is not yet in a folder."""
    folders = (home / ("labels" if n == 1 else f"labels-{n}") for n in itertools.count(1))
    return next(folder for folder in folders if not os.path.lexists(folder))


def _paths(label_set: LabelSet, folder: Path) -> dict[Path, list[int]]:
    """Return each mask's file, with the positions of the images that it is for."""
    by_file = defaultdict[str, list[int]](list)
    for index, name in enumerate(label_set.images.names):
        by_file[names.split_page(name)[0]].append(index)
    found, taken = {}, set[str]()
    for wanted, indices in zip(names.for_targets(list(by_file)), by_file.values(), strict=True):
        wanted = "/".join(part for part in PurePosixPath(wanted).parts if part not in ("/", ".."))
        choices = names.alternatives(wanted)
        taken.add((name := next(c for c in choices if c.casefold() not in taken)).casefold())
        found[folder / name] = indices
    return found


def _check_apart(label_set: LabelSet, paths: Iterable[Path], folder: Path) -> None:
    """Raise if a mask would be put among the files that the run reads."""
    masks = filter(None, map(label_set.mask, range(len(label_set.images))))
    origins = {entry.origin for entry in (*label_set.images.entries, *masks)}
    read = {Path(place[0]).parent for origin in origins if (place := origin.location())}
    if shared := {*map(Path.resolve, read)} & {path.parent.resolve() for path in paths}:
        raise ValueError(
            f"save_labels cannot write to {folder}, as this run reads its images or masks from "
            f"{min(shared)}. Nothing was written. Use another folder."
        )


def _hash(source: Any) -> str:
    """Return what stands in a legend for a labelling, or for a loaded mask's place."""
    text = repr(source[1:] if isinstance(source, Labelling) else source)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _is_other(path: Path, known: set[str]) -> bool:
    import tifffile

    with suppress(OSError, ValueError, IndexError), tifffile.TiffFile(path) as tiff:
        legend = MaskLegend.in_fields(fields_of(tiff.series[0]))
        return legend is None or not known.issuperset(legend.sources)
    return path.exists()


class _Writer:
    def __init__(self, label_set: LabelSet, labels: Sequence[Labelling]) -> None:
        self._set, self._labels = label_set, defaultdict[str, list[Labelling]](list)
        for labelling in labels:
            self._labels[labelling.name].append(labelling)
        units = label_set.units
        self._classes: list[Any] = list(units.classes)
        if units.in_colour:
            self._classes = [f"#{c.tobytes().hex()}" for c in mask_colours.palette(units.classes)]
        values = list(map(mask_colours.parsed, self._classes))
        free = 255, 128, *range(254, 0, -1), 65535
        self._unlabelled = next(value for value in free if value not in values)
        values.append(self._unlabelled)  # At the position `UNLABELLED`.
        dtype = np.result_type(*map(np.min_scalar_type, values))
        self._pixels = mask_colours.rgb(values) if units.in_colour else np.array(values, dtype)

    def sources(self, indices: Iterable[int]) -> list[str]:
        entries, found = self._set.images.entries, list[Any]()
        for index in indices:
            if mask := self._set.mask(index):
                found.append(mask.origin.location() or names.split_page(mask.name)[0])
            found += self._labels.get(entries[index].name, ())
        return list(dict.fromkeys(map(_hash, found)))

    def write(self, file: BinaryIO, indices: list[int]) -> None:
        """Write the mask of a whole stack. Slices that the run does not have are unlabelled."""
        import tifffile

        images = self._set.images
        pages = {images.entries[index].page: index for index in indices}
        stack = images.page_of(images.entries[indices[0]]).stack
        everything = images.pages_of(images.entries[indices[0]])
        legend = MaskLegend(self._classes, list(self._set.units.names), self.sources(indices))
        is_mrc, samples = stack.series.is_mrc, self._pixels.shape[1:]
        is_big = sum(page.stack.height * page.stack.width for page in everything) > 2**30
        with tifffile.TiffWriter(file, bigtiff=is_big, ome=False) as tiff:
            for stack, own in itertools.groupby(enumerate(everything), lambda page: page[1].stack):
                sides, others = (stack.height, stack.width), stack.separate_axes
                tile = TILE if sides[0] * sides[1] > LARGEST_PAGE else None
                axes = "".join(axis for axis, _ in others) + "YX" + "S" * len(samples)
                planes = [pages.get(number) for number, _ in own]
                tiff.write(
                    self._encoded(planes, sides, tile or sides, is_mrc),
                    shape=(*(length for _, length in others), *sides, *samples),
                    dtype=self._pixels.dtype,
                    photometric="rgb" if samples else "minisblack",
                    compression="zlib",
                    tile=tile,
                    rowsperstrip=sides[0],
                    metadata={"axes": axes} | legend.as_fields(),
                    extratags=[(GDAL_NODATA, "s", 0, str(self._unlabelled), False)],
                    software=FROM_MRC if is_mrc else "nbkit",
                )

    def _encoded(
        self, planes: list[int | None], sides: tuple[int, int], tile: tuple[int, int], flip: bool
    ) -> Iterator[bytes]:
        """Yield the compressed tiles of some images, upside down as Fiji shows MRC if `flip`."""
        blank = zlib.compress(self._pixels[np.full(tile, UNLABELLED, np.int16)].tobytes())
        for index in planes:
            labels = [] if index is None else self._labels[self._set.images.entries[index].name]
            for _, (rows, columns) in boxes.cells(boxes.whole_box(sides), tile, sides):
                if index is None or not (labels or self._set.has_mask(index)):
                    yield blank
                    continue
                rows = slice(sides[0] - rows.stop, sides[0] - rows.start) if flip else rows
                found = self._set.read(labels, index, (rows, columns))[:: -1 if flip else 1]
                padded = np.pad(
                    found, [(0, n - own) for n, own in zip(tile, found.shape, strict=True)]
                )
                yield zlib.compress(self._pixels[padded].tobytes())
