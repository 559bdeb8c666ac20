"""Tells by behaviour whether a user's code still computes what it did.

Source text shows no global, closure, attribute or pretrained network. So a run with such code
gets a *probe*: a few numbers for each result of one small step.

The probe is taken at the starting weights when the run is made. A checkpoint has that one, and a
second at the saved weights, which may reach code that the first did not. What neither may reach,
such as a term that starts after a warm-up, is told by the code's constants.
"""

from __future__ import annotations

import copy
import functools
import math
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbkit.base import code
from nbkit.base.arguments import types_in
from nbkit.base.outside_values import OutsideValues
from nbkit.nn import Layer, attributes
from nbkit.run.own_code.constants import Constants
from nbkit.run.own_code.probe_numbers import (
    ROUNDING,
    Batch,
    Digests,
    Weights,
    few_samples,
    first_batch,
    of_model,
    of_optimizers,
    of_prediction,
    varied,
)
from nbkit.run.recipe import Recipe

Stored = Mapping[str, Any] | None
"""What `describe` gives: digests under "start" and "saved", and constants under "code"."""

SLOW_SECONDS = 1.0
"""A probe that takes longer is not repeated for each save."""
MOST_BATCH_VALUES = 2**21
"""A batch that is probed whole has at most so many, as a GPU's may be too much for the CPU."""
TOLERANCES = {"batch": 2e-3, "gradient": 3e-2}
TOLERANCE = 1e-4
"""As shares of a result's norm. Rounding can tip a ReLU over, which a gradient shows the most."""

_WORDS = {
    "batch": "the data's code gives other batches",
    "prediction": "the model gives another output for the same weights and input",
    "loss": "the same weights and batch give another loss",
    "gradient": "the same weights and batch give other gradients",
    "schedule": "the schedule gives other rates",
    "update": "the optimizer makes other updates",
}
"""For each kind of result. The first four each follow from those before."""
_OF_A_STEP = "loss", "gradient"


class Findings(NamedTuple):
    """The `differences`, in words. If it is not `conclusive`, some may have gone unseen."""

    differences: list[str]
    conclusive: bool


class _Start(NamedTuple):
    digests: Digests
    batch: Batch
    seconds: float
    constants: Constants
    counters: list[str]
    """The globals and closures that the code itself changes."""


_starts: weakref.WeakKeyDictionary[Layer, _Start | None] = weakref.WeakKeyDictionary()
"""By the recipe's model, which no other recipe has."""


def covered_types(recipe: Recipe) -> list[Any]:
    """Return the user's classes and functions that a probe calls whenever training would."""
    kinds = [*attributes.own_types(recipe.model), *types_in([recipe.optimizer, recipe.loss])]
    return [kind for kind in kinds if not code.is_ours(kind)]


def _has_own_batches(recipe: Recipe) -> bool:
    data = recipe.data
    parts = type(data), data.preprocessing.transform
    return data.tensor_forms is not None or any(part and not code.is_ours(part) for part in parts)


def take(recipe: Recipe) -> _Start | None:
    """Return the probe at the starting weights, as first taken. nbkit's own code needs none."""
    if recipe.model not in _starts:
        is_needed = covered_types(recipe) or _has_own_batches(recipe) or not recipe.has_graph
        _starts[recipe.model] = _first_probe(recipe) if is_needed else None
    return _starts[recipe.model]


