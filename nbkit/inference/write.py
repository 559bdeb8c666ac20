"""Writes results to a folder, in which each file knows the model and the input that made it."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from nbkit.backend import get_device
from nbkit.base import files
from nbkit.images import parts, writing
from nbkit.images.formats.pictures import preview_files
from nbkit.images.sets import names
from nbkit.images.sets.indexed import Entry
from nbkit.images.sets.result_records import Provenance, ResultRecord, ResultRecords
from nbkit.inference.predictor import new_predictor
from nbkit.inference.read import InputFile
from nbkit.nn.layer import Layer

_PROBED, _TOLERANCE = 8, 1e-4
"""So many numbers stand for a model's output. Processors round it differently by less than this."""
TABLE = ".csv"
"""The table of the objects in a result has its name with this ending."""
ANOTHER_RESTORE = "another restore is writing {} too: give each its own folder"

Fill = Callable[[Path], None]
"""Makes a file or a folder at a path that does not exist yet."""


def into_file(write: Callable[[BinaryIO], None]) -> Fill:
    """Return the `Fill` for a function that writes to an open file."""

    def fill(path: Path) -> None:
        with path.open("xb") as file:
            write(file)

    return fill


def identify(model: Layer) -> tuple[str, list[float]]:
    """Return the `model` and the `probe` of a `Provenance`.

    The probe is computed on the CPU, as a GPU's TF32 would make it that of another model.
    """
    digest = hashlib.sha256(json.dumps(model.image_encoding.to_json(), sort_keys=True).encode())
    for value in model.state_dict().values():
        digest.update(np.ascontiguousarray(value).tobytes())
    rng = np.random.RandomState(0)  # Unlike a Generator's, its numbers never change.
    batch = rng.normal(0.5, 0.5, (1, *model.built_input_shape())).astype(np.float32)
    with (cpu := get_device("cpu")).active():
        output = new_predictor(model, cpu).forward(batch)
    output = np.nan_to_num(output.ravel().astype(np.float64), False, 0, 0, 0)
    sums = (output @ rng.uniform(-1, 1, output.size) for _ in range(_PROBED))
    return digest.hexdigest()[:16], [float(f"{value:.7g}") for value in sums]


def probes_agree(old: list[float], new: list[float]) -> bool:
    """Return whether two models' outputs differ only by rounding."""
    return bool(np.abs(np.subtract(old, new)).max() <= _TOLERANCE * np.abs(new).max())


def is_same(old: Provenance, new: Provenance) -> bool:
    """Return whether two results come from the same model, input and options."""
    alike = old._replace(probe=new.probe, path=new.path) == new and new.input is not None
    return alike and probes_agree(old.probe, new.probe)


