"""An upload button for large files."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import traitlets

from nbkit.panels.widgets.message import Message
from nbkit.panels.widgets.scripted import ScriptedWidget, script

PIECE_BYTES = 4 * 2**20
"""Jupyter's server drops a message of over 10 MiB, and tells nobody."""
MOST_MEGABYTES = 500


class Upload(ScriptedWidget):
    """Asks the browser for a file piece by piece, and gives `received` the whole, with its name.

    `refused` is called for a file that is too large or cannot be sent.
    """

    _esm = script("upload.js")
    hint = traitlets.Unicode(f"Your own image or stack, of up to {MOST_MEGABYTES} MB").tag(
        sync=True
    )

    def __init__(
        self, received: Callable[[io.BytesIO], None], refused: Callable[[], None], problem: Message
    ) -> None:
        super().__init__()
        self._received, self._refused, self._problem = received, refused, problem
        self._id, self._size, self._file = None, 0, io.BytesIO()
        self.on_msg(self._receive)

    def _receive(self, widget: Any, message: dict[str, Any], buffers: list[Any]) -> None:
        if message["kind"] == "begin":
            self._id, self._size, self._file = message["id"], message["size"], io.BytesIO()
            self._file.name = message["name"]
        elif message["id"] != self._id:  # Another upload has begun since.
            return self.send({"kind": "end", "id": message["id"]})
        if not self._problem.attempt(lambda: self._take(message["kind"], b"".join(buffers))):
            self._end()

    def _take(self, kind: str, piece: bytes) -> None:
        file = self._file
        if self._size > MOST_MEGABYTES * 10**6:
            self._refused()
            raise ValueError(
                f"{file.name} has {self._size / 1e6:,.1f} MB, and an upload may have "
                f"{MOST_MEGABYTES}. Copy it to the kernel's machine, and open it with "
                "nk.ReconstructionPanel(run, images=path)."
            )
        if kind == "piece" and not file.write(piece):
            self._refused()
            raise ValueError(f"The browser could not read {file.name}. Choose it again.")
        if (start := file.tell()) < self._size:
            self.send({"kind": "next", "id": self._id, "start": start, "stop": start + PIECE_BYTES})
        else:
            self._received(file)
            self._end()

    def _end(self) -> None:
        self.send({"kind": "end", "id": self._id})
        self._id, self._file = None, io.BytesIO()
