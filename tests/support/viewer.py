"""Stands in for the browser's side of a surface."""

import io

import numpy as np
from PIL import Image


def answer(surface, width=480, ratio=1, dark=False):
    message = {"serial": surface.frame["serial"], "width": width, "ratio": ratio, "dark": dark}
    surface._handle_custom_msg({"kind": "seen", **message}, [])


def watch(*panels):
    """Answers every frame at once."""
    for panel in panels:
        panel.surface.observe(lambda event: answer(event["owner"]), "frame")
        answer(panel.surface)


def pixels(panel):
    panel.refresh()
    return np.asarray(Image.open(io.BytesIO(panel.surface.frame["png"])))


def texts(figure):
    return [artist.get_text() for artist in figure.findobj(lambda a: hasattr(a, "get_text"))]


def point(surface, phase, x, y):
    surface._handle_custom_msg({"kind": "pointer", "phase": phase, "x": x, "y": y}, [])
