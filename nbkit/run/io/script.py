"""Writes a run as a Python program."""

from __future__ import annotations

import copy
import inspect
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import code, files
from nbkit.batches import Arrays, Batches, Crops, LabelledImages
from nbkit.images import ImageSet
from nbkit.images.sets import lineage
from nbkit.interop.torch.conversion.converted import Converted
from nbkit.interop.torch.user_model import model_to_train
from nbkit.nn import Loss, attributes, building
from nbkit.nn.losses import NAMES, FunctionLoss, WeightedSum
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.optim.multi import DEFAULT
from nbkit.run.io import description, storage
from nbkit.run.io.expressions import (
    WIDTH,
    as_code,
    as_exact_code,
    attribute_path,
    call,
    class_name,
    wrapped,
)
from nbkit.run.monitor import Monitor
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe
from nbkit.run.state.record import Record

CHECKED_STEPS = 12
_COMPARISON = """\
if differing := [step for step, loss in logged.items() if run.history["loss"][step] != loss]:
    warnings.warn(
        f"The loss differs from the original run's at step {differing[0]}, if not earlier. A file "
        "or array has changed, some code is impure, or this device rounds differently."
    )
"""
_DEFAULTS = (
    "loss='mse'",
    "seed=0",
    "accumulate=1",
    "validation_samples=None",
    "ema=None",
    "precision='fp32'",
)


def to_script(record: Record, device: str, path: Path | None) -> str:
    recipe, arrays = record.recipe, dict[str, np.ndarray]()
    if not recipe.has_graph or recipe.data.tensor_forms:
        raise TypeError(
            "A PyTorch module or Dataset cannot be written as code, as nbkit does not know how it "
            "was made. Use run.save, or list the changes with run.edits."
        )
    code_check.check(recipe)  # The script would have the values of the globals as they are now.
    code_check.check_step(recipe)
    optimizers = recipe.optimizer.mapping
    optimizer = optimizers[DEFAULT] if list(optimizers) == [DEFAULT] else recipe.optimizer
    lines = [
        f"data = {_data(recipe.data, 'data', arrays)}",
        *_model(recipe),
        f"optimizer = {wrapped(optimizer, 12)}",
        *_starting_weights(recipe, arrays),
        *_run(recipe, device, arrays),
        *_training(record),
    ]

    classes = description.own_types(recipe, record.edits)
    kinds = (type(data) for data in (recipe.data, recipe.validation) if data)
    classes += [kind for kind in kinds if not code.is_ours(kind)]
    imports, definitions = _definitions(classes)
    imports += ["import warnings"] * (record.step > 0)
    for line, prefix in ("import numpy as np", "np."), ("import nbkit.functional as F", "F."):
        imports += [line] * any(
            re.search(rf"[ (\[=]{re.escape(prefix)}\w", text) for text in lines + definitions
        )
    if arrays:
        if path is None:
            raise ValueError(
                "This run's data or starting weights are not in files. Call to_script(path), which "
                "saves them beside the script."
            )
        storage.write_tensors(path.with_suffix(".inputs.safetensors"), arrays)
        imports += ["from pathlib import Path", "from safetensors.numpy import load_file"]
        lines.insert(0, 'stored = load_file(Path(__file__).with_suffix(".inputs.safetensors"))')
    head = f'"""Repeats an nbkit run of {record.step:,} steps, with its edits."""'
    ordered = sorted({"import nbkit as nk", *imports}, key=lambda line: (line[0] == "f", line))
    text = "\n\n".join(
        [head, "\n".join(ordered), *(f"\n{d}\n" for d in definitions), "\n".join(lines)]
    )
    if path is not None:
        with files.replacing(path) as file:
            file.write(f"{text}\n".encode())
    return f"{text}\n"


def _model(recipe: Recipe) -> list[str]:
    model = recipe.model
    lines = [f"{attribute_path(model, a)} = {as_exact_code(a.value)}" for a in recipe.assignments]
    return [f"model = {wrapped(model, 8)}", *lines]


