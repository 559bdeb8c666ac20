"""The controls for contrast and channel."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import ipywidgets as widgets
import numpy as np

from nbkit.base import checks
from nbkit.panels.widgets.control import LiteralField
from nbkit.plots.rendering.pictures import CONTRASTS, Display, Limits, Scale, as_image

OWN = "own range"


class DisplayControls:
    """Chooses a `Display`'s contrast and channel.

    `shown_limits` gives the range now drawn, in the file's units, from which a typed one starts.
    """

    def __init__(self, changed: Callable[[], None], shown_limits: Callable[[], Limits]) -> None:
        self._changed, self._shown_limits = changed, shown_limits
        self._occasion: Hashable = None
        self._contrast: str | Limits = CONTRASTS[0]
        self.contrast = widgets.Dropdown(options=[*CONTRASTS, OWN], description="contrast")
        self.channel = widgets.Dropdown(options=["all"], description="channel")
        self._ends = {
            end: LiteralField("float", lambda _: self._take_range(), "130px", description=end)
            for end in ("black", "white")
        }
        self.black, self.white = (entry.field for entry in self._ends.values())
        parts = self.contrast, self.channel, *self._ends.values()
        for part, width in zip(parts, (160, 115, 130, 130), strict=True):
            part.layout.width, part.layout.flex = f"{width}px", "none"
        self.row = widgets.HBox(parts, layout={"flex_flow": "row wrap", "display": "none"})
        self.contrast.observe(lambda _: self._choose(), "value")
        self.channel.observe(lambda _: changed(), "value")
        self.show(None)

    def _choose(self) -> None:
        if self.contrast.value == OWN:
            black, white = (float(f"{end:.6g}") for end in self._shown_limits())
            self._set((black, white))
        else:
            self._set(self.contrast.value)

    def _take_range(self) -> None:
        """Take both fields, since the one may have been refused only because of the other."""
        black, white = (checks.number(end, entry.typed) for end, entry in self._ends.items())
        if not white > black:
            raise ValueError(f"white ({white:g}) must be above black ({black:g}).")
        self._set((black, white))

    def _set(self, contrast: str | Limits) -> None:
        self._contrast = contrast
        self.show(self._occasion)
        self._changed()

    def show(self, occasion: Hashable) -> None:
        """Show the range in force, if it is a typed one. `occasion` is as in `Control.show`."""
        self._occasion, contrast = occasion, self._contrast
        ends = (None, None) if isinstance(contrast, str) else contrast
        for entry, end in zip(self._ends.values(), ends, strict=True):
            entry.layout.display = "none" if end is None else None
            entry.show(end, (contrast, occasion))

    def forget_range(self) -> None:
        """Drop a typed range, since another file may be in other units."""
        if self.contrast.value == OWN:
            self.contrast.value = CONTRASTS[0]

    def offer_channels(
        self, scales: tuple[Scale, Scale], x: np.ndarray, result: np.ndarray
    ) -> None:
        """List the channels of an input or its result, if there are several."""
        sides = zip(scales, (x, result), strict=True)
        count = max(as_image(values).shape[2] if side.has_range else 1 for side, values in sides)
        options = ("all" if count <= 3 else "0–2", *range(count if count > 1 else 0))
        if options != self.channel.options:
            self.channel.options, self.channel.value = options, options[0]
        self.channel.layout.display = None if count > 1 else "none"

    def applied_to(self, display: Display) -> Display:
        """Return a display with the present choices."""
        channel = None if isinstance(self.channel.value, str) else self.channel.value
        return display._replace(contrast=self._contrast, channel=channel)
