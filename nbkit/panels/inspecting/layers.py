"""The layer panel."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import ipywidgets as widgets
import numpy as np

from nbkit.inference.inspection import dead_shares
from nbkit.nn import Conv, Layer, Parameter
from nbkit.optim.multi import parameters_by_group
from nbkit.panels.view import Panel, button, check_run, plain
from nbkit.panels.widgets.control import Control
from nbkit.panels.widgets.surface import Pointer
from nbkit.plots import layers
from nbkit.plots.gallery import mosaic, stretched
from nbkit.plots.layers import Filters, LayerRow, LayersData, LayersDrawing
from nbkit.plots.rendering.pictures import Scale, channels_caption
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.engine.meters import LayerSample, thinned
from nbkit.run.state.edits import Freeze, Unfreeze
from nbkit.run.state.status import Status

MOST_HEIGHT = 520
"""Without a `height`, the panel grows with the number of layers up to this."""
MOST_POSITIONS = 2**16
"""Dead units are looked for in as much of a batch as has so many pixels."""


class _Row(NamedTuple):
    """A layer's parameters in one group, or one parameter that is a module's attribute."""

    label: str
    path: str
    group: str
    keys: list[str]


class _Present(NamedTuple):
    """What the panel has worked out about a run at one step."""

    values: np.ndarray | None
    """A row for each layer, if the step that led here was not measured."""
    filters: Filters | None


def _rows(model: Layer, assigned: dict[str, list[Parameter]]) -> list[_Row]:
    groups = {parameter: group for group, members in assigned.items() for parameter in members}
    rows: dict[tuple[str, str], _Row] = {}
    for place in model.walk_layers():
        for name, parameter in place.layer.params.items():
            if (group := groups.pop(parameter, None)) is not None:  # A shared one is listed once.
                is_alone = name in place.layer.attribute_parameters()
                path = place.key(name) if is_alone else place.path
                label = path if is_alone else place.layer.name or path or "model"
                row = rows.setdefault((path, group), _Row(label, path, group, []))
                row.keys.append(place.key(name))
    return list(rows.values())


class LayerPanel(Panel):
    """Shows each layer's optimizer, gradient norm, update-to-weight ratio and share of dead units.

    A deep model also gets a bar for each layer, and a click on one shows that layer's row.
    `frozen` has a switch for each optimizer group.

    Args:
        run: The run to show.
        height: The drawing's height in pixels. It grows if the rows would not be legible.

    Example:
        >>> nk.LayerPanel(run)
        <LayerPanel>
    """

    _drawing = LayersDrawing
    _alt_text = "Each layer's gradient norm, update ratio and dead units over time"
    _priority = 0.5
    _dragging = False

    def __init__(self, run: Run, *, height: int | None = None) -> None:
        recipe = view_of(check_run("LayerPanel", run)).recipe
        assigned = parameters_by_group(recipe.optimizer, recipe.model)
        self._rows = _rows(recipe.model, assigned)
        count = len(self._rows)
        height = max(height or min(66 + 26 * count, MOST_HEIGHT), layers.least_height(count))
        super().__init__(run, height)
        self._batch: np.ndarray | None = None
        if recipe.predicts:
            samples = math.ceil(MOST_POSITIONS / math.prod(recipe.data.x_shape[:-1]))
            x, _ = recipe.data.batch_arrays(0, recipe.seed)
            self._batch = x[: max(samples, 2)]  # BatchNorm needs two.
        self._samples: list[tuple[int, np.ndarray]] = []
        """The steps that were taken, each with a row for each layer."""
        self._present: tuple[object, _Present] | None = None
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
        hidden = count - layers.rows_shown(count, height)
        self.first = widgets.IntSlider(max=hidden, description="rows", readout=False)
        self.first.add_class("nbkit-short")
        self.first.layout.flex, self.first.layout.display = "1 1 140px", None if hidden else "none"
        self._redraw_on(self.first)
        if hidden:
            self.surface.listen(self._point, "drags")
        switches = widgets.Box(
            list(self._switches.values()),
            layout={"flex_flow": "row wrap", "flex": "1 1 auto", "max_height": "84px"},
        )
        row = widgets.Box([switches, self.first, self.profile], layout={"flex_flow": "row wrap"})
        self._open(self.surface, row, self.timings)

    def _point(self, pointer: Pointer) -> None:
        """Bring the layer whose bar is under the pointer to the middle of the rows."""
        bars, count = layers.bars_box(self.surface.viewport.width), len(self._rows)
        if pointer.phase == "down":
            self._dragging = bars.contains(pointer.x, pointer.y)
        if self._dragging and pointer.phase in ("down", "drag"):
            index = int((pointer.x - bars.left) / bars.width * count)
            self.first.value = index - (count - self.first.max) // 2

    def _profile(self) -> None:
        """Show the table of timings, or hide it."""
        self.timings.value = "" if self.timings.value else self._live.profile()._repr_html_()

    def _freeze(self, group: str, frozen: bool) -> None:
        view_of(self._live).edit(Freeze(group=group) if frozen else Unfreeze(group=group))
        self._request_redraw()

    def _values(self, sample: LayerSample | None) -> np.ndarray:
        squares = sample[1] if sample else {}
        return np.array([[*_of_row(row, squares), math.nan] for row in self._rows])

    def _measure(self, status: Status) -> _Present:
        """Add the steps that the loop has measured, and the dead units at the present step."""
        view = view_of(self._live)
        if status.branch != self._branch:
            self._branch, self._samples, self.timings.value = status.branch, [], ""
        new = view.call(commands.MeasureLayers(self._samples[-1][0] if self._samples else 0))
        self._samples = thinned([*self._samples, *((s[0], self._values(s)) for s in new)])
        last = self._samples[-1][0] if self._samples else -1
        own = None
        if status.state != "running" and last != status.steps_done:
            with suppress(Exception):  # The run itself will report why it cannot take a step.
                if (tried := view.call(commands.TryStep())) is not None:
                    own = self._values(tried)
        if own is None and not self._samples:
            own = self._values(None)
        model, began = view.model(averaged=False, tuned=False), time.monotonic()
        dead = {} if self._batch is None else dead_shares(model, self._batch, view.device)
        self._rest_after(time.monotonic() - began)
        latest = self._samples[-1][1] if own is None else own
        latest[:, 2] = [dead.get(row.path, math.nan) for row in self._rows]
        return _Present(own, _filters(model))

    def _data(self) -> LayersData:
        status = view_of(self._live).status
        for group, switch in self._switches.items():
            switch.show(group in status.frozen, status.branch)
        moment = status.steps_done, status.state, status.revision
        if self._present is None or self._present[0] != moment:  # Scrolling measures nothing.
            self._present = moment, self._measure(status)
        own, filters = self._present[1]
        samples = self._samples if own is None else [*self._samples, (status.steps_done + 1, own)]
        series = np.stack([values for _, values in samples], axis=1)
        table = []
        for (label, _, group, _), values in zip(self._rows, series, strict=True):
            optimizer = (
                "frozen" if group in status.frozen else type(status.optimizers[group]).__name__
            )
            table.append(LayerRow(label, optimizer, values))
        steps = np.array([step for step, _ in samples])
        # A schedule that has ended at zero would leave no update to look at.
        has_ended = not any(o.rate(status.epoch) for o in status.optimizers.values())
        (moved,) = np.nonzero((series[:, :, 1] > 0).any(axis=0))
        is_earlier = has_ended and len(moved) and moved[-1] < len(steps) - 1
        updated = int(moved[-1]) if is_earlier else -1
        return LayersData(tuple(table), steps, filters, self.first.value, updated)


def _of_row(row: _Row, squares: dict[str, tuple[float, ...]]) -> tuple[float, float]:
    if not squares:
        return math.nan, math.nan
    gradient, update, weight = np.sqrt(np.sum([squares[key] for key in row.keys], axis=0))
    return gradient, update / weight if weight else math.nan


def _filters(model: Layer) -> Filters | None:
    made = (
        p for p in model.walk_layers() if p.layer.params.keys() - p.layer.attribute_parameters()
    )
    first = next(made, None)
    if first is None or not (isinstance(first.layer, Conv) or first.kind in ("Conv2d", "Conv3d")):
        return None
    if (weight := first.layer.params.get("weight")) is None:
        return None
    kernels = np.moveaxis(weight.value.transpose(weight.axes), 1, -1)[:64]
    # A kernel for volumes has few planes, so they all lie side by side. One for signals is a row.
    planes = kernels.reshape(len(kernels), -1, *(1, *kernels.shape[1:])[-3:])
    kernels = np.concatenate(list(planes.swapaxes(0, 1)), axis=2)
    tiles = [stretched(kernel).repeat(3, 0).repeat(3, 1) for kernel in kernels]
    channels = channels_caption(Scale(depth=kernels.shape[-1]))
    return Filters(mosaic(tiles, 10 / planes.shape[1]), channels)
