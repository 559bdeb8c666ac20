"""The controls that choose which plane of a volume a panel draws."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

from nbkit.backend import Shape
from nbkit.panels.widgets.control import IndexSlider
from nbkit.plots.rendering.section import MIDDLE, Section


class SliceControls(widgets.HBox):
    """A slider through the planes, and a switch to the XZ view. Without a volume they are hidden.

    Each view keeps its own place. `changed` is called whenever somebody chooses another plane.
    """

    def __init__(self, changed: Callable[[], None]) -> None:
        control = IndexSlider("slice", "0")
        self.slice = control.field
        self.xz = widgets.Checkbox(description="XZ", indent=False, tooltip="Look from the side")
        self.xz.layout.width, self.xz.layout.flex = "auto", "none"
        super().__init__([control, self.xz], layout={"flex": "1 1 auto", "display": "none"})
        self._counts: Shape = (1,)
        self._changed, self._places = changed, [0.5, 0.5]
        self._section, self._is_showing = MIDDLE, False
        self.slice.observe(self._moved, "value")
        self.xz.observe(self._turned, "value")

    @property
    def section(self) -> Section:
        """The chosen plane."""
        return self._section._replace(axis=self._axis, place=self._places[self._axis])

    @property
    def _axis(self) -> int:
        return int(self.xz.value and len(self._counts) > 1)

    def offer(self, shape: Shape, section: Section = MIDDLE) -> Section:
        """Offer the planes of a sample, if it is a volume with a section's voxels. Return one."""
        self._section, self.xz.description = section, f"X{section.letter}"
        self.offer_planes(shape[:2] if len(shape) == 4 else (1,))
        return self.section

    def offer_planes(self, counts: Shape) -> None:
        """Offer so many planes in the XY view and, if there is a second count, in the XZ view."""
        if counts != self._counts:
            self._counts = counts
            self.layout.display = None if max(counts) > 1 else "none"
            self.xz.layout.display = None if len(counts) > 1 else "none"
            self._show()

    def centre(self) -> None:
        self._places = [0.5, 0.5]
        self._show()

    def _show(self) -> None:
        self._is_showing = True
        try:
            self.slice.max = self._counts[self._axis] - 1
            self.slice.value = self.section.number(self._counts)
        finally:
            self._is_showing = False

    def _moved(self, event: dict[str, int]) -> None:
        if not self._is_showing:
            self._places[self._axis] = (event["new"] + 0.5) / self._counts[self._axis]
            self._changed()

    def _turned(self, event: object) -> None:
        self._show()
        self._changed()