def _starting_weights(recipe: Recipe, arrays: dict[str, np.ndarray]) -> list[str]:
    """Return the code for starting weights that the seed does not give. They join `arrays`."""
    model, initial = recipe.model, recipe.model.state_dict()
    remade, shape = attributes.remade(model)[0], model.built_input_shape()
    if building.layer_shapes(model) is None:
        fresh = copy.deepcopy(remade).build(shape, recipe.seed).state_dict()
        build, is_seeded = f"model.build({shape!r})", shape == recipe.data.x_shape
    else:  # Only the step itself calls all of its layers.
        fresh = model_to_train(remade, recipe.loss, recipe.data, recipe.seed).state_dict()
        arguments = ["model", "data", "optimizer", _loss_argument(recipe.loss)]
        build, is_seeded = call("model = nk.Run", arguments) + ".model", True
    is_seeded &= all(np.array_equal(fresh[key], initial[key]) for key in fresh)
    if is_seeded and not any(isinstance(place.layer, Converted) for place in model.walk_layers()):
        return []
    arrays |= {f"initial/{key}": value for key, value in initial.items()}
    return [build, 'model.load_state_dict({k: stored[f"initial/{k}"] for k in model.state_dict()})']


def _run(recipe: Recipe, device: str, arrays: dict[str, np.ndarray]) -> list[str]:
    options = [_loss_argument(recipe.loss), f"accumulate={recipe.accumulate!r}"]
    options += [f"seed={recipe.seed!r}", f"device={device!r}"]
    options += [f"ema={recipe.ema!r}", f"precision={recipe.precision!r}"]
    lines = []
    if (held_out := recipe.validation) is not None:
        given = _images(held_out.images, "validation", arrays) if type(held_out) is Crops else None
        lines.append(f"validation = {given or _data(held_out, 'validation', arrays)}")
        options += ["validation=validation", f"validate_every={recipe.validate_every!r}"]
        options += [f"validation_samples={recipe.validation_samples!r}", *_scores(recipe)]
    options = [option for option in options if option not in _DEFAULTS]
    return [*lines, "", call("run = nk.Run", ["model", "data", "optimizer", *options])]


def _scores(recipe: Recipe) -> list[str]:
    """Return the arguments for the built-in metrics, and for a monitor that needs no others."""
    named = {name: metric for name, metric in recipe.metrics.items() if isinstance(metric, str)}
    name = recipe.monitor.key.removeprefix("validation/")
    is_kept = name in named or name not in recipe.metric_names
    is_kept &= recipe.monitor != Monitor() and recipe.monitor.key in recipe.validation_keys()
    return [f"metrics={named!r}"] * bool(named) + [f"monitor={tuple(recipe.monitor)!r}"] * is_kept


def _training(record: Record) -> list[str]:
    lines, done = [], 0
    for edit in record.edits:
        if line := edit.script_line(record.recipe, as_code):
            lines += [f"run.fit(steps={edit.step - done})"] * (edit.step > done)
            lines.append(line)
            done = edit.step
    lines += [f"run.fit(steps={record.step - done})"] * (record.step > done)
    return [*lines, *_check(record), '# To keep the result: run.save("result.nbkit")']


def _check(record: Record) -> list[str]:
    """Return code that compares some of the losses with those that the run logged."""
    if not record.step:
        return []
    steps = np.unique(np.geomspace(1, record.step, CHECKED_STEPS).round().astype(int)) - 1
    pairs = (f"{step}:{float(record.history['loss'][step])!r}," for step in steps)
    rows = [row.replace(":", ": ") for row in textwrap.wrap(" ".join(pairs), WIDTH - 10)]
    return ["", "logged = {", *(f"    {row}" for row in rows), "}", _COMPARISON]


def _loss_argument(loss: Loss) -> str:
    if not isinstance(loss, TrainingStep):
        return f"loss={_loss(loss)}"
    return f"training_step={as_code(loss.functions.get(None, loss.functions))}"


