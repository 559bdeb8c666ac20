"""Tells whether a checkpoint holds the run that a recipe describes, and if not what differs.

The settings are compared by `settings`, the data by its `manifest`, and the user's code by its
`probe`, or where that cannot tell by its source.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend.reference.functions import from_bfloat16
from nbkit.base import checks, code
from nbkit.batches import Batches, manifest
from nbkit.nn import Layer, attributes
from nbkit.nn.layer_base import OTHER_STATE
from nbkit.run.io import description, migration, settings
from nbkit.run.io.checkpoint import Checkpoint
from nbkit.run.io.description import Json
from nbkit.run.own_code import probe
from nbkit.run.own_code.constants import Constants
from nbkit.run.recipe import Recipe
from nbkit.run.state.history import is_sparse

_FEWEST_TO_TELL = 64
"""Fewer random numbers than this say too little of their distribution."""
_KEYWORD = r"(?:, )?(\w+)=(\(.*?\)|[^,)]*)"
_UNDO = (
    "undo the change to your code, or to a global, closure, attribute or pretrained network that "
    "it uses"
)


def changed_settings(stored: Checkpoint, now: Json) -> list[str]:
    """Say how a described recipe, or some parts of one, differ from a checkpoint's."""
    saved, now = stored.recipe, stored.recipe | now
    if saved["model"]["type"] == now["model"]["type"] == "TorchModel":
        before, is_probed = saved["model"]["modules"], stored.document["probe"] is not None
        modules = {
            path: before[path] if _is_same_repr(before.get(path, ""), text, is_probed) else text
            for path, text in now["model"]["modules"].items()
        }
        now |= {"model": now["model"] | {"modules": modules}}
    return settings.changes(saved, now)


def _is_same_repr(first: str, second: str, is_probed: bool) -> bool:
    """Return whether a submodule's reprs may be those of two versions of PyTorch.

    One may show a keyword that the other does not. The probe tells whether that matters, and the
    list of tensors does for a bias.
    """
    old, new = (dict(re.findall(_KEYWORD, text)) for text in (first, second))
    unshared = old.keys() ^ new.keys()
    is_alike = len({re.sub(_KEYWORD, "", text) for text in (first, second)}) == 1
    is_alike &= all(old[name] == new[name] for name in old.keys() & new.keys())
    return is_alike and (is_probed or unshared <= {"bias"})


# A run that is made again, in its directory.


def as_saved(stored: Checkpoint, recipe: Recipe) -> Recipe:
    """Return a recipe with what the same code may give otherwise each time, as it was stored."""
    if not changed_settings(stored, description.of_recipe(recipe)):
        if redrawn := _redrawn_weights(stored, recipe):
            recipe = replace(recipe, model=recipe.model_with(redrawn))
        recipe = with_stored_batches(stored, recipe)
        # The units are fitted, and a fit may round another way.
        if recipe.model.image_encoding != stored.encoding and not any(_of_data(stored, recipe)):
            return recipe.in_units(stored.encoding)
    return recipe


def with_stored_batches(stored: Checkpoint, recipe: Recipe) -> Recipe:
    """Return a recipe that reads its files as they were read for the stored run."""
    data, validation = (
        each and migration.as_read_then(each, stored.data(role), stored.encoding)
        for role, each in (("data", recipe.data), ("validation", recipe.validation))
    )
    return replace(recipe, data=data or recipe.data, validation=validation)


def _redrawn_weights(stored: Checkpoint, recipe: Recipe) -> dict[str, np.ndarray]:
    """Return the starting weights, if stored ones take the place of those just drawn.

    A PyTorch module's constructor draws other weights each time. Pretrained ones, or those of
    another initialisation, are no such draw, and make another run.
    """
    initial, given = stored.arrays("initial"), recipe.model.state_views()
    if recipe.has_graph:
        drawn = migration.began_alike(initial)
        parameters = drawn.keys()
    else:
        drawn = {key: value for key, value in initial.items() if key not in OTHER_STATE}
        parameters = dict(vars(recipe.model)["module"].named_parameters()).keys()
    if drawn and all(_are_drawn_alike(drawn[k], given[k]) for k in parameters & given.keys()):
        return {key: drawn.get(key, given[key]) for key in given if key not in OTHER_STATE}
    return {}


