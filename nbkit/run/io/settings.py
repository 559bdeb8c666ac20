"""Compares recipes: each as settings with dotted names, and which of those differ."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nbkit.optim.multi import patterns_among
from nbkit.run.io import description
from nbkit.run.io.checkpoint import Checkpoint
from nbkit.run.io.description import Json
from nbkit.run.own_code import probe
from nbkit.run.own_code.constants import Constants
from nbkit.run.recipe import Recipe

T = TypeVar("T")

LONGEST_TEXT = 200
"""A longer text, such as a converted module's graph, is replaced by its hash."""
_DERIVED = "input_shape", "layer_shapes", "encoding"
_ONLY_FOR_VALIDATION = "validate_every", "validation_samples"
_ONLY_FOR_TRAINING = "augment", "shuffle", "steps_per_epoch"


class RunSettings(NamedTuple):
    """What a run was made from. Two runs are compared without their data or their classes."""

    tree: Json
    """The configs of the model, the optimizers, the loss and the data, and the run's options."""
    code: Mapping[str, Any]
    """A hash of the source of each of the user's classes and functions, and what those read."""
    start: str
    """A hash of the weights at step 0."""
    held_out: str
    """A hash of all that decides which examples validation scores."""

    @classmethod
    def stored(cls, saved: Checkpoint) -> RunSettings:
        manifests = saved.data("data"), saved.data("validation")
        code = _code(saved.document["types"], Constants.from_stored(saved.document["probe"]))
        return cls._of_parts(saved.recipe, manifests, code, saved.arrays("initial"))

    @classmethod
    def of(cls, recipe: Recipe) -> RunSettings:
        """Return a live run's settings. Raise TypeError or ValueError if it cannot be stored."""
        manifests = map(description.of_data, (recipe.data, recipe.validation))
        code = _code(description.of_sources(recipe), probe.constants_of(recipe))
        weights = recipe.model.state_views()
        return cls._of_parts(description.of_recipe(recipe), manifests, code, weights)

    @classmethod
    def _of_parts(
        cls, recipe: Json, manifests: Iterable[Json | None], code: Json, weights: Mapping[str, Any]
    ) -> RunSettings:
        data, validation = map(_data, manifests)
        tree = _tree(recipe, data, validation)
        return cls(tree, code, _weights_hash(weights), _held_out_hash(validation, tree))

    def flat(self) -> dict[str, Any]:
        """Return each setting by its dotted name. An object's value is its class's name."""
        values = {name: _value(node) for name, node in _flat_tree(self.tree).items()}
        return {**values, **self.code, "starting weights": self.start}

    def without_seed(self) -> str:
        """Return a hash of everything but the seed and the starting weights."""
        given = {key: node for key, node in self.tree.items() if node is not None}
        return _hash([given | {"seed": None}, self.code])


def differing(runs: Sequence[RunSettings]) -> list[str]:
    """Return the names of the settings that differ, without those that merely follow from others.

    Adam's `beta1` is no difference between Adam and SGD, and neither are the starting weights of
    runs with different seeds.
    """
    names = _differing_in([run.tree for run in runs])
    for name in dict.fromkeys(name for run in runs for name in run.code):
        if len({run.code[name] for run in runs if name in run.code}) > 1:
            names.append(name)

    def decides_start(run: RunSettings) -> str:
        return _hash({k: v for k, v in run.tree.items() if k.startswith(("model", "seed"))})

    if any(len({run.start for run in alike}) > 1 for alike in grouped(runs, decides_start)):
        names.append("starting weights")
    return names


def changes(before: Json, now: Json) -> list[str]:
    """Say in words how two described recipes differ, in the settings that decide the weights."""
    trees = [_tree(recipe | dict.fromkeys(_ONLY_FOR_VALIDATION)) for recipe in (before, now)]
    old, new = map(_flat_tree, trees)
    names = _differing_in(trees)
    found = [f"{n} was {_in_words(old.get(n))} and is now {_in_words(new.get(n))}" for n in names]
    was, patterns = (patterns_among(recipe["optimizer"]["mapping"]) for recipe in (before, now))
    if was != patterns and sorted(was) == sorted(patterns):
        found.append(f"the optimizer's patterns were tried in the order {was}")
    # A tree leaves out the order of a loss's terms, and the last digits of a list's numbers.
    parts = "model", "optimizer", "loss"
    unlike = (key for key in parts if _without_none(before[key]) != _without_none(now[key]))
    return found or [f"the {key} has its parts in another order, or other digits" for key in unlike]


def _in_words(node: Any) -> str:
    if isinstance(node, dict):
        return str(_value(node))
    return f"{node!r:.200}" if _children(node) is None else f"a list of {len(node)}"


def _without_none(node: Any) -> Any:
    """Return JSON in which an argument that is None is the same as one that was not given."""
    if isinstance(node, dict):
        return {key: _without_none(item) for key, item in node.items() if item is not None}
    return list(map(_without_none, node)) if isinstance(node, list) else node


