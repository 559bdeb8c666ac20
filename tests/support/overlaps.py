"""Finds text in a drawing that touches other text, or leaves the frame."""

import numpy as np
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from nbkit.plots.rendering.readout import Readout


class _Ink:
    """Stands in for the renderer, to see which pixels a `Readout` colours."""

    def __init__(self, renderer):
        self._renderer = renderer

    def __getattr__(self, name):
        return getattr(self._renderer, name)

    def draw_image(self, context, x, y, pixels):
        rows, columns = np.nonzero(pixels[..., 3] > 40)
        self.box = Bbox(np.add([[columns.min(), rows.min()], [columns.max(), rows.max()]], [x, y]))


def _box(text, renderer):
    if isinstance(text, Readout):
        text.draw(ink := _Ink(renderer))
        return ink.box
    accents = (-1.5, 0) if text.get_rotation() else (0, -1.5)
    return text.get_window_extent(renderer).padded(*accents)


def _texts(figure):
    yield from (artist for artist in figure.artists if isinstance(artist, Text))
    for axes in figure.axes:
        for axis in axes.xaxis, axes.yaxis:
            yield from (tick.label1 for tick in axis._update_ticks())


def faults(figure):
    """Describes each. The keys of legends, which are short thick lines, count as text."""
    renderer = figure.canvas.get_renderer()
    boxes = [
        (text.get_text(), _box(text, renderer))
        for text in _texts(figure)
        if text.get_visible() and text.get_text().strip()
    ]
    for line in figure.artists:
        is_key = hasattr(line, "get_xydata") and len(line.get_xydata()) == 2
        if is_key and line.get_visible() and 2 <= line.get_linewidth() <= 3:
            boxes.append(("a key", line.get_window_extent(renderer).padded(1)))
    names, corners = [name for name, _ in boxes], np.array([box.extents for _, box in boxes])
    low, high = corners[:, :2], corners[:, 2:]
    outside = (low < -1).any(axis=1) | (high > figure.bbox.max + 1).any(axis=1)
    reaches = (high[:, None] + (2, 0) >= low).all(axis=2)
    return [f"{names[index]!r} leaves the frame" for index in np.flatnonzero(outside)] + [
        f"{names[a]!r} touches {names[b]!r}"
        for a, b in np.argwhere(np.triu(reaches & reaches.T, 1))
    ]


def in_panel(panel, width, ratio=1):
    """The faults of a live frame at a width in pixels."""
    panel.surface.viewport = panel.surface.viewport._replace(width=width, ratio=ratio)
    panel.refresh()
    return faults(panel._renderer.drawing.sheet.figure)
