"""A run's record as JSON and arrays, and back. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import checks, code, files
from nbkit.base.arguments import from_config, only_types, to_json, types_in
from nbkit.data import Batches, manifest
from nbkit.data.finishing import Finishing
from nbkit.nn import Layer
from nbkit.nn.encoding import Encoding
from nbkit.nn.losses import to_loss
from nbkit.optim import Optimizer
from nbkit.optim.multi import as_multi
from nbkit.run import migration, storage
from nbkit.run.edits import ACTIONS, Edit
from nbkit.run.engine import Group, State
from nbkit.run.history import History
from nbkit.run.recipe import Recipe
from nbkit.run.record import Best, Record
from nbkit.run.snapshots import Snapshot

AUTOSAVE = "run.nbkit"
Json = dict[str, Any]


def own_types(recipe: Recipe, edits: Iterable[Edit] = ()) -> list[Any]:
    """The user's own classes and functions that a run is made of."""
    parts = [recipe.model, recipe.optimizer, recipe.loss, [edit.arguments for edit in edits]]
    used: dict[str, Any] = {}
    for cls in types_in(parts):
        other = used.setdefault(cls.__name__, cls)
        if other is not cls and code.fingerprint(other) != code.fingerprint(cls):
            raise ValueError(
                f"This run uses two different classes called {cls.__name__}, so it cannot be "
                "stored. Give each version of a class its own name."
            )
    own = [cls for cls in used.values() if not code.is_ours(cls)]
    return own + [transform for transform in [recipe.data._finishing.transform] if transform]


def describe(recipe: Recipe) -> Json:
    document = {
        "model": recipe.model.config(),
        "input_shape": recipe.model.input_shape,
        "encoding": recipe.model._encoding.to_json(),
        "optimizer": recipe.optimizer.config(),
        "loss": recipe.loss.config(),
        "seed": recipe.seed,
        "validate_every": recipe.validate_every,
        "data": manifest.describe(recipe.data),
        "validation": recipe.validation and manifest.describe(recipe.validation),
    }
    return _as_json(document)


def _as_json(document: Any) -> Any:
    def refuse(value: Any) -> None:
        raise TypeError(
            f"The argument {value!r} cannot be stored. Give your classes only numbers, text, "
            "lists and nbkit objects as arguments."
        )

    return json.loads(json.dumps(document, default=refuse))


def save(path: Path, record: Record, name: str | None) -> None:
    state, best, history = record.snapshots[-1].state, record.best, record.history
    document = {
        "name": name,
        "recipe": describe(record.recipe),
        "types": {
            code.name_of(t): code.fingerprint(t) for t in own_types(record.recipe, record.edits)
        },
        "step": record.step,
        "goal": record.goal,
        "called_at": record.called_at,
        "arithmetics": record.arithmetics,
        "amounts": record.amounts,
        "edits": _as_json([to_json(vars(edit)) for edit in record.edits]),
        "groups": _as_json({name: to_json(vars(group)) for name, group in state.groups.items()}),
        "history": list(history),
        "best": best and {"step": best.step, "metrics": best.metrics},
    }
    parts = {
        "model": state.weights,
        "optimizer": state.moments,
        "initial": record.recipe.model.state_dict(),
        "best": best._weights if best else {},
        "history": history,
        "history_steps": history._steps,
    }
    tensors = {
        f"{part}/{key}": array for part, arrays in parts.items() for key, array in arrays.items()
    }
    storage.write(path, document, tensors)


def save_weights(path: Path, model: Layer) -> None:
    """Write a model's weights, with what another program needs to scale values as it does."""
    encoding = model._encoding
    sides = {
        role: {
            "dtype": units.dtype,
            "low": units.range.to_json(1 if units.mask else units.full)[0],
            "high": units.range.to_json(1 if units.mask else units.full)[1],
        }
        for role, units in (("inputs", encoding.inputs), ("targets", encoding.targets))
    }
    normalization = json.dumps({"version": 1, **sides, "head": encoding.head})
    storage.write_tensors(
        path, model.state_dict(), {"format": "pt", "normalization": normalization}
    )