def _loss(loss: Loss) -> str:
    if isinstance(loss, WeightedSum):
        return "{" + ", ".join(f"{_loss(term)}: {weight!r}" for term, weight in loss.terms) + "}"
    if isinstance(loss, FunctionLoss):
        return as_code(loss.function)
    short = {cls: name for name, cls in NAMES.items()}
    return repr(short[type(loss)]) if type(loss) in short else as_code(loss)


def _images(images: ImageSet, role: str, arrays: dict[str, np.ndarray]) -> str:
    if (made := images.lineage) is not None:
        return lineage.as_code(made)
    arrays |= {f"{role}/{i}": images.stored_pixels(i) for i in range(len(images))}
    options = repr(images.mode) + ", axes='YXC'" * (images.mode == "auto")
    text = f'nk.get_images([stored[f"{role}/{{i}}"] for i in range({len(images)})], {options})'
    if images.targets is not None:
        text += f".with_targets({_images(images.targets, f'{role}_targets', arrays)})"
    return text


def _data(data: Batches, role: str, arrays: dict[str, np.ndarray]) -> str:
    is_labelled = isinstance(data, LabelledImages)
    if isinstance(data, Crops) or (isinstance(data, LabelledImages) and data.images.lineage):
        given = [_images(data.images, role, arrays)]
    elif isinstance(data, Arrays):
        parts = {f"{role}/x": data.x} | ({} if data.y is data.x else {f"{role}/y": data.y})
        arrays |= parts
        given = [f"stored[{key!r}]" for key in parts]
    else:
        raise TypeError(
            f"{type(data).__name__} cannot be written as code. Use nk.Crops or nk.Arrays."
        )
    kind = LabelledImages if is_labelled else Crops if isinstance(data, Crops) else Arrays
    defaults = inspect.signature(kind).parameters
    settings = [
        f"{k}={as_code(v)}"
        for k, v in data.constructor_arguments().items()
        if v != defaults[k].default
    ]
    return call(class_name(type(data)), given + settings, 13)


def _public_module(thing: Any) -> str:
    """Return where to import something from. Of nbkit's modules, only the public ones will stay."""
    for name in ("nbkit", "nbkit.functional") if code.is_ours(thing) else ():
        if getattr(sys.modules[name], thing.__name__, None) is thing:
            return name
    return thing.__module__


def _definitions(things: list[Any]) -> tuple[list[str], list[str]]:
    """Return the imports and the source of the user's classes, and of the names that they use."""
    imports: list[str] = []
    sources: dict[str, str] = {}
    seen: set[str] = set()

    def define(name: str, thing: Any) -> None:
        if name in seen:
            return
        seen.add(name)
        if inspect.ismodule(thing):
            imports.append(f"import {thing.__name__}" + f" as {name}" * (name != thing.__name__))
        elif not callable(thing):
            sources[name] = f"{name} = {as_exact_code(thing)}"
        elif not hasattr(thing, "__name__"):
            raise ValueError(
                f"This run's code uses {name}, a {type(thing).__name__} that a script cannot make "
                "again. Use run.save, and have that object at hand when you load the run."
            )
        elif thing in things or thing.__module__ == "__main__":
            define_from_source(name, thing)
        else:
            alias = f" as {name}" * (name != thing.__name__)
            imports.append(f"from {_public_module(thing)} import {thing.__name__}{alias}")

    def define_from_source(name: str, thing: Any) -> None:
        source = code.source_of(thing)
        if source is None:
            raise ValueError(
                f"Python has not kept the source of {name}. Define it in a cell or a file."
            )
        scope = vars(inspect.getmodule(thing) or code)
        for function in code.functions_of(thing):
            scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        for used in code.globals_read(source):
            if used in scope:
                define(used, scope[used])
        sources[name] = source

    for thing in things:
        define(code.name_of(thing), thing)
    return imports, list(sources.values())
