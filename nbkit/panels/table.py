"""A table whose rows can be clicked."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets


class Table(anywidget.AnyWidget):
    """Shows `value`, a result of `html_table`. A row is known by the text of its first cell."""

    _esm = (Path(__file__).parent / "table.js").read_text()
    _css = (Path(__file__).parent / "table.css").read_text()
    value = traitlets.Unicode().tag(sync=True)
    chosen = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    """The row that is highlighted."""

    def __init__(self, clicked: Callable[[str], object]) -> None:
        super().__init__()
        self._clicked = clicked
        self.on_msg(self._receive)

    def _receive(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        if message.get("kind") == "row":
            self._clicked(str(message["key"]))
