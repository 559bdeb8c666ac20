"""Makes a checkpoint a model or a run's record again. Nothing in the file is executed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.base import checks, code, files, limits
from nbkit.base.arguments import Configurable, from_config, only_types, subclasses
from nbkit.batches import Batches, manifest
from nbkit.batches.as_batches import as_batches
from nbkit.batches.datasets.dataset import is_data_loader
from nbkit.batches.layout import Form
from nbkit.batches.preprocessing import Preprocessing
from nbkit.images.objects.watershed import Thresholds
from nbkit.interop.torch.user_model import is_torch_module, own_model
from nbkit.nn import Layer, attributes
from nbkit.nn.layer import build_with_weights
from nbkit.nn.losses import to_loss
from nbkit.optim import Optimizer
from nbkit.optim.multi import as_multi
from nbkit.optim.torch_optimizer import imported_classes
from nbkit.run.engine.state import Group, State
from nbkit.run.io import description, migration, sameness, storage
from nbkit.run.io.checkpoint import Checkpoint
from nbkit.run.monitor import Monitor
from nbkit.run.own_code import probe
from nbkit.run.recipe import Recipe
from nbkit.run.scores import Scores, attach
from nbkit.run.state.edits import Edit, overrides_after
from nbkit.run.state.history import History, Log, images_in, validation_at
from nbkit.run.state.record import Best, Record
from nbkit.run.state.snapshots import Snapshot

SPARE_VALUES, SPARE_LAYERS = 2**24, 5000
"""What making a stored model may allocate beyond what its file holds."""

Types = Mapping[str, Any]
"""The user's classes and functions that a file names, for `only_types`. A missing one is None."""


def load_model(
    path: files.PathLike, types: Iterable[Any] = (), *, best: bool = False, model: Any = None
) -> Any:
    """Return the model in a checkpoint. It needs no data, and can `predict`.

    If the run had `ema`, the model has the averaged weights, and so predicts as the run did.

    Args:
        path: A file from `Run.save`, a run's autosave directory, or the web page's zip of
            results.
        types: Your own module and layer classes, if the model has any.
        best: Take the weights of `Run.best` instead of the last.
        model: For a run of a PyTorch module, one that is made in the same way. The result is then
            a copy of that module.

    Example:
        >>> run.save("denoiser.nbkit")
        >>> nk.load_model("denoiser.nbkit").predict(images[0]).shape == images[0].shape
        True
    """
    stored = Checkpoint.read(path)
    if best and stored.document["best"] is None:
        raise ValueError(f"{stored.path} has no best model, as the run was never validated.")
    weights = stored.arrays("best") if best else stored.arrays("model") | stored.arrays("averaged")
    loaded = _model(stored, weights, _types(stored, types), model)
    with checks.collected_warnings() as changes:
        sameness.check_model(stored, loaded)
    for change in changes:
        checks.warn(change)
    scores = stored.document["best"]["metrics"] if best else stored.document.get("thresholds", {})
    if thresholds := Thresholds.of_scores(scores):
        loaded.image_encoding = replace(loaded.image_encoding, thresholds=thresholds)
    if not changes and (held_out := stored.document.get("held_out")):
        step = (stored.document["best"] if best else stored.document)["step"]
        scores = scores if best else validation_at(stored.history(), step)
        attach(loaded, step, scores, held_out["on_windows"])
    return loaded.for_user()


def self_contained_model(path: files.PathLike) -> Layer:
    """Return the model in a checkpoint, or raise if it needs its author's Python code."""
    path = files.as_path("path", path)
    try:
        return load_model(path)
    except TypeError:
        raise TypeError(
            f"The model in {path.name} is made of its author's own code, which a saved "
            "file does not hold, so only Python can apply it. Ask its author for that code."
        ) from None


