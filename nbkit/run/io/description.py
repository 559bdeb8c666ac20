"""A run's recipe, data and edits as JSON, in the form in which a checkpoint stores them."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from nbkit.base import code
from nbkit.base.arguments import to_json, types_in
from nbkit.batches import Batches, manifest
from nbkit.nn import attributes, building
from nbkit.run.monitor import Monitor
from nbkit.run.recipe import Recipe
from nbkit.run.state.edits import Edit
from nbkit.run.state.label_edits import Label

Json = dict[str, Any]


def own_types(recipe: Recipe, edits: Iterable[Edit] = ()) -> list[Any]:
    """Return the user's own classes and functions that a run is made of."""
    parts = [
        recipe.optimizer,
        recipe.loss,
        [e.arguments for e in edits if not isinstance(e, Label)],
    ]
    used: dict[str, Any] = {}
    for cls in [*attributes.own_types(recipe.model), *types_in(parts)]:
        other, used[name] = used.get(name := code.name_of(cls), cls), cls
        # Lambdas cannot have names of their own. The probe tells them apart.
        if (
            other is not cls
            and name != "<lambda>"
            and code.fingerprint(other) != code.fingerprint(cls)
        ):
            raise ValueError(
                f"This run uses two different classes or functions called {code.name_of(cls)}, so "
                "it cannot be stored. Give each its own name."
            )
    own = [cls for cls in used.values() if not code.is_ours(cls)]
    return own + [transform for transform in [recipe.data.preprocessing.transform] if transform]


def of_sources(recipe: Recipe, edits: Iterable[Edit] = ()) -> dict[str, str]:
    """Return a hash of the source of each of the `own_types`, by its name."""
    return {code.name_of(kind): code.fingerprint(kind) for kind in own_types(recipe, edits)}


def of_recipe(recipe: Recipe) -> Json:
    """Return a recipe without its data."""
    document = {
        "model": recipe.model.config(),
        "attributes": attributes.to_json(recipe.assignments),
        "input_shape": recipe.model.input_shape,
        "layer_shapes": building.layer_shapes(recipe.model),
        "encoding": recipe.model.image_encoding.to_json(),
        "optimizer": recipe.optimizer.config(),
        "loss": recipe.loss.config(),
        "seed": recipe.seed,
        "validate_every": recipe.validate_every,
        "validation_samples": recipe.validation_samples,
        "monitor": None if recipe.monitor == Monitor() else list(recipe.monitor),
        "accumulate": recipe.accumulate,
        "gradient_clip_norm": recipe.gradient_clip_norm,
        "ema": recipe.ema,
        "precision": recipe.precision,
    }
    return as_json(document)


def of_data(data: Batches | None) -> Json | None:
    return None if data is None else manifest.unpacked(manifest.compressed(data))


def of_edits(edits: Iterable[Edit]) -> list[Json]:
    return as_json([edit.stored() for edit in edits])


def as_json(value: Any) -> Any:
    """Return a value as it comes back from a file, or raise if no file can hold it."""

    def refuse(argument: Any) -> None:
        raise TypeError(
            f"The argument {argument!r} cannot be stored. Give your classes only numbers, text, "
            "lists and nbkit objects as arguments."
        )

    return json.loads(json.dumps(to_json(value), default=refuse))