def as_typed(value: Any) -> str:
    """Return a stored value as a person would type it, such as `CosineSchedule(total_epochs=8)`."""
    if isinstance(value, dict) and "type" in value:
        given = (f"{k}={as_typed(v)}" for k, v in value.items() if k != "type" and v is not None)
        return f"{value['type']}({', '.join(given)})"
    if isinstance(value, list):
        return f"[{', '.join(map(as_typed, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the items with equal keys together, in the order in which they first come."""
    groups = defaultdict[Hashable, list[T]](list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _weights_hash(weights: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(np.ascontiguousarray(weights[key]).tobytes())
    return digest.hexdigest()[:8]


def _held_out_hash(validation: Json | None, tree: Json) -> str:
    content = {k: v for k, v in (validation or {}).items() if k not in _ONLY_FOR_TRAINING}
    content["validation_samples"] = tree.get("validation_samples")
    # Of images, a number of batches is scored. Of other data, a number of samples.
    return _hash(content if "images" in content else content | {"batch_size": None})


def _code(sources: Mapping[str, str], constants: Constants) -> Json:
    variables = {k: v for k, v in constants.variables.items() if not k.lower().endswith("seed")}
    return (
        {f"source of {name}": digest for name, digest in sources.items()}
        | {f"value of {name}": value for name, value in variables.items()}
        | constants.settings
    )


def _tree(recipe: Json, data: Json | None = None, validation: Json | None = None) -> Json:
    rest = {key: value for key, value in recipe.items() if key not in _DERIVED}
    tree = {"model": rest.pop("model")}
    for path, name, value in rest.pop("attributes"):
        tree[".".join(filter(None, ["model", path, name]))] = value
    for group, optimizer in rest.pop("optimizer")["mapping"].items():
        tree["optimizer" if group == "default" else f"optimizer[{group}]"] = optimizer
    tree |= {"loss": _loss(rest.pop("loss")), "data": data, "validation": validation}
    if data and validation:  # Held-out images get the training data's settings.
        tree["validation"] = {
            key: value
            for key, value in validation.items()
            if key in ("type", "images", "targets", "x", "y")
            or (key not in _ONLY_FOR_TRAINING and value != data.get(key))
        }
    return tree | {key: value for key, value in rest.items() if key not in tree}


def _loss(config: Json) -> Json:
    """Return a loss's config with its terms, and a function, under their own names."""
    if config["type"] == "FunctionLoss":
        return {"type": config["function"], **config.get("settings", {})}
    if config["type"] == "TrainingStep":
        functions = (
            (phase["group"] or "function", _loss(phase | {"type": "FunctionLoss"}))
            for phase in config["phases"]
        )
        return {"type": "training_step", **dict(functions)}
    if config["type"] != "WeightedSum":
        return config
    weights = defaultdict[str, float](float)
    for term, weight in config["terms"]:
        weights[as_typed(_loss(term)).removesuffix("()")] += weight
    return {"type": "WeightedSum", **weights}


def _data(manifest: Json | None) -> Json | None:
    """Return the data's settings, with its images as their number and a hash of their content."""
    if manifest is None:
        return None
    content = dict(manifest["content"])
    for role in {"images", "targets"} & content.keys():
        entries = [entry[1:] for entry in content[role]["entries"]]  # Their names do not matter.
        content[role] = f"{len(entries):,} #{_hash(content[role] | {'entries': entries})}"
    content.pop("held", None)  # Only `manifest.differences` knows which of these compare.
    if means := content.pop("means", None):  # Transforms may round differently elsewhere.
        content["samples"] = f"#{_hash([f'{mean:.3g}' for mean in np.ravel(means)])}"
    return content


def _children(node: Any) -> Json | None:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        return {str(index): item for index, item in enumerate(node)}
    if isinstance(node, dict) and node.get("type") not in ("tuple", "ndarray", "callable"):
        return {key: item for key, item in node.items() if key != "type"}
    return None


def _value(node: Any) -> Any:
    """Return a plain value, or for an object its class's name, or for a list of them its length."""
    if (children := _children(node)) is not None:
        return node.get("type", len(children)) if isinstance(node, dict) else len(children)
    if isinstance(node, dict):
        node = node.get("items", node.get("values", node.get("name")))
    text = as_typed(node) if isinstance(node, list) else node
    return f"#{_hash(text)}" if isinstance(text, str) and len(text) > LONGEST_TEXT else text


def _flat_tree(tree: Json) -> Json:
    return dict(pair for key, node in tree.items() for pair in _flat(key, node))


def _flat(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    yield name, node
    for key, child in (_children(node) or {}).items():
        yield from _flat(f"{name}.{key}", child)


def _differing_in(trees: Sequence[Json]) -> list[str]:
    keys = dict.fromkeys(key for tree in trees for key in tree)
    names = (name for key in keys for name in _differing(key, [tree.get(key) for tree in trees]))
    return list(dict.fromkeys(names))


def _differing(name: str, nodes: list[Any]) -> Iterator[str]:
    if all(node == nodes[0] for node in nodes):
        return
    if len(set(map(_value, nodes))) > 1:
        yield name
    parents = [(node, children) for node in nodes if (children := _children(node)) is not None]
    # Objects share the names of their arguments. Lists of different lengths share nothing.
    for alike in grouped(parents, lambda pair: "type" in pair[0] or len(pair[1])):
        for key in dict.fromkeys(key for _, children in alike for key in children):
            kinds = {_value(node) for node, children in alike if key in children}
            having = [children for node, children in alike if _value(node) in kinds]
            # The expansion of an encoder would only repeat a difference in its arguments.
            is_expansion = key == "layers" and "hidden" in having[0]
            for same in grouped(having, _arguments_hash) if is_expansion else [having]:
                yield from _differing(f"{name}.{key}", [children.get(key) for children in same])


def _arguments_hash(children: Json) -> str:
    return _hash(children | {"layers": None})
