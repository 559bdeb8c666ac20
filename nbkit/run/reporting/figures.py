"""A run's state as the data of the standard plots, for the panels and the report."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from nbkit.optim import Optimizer
from nbkit.plots.loss import LossData, PhaseLoss
from nbkit.plots.reconstruction import ReconstructionData, Zoom
from nbkit.plots.rendering.curves import Curve
from nbkit.plots.rendering.pictures import Display
from nbkit.plots.schedule import Rates
from nbkit.run.recipe import Recipe
from nbkit.run.reporting.series import BinnedSeries, edit_epochs, horizon
from nbkit.run.scores import caveats
from nbkit.run.scoring.preview import Preview
from nbkit.run.state.history import History, latest_validation
from nbkit.run.state.status import Status

PLANNED_POINTS = 200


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
    frozen: Collection[str],
    applied: Mapping[str, Curve],
    epochs: np.ndarray,
) -> dict[str, Rates]:
    """Return each group's rates: those applied so far, and those planned for `epochs`."""
    groups = {}
    for name, optimizer in optimizers.items():
        planned = [0.0 if name in frozen else optimizer.rate(epoch) for epoch in epochs.tolist()]
        groups[name] = Rates(applied[name], Curve(epochs, np.array(planned)))
    return groups


def needs_log_axis(optimizers: Mapping[str, Optimizer]) -> bool:
    bases = [optimizer.learning_rate for optimizer in optimizers.values()]
    return max(bases) > 8 * min(bases) > 0


def display_of(recipe: Recipe) -> Display:
    """Return how to draw a run's inputs, results and targets."""
    return Display.of(recipe.data, recipe.task.head, recipe.task.channels)


def result(preview: Preview, display: Display, index: int = 0) -> np.ndarray:
    """Return one of a preview's outputs as 8-bit RGB, in the contrast of its target."""
    target, output = preview.targets, preview.outputs[index]
    scales = display.scales(
        preview.inputs[index], None if target is None else target[index], output
    )
    return scales[1].rgb(output)


def reconstructions(
    preview: Preview, display: Display, lens: Zoom | None = None
) -> ReconstructionData:
    indices = range(len(preview.names))
    return ReconstructionData(
        preview.step,
        preview.held_out,
        preview.names,
        preview.inputs,
        preview.outputs,
        preview.targets,
        tuple(map(preview.score, indices)),
        tuple(map(preview.baseline, indices)),
        preview.unit,
        lens or Zoom(),
        display,
    )
