"""The controls that choose which part of a large image a panel shows."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

from nbkit.backend import Shape
from nbkit.images import mosaic
from nbkit.panels.widgets.control import IndexSlider

SIDE = 1024
MOST_VALUES = 10**8
"""In one image that is shown whole, which is held as floats several times over."""


class RegionControls(widgets.HBox):
    """Sliders for the corner of a square part. They are hidden unless the image is large."""

    def __init__(self, changed: Callable[[], None]) -> None:
        x, y = (IndexSlider(n, "0", 58, step=SIDE // 2, continuous_update=False) for n in "xy")
        self.x, self.y = x.field, y.field
        for slider in self.y, self.x:
            slider.observe(lambda _: changed(), "value")
        super().__init__([x, y], layout={"flex": "1 1 100%", "display": "none"})
        self._shape: Shape = ()

    def offer(self, shape: Shape) -> None:
        """Offer the parts of an image of (height, width, channels), starting in its middle."""
        self.layout.display = None if _is_large(shape) else "none"
        is_new, self._shape = shape != self._shape, shape
        if is_new and _is_large(shape):
            for slider, side in zip((self.y, self.x), shape, strict=False):
                slider.max = _last_start(side)
                slider.value = slider.max // SIDE * (SIDE // 2)

    def chosen(self, shape: Shape) -> tuple[range, ...]:
        """Return the rows and columns to show of an image, or nothing if it is shown whole."""
        if not _is_large(shape):
            return ()
        sliders = zip((self.y, self.x), shape, strict=False)
        starts = (min(s.value, _last_start(side)) for s, side in sliders)
        return tuple(range(side)[at : at + SIDE] for at, side in zip(starts, shape, strict=False))


def _is_large(shape: Shape) -> bool:
    return mosaic.is_large(1, *shape) or shape[0] * shape[1] * shape[2] > MOST_VALUES


def _last_start(side: int) -> int:
    return max(-(-side // (SIDE // 2)) - 2, 0) * (SIDE // 2)