class Checkpoint:
    """A file that has been read. Nothing in it is run: it names classes, and gives them values."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.as_path("path", path)
        if self.path.is_dir():
            self.path /= AUTOSAVE
        document, self._tensors, version = storage.read(self.path)
        self.document = migration.upgraded(document, version)
        self.encoding = Encoding.from_json(self.document["recipe"]["encoding"])

    def arrays(self, part: str) -> dict[str, np.ndarray]:
        names = [name for name in self._tensors if name.startswith(f"{part}/")]
        return {name.removeprefix(f"{part}/"): self._tensors[name] for name in names}

    def changed_types(self, types: Mapping[str, Any]) -> list[str]:
        stored = self.document["types"]
        return [n for n, cls in types.items() if n in stored and code.fingerprint(cls) != stored[n]]

    def types(self, given: Iterable[Any]) -> dict[str, Any]:
        """The user's classes by name, for `only_types`. One that is missing is None."""
        listed = [given] if callable(given) else checks.sequence("types", given, "[MyLayer]")
        named = {code.name_of(cls): cls for cls in listed}
        if changed := self.changed_types(named):
            checks.warn(
                f"The source of {', '.join(changed)} is not what it was when {self.path.name} was "
                "saved, so results may differ."
            )
        return {name: named.get(name) for name in self.document["types"]}

    def model(self, part: str, types: Mapping[str, Any]) -> Layer:
        stored = self.document["recipe"]
        with only_types(types):
            model = from_config(Layer, stored["model"], "model")
        model.build(stored["input_shape"])
        model.load_state_dict(self.arrays(part))
        model._encoding = self.encoding
        return model

    def recipe(self, types: Mapping[str, Any], data: Any, validation: Any) -> Recipe:
        """Raises if the data is not what the run was trained on."""
        stored = self.document["recipe"]
        model = self.model("initial", types)
        with only_types(types):
            optimizer, loss = as_multi(stored["optimizer"]), to_loss(stored["loss"])
        units = Finishing(self.encoding.inputs, self.encoding.targets)
        if data is None:
            data = manifest.rebuild(stored["data"], "data", types, units)
        if not isinstance(data, Batches):
            raise TypeError(f"data must be nk.Crops or nk.Arrays, but got {type(data).__name__}.")
        if migration.keeps_stored_units(data, self.encoding):
            data = data._in_units(units.inputs, units.targets)
        self._check_data("data", data)
        if validation is None and stored["validation"] is not None:
            try:
                validation = manifest.rebuild(stored["validation"], "validation", types, units)
            except (manifest.DataNeededError, FileNotFoundError) as error:
                checks.warn(f"{error} Until then it is not validated.")
        recipe = Recipe.checked(model, data, optimizer, loss, validation, stored["seed"])
        recipe = recipe.in_units(self.encoding)
        if recipe.validation is not None and stored["validation"] is not None:
            self._check_data("validation", recipe.validation)
        return replace(recipe, validate_every=stored["validate_every"])

    def _check_data(self, label: str, data: Batches) -> None:
        now = _as_json(manifest.describe(data))
        if found := manifest.differences(self.document["recipe"][label], now, label):
            raise ValueError(
                f"{self.path} was trained on other data: {'; '.join(found)}. Put the data back as "
                "it was, or start a new run from nk.load_model(path)."
            )

    def record(self, recipe: Recipe, types: Mapping[str, Any]) -> Record:
        document, values = self.document, self.arrays("history")
        with only_types(types):
            groups = {
                name: Group(from_config(Optimizer, g["optimizer"], name), g["count"], g["frozen"])
                for name, g in document["groups"].items()
            }
            edits = tuple(_edits(document["edits"], recipe))
        state = State(self.arrays("model"), self.arrays("optimizer"), groups)
        best = document["best"]
        return Record(
            recipe,
            document["step"],
            edits,
            History(
                {key: values[key] for key in document["history"]}, self.arrays("history_steps")
            ),
            (Snapshot(document["step"], edits, state),),
            best and Best(best["step"], best["metrics"], self.arrays("best"), recipe),
            document["goal"],
            document["called_at"],
            tuple(document["arithmetics"]),
            tuple(map(tuple, document["amounts"])),
        )


def _edits(stored: list[Json], recipe: Recipe) -> Iterable[Edit]:
    """With their arguments checked and made objects again, by the optimizer that each was for."""
    optimizers = dict(recipe.optimizer.mapping)
    for edit in (Edit(**fields) for fields in stored):
        group = edit.group or next(iter(optimizers))
        arguments: Json = {}
        if checks.choice("An edit's action", edit.action, ACTIONS) == "swap":
            optimizers[group] = from_config(Optimizer, edit.arguments["optimizer"], "swap")
            arguments = {"optimizer": optimizers[group]}
        elif edit.action == "set":
            optimizers[group] = optimizers[group]._changed(edit.arguments)
            arguments = {name: getattr(optimizers[group], name) for name in edit.arguments}
        yield replace(edit, step=int(edit.step), arguments=arguments)


def load_model(path: files.PathLike, types: Iterable[type] = (), *, best: bool = False) -> Layer:
    """The model in a checkpoint or an autosave directory. It needs no data, and can `predict`.

    `types` lists your own layer classes. `best` takes the weights with the best validation loss.
    """
    checkpoint = Checkpoint(path)
    if best and checkpoint.document["best"] is None:
        raise ValueError(f"{checkpoint.path} has no best model, as the run was never validated.")
    return checkpoint.model("best" if best else "model", checkpoint.types(types))
