"""The widget that joins the painting script to its `Painter`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import traitlets

from nbkit.painting import javascript, stylesheet
from nbkit.panels.widgets.scripted import ScriptedWidget, script

STILL_OR_LIVE = """
.nbkit-canvas:not(:has(.nbkit-paint-stage)) .nbkit-paint-alert,
.nbkit-canvas:has(.nbkit-paint-stage) + .nbkit-surface { display: none; }
"""
"""The still picture after the canvas shows until a kernel answers, as in a saved notebook."""


class Canvas(ScriptedWidget):
    _esm = javascript() + script("canvas.js")
    _css = stylesheet() + STILL_OR_LIVE
    height = traitlets.Int().tag(sync=True)
    revision = traitlets.Int().tag(sync=True)
    """Raising it makes the browser ask again, which it does not do by itself while a run rests."""

    def __init__(self, height: int, answer: Callable[[Any], Any]) -> None:
        super().__init__(height=height)
        self._answer = answer
        self.on_msg(self._receive)

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        self.send({"id": message["id"], "reply": self._answer(message["request"])})
