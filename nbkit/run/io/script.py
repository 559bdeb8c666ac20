"""Writes a run as a Python program."""

from __future__ import annotations

import copy
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.base import code, files
from nbkit.batches import Crops
from nbkit.interop.torch.conversion.converted import Converted
from nbkit.interop.torch.user_model import model_to_train
from nbkit.nn import Loss, attributes, building
from nbkit.nn.losses import NAMES, FunctionLoss, WeightedSum
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.optim.multi import DEFAULT
from nbkit.run.io import description, storage
from nbkit.run.io.definitions import Definitions
from nbkit.run.io.expressions import (
    WIDTH,
    as_code,
    as_exact_code,
    attribute_path,
    call,
    wrapped,
)
from nbkit.run.io.script_data import data_code, images_of, needs_batch_size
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
_VARIABLES = {"data", "model", "optimizer", "validation", "stored"}
_DEFAULTS = (
    "loss='mse'",
    "seed=0",
    "accumulate=1",
    "gradient_clip_norm=None",
    "validation_samples=None",
    "ema=None",
    "precision='fp32'",
)


def to_script(record: Record, device: str, path: Path | None) -> str:
    recipe, arrays = record.recipe, dict[str, np.ndarray]()
    sets = [data for data in (recipe.data, recipe.validation) if data]
    top = Definitions(not recipe.has_graph or any(data.tensor_forms for data in sets))
    code_check.check(recipe)  # The script would have the values of the globals as they are now.
    code_check.check_step(recipe)
    optimizers = recipe.optimizer.mapping
    optimizer = optimizers[DEFAULT] if list(optimizers) == [DEFAULT] else recipe.optimizer
    lines = [
        f"data = {data_code(recipe.data, 'data', arrays, top)}",
        *(_model(recipe) if recipe.has_graph else _torch_module(record, top)),
        f"optimizer = {wrapped(optimizer, 12)}",
        *(_starting_weights(recipe, arrays, top) if recipe.has_graph else ()),
        *_run(recipe, device, arrays, top),
        *_training(record),
    ]
    kinds = [*description.own_types(recipe, record.edits), *map(type, sets)]
    for kind in (kind for kind in kinds if not code.is_ours(kind)):
        name = code.name_of(kind)  # What only a pickle holds is defined as that is made.
        if not top.prefers_pickle or (hasattr(kind, "__name__") and _mentions(lines, rf"{name}\b")):
            top.define(name, kind, is_copied=True)
    if path is None and (arrays or top.has_pickle):
        raise ValueError(
            "This run's data or starting weights are not in files. Call to_script(path), which "
            "saves them beside the script."
        )
    if arrays:
        lines.insert(0, 'stored = load_file(Path(__file__).with_suffix(".inputs.safetensors"))')
    text = _program(record.step, top, lines, has_arrays=bool(arrays))
    if path is not None:
        if arrays:
            storage.write_tensors(path.with_suffix(".inputs.safetensors"), arrays)
        if top.has_pickle:
            top.write(path)
        with files.replacing(path) as file:
            file.write(text.encode())
    return text


def _mentions(texts: list[str], pattern: str) -> bool:
    return any(re.search(rf"(^|[ (\[{{=]){pattern}", text) for text in texts)


def _program(steps: int, top: Definitions, lines: list[str], has_arrays: bool) -> str:
    """Return the whole script, with the imports that its parts need."""
    blocks, imports = top.blocks(), {"import nbkit as nk", *top.imports}
    needed = {
        "import warnings": steps > 0,
        "import numpy as np": _mentions(lines + blocks, r"np\.\w"),
        "import nbkit.functional as F": "F" not in top.names
        and _mentions(lines + blocks, r"F\.\w"),
        "import torch": _mentions(lines, r"torch\.\w"),
        "import pickle": top.has_pickle,
        "from pathlib import Path": top.has_pickle or has_arrays,
        "from safetensors.numpy import load_file": has_arrays,
    }
    imports.update(line for line, is_needed in needed.items() if is_needed)
    body = "\n".join(lines)
    if top.names.keys() & _VARIABLES:  # The user's code reads a global of the same name.
        body = f"def repeat():\n{textwrap.indent(body, '    ')}\n    return run\n\n\nrun = repeat()"
    head = f'"""Repeats an nbkit run of {steps:,} steps, with its edits."""'
    ordered = "\n".join(sorted(imports, key=lambda line: (line[0] == "f", line)))
    gap = "\n\n\n" if blocks else "\n\n"
    return f"{head}\n\n{gap.join([ordered, *blocks, body])}\n"


