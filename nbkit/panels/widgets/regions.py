"""The controls that choose which part of a large image a panel shows."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

from nbkit.backend import Shape
from nbkit.images import mosaic

SIDE = 1024
MOST_VALUES = 10**8
"""In one image that is shown whole, which is held as floats several times over."""


class RegionControls(widgets.HBox):
    """Sliders for the corner of a square part. They are hidden unless the image is large."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.y, self.x = (
            # The End key goes to the maximum that a slider was first drawn with, if that is lower.
            widgets.IntSlider(max=2**24, step=SIDE // 2, description=name, continuous_update=False)
            for name in "yx"
        )
        for slider in self.y, self.x:
            slider.add_class("nbkit-short").observe(lambda _: changed(), "value")
            slider.layout.flex, slider.layout.min_width = "1 1 0", "0"
        super().__init__([self.x, self.y], layout={"flex": "1 1 100%", "display": "none"})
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
        starts = (min(s.value - s.value % (SIDE // 2), _last_start(side)) for s, side in sliders)
        return tuple(range(side)[at : at + SIDE] for at, side in zip(starts, shape, strict=False))


def _is_large(shape: Shape) -> bool:
    return mosaic.is_large(1, *shape) or shape[0] * shape[1] * shape[2] > MOST_VALUES


def _last_start(side: int) -> int:
    return max(-(-side // (SIDE // 2)) - 2, 0) * (SIDE // 2)