class ResultFolder:
    """Writes results, and replaces no file but an earlier result for the same input.

    With a `home`, the records are in that folder.
    """

    def __init__(self, path: Path, home: Path | None) -> None:
        path = path.resolve()
        if not (there := next(one for one in (path, *path.parents) if one.exists())).is_dir():
            raise NotADirectoryError(f"out must be a folder, but {there} is a file.")
        top = path if home is None else home.resolve()
        self.path, self._records = path, ResultRecords(top)
        self._previews = top / preview_files.FOLDER
        self._prefix = f"{path.relative_to(top).as_posix()}/" if top != path else ""
        self._written: dict[str, ResultRecord] = {}
        self._input_names: dict[str, str] = {}
        """The input's name for each result that has been given one."""

    def without_results(self, inputs: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
        """Return the inputs that are no other's result, or raise if one would be overwritten."""
        locations = {name: entries[0].origin.location() for name, entries in inputs.items()}
        paths = {name: location[0].resolve() for name, location in locations.items() if location}
        for name, path in paths.items():
            if (self.path / name).resolve() == path:
                raise ValueError(
                    f"Writing to {self.path} would overwrite the input {name}. Use another folder."
                )
            if self.path.is_relative_to(path):
                raise ValueError(f"{self.path} is inside the input {name}. Use another folder.")
        endings = itertools.product(inputs, ("", *writing.ADDED_ENDINGS))
        outputs = {(self.path / f"{name}{ending}").resolve() for name, ending in endings}
        return {name: entries for name, entries in inputs.items() if paths.get(name) not in outputs}

    def name_for(
        self, name: str, results: Sequence[writing.ResultStack], inputs: Container[str]
    ) -> str:
        """Return the result's name for an input, numbered if an added ending makes it another's."""
        if ".." in PurePosixPath(name).parts or name.startswith("/"):
            raise ValueError("its name leads out of the folder")
        wanted = writing.name_for(name, results)
        unused = (one for one in names.alternatives(wanted) if one not in self._input_names)
        chosen = next(one for one in unused if one == name or one not in inputs)
        self._input_names[chosen] = name
        return chosen

    def name_beside(self, result: str, ending: str) -> str:
        """Return the name of a further file that belongs to a result, such as a table."""
        self._input_names[result + ending] = self._input_names[result]
        return result + ending

    def preview_of(self, result: str) -> Path:
        return self._previews / (result + preview_files.ENDING)

    def provenance(
        self,
        identity: tuple[str, list[float]],
        file: InputFile,
        digest: str | None,
        probabilities: bool,
    ) -> Provenance:
        """Return all that a file's result depends on, given what `identify` says of the model."""
        place = None
        if (location := file.origin.location()) is not None:
            selection = ",".join(parts.names_of(file.origin))
            place = "/".join(filter(None, [self.relative(location[0]), location[1], selection]))
        return Provenance(
            *identity, digest, place, file.part, file.axes, file.labels, probabilities
        )

    def relative(self, source: Path) -> str:
        """Return an input's path from this folder, which holds if both move together."""
        path = os.path.join(os.path.realpath(source.parent), source.name)
        with suppress(ValueError):  # On Windows it may be on another drive.
            path = os.path.relpath(path, self.path)
        return Path(path).as_posix()

    def is_done(self, name: str, provenance: Provenance) -> bool:
        """Return whether a result is there already. Raise if another file is in its way."""
        if not os.path.lexists(self.path / name):
            return False
        if (record := self._records.find(self._prefix + name)) is None:
            if self._records.latest(self._prefix + name):
                what = f"{name} has been changed since restore wrote it"
            else:
                what = f"there is a file {name} that restore did not write"
            raise FileExistsError(f"{what}: remove it, or give another folder")
        old = record.provenance
        if is_same(old, provenance):
            return True
        if self._records.is_new(record):
            raise FileExistsError(ANOTHER_RESTORE.format(name))
        same_file = old.input == provenance.input or (
            old.path is not None and old.path == provenance.path
        )
        if not same_file or provenance.pages not in (None, old.pages):
            other = "other pages" if same_file else old.path or "another image"
            other = re.sub(r"(?<=^.{200}).+", "…", other)  # A plate's has each of its fields.
            raise FileExistsError(f"{name} is the result for {other}: give another folder")
        return False

    def write(
        self, name: str, fill: Fill, provenance: Provenance, preview: bytes | None = None
    ) -> None:
        """Write all of a result, or nothing. Its record comes first, so no crash leaves it out.

        The table and the preview of the result that it replaces go before, so that none disagree.
        """
        with ExitStack() as until_renamed, files.replacing_path(self.path / name) as path:
            fill(path)
            record = ResultRecord.of(path, self._prefix + name, provenance)
            add = until_renamed.enter_context(self._records.locked())
            self.is_done(name, provenance)  # Something may have come meanwhile.
            if self._records.find(record.name + TABLE) is not None:
                (self.path / (name + TABLE)).unlink()
            if preview is not None:
                with files.replacing(self.preview_of(name)) as file:
                    file.write(preview)
            elif os.path.isfile(self.preview_of(name)):
                self.preview_of(name).unlink()
            add(record)
        self._written[name] = record

    def lost(self) -> dict[str, str]:
        """Return the results written here that a later restore has replaced, with their inputs."""
        return {
            name: self._input_names[name]
            for name, ours in self._written.items()
            if not is_same((self._records.latest(ours.name) or ours).provenance, ours.provenance)
        }
