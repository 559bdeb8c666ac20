"""Takes every file of a source through a model, and writes the results to a folder."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.backend import Device, get_device
from nbkit.base import checks, files, progress
from nbkit.images import digests, writing
from nbkit.images.axes import Stack, checked_axes
from nbkit.images.origins import Page
from nbkit.images.sets import find
from nbkit.images.sets.image_set import ImageSet, describe, faults, list_skipped
from nbkit.images.units.conversion import Conversion
from nbkit.images.writing import ResultStack
from nbkit.inference import convert, convert_back, predict, read, table, write
from nbkit.inference.predictor import Predictor, new_predictor
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer import Layer


@dataclass(frozen=True, repr=False)
class Restored:
    """File names. `skipped` were up to date, and `failed` has the reason for each input."""

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        done = f"{len(self.written)} written, {len(self.skipped)} done before"
        return f"<Restored: {done}, {len(self.failed)} failed>"


def restore(
    model: Layer,
    source: Any,
    out: files.PathLike,
    device: str | Device,
    axes: str | None,
    advance: Callable[[int, int], None] | None = None,
    home: Path | None = None,
) -> Restored:
    """Do as `Layer.restore` says.

    `advance` is told the images that are done, and their number. `home` is a folder above `out`
    that takes the records.
    """
    shape, encoding = model.sample_shape(), model.image_encoding
    if encoding.targets.labels and encoding.head:
        images = _indexed(source, axes, shape[2])
        return _as_table(
            model, images, files.as_path("out", out), get_device(device), advance, home
        )
    if len(shape) != 3 or len(model.output_shape(shape)) != 3:
        raise ValueError(
            "restore needs a model from 2-D images to images. Use predict on each array."
        )
    folder = write.ResultFolder(files.as_path("out", out), home)
    images, chosen = _indexed(source, axes, shape[2]), get_device(device)
    inputs = folder.without_results(read.entries_by_file(images))
    report, warnings = Restored(failed=faults(images.skipped)), dict[str, str]()
    *starts, total = itertools.accumulate(map(len, inputs.values()), initial=0)
    hashes = digests.of_origins([entries[0].origin for entries in inputs.values()])
    with chosen.active(), progress.bar(total, unit="image", delay=1, disable=bool(advance)) as bar:
        predictor = new_predictor(model, chosen)
        identity = write.identify(model, predictor)
        advance = advance or (lambda done, _: bar.update(done - bar.n))
        for start, (name, entries), digest in zip(starts, inputs.items(), hashes, strict=True):
            advance(start, total)
            try:
                file = read.InputFile(images, entries, shape[2], encoding)
                target = folder.name_for(name, _planned(predictor, encoding, file), inputs)
                provenance = folder.provenance(identity, file, digest)
                if folder.is_done(target, provenance):
                    report.skipped.append(target)
                    continue
                done = itertools.count(start + 1)
                results, warning = _results(
                    predictor, encoding, file, lambda n=done: advance(min(next(n), total), total)
                )
                fill = functools.partial(writing.write, name=target, results=results)
                folder.write(target, fill, provenance)
                report.written.append(target)
                warnings |= {name: warning} if warning else {}
            except Exception as error:  # Decoders raise all kinds of errors on damaged files.
                report.failed[name] = describe(error)
        bar.update(total - bar.n)
    for name, target in folder.lost().items():
        report.written.remove(target)
        report.failed[name] = write.ANOTHER_RESTORE.format(target)
    _warn(warnings, report.failed)
    return report


def _as_table(
    model: Layer,
    images: ImageSet,
    out: Path,
    device: Device,
    advance: Callable[[int, int], None] | None,
    home: Path | None,
) -> Restored:
    """Write a classifier's results as one table, with a row for each image that it can take."""
    path, target = table.place(out)
    folder, total = write.ResultFolder(path, home), len(images)
    report, warnings = Restored(failed=faults(images.skipped)), dict[str, str]()
    with device.active(), progress.bar(total, unit="image", delay=1, disable=bool(advance)) as bar:
        predictor, rows, done = new_predictor(model, device), list[table.Row](), 0
        provenance = table.provenance(write.identify(model, predictor), images, folder)
        if is_done := folder.is_done(target, provenance):
            report.skipped.append(target)
        for name, entries in () if is_done else read.entries_by_file(images).items():
            advance(done, total) if advance else bar.update(done - bar.n)
            try:
                warn = functools.partial(warnings.setdefault, name)
                rows += list(table.rows(predictor, images, entries, warn))
            except Exception as error:  # Decoders raise all kinds of errors on damaged files.
                report.failed[name] = describe(error)
                provenance = provenance._replace(input=None)  # So that it is tried again.
            done += len(entries)
        bar.update(total - bar.n)
    if rows:
        classes = model.image_encoding.targets.labels
        folder.write(target, lambda file: table.write(file, classes, rows), provenance)
        report.written.append(target)
    _warn(warnings, report.failed)
    return report


def _indexed(source: Any, axes: str | None, channels: int) -> ImageSet:
    axes = checked_axes("restore: axes", axes)
    if not isinstance(source, ImageSet):
        # A model of one channel takes OME-TIFF with a file for each channel file by file.
        return find.index(source, "native", axes, cache_bytes=0, join=channels > 1)
    if axes not in (None, source.axes):
        raise ValueError("restore: an ImageSet has its axes already. Pass axes= to get_images.")
    return source


def _planned(predictor: Predictor, encoding: Encoding, file: read.InputFile) -> list[ResultStack]:
    """Return a file's results as far as its header tells."""

    def conversion(stack: Stack) -> Conversion:
        if file.labels:
            return convert.for_model(encoding, predictor.channels)
        return convert.from_header(encoding, predictor.channels, stack, file.axes is not None)

    plan = functools.partial(convert_back.planned, predictor, encoding, file, from_header=True)
    return [plan(pages, conversion(pages[0].stack)).result for pages in file.stacks]


def _results(
    predictor: Predictor, encoding: Encoding, file: read.InputFile, after_each: Callable[..., None]
) -> tuple[list[ResultStack], str | None]:
    """Return a file's results, whose images are computed as they are written, and any warning."""
    reduce = functools.partial(convert_back.tile_values, encoding=encoding)
    forward = functools.partial(predictor.image, encoding=encoding, reduce=reduce)

    def restored(pages: list[Page], back: convert_back.BackConversion) -> Iterator[np.ndarray]:
        for page in pages:
            source = file.image(page)
            pixels = back.conversion.apply(source.pixels, source.missing)
            output = predict.output(forward, pixels, back.conversion, encoding)
            image = back.apply(output, source)
            after_each()
            yield image

    conversions = convert.StackConversions(encoding, by_position=file.axes is not None)
    results, warning, channels = [], file.warning, predictor.channels
    for pages in file.stacks:
        conversion, doubt = convert.for_model(encoding, channels), None
        if not file.labels:
            conversion, doubt = conversions.of(file.origin, pages[0], file.pages, channels)
        back = convert_back.planned(predictor, encoding, file, pages, conversion)
        results.append(replace(back.result, images=restored(pages, back)))
        warning = warning or doubt
    return results, warning


def _warn(warnings: dict[str, str], failed: dict[str, str]) -> None:
    for name, warning in itertools.islice(warnings.items(), 3):
        checks.warn(f"{name} {warning}")
    if others := list(warnings)[3:]:
        checks.warn(f"Such warnings also hold for {len(others)} more, from {others[0]} on.")
    if failed:
        checks.warn(f"Could not restore {list_skipped(failed)}. `.failed` lists them all.")
