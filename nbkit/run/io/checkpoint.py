"""What a checkpoint holds: a run's record as JSON and arrays. See docs/reference/files.md."""

from __future__ import annotations

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbkit.backend import get_device
from nbkit.base import files
from nbkit.batches import manifest
from nbkit.images.objects.watershed import Thresholds
from nbkit.nn.encoding import Encoding
from nbkit.nn.layer_base import OTHER_STATE
from nbkit.run.io import description, migration, storage, zipped
from nbkit.run.io.description import Json
from nbkit.run.own_code import probe
from nbkit.run.scoring.objects import tuned_model
from nbkit.run.state.history import History, images_in, latest_validation, validation_at
from nbkit.run.state.logged_images import LoggedImage
from nbkit.run.state.record import Record

AUTOSAVE = zipped.AUTOSAVE


@dataclass(frozen=True)
class Checkpoint:
    """A stored run, in the present format. It names classes and gives them values, but no code."""

    path: Path
    document: Json
    tensors: storage.Tensors
    encoding: Encoding

    @classmethod
    def of(
        cls, record: Record, name: str | None, path: Path, in_passing: bool = False
    ) -> Checkpoint:
        """Return a record's checkpoint, ready to `write`.

        `in_passing`, as training goes on, no thresholds are tuned for it.
        """
        recipe, state, best = record.recipe, record.snapshots[-1].state, record.best
        images = images_in(record.history)
        document = {
            "name": name,
            "recipe": description.of_recipe(recipe),
            "types": description.of_sources(recipe, record.edits),
            "probe": probe.describe(recipe, state.weights if record.step else None),
            "step": record.step,
            "goal": record.goal,
            "called_at": record.called_at,
            "arithmetics": record.arithmetics,
            "amounts": record.amounts,
            "edits": description.of_edits(record.edits),
            "groups": description.as_json({key: vars(g) for key, g in state.groups.items()}),
            "history": list(record.history),
            "images": [image[:2] for image in images],
            "metrics": {name: m for name, m in recipe.metrics.items() if isinstance(m, str)},
            "best": best and {"step": best.step, "metrics": best.metrics},
        }
        if recipe.is_held_out:
            document["held_out"] = {"on_windows": recipe.validates_on_windows}
        if recipe.task.finds_objects:
            document["thresholds"] = _thresholds(record, in_passing)
        parts = {
            "model": state.weights,
            "optimizer": state.moments,
            "averaged": state.averages,
            "initial": recipe.model.state_views(),
            "manifest": {
                role: np.frombuffer(manifest.compressed(data), np.uint8)
                for role, data in (("data", recipe.data), ("validation", recipe.validation))
                if data is not None
            },
            "best": best._weights if best else {},
            "history": record.history,
            "history_steps": record.history._steps,
            "images": {str(place): image.pixels for place, image in enumerate(images)},
        }
        tensors = {f"{part}/{key}": held[key] for part, held in parts.items() for key in held}
        return cls(path, document, tensors, recipe.model.image_encoding)

    def write(self) -> None:
        storage.write(self.path, self.document, self.tensors)

    @classmethod
    def read(cls, path: files.PathLike) -> Checkpoint:
        """Read a file of any format, or the one in a directory or in a zip of results."""
        path = files.as_path("path", path)
        with zipped.found(path) as file:
            document, tensors, version = storage.read(file)
        path = file if path.is_dir() else path
        try:
            migration.upgrade(document, tensors, version)
            stored = cls(
                path, document, tensors, Encoding.from_json(document["recipe"]["encoding"])
            )
            if stored._describes_a_run():
                return stored
        except (LookupError, TypeError, ValueError, AttributeError):
            pass
        raise storage.damaged(path, "it does not describe a run")

    def _describes_a_run(self) -> bool:
        """Return whether the document has all its parts, and the arrays that it speaks of."""
        keys = {"name", "types", "goal", "called_at", "arithmetics", "edits", "groups", "best"}
        now, initial = (
            {key: array.shape for key, array in self.arrays(part).items() if key not in OTHER_STATE}
            for part in ("model", "initial")
        )
        return (
            now == initial
            and keys <= self.document.keys()
            and {"model", "input_shape", "optimizer", "loss", "seed"} <= self.recipe.keys()
            and len(self.history()["loss"]) == (step := self.document["step"])
            and all((steps <= step).all() for steps in self.arrays("history_steps").values())
        )

    @property
    def recipe(self) -> Json:
        return self.document["recipe"]

    def data(self, role: str) -> Json | None:
        """Return the manifest of the "data" or the "validation"."""
        if (packed := self.tensors.get(f"manifest/{role}")) is None:
            return None
        try:
            return manifest.unpacked(packed.tobytes())
        except (zlib.error, ValueError):
            raise storage.damaged(self.path, f"the list of its {role} is garbled") from None

    def arrays(self, part: str) -> dict[str, np.ndarray]:
        names = [name for name in self.tensors if name.startswith(f"{part}/")]
        return {name.removeprefix(f"{part}/"): self.tensors[name] for name in names}

    def history(self) -> History:
        values = {key: self.tensors[f"history/{key}"] for key in self.document["history"]}
        images = tuple(
            LoggedImage(name, step, self.tensors[f"images/{place}"])
            for place, (name, step) in enumerate(self.document["images"])
        )
        return History(values, self.arrays("history_steps"), images)


def _thresholds(record: Record, in_passing: bool) -> dict[str, float]:
    """Return those for the present weights or, if that cannot be, the latest validation's."""
    scores = latest_validation(record.history)
    thresholds = Thresholds.of_scores(scores)
    if not (in_passing or validation_at(record.history, record.step)):
        weights = record.snapshots[-1].state.get_weights(averaged=True)
        with suppress(OSError, ValueError):  # The run must be saved even if its images are gone.
            scored = record.snapshots[-1].state.overrides.scored(record.recipe)
            model = tuned_model(scored, weights, get_device("cpu"))
            thresholds = model.image_encoding.thresholds
    return thresholds.as_scores() if thresholds else {}


def save(path: Path, record: Record, name: str | None) -> None:
    Checkpoint.of(record, name, path).write()
