"""A field that changes one value, and says why if an entry is refused."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import ipywidgets as widgets
import traitlets

from nbkit.base import checks, typed_numbers
from nbkit.panels.widgets.message import Message

Change = Callable[[Any], None]
"""Applies a new value, or raises."""


class _Showing(threading.local):
    """Entered while this thread makes controls show a value, which is not a person's change."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


_showing = _Showing()


class Control(widgets.VBox):
    """One value: a field, and under it what was wrong with the last entry."""

    def __init__(self, field: Any, change: Change, width: str) -> None:
        self.field, self.message, self._change = field, Message(), change
        self._shown: Hashable = None
        field.layout.width = "auto"
        super().__init__([field, self.message], layout={"flex": f"1 1 {width}", "min_width": "0"})
        self.add_class("nbkit-control")
        self._listen(field, self._read)

    def _listen(self, field: Any, read: Callable[[Any], Any]) -> None:
        def entered(event: Any) -> None:
            if _showing.depth:
                return
            earlier = self._shown
            if self.message.attempt(lambda: self._change(read(event["new"]))):
                if self._shown == earlier:  # The value may be the same, and typed in another way.
                    self._shown = None
            elif not isinstance(field, TextField):  # Only text can be corrected where it stands.
                with _showing:
                    field.value = event["old"]

        field.observe(entered, "value")

    def _read(self, entry: Any) -> Any:
        return entry

    def show(self, value: Any, occasion: Hashable = None) -> None:
        """Show the value in force. A refused entry stays until that or the `occasion` changes."""
        if (shown := (repr(value), occasion)) == self._shown:
            return
        self._shown = shown
        self.message.say("")
        with _showing:
            self._write(value)

    def _write(self, value: Any) -> None:
        self.field.value = value


class TextField(widgets.Text):
    """A field for numbers too. The browser's own would drop the comma of 0,2 and send 2."""

    value = traitlets.CUnicode().tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        super().__init__(continuous_update=False, **traits)


class LiteralField(Control):
    """A Python literal, so that lists and "none" can be typed as well as numbers.

    `kind` is as in `typed_numbers.read`, and `traits` are the field's.
    """

    def __init__(self, kind: str, change: Change, width: str, **traits: Any) -> None:
        self._kind = kind
        super().__init__(TextField(**traits), change, width)

    @property
    def typed(self) -> Any:
        """What is in the field, whether or not it was accepted."""
        return self._read(self.field.value)

    def _read(self, entry: str) -> Any:
        return typed_numbers.read(entry, self._kind)

    def _write(self, value: Any) -> None:
        self.field.value = typed_numbers.written(value)


class Slider(Control):
    """A slider with a field to type in. Its own readout would clamp a typed value in silence."""

    def __init__(self, slider: Any, change: Change, width: str = "100%", field: int = 70) -> None:
        super().__init__(slider, change, width)
        self.entry = TextField(layout={"flex": f"0 0 {field}px", "width": f"{field}px"})
        kind = "int" if isinstance(slider, widgets.IntSlider) else "float"
        self._listen(self.entry, partial(typed_numbers.read, kind=kind))
        slider.readout, slider.layout.flex = False, "1 1 0"
        self.children = widgets.HBox([slider, self.entry]), self.message

    def _read(self, entry: float) -> float:
        return float(f"{entry:.3g}") if isinstance(entry, float) else entry

    def _write(self, value: float) -> None:
        self.entry.value = typed_numbers.written(value)
        if value > 0 and isinstance(self.field, widgets.FloatLogSlider):
            self.field.min = min(self.field.min, math.floor(math.log10(value)))
            self.field.max = max(self.field.max, math.ceil(math.log10(value)))
        self.field.value = value


class IndexSlider(Slider):
    """A slider from 0 to a maximum that may change. Its `field` holds the value in force.

    `traits` are the slider's.
    """

    def __init__(self, name: str, width: str, field: int = 44, **traits: Any) -> None:
        # The End key goes to the maximum that a slider was first drawn with, if that is lower.
        slider = widgets.IntSlider(max=2**24, description=name, **traits).add_class("nbkit-short")
        slider.layout.min_width = "0"
        super().__init__(slider, self._move, width, field)
        slider.observe(lambda _: self.drop_refused_entry(), "max")
        self.show(0)

    def drop_refused_entry(self) -> None:
        self.show(self.field.value, occasion=object())

    def _move(self, entry: Any) -> None:
        slider = self.field
        index = checks.integer(slider.description, entry, at_least=0, at_most=slider.max)
        slider.value = index - index % slider.step
        with _showing:
            self._write(slider.value)

    def _write(self, value: float) -> None:
        self.entry.value = str(value)
