"""Finds a learning rate by trying ever higher ones, as in Leslie Smith's range test."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbkit.base import checks
from nbkit.base.arguments import changed
from nbkit.run.engine.stepper import Stepper
from nbkit.run.own_code import code_check
from nbkit.run.recipe import Recipe
from nbkit.run.state.snapshots import Snapshot

PROBE_BATCHES = 2
LEAST_RESPONSE = 0.01
"""A loss that varies by less than this share of itself tells nothing about the rate."""


class RateCurve(NamedTuple):
    """The loss after one step at each rate, on the same few training batches."""

    rates: np.ndarray
    losses: np.ndarray
    suggestion: float | None
    """None if the loss does not respond to the rate."""


@dataclass(frozen=True, repr=False)
class RateSearch:
    """The result of `Run.find_learning_rate`, which a notebook shows as a plot."""

    groups: Mapping[str, RateCurve]
    step: int
    """That whose weights the rates were tried on."""

    @property
    def suggestions(self) -> dict[str, float | None]:
        return {group: curve.suggestion for group, curve in self.groups.items()}

    @property
    def suggestion(self) -> float | None:
        """The highest rate to train with, after any schedule and `rate_scale`.

        It is None if the loss does not respond to the rate, as where a later layer is still zero.
        """
        if len(self.groups) > 1:
            raise ValueError(f"There is one for each group: use .suggestions, {self.suggestions}.")
        return next(iter(self.suggestions.values()))

    def figure(self, figsize: tuple[float, float] | None = None) -> Any:
        """Return the plot of loss against rate, as a matplotlib figure of `figsize` inches."""
        from nbkit.plots.rate_search import RateSearchDrawing
        from nbkit.plots.rendering.drawing import figure_box, still

        return still([(RateSearchDrawing, self, figure_box(figsize, (640, 260)))])

    def _repr_png_(self) -> Any:
        return self.figure()._repr_png_()

    def __repr__(self) -> str:
        why = ". The loss did not respond: train some steps, or raise high="
        return (
            f"<RateSearch suggesting {self.suggestions}{why * (None in self.suggestions.values())}>"
        )


def search(
    stepper: Stepper, recipe: Recipe, now: Snapshot, group: str | None, rates: np.ndarray
) -> RateSearch:
    """Try the rates for each group, with the others frozen. The caller restores the state."""
    code_check.check(recipe)
    engine = stepper.engine
    names = list(engine.optimizers)
    groups = names if group is None else [checks.choice("group", group, names)]
    # Fixed batches, since the loss differs more from batch to batch than a good rate lowers it.
    first = (now.step + len(rates)) * recipe.accumulate
    batches = (engine.data.batch_arrays(first + n, recipe.seed) for n in range(1000))
    probes = list(
        itertools.islice((b for b in batches if not np.isnan(b[-1]).all()), PROBE_BATCHES)
    )
    if not probes:
        raise ValueError("No batch has a labelled pixel. Use Crops(..., sampling='labels').")
    weights = tuple(engine.overrides.loss_weights.items())

    def probe(phase: str | None) -> float:
        layout = recipe.data.layout
        scored = (engine.predictor.scored(recipe.loss, layout, each, weights) for each in probes)
        return sum(s.loss if phase is None else s.terms[phase] for s in scored) / len(probes)

    @functools.cache
    def drift(phase: str | None) -> np.ndarray:
        """Return how far the loss moves in these steps with no update, as statistics settle."""
        stepper.jump(now.step, now.state)
        engine.frozen = frozenset(names)
        start, moved = probe(phase), np.zeros(len(rates))
        for index in range(len(rates)):
            stepper.step(now.step + index, wait=True)
            moved[index] = probe(phase) - start
            if not moved.any():  # The model has none.
                break
        return moved

    curves: dict[str, RateCurve] = {}
    for name in groups:
        phase = name if name in recipe.task.phases else None
        # A critic's loss may start near zero, and leave that with no update at all.
        settled = drift(phase) if recipe.has_training_step else np.zeros(len(rates))
        stepper.jump(now.step, now.state)
        engine.frozen = frozenset(names) - {name}
        plain = changed(engine.optimizers[name], {"schedule": None, "rate_scale": 1})
        start = probe(phase)
        losses, has_gradient = list[float](), False
        for index, rate in enumerate(rates.tolist()):
            stepper.progress = len(curves) * len(rates) + index, len(groups) * len(rates)
            engine.use(name, changed(plain, {"learning_rate": rate}))
            (result,) = stepper.step(now.step + index, wait=True)
            loss = probe(phase) if result.finite else math.inf
            if not loss < 4 * max(abs(start), abs(start + settled[index])):
                break
            losses.append(loss)
            has_gradient |= any(result.squared_norms)
        if len(losses) < 3:
            raise ValueError(
                f"For {name!r} the loss blows up even at the rate {rates[len(losses)]:.1e}. "
                "Pass a smaller low=, or rewind to before the run diverged."
            )
        has_blown_up = len(losses) < len(rates)
        response = np.array(losses) - (settled[: len(losses)] if has_blown_up else drift(phase))
        # Without a gradient, only weight decay has moved the loss.
        suggestion = _suggest(rates, response, start) if has_gradient else None
        curves[name] = RateCurve(rates[: len(losses)], np.array(losses), suggestion)
    return RateSearch(curves, now.step)


def _suggest(rates: np.ndarray, losses: np.ndarray, start: float) -> float | None:
    """Return a tenth of the highest rate at which the loss is still near its lowest.

    There are fewer losses than rates if the next one blew up.
    """
    smooth = np.median(
        np.lib.stride_tricks.sliding_window_view(np.pad(losses, 2, "edge"), 5), axis=1
    )
    margin = 0.1 * abs(smooth.min())
    if len(losses) == len(rates):
        if (response := np.ptp([start, *smooth])) <= LEAST_RESPONSE * abs(start):
            return None
        margin = min(margin, response / 4)
    (near,) = np.nonzero(smooth <= smooth.min() + margin)
    return float(f"{rates[near[-1]] / 10:.2g}")
