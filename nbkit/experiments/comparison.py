"""What comparing runs takes: which differ only in seed, their mean, and a saved run's picture."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbkit.base.arguments import to_json
from nbkit.experiments.relatives import Unopened
from nbkit.experiments.saved_runs import Experiment, settings_of
from nbkit.plots.rendering.curves import NOTHING, Curve
from nbkit.run.control import commands
from nbkit.run.control.placement import RunSpec, place
from nbkit.run.control.startup import Startup
from nbkit.run.io.checkpoint import Checkpoint
from nbkit.run.io.loading import load_record
from nbkit.run.io.settings import RunSettings, grouped
from nbkit.run.recipe import Recipe
from nbkit.run.reporting.series import MOST_POINTS, with_gaps
from nbkit.run.run import Run, made_from, view_of
from nbkit.run.scores import caveats, coverage
from nbkit.run.scoring.preview import Preview
from nbkit.run.state.edits import EarlyStop, Edit, SetLoss
from nbkit.run.state.history import History, is_sparse, latest_validation


class RunAtStep(NamedTuple):
    """A live or a saved run at one moment."""

    label: str
    source: Run | Experiment | Unopened
    settings: RunSettings | None
    """None if they are not needed, or cannot be described."""
    steps_done: int
    history: History
    edits: Sequence[Edit]

    @property
    def seed(self) -> int:
        if isinstance(self.source, Run):
            return view_of(self.source).recipe.seed
        if isinstance(self.source, Unopened):
            return self.source.recipe.seed
        return self.source.settings["seed"]


def described(source: Run | Experiment) -> RunSettings | None:
    """Return a run's settings, unless one of its arguments cannot be stored."""
    if isinstance(source, Experiment):
        return settings_of(source)
    try:
        return RunSettings.of(view_of(source).recipe)
    except (TypeError, ValueError):
        return None


def _edits_text(member: RunAtStep, kind: type[Edit] = Edit) -> str:
    """Return the edits that change training, in the same words whether they are live or stored."""
    edits = (e for e in member.edits if isinstance(e, kind) and not isinstance(e, EarlyStop))
    return json.dumps([to_json(edit.stored()) for edit in edits], sort_keys=True, default=repr)


def by_seed(members: Sequence[RunAtStep]) -> list[list[RunAtStep]]:
    """Return the members in their order, with those that differ only in seed together."""

    def recipe(member: RunAtStep) -> object:
        settings = member.settings
        return (settings.without_seed(), _edits_text(member)) if settings else id(member)

    groups = [group for alike in grouped(members, recipe) for group in _seed_groups(alike)]
    places = {id(member): place for place, member in enumerate(members)}
    return sorted(groups, key=lambda group: places[id(group[0])])


def _seed_groups(alike: Sequence[RunAtStep]) -> Iterator[list[RunAtStep]]:
    """Divide runs of one recipe, so that fine-tuning is not averaged with training from scratch."""

    def start(member: RunAtStep) -> str | None:
        return member.settings.start if member.settings else None

    # Weights that several seeds start from were given, and so are part of the recipe.
    given = {start(same[0]) for same in grouped(alike, start) if len({m.seed for m in same}) > 1}
    for runs in grouped(alike, lambda member: start(member) in given and start(member)):
        seeds = grouped(runs, lambda member: member.seed)
        if any(len(set(map(start, same))) > 1 for same in seeds):  # Some were given, but which?
            yield from ([member] for member in runs)
            continue
        # Copies of one run, such as its earlier checkpoints, must not count twice.
        yield (longest := [max(same, key=lambda member: member.steps_done) for same in seeds])
        yield from ([m] for m in runs if not any(m is each for each in longest))


def fair_key(members: Sequence[RunAtStep]) -> str:
    """Return the history's key to compare by. Losses that are defined differently are avoided."""
    scores = ["psnr", "iou", "accuracy", "f1", "relative_error"] if _losses_differ(members) else []
    keys = (f"validation/{name}" for name in [*scores, "loss"])
    trained = [member for member in members if member.steps_done] or members
    return next((key for key in keys if all(key in m.history for m in trained)), "loss")


