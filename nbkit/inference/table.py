"""Takes every file of a source through a classifier, and writes the classes as one CSV table."""

from __future__ import annotations

import csv
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from nbkit.base.tables import as_text_cell
from nbkit.images import digests, nodata
from nbkit.images.formats.series import Decoding
from nbkit.images.pixels import resized
from nbkit.images.sets.by_file import file_name
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.images.sets.names import split_page
from nbkit.images.sets.result_records import Provenance
from nbkit.inference import convert, read
from nbkit.inference.predictor import Predictor
from nbkit.inference.write import ResultFolder

NAME, BATCH = "predictions.csv", 16
Row = tuple[str, np.ndarray]
"""An image's name, and its pixels or the probability of each class."""


def place(out: Path) -> tuple[Path, str]:
    """Return the table's folder and its name, given either the folder or the file."""
    return (out.parent, out.name) if out.suffix.lower() == ".csv" else (out, NAME)


def provenance(
    identity: tuple[str, list[float]], images: ImageSet, folder: ResultFolder
) -> Provenance:
    """Return all that the table of some images depends on. Its `path` is the folder of them all."""
    origins = list(dict.fromkeys(entry.origin for entry in images.entries))
    hashes = dict(zip(origins, digests.of_origins(origins), strict=True))
    listed = [(entry.name, entry.page, hashes[entry.origin]) for entry in images.entries]
    digest = hashlib.sha256(repr(listed).encode()).hexdigest()[:16]
    first, path = images.entries[0], None
    if (location := first.origin.location()) is not None:
        above = 0 if location[1] else file_name(first).count("/")
        path = folder.relative(location[0] if location[1] else location[0].parents[above])
    return Provenance(*identity, digest, path, None, images.axes, images.mode == "labels")


def inputs(
    predictor: Predictor,
    file: read.InputFile,
    entries: list[Entry],
    warn: Callable[[str], object],
) -> Iterator[Row]:
    """Yield the name of each image of one file, and its stored pixels at the model's size."""
    conversions = convert.FileConversions(predictor.model.image_encoding, file, predictor.channels)
    size = predictor.model.built_input_shape()[:-1]
    pages = [page for stack in file.stacks for page in stack]
    names = [entry.name for entry in entries]
    if len(names) != len(pages):  # The model reads the file's axes in its own way.
        stem = split_page(names[0])[0] if len(names) > 1 else names[0]
        names = [stem + f"[{n}]" * (len(pages) > 1) for n in range(len(pages))]
    for name, page in zip(names, pages, strict=True):
        conversion, doubt = conversions.of(page)
        pixels = file.origin.pixels(page, Decoding.ON_WHITE)
        pixels = conversion.apply(pixels, nodata.find(pixels, page.stack.series.nodata))
        if warning := file.warning or doubt:
            warn(warning)
        yield name, resized(pixels, size)


def classified(predictor: Predictor, images: Sequence[Row]) -> list[Row]:
    """Return the row for each of the `inputs`."""
    encoding, rows = predictor.model.image_encoding, list[Row]()
    for first in range(0, len(images), BATCH):
        names, pixels = zip(*images[first : first + BATCH], strict=True)
        batch = np.stack([encoding.inputs.range.normalised(each) for each in pixels])
        shares = encoding.decode(predictor.forward(batch))
        shares = np.hstack([1 - shares, shares]) if shares.shape[1] == 1 else shares
        rows += zip(names, shares, strict=True)
    return rows


def write(file: IO[bytes], classes: Sequence[str], table: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file", "class", "probability", *(f"p({name})" for name in classes)])
    for name, shares in table:
        found = int(shares.argmax())
        numbers = (f"{share:.7g}" for share in (shares[found], *shares))
        writer.writerow([as_text_cell(name), as_text_cell(classes[found]), *numbers])
    # Without the byte order mark, Excel takes UTF-8 for another encoding.
    file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))
