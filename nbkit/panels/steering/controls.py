"""Controls for optimizers, schedules, the loss and the data, made from their declarations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import ipywidgets as widgets

from nbkit.base.arguments import REQUIRED, Argument, declared_arguments, rebuilt, subclasses
from nbkit.optim import Optimizer, Schedule
from nbkit.panels.view import plain
from nbkit.panels.widgets.closing import close_all
from nbkit.panels.widgets.control import Change, Control, LiteralField, Slider
from nbkit.run import RunView
from nbkit.run.engine.overrides import Overrides
from nbkit.run.state.edits import LOSS_WEIGHT, SetData, SetLoss

_LABELS = {"learning_rate": "rate", "rate_scale": "rate ×", "momentum_coef": "momentum"}
_MOMENTA = "momentum_coef", "beta1", "momentum"
_DECADES = {"learning_rate": (-6, 0), "rate_scale": (-2, 2)}


class ScheduleControl(Control):
    """A schedule's type, and controls for the arguments of that type."""

    def __init__(
        self, label: str, optional: bool, change: Change, epochs: Callable[[], float]
    ) -> None:
        self._optional, self._epochs = optional, epochs
        self._schedule: Schedule | None = None
        self.controls: dict[str, Control] = {}
        super().__init__(widgets.Dropdown(description=label), change, "100%")
        self.field.layout.flex = "0 1 170px"
        self._row = widgets.Box([self.field], layout={"flex_flow": "row wrap"})
        self.children = self._row, self.message

    def _read(self, name: str) -> Schedule | None:
        if name == "none":
            return None
        cls, epochs = subclasses(Schedule)[name], float(f"{self._epochs():.3g}")
        examples = {
            name: _example(declared, epochs)
            for name, declared in declared_arguments(cls).items()
            if declared.default is REQUIRED
        }
        return cls(**examples)

    def _write(self, schedule: Schedule | None) -> None:
        if not self.field.options or type(schedule) is not type(self._schedule):
            self._rebuild(schedule)
        self._schedule = schedule
        self.field.value = "none" if schedule is None else type(schedule).__name__
        for name, control in self.controls.items():
            control.show(getattr(schedule, name), self._shown)

    def _rebuild(self, schedule: Schedule | None) -> None:
        names = ["none"] * self._optional + list(subclasses(Schedule))
        options = tuple((name.removesuffix("Schedule") or name, name) for name in names)
        if options != self.field.options:
            self.field.options = options
        earlier = self.controls
        self.controls = {
            name: control_for(name, declared, self._changer(name), self._epochs)
            for name, declared in (declared_arguments(schedule) if schedule else {}).items()
        }
        self._row.children = self.field, *self.controls.values()
        for control in earlier.values():
            close_all(control)

    def _changer(self, name: str) -> Change:
        def change(value: Any) -> None:
            assert self._schedule is not None
            try:
                schedule = rebuilt(self._schedule, {name: value})
            except ValueError:
                # Arguments that must fit each other are typed one by one: try all that is typed.
                typed = {
                    k: c.typed for k, c in self.controls.items() if isinstance(c, LiteralField)
                }
                schedule = rebuilt(self._schedule, typed | {name: value})
            self._change(schedule)

        return change


def _example(declared: Argument, epochs: float) -> Any:
    if declared.example is not None:
        return declared.example(epochs) if callable(declared.example) else declared.example
    low = declared.bounds.get("at_least", declared.bounds.get("above", 0))
    high = declared.bounds.get("at_most", declared.bounds.get("below", low + 2))
    return int((low + high) / 2) if declared.kind == "int" else (low + high) / 2


def control_for(
    name: str, declared: Argument, change: Change, epochs: Callable[[], float]
) -> Control:
    label = plain(_LABELS.get(name, name))
    shared = {"description": label, "tooltip": name, "continuous_update": False}
    if declared.kind == "Schedule":
        return ScheduleControl(label, declared.optional, change, epochs)
    if declared.kind == "bool":
        return Control(widgets.Checkbox(description=label, indent=False), change, "130px")
    if name in _DECADES:
        low, high = _DECADES[name]
        return Slider(widgets.FloatLogSlider(1, min=low, max=high, step=0.05, **shared), change)
    if name in _MOMENTA and declared.kind == "float":
        return Slider(widgets.FloatSlider(min=0, max=0.999, step=0.005, **shared), change)
    width, hint = f"{max(60 + 7 * len(label), 106)}px", "none" * declared.optional
    return LiteralField(
        declared.kind, change, width, description=label, tooltip=name, placeholder=hint
    )


class OptimizerControls(widgets.VBox):
    """The sliders and the schedule, and the other arguments behind a button."""

    def __init__(
        self, optimizer: Optimizer, change: Callable[[str, Any], None], epochs: Callable[[], float]
    ) -> None:
        self.kind = optimizer.class_in_use
        self.controls = {
            name: control_for(name, declared, partial(change, name), epochs)
            for name, declared in declared_arguments(optimizer).items()
        }
        order = ["learning_rate", "rate_scale", *_MOMENTA, "schedule"]
        main = [self.controls[name] for name in order if name in self.controls]
        rest = [control for name, control in self.controls.items() if name not in order]
        self.rest = widgets.Box(rest, layout={"flex_flow": "row wrap", "display": "none"})
        super().__init__([widgets.Box(main, layout={"flex_flow": "row wrap"}), self.rest])

    def fits(self, optimizer: Optimizer) -> bool:
        """Return whether these are the controls that an optimizer needs."""
        has_arguments = self.controls.keys() == declared_arguments(optimizer).keys()
        return self.kind is optimizer.class_in_use and has_arguments

    def show(self, optimizer: Optimizer, occasion: Hashable) -> None:
        for name, control in self.controls.items():
            control.show(getattr(optimizer, name), occasion)


class TrainingControls(widgets.VBox):
    """A row for the weights of the loss's terms, and one for the data's settings."""

    def __init__(self, run: RunView, changed: Callable[[], None]) -> None:
        def row(
            kind: type[SetLoss | SetData], declared: Mapping[str, Argument]
        ) -> dict[str, Control]:
            def change(name: str, value: Any) -> None:
                if self._run is not None:
                    self._run.edit(kind({name: value}))
                    changed()

            return {
                name: control_for(name, each, partial(change, name), lambda: 1)
                for name, each in declared.items()
            }

        self._run: RunView | None = run
        self._starting = dict(run.recipe.task.weights), run.recipe.data.constructor_arguments()
        self.loss = row(SetLoss, dict.fromkeys(self._starting[0], LOSS_WEIGHT))
        self.data = row(SetData, run.recipe.data.changeable_settings)
        rows = [
            [widgets.Label(title, layout={"flex": "0 0 40px"}), *controls.values()]
            for title, controls in (("Loss", self.loss), ("Data", self.data))
            if controls
        ]
        super().__init__([widgets.Box(each, layout={"flex_flow": "row wrap"}) for each in rows])

    def close(self) -> None:
        """Let go of the run, as the notebook's `Out` may hold on to a closed panel."""
        self._run = None
        super().close()

    def show(self, overrides: Overrides, occasion: Hashable) -> None:
        changes = overrides.loss_weights, overrides.data_settings
        for controls, start, new in zip(
            (self.loss, self.data), self._starting, changes, strict=True
        ):
            for name, control in controls.items():
                control.show(new.get(name, start.get(name)), occasion)