def _are_drawn_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays could be random draws from one distribution."""
    if first.shape != second.shape:
        return False
    if first.size < 2 or np.array_equal(first, second, equal_nan=True):
        return True
    if first.dtype == second.dtype == np.uint16:  # The bits of bfloat16.
        first, second = from_bfloat16(first), from_bfloat16(second)
    if not (np.ptp(first) and np.ptp(second)):
        return False
    if first.size < _FEWEST_TO_TELL:
        return True
    spreads = [float(side.std(dtype=float)) for side in (first, second)]
    shift = abs(first.mean(dtype=float) - second.mean(dtype=float))
    return bool(max(shift, np.ptp(spreads)) <= (0.25 + 8 / math.sqrt(first.size)) * max(spreads))


def check_resumed(stored: Checkpoint, recipe: Recipe, types: Mapping[str, Any]) -> None:
    """Raise unless the run in a directory is this one."""
    found = changed_settings(stored, description.of_recipe(recipe))
    found += [*_of_data(stored, recipe), *(() if found else _of_start(stored, recipe))]
    advice = "open that run with Run.load(path)"
    if not found:
        behaviour, edited, numbers = _of_code(stored, recipe, types)
        found = behaviour + [f"the source of {name} changed" for name in edited] or numbers
        advice = _UNDO
    if found:
        raise ValueError(
            f"{stored.path.parent} holds a different run: {'; '.join(found[:6])}. Nothing was "
            f"changed. Use another directory, or {advice}."
        )


def _of_data(stored: Checkpoint, recipe: Recipe) -> Iterator[str]:
    for role, data in ("data", recipe.data), ("validation", recipe.validation):
        yield from manifest.differences(stored.data(role), description.of_data(data), role)


def _of_start(stored: Checkpoint, recipe: Recipe) -> list[str]:
    initial, given = stored.arrays("initial"), recipe.model.state_views()
    keys = given.keys() - (set(OTHER_STATE) - initial.keys())
    differing = {k for k in keys if not np.array_equal(initial.get(k, ()), given[k], True)}
    if differing.difference(OTHER_STATE):
        return ["the starting weights differ"]
    state = "the module's train and eval modes, or tensors outside its state_dict, differ"
    return [state] if differing else []


# What is loaded from a file.


def check_data(stored: Checkpoint, role: str, data: Batches) -> None:
    """Raise unless this is the stored run's "data" or "validation"."""
    if found := manifest.differences(stored.data(role), description.of_data(data), role):
        raise ValueError(
            f"{stored.path} was trained on other data: {'; '.join(found)}. Put the data back as "
            "it was, or start a new run from nk.load_model(path)."
        )


def check_loaded(stored: Checkpoint, recipe: Recipe, types: Mapping[str, Any]) -> None:
    """Raise if a loaded run would compute something else. Warn if that cannot be ruled out."""
    behaviour, edited, numbers = _of_code(stored, recipe, types)
    if behaviour:
        raise ValueError(
            f"{stored.path} holds a different run: {'; '.join(behaviour)}. Start a new run from "
            f"nk.load_model(path), or {_UNDO}."
        )
    if numbers:
        checks.warn(f"Since {stored.path.name} was saved, {numbers[0]}, so results may differ.")
    else:
        _warn_of_source(stored, edited)


def check_model(stored: Checkpoint, model: Layer) -> None:
    """Warn if the user's classes in a loaded model no longer give the stored predictions."""
    own = {code.name_of(kind): kind for kind in attributes.own_types(model)}
    if own or not model.has_native_graph:
        weights = stored.arrays("initial"), stored.arrays("model")
        verdict = probe.compare_model(stored.document["probe"], model, *weights)
        if verdict.differences:
            checks.warn(
                f"Since {stored.path.name} was saved, {verdict.differences[0]}. For the saved "
                f"model's results, {_UNDO}."
            )
        elif not verdict.conclusive:
            _warn_of_source(stored, _edited(stored, own))


# The user's code.


class _CodeChanges(NamedTuple):
    behaviour: list[str]
    """What it computes otherwise, in words."""
    edited: list[str]
    """The names of edited code that no probe vouches for, such as a transform or impure code."""
    numbers: list[str]
    """The numbers in it that are others now, in words, however little one step shows them."""


def _of_code(stored: Checkpoint, recipe: Recipe, types: Mapping[str, Any]) -> _CodeChanges:
    probes, history = stored.document["probe"], stored.history()
    verdict = probe.compare(probes, recipe, stored.arrays("model"))
    behaviour = verdict.differences
    logged = [key for key in history if key.startswith("loss/") and not is_sparse(history, key)]
    if (terms := sorted(key.removeprefix("loss/") for key in logged)) != sorted(recipe.task.terms):
        behaviour = [f"the loss had the terms {terms} and now has {sorted(recipe.task.terms)}"]
    probed = {code.name_of(kind): kind for kind in probe.covered_types(recipe)}
    edited = _edited(stored, {**types, **probed})
    unprobed = [name for name in edited if not (verdict.conclusive and name in probed)]
    numbers = probe.constants_of(recipe).changes_since(Constants.from_stored(probes))
    return _CodeChanges(behaviour, unprobed, numbers)


def _edited(stored: Checkpoint, types: Mapping[str, Any]) -> list[str]:
    sources = stored.document["types"]
    known = {name: cls for name, cls in types.items() if cls is not None and name in sources}
    return [name for name, cls in known.items() if code.fingerprint(cls) != sources[name]]


def _warn_of_source(stored: Checkpoint, edited: list[str]) -> None:
    if edited:
        checks.warn(
            f"The source of {', '.join(edited)} is not what it was when {stored.path.name} was "
            "saved, so results may differ."
        )
