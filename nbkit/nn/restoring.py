"""Runs a model over a whole folder."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.backend import Device, get_device
from nbkit.base import checks, files, progress
from nbkit.data import find, writing
from nbkit.data.images import ImageSet, describe, list_skipped
from nbkit.data.pixels import to_integers
from nbkit.nn.inference import Predictor

if TYPE_CHECKING:
    from nbkit.nn.layer import Layer


@dataclass(frozen=True, repr=False)
class Restored:
    """File names. `skipped` were there already, and `failed` has the reason for each."""

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        done = f"{len(self.written)} written, {len(self.skipped)} done before"
        return f"<Restored: {done}, {len(self.failed)} failed>"


def restore(model: Layer, source: Any, out: files.PathLike, device: str | Device) -> Restored:
    shape, folder = model._check_built(), files.as_path("out", out).resolve()
    if len(shape) != 3 or len(model.output_shape(shape)) != 3:
        raise ValueError("restore needs a model from images to images. Use predict on each input.")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"out must be a folder, but {folder} is a file.")
    images = source
    if not isinstance(source, ImageSet):
        images = find.index(source, find.mode_for(shape[2]), cache_bytes=0)
    jobs = _jobs(images, folder)
    report = Restored(failed=dict(images.skipped))
    chosen = get_device(device)
    with chosen.active(), progress.bar(len(jobs), unit="file", delay=1) as bar:
        predictor = Predictor.for_copy(model, chosen)
        for name, indices in jobs.items():
            try:
                if ".." in PurePosixPath(name).parts or name.startswith("/"):
                    raise ValueError("its name leads out of the folder")
                if (folder / name).exists():
                    report.skipped.append(name)
                else:
                    writing.write(
                        folder / name, _results(model, predictor, images, indices), len(indices)
                    )
                    report.written.append(name)
            except (OSError, ValueError, MemoryError) as error:
                report.failed[name] = describe(error)
            bar.update()
    if report.failed:
        checks.warn(f"Could not restore {list_skipped(report.failed)}. `.failed` lists them all.")
    return report


def _jobs(images: ImageSet, folder: Path) -> dict[str, list[int]]:
    """The name of each file to write, and the images that go into it."""
    jobs, inputs = {}, {}
    for origin, group in itertools.groupby(enumerate(images._entries), lambda item: item[1].origin):
        indices, entries = zip(*group, strict=True)
        name = writing.name_for(entries[0].name, stack=len(indices) > 1)
        jobs[name] = list(indices)
        if location := origin.location():
            inputs[name] = location[0].resolve()
    taken = set(inputs.values())
    for name, path in inputs.items():
        if (folder / name).resolve() == path:
            raise ValueError(
                f"Writing to {folder} would overwrite the input {name}. Use another folder."
            )
    outputs = {(folder / name).resolve() for name in jobs} & taken
    # With `out` inside the source, earlier results are found as inputs too.
    return {name: indices for name, indices in jobs.items() if inputs.get(name) not in outputs}


def _results(
    model: Layer, predictor: Predictor, images: ImageSet, indices: list[int]
) -> Iterator[np.ndarray]:
    for index in indices:
        entry, pixels = images._entries[index], images._stored(index)
        result = predictor.image(pixels, model._encoding)
        if not np.isfinite(result).all():
            raise ValueError("the model's output is not finite")
        dtype = np.dtype(entry.origin.dtype(entry.page) or pixels.dtype)
        if model._encoding.head == "softmax":
            yield result.argmax(axis=2)[..., None].astype(np.min_scalar_type(result.shape[2] - 1))
        elif model._encoding.head == "sigmoid":
            yield to_integers(result, np.uint8)
        elif dtype.kind == "f":
            yield result.astype(dtype, copy=False)
        elif pixels.dtype.kind == "u":
            yield to_integers(result, pixels.dtype)
        else:  # Signed and 32-bit integers are read as they are, and not scaled.
            limits = np.iinfo(dtype)
            yield np.rint(result.astype(np.float64).clip(limits.min, limits.max)).astype(dtype)
