"""The layer panel."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import ipywidgets as widgets
import numpy as np

from nbkit.nn import Conv, Layer, Parameter
from nbkit.nn.access import attribute_parameters, dead_shares, walk
from nbkit.optim.access import parameters_by_group
from nbkit.panels.controls import Control
from nbkit.panels.view import Panel, button, check_run, plain
from nbkit.plots.gallery import mosaic, stretched
from nbkit.plots.layers import LayerRow, LayersData, LayersDrawing
from nbkit.run import Run, view_of
from nbkit.run.control import commands

MOST_SAMPLES = 120


class _Row(NamedTuple):
    """A layer's parameters in one group, or one parameter that is a module's attribute."""

    label: str
    path: str
    group: str
    keys: list[str]


def _rows(model: Layer, assigned: dict[str, list[Parameter]]) -> list[_Row]:
    groups = {parameter: group for group, members in assigned.items() for parameter in members}
    rows: dict[tuple[str, str], _Row] = {}
    for place in walk(model):
        for name, parameter in place.layer.params.items():
            if (group := groups.pop(parameter, None)) is not None:  # A shared one is listed once.
                is_alone = name in attribute_parameters(place.layer)
                path = place.key(name) if is_alone else place.path
                label = path if is_alone else place.layer.name or path or "model"
                row = rows.setdefault((path, group), _Row(label, path, group, []))
                row.keys.append(place.key(name))
    return list(rows.values())


class LayerPanel(Panel):
    """Shows each layer's optimizer, gradient norm, update-to-weight ratio and share of dead units.

    It measures one step for each frame that it draws, so it costs nothing while it is not seen.
    `frozen` has a switch for each optimizer group.

    Args:
        run: The run to show.
        height: The drawing's height in pixels.

    Example:
        >>> nk.LayerPanel(run)
        <LayerPanel>
    """

    _drawing = LayersDrawing
    _alt_text = "Each layer's gradient norm, update ratio and dead units over time"
    _priority = 0.5

    def __init__(self, run: Run, *, height: int | None = None) -> None:
        recipe = view_of(check_run("LayerPanel", run)).recipe
        assigned = parameters_by_group(recipe.optimizer, recipe.model)
        self._rows = _rows(recipe.model, assigned)
        super().__init__(run, height or 66 + 26 * len(self._rows))
        self._batch = recipe.data.make(0, recipe.seed)[0]
        self._samples: dict[int, np.ndarray] = {}
        self._branch = view_of(run).status.branch
        self._switches = {
            group: Control(
                widgets.Checkbox(description=f"freeze {plain(group)}", indent=False),
                partial(self._freeze, group),
                "120px",
            )
            for group in assigned
        }
        self.frozen = {group: switch.field for group, switch in self._switches.items()}
        self.timings = widgets.HTML().add_class("nbkit-timings")
        self.profile = button("Profile", "clock-o", lambda: self._in_background(self._profile))
        row = widgets.Box(
            [*self._switches.values(), self.profile], layout={"flex_flow": "row wrap"}
        )
        self._open(self.surface, row, self.timings)

    def _profile(self) -> None:
        """Show the table of timings, or hide it."""
        self.timings.value = "" if self.timings.value else self._live.profile()._repr_html_()

    def _freeze(self, group: str, frozen: bool) -> None:
        view_of(self._live).call(commands.MakeEdit("freeze" if frozen else "unfreeze", group, {}))
        self._request_redraw()

    def _data(self) -> LayersData:
        run = self._live
        status, measured, model = (
            view_of(run).status,
            view_of(run).call(commands.MeasureLayers()),
            view_of(run).model(),
        )
        for group, switch in self._switches.items():
            switch.show(group in status.frozen)
        if status.branch != self._branch:
            self._branch, self._samples = status.branch, {}
        step, norms = measured or (0, {})
        if step not in self._samples:
            dead = dead_shares(model, self._batch, view_of(run).device)
            rows = [[*_of_row(row, norms), dead.get(row.path, math.nan)] for row in self._rows]
            self._samples[step] = np.array(rows)
        if len(self._samples) > MOST_SAMPLES:
            self._samples = dict(list(self._samples.items())[::-2][::-1])
        series = np.stack(list(self._samples.values()), axis=1)
        table = []
        for (label, _, group, _), values in zip(self._rows, series, strict=True):
            optimizer = (
                "frozen" if group in status.frozen else type(status.optimizers[group]).__name__
            )
            table.append(LayerRow(label, optimizer, values))
        return LayersData(tuple(table), _filters(model))


def _of_row(row: _Row, squares: dict[str, tuple[float, ...]]) -> tuple[float, float]:
    if not squares:
        return math.nan, math.nan
    gradient, update, weight = np.sqrt(np.sum([squares[key] for key in row.keys], axis=0))
    return gradient, update / weight if weight else math.nan


def _filters(model: Layer) -> np.ndarray | None:
    made = (p for p in walk(model) if p.layer.params.keys() - attribute_parameters(p.layer))
    first = next(made, None)
    if first is None or not (isinstance(first.layer, Conv) or first.kind == "Conv2d"):
        return None
    if (weight := first.layer.params.get("weight")) is None:
        return None
    kernels = np.moveaxis(weight.value.transpose(weight.axes), 1, 3)[:64]
    return mosaic([stretched(kernel).repeat(3, 0).repeat(3, 1) for kernel in kernels], 10)