def load_record(
    stored: Checkpoint,
    data: Any = None,
    types: Iterable[Any] = (),
    *,
    model: Any = None,
    loss: Any = None,
    validation: Any = None,
    metrics: Any = None,
) -> Record:
    """Return a checkpoint's run, given `Run.load`'s arguments. Raise if they make another run."""
    saved, own = stored.recipe, _types(stored, types)
    initial = _model(stored, stored.arrays("initial"), own, model)
    with only_types(own):
        optimizer = as_multi(saved["optimizer"])
        loss = to_loss(saved["loss"] if loss is None else loss)
    if found := sameness.changed_settings(stored, {"loss": description.as_json(loss)}):
        raise ValueError(f"{stored.path} was trained with another loss: {'; '.join(found)}.")
    data = _training_data(stored, data, own)
    if validation is None and stored.data("validation") is not None:
        try:
            validation = _from_files(stored, "validation", own)
        except (manifest.DataNeededError, FileNotFoundError) as error:
            checks.warn(f"{error} Until then it is not validated.")
    recipe = Recipe.checked(initial, data, optimizer, loss, validation, saved["seed"])
    recipe = sameness.with_stored_batches(stored, recipe).in_units(stored.encoding)
    if recipe.validation is not None and stored.data("validation") is not None:
        sameness.check_data(stored, "validation", recipe.validation)
    samples = None if recipe.validation is None else saved["validation_samples"]
    if recipe.validation is not None and isinstance(metrics or {}, Mapping):
        metrics = stored.document["metrics"] | dict(metrics or {})
    recipe = recipe.with_options(
        saved["validate_every"], samples, metrics, saved["ema"], saved["precision"]
    ).with_accumulate(saved["accumulate"])
    recipe = recipe.with_updates(saved["gradient_clip_norm"])
    recipe = replace(recipe, monitor=Monitor(*saved["monitor"] or ()))
    if recipe.validation is not None and recipe.monitor.key not in recipe.validation_keys():
        checks.warn(
            f"{stored.path.name} chooses its best step by {recipe.monitor.key}. Pass that metric "
            "again, as Run.load(path, metrics=...). Until then run.best stays as it is."
        )
    sameness.check_loaded(stored, recipe, own)
    return record_of(stored, recipe, own)


def _types(stored: Checkpoint, given: Iterable[Any]) -> Types:
    listed = [given] if callable(given) else checks.sequence("types", given, "[MyLayer]")
    named = {code.name_of(cls): cls for cls in listed}
    return {name: named.get(name) for name in stored.document["types"]}


def types_by_name(stored: Checkpoint, recipe: Recipe) -> Types:
    """Return a recipe's types. Those that only edits use are not in it, so they are looked up."""
    own = {code.name_of(kind): kind for kind in description.own_types(recipe)}
    defined = imported_classes() | subclasses(Configurable) | own
    return {name: defined.get(name) for name in stored.document["types"]}


def _model(stored: Checkpoint, weights: dict[str, np.ndarray], types: Types, module: Any) -> Layer:
    if stored.recipe["model"]["type"] == "TorchModel":
        model = _copy_of_module(stored, weights, module)
    elif module is None:
        model = _constructed(stored, weights, types)
    else:
        raise ValueError(
            f"model= is for the run of a PyTorch module, but {stored.path.name} describes its own "
            "model. Leave it out, and pass any classes of your own as types=."
        )
    model.image_encoding = stored.encoding
    return model


def _copy_of_module(stored: Checkpoint, weights: dict[str, np.ndarray], module: Any) -> Layer:
    saved, name = stored.recipe, stored.path.name
    if not is_torch_module(module):
        kind = saved["model"]["modules"]["class"].partition("(")[0]
        raise TypeError(
            f"{name} holds the weights of a PyTorch module, but no code. Make a {kind} as before, "
            "and pass it as model=."
        )
    if (labels := stored.encoding.targets.labels) and stored.encoding.head == "softmax":
        from nbkit.interop.torch import classifier

        module, _ = classifier.with_head(module, len(labels), saved["input_shape"])
    model = own_model(module, saved["input_shape"], Form(*saved["model"]["input"]), 0)
    try:
        model.load_state_dict(weights)
    except (KeyError, ValueError) as error:
        raise ValueError(f"model does not fit {name}. {error.args[0]}") from None
    if found := sameness.changed_settings(stored, {"model": description.as_json(model)}):
        checks.warn(f"Since {name} was saved, {'; '.join(found[:3])}.")
    return model