def caveat(members: Sequence[RunAtStep], key: str) -> str:
    """Return why the curves of a key do not measure the same thing, and what they leave out."""
    latest = (latest_validation(m.history) for m in members if key.startswith("validation/"))
    notes = (words for scores in latest for words in caveats(scores, brief=True))
    return " · ".join(filter(None, dict.fromkeys([_difference(members, key), *notes])))


def _difference(members: Sequence[RunAtStep], key: str) -> str:
    # Validation keeps the starting weights of a loss's terms, so only training sees such edits.
    reweighted = key == "loss" and len({_edits_text(m, SetLoss) for m in members}) > 1
    if reweighted or (key in ("loss", "validation/loss") and _losses_differ(members)):
        return "the losses differ"
    held_out = {member.settings.held_out for member in members if member.settings}
    subsets = {coverage(latest_validation(member.history)) for member in members}
    if key.startswith("validation/") and max(len(held_out), len(subsets)) > 1:
        return "the held-out examples differ"
    return ""


def _losses_differ(members: Sequence[RunAtStep]) -> bool:
    losses = [member.settings.tree["loss"] for member in members if member.settings]
    return any(loss != losses[0] for loss in losses)


class Spread(NamedTuple):
    """The curves of one or more seeds, over steps."""

    mean: Curve
    """At the steps that every seed has measured."""
    low: np.ndarray
    high: np.ndarray
    rest: tuple[Curve, ...]
    """How the seeds that have gone further went on."""


def _binned(values: np.ndarray) -> np.ndarray:
    """Return the means of neighbouring values, of which there are at most `MOST_POINTS`."""
    width = max(math.ceil(len(values) / MOST_POINTS), 1)
    starts = np.arange(0, len(values), width)
    return np.add.reduceat(values, starts) / np.minimum(len(values) - starts, width)


def spread(histories: Sequence[History], key: str) -> Spread:
    """Return the mean and the range of a key over several runs, or one run's own curve."""
    series = [Curve(h.steps(key), h[key]) if key in h else NOTHING for h in histories]
    if any(is_sparse(history, key) for history in histories):
        steps = functools.reduce(np.intersect1d, (curve.epochs for curve in series))
        shared = [values[np.searchsorted(at, steps, "right") - 1] for at, values in series]
    else:
        steps = min((curve.epochs for curve in series), key=len)
        shared = [values[: len(steps)] for _, values in series]
    rest = []
    for at, values in series:
        first = int(np.searchsorted(at, steps[-1], "right")) - 1 if len(steps) else 0
        if len(at) - first > 1:
            rest.append(Curve(_binned(at[first:]), _binned(values[first:])))
    with np.errstate(invalid="ignore"):
        rows = np.stack(list(map(_binned, shared)))
        mean = Curve(_binned(steps), rows.mean(axis=0))
    mean, low, high = (
        with_gaps(Curve(mean.epochs, values), histories[0], key)
        for values in (mean.values, rows.min(axis=0), rows.max(axis=0))
    )
    return Spread(mean, low.values, high.values, tuple(rest))


def saved_preview(experiment: Experiment) -> tuple[Preview, Recipe] | None:
    """Return a saved run's first example, unless that needs data or classes that it cannot find."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are advice for training it on.
        try:
            stored = Checkpoint.read(experiment.path)
            recipe = (record := load_record(stored)).recipe
            startup = Startup(RunSpec(recipe, place("auto", None)), record, listed=False)
        except (OSError, TypeError, ValueError):
            return None
        has_moved_on = stored.document["step"] != experiment.steps_done
        lacks_data = (recipe.validation is None) != (stored.data("validation") is None)
        if has_moved_on or lacks_data or not recipe.predicts:
            return None
        with made_from(startup) as run:
            return view_of(run).call(commands.GetPreview(1)), recipe