def _first_probe(recipe: Recipe) -> _Start:
    began, values = time.thread_time(), OutsideValues(covered_types(recipe))
    # Some code takes batches of only one size.
    whole = min(recipe.data.batch_size, MOST_BATCH_VALUES // math.prod(recipe.data.x_shape))
    for size in dict.fromkeys([few := few_samples(recipe), max(whole, few)]):
        batch = first_batch(recipe, size)
        if _only(digests := _measure_all(recipe, None, batch), "loss"):
            break
    seconds = time.thread_time() - began
    return _Start(digests, batch, seconds, Constants.of(recipe, values), values.changed())


def _measure_all(recipe: Recipe, at: Weights | None, batch: Batch, variant: int = 0) -> Digests:
    digests = of_model(recipe, at, batch, variant)
    return digests | of_optimizers(recipe)


def _made_again(recipe: Recipe, batch: Batch) -> Batch:
    return batch and first_batch(recipe, len(batch[0]))


def constants_of(recipe: Recipe) -> Constants:
    """Return the constants of the user's code, as they were when the run was made."""
    start = take(recipe)
    return start.constants if start else Constants.from_stored(None)


def outside_state(recipe: Recipe) -> list[str]:
    """Return the globals and closures that the code changes, if its results follow them."""
    start = take(recipe)
    return start.counters if start and start.counters and not _is_as_at_start(recipe) else []


def drift(recipe: Recipe, training: bool = False) -> list[str]:
    """Return how the model and the loss have changed their behaviour since the run was made.

    With `training`, the optimizers, their schedules and the data's transform count too.
    """
    if not training or (start := take(recipe)) is None:
        return _since_start(recipe).differences

    def measure(variant: int) -> Digests:
        batch = start.batch if recipe.data.tensor_forms else _made_again(recipe, start.batch)
        return _measure_all(recipe, None, batch, variant)

    return _judge(start.digests, measure(0), measure, _has_own_batches(recipe)).differences


def spares_predictions(recipe: Recipe, differences: list[str]) -> bool:
    """Return whether the model is known to predict as it did, for all that `drift` has found."""
    start = take(recipe)
    is_probed = start is not None and bool(_only(start.digests, "prediction"))
    return is_probed and _WORDS["prediction"] not in differences


def describe(recipe: Recipe, weights: Weights | None) -> Stored:
    """Return the probes that a checkpoint stores. `weights` are the saved ones, if trained."""
    if (start := take(recipe)) is None:
        return None
    probes: dict[str, Any] = {"start": start.digests, "code": start.constants._asdict()}
    # After a later cell has changed the code, a new probe would describe steps never taken.
    if weights is None or start.seconds > SLOW_SECONDS or not _is_as_at_start(recipe):
        return probes
    return probes | {"saved": of_model(recipe, weights, start.batch)}


def compare(stored: Stored, recipe: Recipe, weights: Weights) -> Findings:
    """Compare a checkpoint's probes with a recipe's. `weights` are the saved ones."""
    if not stored or (start := take(recipe)) is None:
        return Findings([], False)

    def again(at: Weights | None, variant: int) -> Digests:
        batch = start.batch if variant else _made_again(recipe, start.batch)
        return _measure_all(recipe, at, batch, variant)

    own = _has_own_batches(recipe)
    verdict = _judge(stored["start"], start.digests, functools.partial(again, None), own)
    if verdict != ([], True) or "saved" not in stored:
        return verdict
    now = of_model(recipe, weights, start.batch)
    return _judge(stored["saved"], now, functools.partial(again, weights), own)


def compare_model(stored: Stored, model: Layer, initial: Weights, weights: Weights) -> Findings:
    """Compare a checkpoint's probe with a model's predictions, which needs no data."""
    if not stored:
        return Findings([], False)
    is_saved, model = "saved" in stored, copy.deepcopy(model)
    model.load_state_dict(weights if is_saved else initial)

    def measure(variant: int) -> Digests:
        return of_prediction(varied(model, not is_saved, variant))

    digests = _only(stored["saved" if is_saved else "start"], "prediction")
    return _judge(digests, measure(0), measure, telling="prediction")


def _is_as_at_start(recipe: Recipe) -> bool:
    return _since_start(recipe) == Findings([], conclusive=True)


def _since_start(recipe: Recipe) -> Findings:
    if (start := take(recipe)) is None:
        return Findings([], True)
    measure = functools.partial(of_model, recipe, None, start.batch)
    return _judge(_only(start.digests, "prediction", *_OF_A_STEP), measure(0), measure)


# Comparing.


def _kind(key: str) -> str:
    return key.partition("/")[0]


def _only(digests: Digests, *kinds: str) -> Digests:
    return {key: values for key, values in digests.items() if _kind(key) in kinds}


def _distance(first: list[float], second: list[float]) -> float:
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def _differing(first: Digests, second: Digests) -> set[str]:
    """Return the keys of the results that both have, and that differ beyond their tolerance."""
    # A gradient that should be zero, such as a bias's before a BatchNorm, is all rounding.
    gradients = math.hypot(*(values[0] for values in _only(first, "gradient").values()))
    return {
        key
        for key in first.keys() & second.keys()
        if _distance(first[key], second[key])
        > TOLERANCES.get(_kind(key), TOLERANCE) * first[key][0]
        + TOLERANCE * gradients * (_kind(key) == "gradient")
    }


def _beyond_rounding(first: Digests, second: Digests) -> set[str]:
    shared = first.keys() & second.keys()
    return {key for key in shared if _distance(first[key], second[key]) > ROUNDING * first[key][0]}


def _judge(
    stored: Digests,
    now: Digests,
    measure: Callable[[int], Digests],
    has_own_batches: bool = False,
    telling: str = "loss",
) -> Findings:
    """Compare two probes, which is conclusive only if they have the `telling` kind of result.

    `measure` takes `now` again: exactly with 0, and else at slightly different weights. A result
    may differ by ten times what that does to it.
    """
    differing, unknown = _differing(stored, now), stored.keys() - now.keys()
    given = _only(stored, "batch", "generator").keys() & now.keys()
    # Another decoder or another PyTorch gives the step other numbers to work on.
    if other := given & _beyond_rounding(stored, now):
        unknown |= _only(stored, *_OF_A_STEP, "generator").keys()
        unknown |= given if "generator/" in other or not has_own_batches else set()
    if differing - unknown:
        unknown |= _beyond_rounding(now, measure(0))  # Impure code differs from itself.
    for variant in (1, 2) if differing - unknown else ():
        near = measure(variant)
        differing = {
            key
            for key in differing
            if _distance(stored[key], now[key]) > 10 * _distance(now[key], near.get(key, now[key]))
        }
    kinds = [kind for kind in _WORDS if kind in map(_kind, differing - unknown)]
    first = [kind for kind in kinds if kind not in ("schedule", "update")][:1]
    words = [_WORDS[kind] for kind in kinds if kind in (*first, "schedule", "update")]
    return Findings(words, not unknown and bool(_only(stored, telling)))