def _constructed(stored: Checkpoint, weights: dict[str, np.ndarray], types: Types) -> Layer:
    saved = stored.recipe
    # A constructor's parameters may be made, replaced and copied, so each counts several times.
    values = 4 * sum(array.size for array in weights.values()) + SPARE_VALUES
    try:
        with limits.at_most(values, 100 * len(weights) + SPARE_LAYERS):
            limits.spend(values=math.prod(saved["input_shape"][-1:]))
            with only_types(types):
                model = attributes.construct(saved["model"])
                attributes.assign(model, saved["attributes"])
            build_with_weights(model, saved["input_shape"], weights, saved["layer_shapes"])
    except limits.LimitError:
        why = "the model that it describes is far larger than the weights that it holds"
        raise storage.damaged(stored.path, why) from None
    except (KeyError, ValueError) as error:
        if types:  # It is likelier that one of the user's classes has changed.
            raise
        why = f"its weights do not fit the model that it describes ({error.args[0]})"
        raise storage.damaged(stored.path, why) from None
    return model


def _from_files(stored: Checkpoint, role: str, types: Types) -> Batches:
    units = Preprocessing(stored.encoding.inputs, stored.encoding.targets)
    return manifest.rebuild(stored.data(role) or {}, role, types, units)


def _training_data(stored: Checkpoint, given: Any, types: Types) -> Batches:
    trained_on = stored.data("data") or {}
    data = _from_files(stored, "data", types) if given is None else given
    if not isinstance(data, Batches):
        data = as_batches(
            data, None if is_data_loader(data) else trained_on["content"]["batch_size"]
        )
    data = migration.as_read_then(data, trained_on, stored.encoding)
    sameness.check_data(stored, "data", data)
    return data


def record_of(stored: Checkpoint, recipe: Recipe, types: Types) -> Record:
    """Return a checkpoint's run, given a recipe that is known to be its own."""
    document, groups = stored.document, dict[str, Group]()
    if document["step"] and (names := probe.outside_state(recipe)):
        checks.warn(
            f"Your code changes {', '.join(names[:3])} as it runs, which {stored.path.name} does "
            f"not hold. Set that as it was at step {document['step']:,}, or keep it in an "
            "attribute of your module or your loss, which is saved."
        )
    with only_types(types):
        for name in recipe.optimizer.mapping:
            group = document["groups"][name]
            optimizer = from_config(Optimizer, group["optimizer"], name)
            groups[name] = Group(optimizer, group["count"], group["frozen"])
        edits = tuple(_edits(stored, recipe))
    weights, moments, averages = map(stored.arrays, ("model", "optimizer", "averaged"))
    state = State(weights, moments, groups, overrides_after(edits, recipe), averages)
    best = document["best"]
    return Record(
        recipe,
        document["step"],
        edits,
        _history(stored, recipe),
        (Snapshot(document["step"], edits, state),),
        best and Best(best["step"], Scores(best["metrics"]), stored.arrays("best"), recipe),
        document["goal"],
        document["called_at"],
        tuple(document["arithmetics"]),
        tuple(map(tuple, document["amounts"])),
    )


def _edits(stored: Checkpoint, recipe: Recipe) -> Iterator[Edit]:
    """Yield the stored edits, with their arguments checked as when they were made."""
    optimizers = dict(recipe.optimizer.mapping)
    for fields in stored.document["edits"]:
        yield (edit := Edit.from_stored(**fields).checked(recipe, optimizers))
        optimizers |= edit.new_optimizers(optimizers)


def _history(stored: Checkpoint, recipe: Recipe) -> History:
    """Return the history with the groups and the loss's terms in the order that they now have."""
    history, first = stored.history(), Log.blank(list(recipe.optimizer.mapping), recipe.task.terms)
    values = {key: history[key] for key in [*first, *history]}
    return History(values, stored.arrays("history_steps"), images_in(history))
