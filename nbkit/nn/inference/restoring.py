"""Runs a model over a whole folder."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from nbkit.backend import Device, get_device
from nbkit.base import checks, files, progress
from nbkit.data import find, names, writing
from nbkit.data.access import entries_of, page_of
from nbkit.data.axes import checked_axes
from nbkit.data.images import Entry, ImageSet, describe, list_skipped
from nbkit.nn.encoding import Encoding
from nbkit.nn.inference import prediction
from nbkit.nn.inference.predictor import Predictor
from nbkit.nn.inference.restored_file import RestoredFile
from nbkit.nn.model import Model


@dataclass(frozen=True, repr=False)
class Restored:
    """File names. `skipped` were there already, and `failed` has the reason for each."""

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        done = f"{len(self.written)} written, {len(self.skipped)} done before"
        return f"<Restored: {done}, {len(self.failed)} failed>"


def restore(
    model: Model,
    source: Any,
    out: files.PathLike,
    device: str | Device,
    axes: str | None,
    advance: Callable[[int, int], None] | None = None,
) -> Restored:
    """Do as `Layer.restore` says. `advance` is told the images that are done, and their number."""
    shape, folder = model._check_built(), files.as_path("out", out).resolve()
    if len(shape) != 3 or len(model.output_shape(shape)) != 3:
        raise ValueError(
            "restore needs a model from 2-D images to images. Use predict on each array."
        )
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"out must be a folder, but {folder} is a file.")
    images, axes = source, checked_axes("restore: axes", axes)
    if not isinstance(source, ImageSet):
        images = find.index(source, "native", axes, cache_bytes=0)
    elif axes not in (None, source.axes):
        raise ValueError("restore: an ImageSet has its axes already. Pass axes= to get_images.")
    inputs = _inputs(images, folder)
    report, warnings = Restored(failed=dict(images.skipped)), dict[str, str]()
    chosen = get_device(device)
    *starts, total = itertools.accumulate(map(len, inputs.values()), initial=0)
    with chosen.active(), progress.bar(total, unit="image", delay=1, disable=bool(advance)) as bar:
        predictor = Predictor.for_copy(model, chosen)
        advance = advance or (lambda done, _: bar.update(done - bar.n))
        for start, (name, entries) in zip(starts, inputs.items(), strict=True):
            advance(start, total)
            try:
                if ".." in PurePosixPath(name).parts or name.startswith("/"):
                    raise ValueError("its name leads out of the folder")
                file = _restored_file(predictor, model._encoding, images, entries)
                target = writing.name_for(name, file.planned())
                if (folder / target).exists():
                    report.skipped.append(target)
                else:
                    numbers = itertools.count(start + 1)
                    results = file.results(lambda n=numbers: advance(min(next(n), total), total))
                    writing.write(folder / target, results)
                    report.written.append(target)
                    if file.warnings:
                        warnings[name] = file.warnings[0]
            except Exception as error:  # Decoders raise all kinds of errors on damaged files.
                report.failed[name] = describe(error)
        bar.update(total - bar.n)
    for name, warning in itertools.islice(warnings.items(), 3):
        checks.warn(f"{name} {warning}")
    if others := list(warnings)[3:]:
        checks.warn(f"Such warnings also hold for {len(others)} more files, from {others[0]} on.")
    if report.failed:
        checks.warn(f"Could not restore {list_skipped(report.failed)}. `.failed` lists them all.")
    return report


def _restored_file(
    predictor: Predictor, encoding: Encoding, images: ImageSet, entries: list[Entry]
) -> RestoredFile:
    origin, labels = entries[0].origin, images.mode == "labels"
    pages, warning = prediction.pages_for(origin, images.axes, predictor.channels, encoding)
    if [entry.page for entry in entries] != list(range(len(origin.pages(images.axes, True)))):
        pages = [page_of(images, entry) for entry in entries]  # Part of a stack.
    file = RestoredFile(predictor, encoding, origin, pages, labels)
    file.warnings += filter(None, [warning])
    return file


def _inputs(images: ImageSet, folder: Path) -> dict[str, list[Entry]]:
    """Return the images of each input file by its name, or raise if one would be overwritten."""
    inputs, paths = {}, {}
    for origin, group in itertools.groupby(entries_of(images), lambda entry: entry.origin):
        entries = list(group)
        name = entries[0].name
        name = names.split_page(name)[0] if len(entries) > 1 else name
        inputs[name] = entries
        if location := origin.location():
            paths[name] = location[0].resolve()
    for name, path in paths.items():
        if (folder / name).resolve() == path:
            raise ValueError(
                f"Writing to {folder} would overwrite the input {name}. Use another folder."
            )
    # With `out` inside the source, earlier results are found as inputs too.
    endings = itertools.product(inputs, ("", ".png", ".tif"))
    outputs = {(folder / f"{name}{ending}").resolve() for name, ending in endings}
    return {name: entries for name, entries in inputs.items() if paths.get(name) not in outputs}
