"""A run's state as the data of the standard plots, for the panels and the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

from nbkit.images.objects.maps import labels_of_target
from nbkit.images.objects.watershed import Thresholds, labels_of
from nbkit.optim import Optimizer
from nbkit.plots.loss import LossData, PhaseLoss
from nbkit.plots.reconstruction import ReconstructionData, Zoom
from nbkit.plots.rendering import outlines
from nbkit.plots.rendering.curves import Curve
from nbkit.plots.rendering.pictures import Display, Scale
from nbkit.plots.schedule import Rates
from nbkit.run.recipe import Recipe
from nbkit.run.reporting.series import BinnedSeries, edit_epochs, horizon
from nbkit.run.scores import caveats
from nbkit.run.scoring.preview import Preview
from nbkit.run.state.history import History, latest_validation
from nbkit.run.state.status import Status
from nbkit.run.task import Task

PLANNED_POINTS = 200
Target = TypeVar("Target", bound=np.ndarray | None)


class LossCurves:
    """Follows a run's training and validation loss, and the loss's terms."""

    def __init__(self, recipe: Recipe) -> None:
        self._label = "held out" if recipe.is_held_out else "validation, also trained on"
        self._on_windows = recipe.validates_on_windows
        # In the optimizer's order, a group has the same colour as among the rates.
        self._groups = list(recipe.optimizer.mapping) if recipe.task.has_phases else []
        self._terms = [name for name in recipe.task.terms if name not in self._groups]
        self._series: dict[str, BinnedSeries] = {}

    def data(self, status: Status, history: History) -> LossData:
        def curve(key: str) -> Curve:
            return self._series.setdefault(key, BinnedSeries(key)).curve(history, status)

        terms = tuple((name, curve(f"loss/{name}")) for name in self._terms)
        phases = tuple(
            PhaseLoss(group, curve(f"loss/{group}"), curve(f"validation/loss/{group}"))
            for group in self._groups
        )
        limits = caveats(latest_validation(history), brief=True, on_windows=self._on_windows)
        label = ", ".join([self._label, *limits])
        curves = curve("loss"), curve("validation/loss")
        return LossData(*curves, horizon(status), edit_epochs(status), terms, label, phases)


def rates(
    optimizers: Mapping[str, Optimizer],
    status: Status | None,
    applied: Mapping[str, Curve],
    epochs: np.ndarray,
) -> dict[str, Rates]:
    """Return each group's rates: those applied so far, and those planned for `epochs`.

    `status` is that of the run, if the optimizers belong to one.
    """

    def planned(group: str, epoch: float) -> float:
        if status and group in status.frozen:
            return 0.0
        if status and status.labelled_at:
            return status.rate(optimizers[group], epoch * status.steps_per_epoch)
        return optimizers[group].rate(epoch)

    return {
        name: Rates(
            applied[name], Curve(epochs, np.array([planned(name, e) for e in epochs.tolist()]))
        )
        for name in optimizers
    }


def needs_log_axis(optimizers: Mapping[str, Optimizer]) -> bool:
    bases = [optimizer.learning_rate for optimizer in optimizers.values()]
    return max(bases) > 8 * min(bases) > 0


def display_of(recipe: Recipe) -> Display:
    """Return how to draw a run's inputs, and its results and targets `as_drawn`."""
    display = Display.of(recipe.data, recipe.task.head, recipe.task.channels)
    return display._replace(targets=Scale(objects=True)) if recipe.task.finds_objects else display


def thresholds_at(history: History, step: int) -> Thresholds | None:
    """Return the thresholds for objects that the last validation up to a step has tuned."""
    keys = (key for key in history if key.startswith("validation/threshold/"))
    logged = {key: history[key][history.steps(key) <= step] for key in keys}
    scores = {k.removeprefix("validation/"): v[-1] for k, v in logged.items() if len(v)}
    return Thresholds.of_scores(scores)


def as_drawn(
    task: Task, result: np.ndarray, target: Target, thresholds: Thresholds | None
) -> tuple[np.ndarray, Target]:
    """Return a prediction and any target. Maps of objects become marked label images.

    A target without a channel axis holds the true labels themselves.
    """
    if not task.finds_objects:
        return result, target
    true = labels_of_target(target) if target is not None and target.ndim == result.ndim else target
    return cast(Any, outlines.marked(labels_of(np.nan_to_num(result), thresholds), true))


def reconstructions(preview: Preview, recipe: Recipe, history: History) -> ReconstructionData:
    """Return a preview with its scores, as it is drawn."""
    rows, outputs, targets = range(len(preview.names)), preview.outputs, preview.targets
    tallies: tuple[outlines.Tally, ...] = ()
    if preview.task.finds_objects and targets is not None:
        thresholds = thresholds_at(history, preview.step)
        pairs = [as_drawn(preview.task, outputs[row], targets[row], thresholds) for row in rows]
        outputs, targets = map(np.stack, zip(*pairs, strict=True))
        tallies = tuple(outlines.tally(*pair) for pair in pairs)
        scores, unit = tuple(outlines.f1(*pair) for pair in pairs), outlines.UNIT
    else:
        scores, unit = tuple(map(preview.score, rows)), preview.unit
    return ReconstructionData(
        preview.step,
        preview.held_out,
        preview.names,
        preview.inputs,
        outputs,
        targets,
        scores,
        tuple(map(preview.baseline, rows)),
        unit,
        Zoom(),
        display_of(recipe),
        tallies,
    )