def _torch_module(record: Record, top: Definitions) -> list[str]:
    """Return the code for a module as it was at step 0, and for what its rounding depends on."""
    import torch

    from nbkit.interop.torch.copying import gradient_hooks

    model: Any = record.recipe.model
    hooks = gradient_hooks(model.module)
    lines = [f"model = {top.pickled('model', model.module)}"]
    for index, (key, method, hook) in enumerate(hooks):  # A pickle drops them.
        lines.append(f"model.get_parameter({key!r}).{method}({top.pickled(f'hook {index}', hook)})")
    if threads := re.search(r" on (\d+) threads", " ".join(record.arithmetics)):
        lines.append(f"nk.set_threads({threads[1]})  # PyTorch's sums depend on their number.")
    if (precision := torch.get_float32_matmul_precision()) != "highest":
        lines.append(f"torch.set_float32_matmul_precision({precision!r})")
    return lines


def _model(recipe: Recipe) -> list[str]:
    model = recipe.model
    lines = [f"{attribute_path(model, a)} = {as_exact_code(a.value)}" for a in recipe.assignments]
    return [f"model = {wrapped(model, 8)}", *lines]


def _starting_weights(recipe: Recipe, arrays: dict[str, np.ndarray], top: Definitions) -> list[str]:
    """Return the code for starting weights that the seed does not give. They join `arrays`."""
    model, initial = recipe.model, recipe.model.state_dict()
    remade, shape = attributes.remade(model)[0], model.built_input_shape()
    if building.layer_shapes(model) is None:
        fresh = copy.deepcopy(remade).build(shape, recipe.seed).state_dict()
        build, is_seeded = f"model.build({shape!r})", shape == recipe.data.x_shape
    else:  # Only the step itself calls all of its layers.
        fresh = model_to_train(remade, recipe.loss, recipe.data, recipe.seed).state_dict()
        arguments = ["model", "data", "optimizer", _loss_argument(recipe.loss, top)]
        arguments += [f"batch_size={recipe.data.batch_size}"] * needs_batch_size(recipe.data)
        build, is_seeded = call("model = nk.Run", arguments) + ".model", True
    is_seeded &= all(np.array_equal(fresh[key], initial[key]) for key in fresh)
    if is_seeded and not any(isinstance(place.layer, Converted) for place in model.walk_layers()):
        return []
    arrays |= {f"initial/{key}": value for key, value in initial.items()}
    return [build, 'model.load_state_dict({k: stored[f"initial/{k}"] for k in model.state_dict()})']


def _run(recipe: Recipe, device: str, arrays: dict[str, np.ndarray], top: Definitions) -> list[str]:
    options = [_loss_argument(recipe.loss, top), f"accumulate={recipe.accumulate!r}"]
    options += [f"gradient_clip_norm={recipe.gradient_clip_norm!r}"]
    options += [f"seed={recipe.seed!r}", f"device={device!r}"]
    options += [f"ema={recipe.ema!r}", f"precision={recipe.precision!r}"]
    options += [f"batch_size={recipe.data.batch_size}"] * needs_batch_size(recipe.data)
    lines = []
    if (held_out := recipe.validation) is not None:
        given = (
            images_of(held_out, held_out.images, "validation", arrays)
            if type(held_out) is Crops
            else None
        )
        lines.append(f"validation = {given or data_code(held_out, 'validation', arrays, top)}")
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


def _loss_argument(loss: Loss, top: Definitions) -> str:
    if not isinstance(loss, TrainingStep):
        return f"loss={_loss(loss, top)}"
    steps = {
        group: top.function(f"{group or 'training'} step", f) for group, f in loss.functions.items()
    }
    if len(set(steps.values())) < len(set(map(id, loss.functions.values()))):
        raise ValueError("A script needs a name of its own for each function of training_step.")
    return f"training_step={steps.get(None) or as_code(steps, str)}"


def _loss(loss: Loss, top: Definitions, key: str = "loss") -> str:
    if isinstance(loss, WeightedSum):
        terms = (f"{_loss(t, top, f'{key} {i}')}: {w!r}" for i, (t, w) in enumerate(loss.terms))
        return "{" + ", ".join(terms) + "}"
    if isinstance(loss, FunctionLoss):
        return top.function(key, loss.function)
    short = {cls: name for name, cls in NAMES.items()}
    return repr(short[type(loss)]) if type(loss) in short else as_code(loss)
