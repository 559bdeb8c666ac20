"""Sees that painted labels are not lost: they go to the run's directory, or the run stays."""

from __future__ import annotations

import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbkit.base import files, threads
from nbkit.base.interrupts import uninterrupted
from nbkit.images.strokes import Labelling, common_start
from nbkit.run.io.fingerprints import fingerprint_of
from nbkit.run.io.label_file import LabelFile
from nbkit.run.io.mask_files import unused_folder
from nbkit.run.recipe import Recipe
from nbkit.run.state.label_edits import label_set_of

Labels = Sequence[Labelling]

unsaved: dict[LabelKeeper, Any] = {}
"""The runs with labels that are in no file. This keeps them from being collected."""


class LabelKeeper:
    """Follows the labels of the run that a weak reference gives."""

    def __init__(self, run: Callable[[], Any], recipe: Recipe) -> None:
        self._run, self._recipe = run, recipe
        self.file: LabelFile | None = None
        self.followed: Labels = ()
        self._saved: Labels = ()
        self._present: Labels = ()
        self._lock = threading.Lock()

    @uninterrupted
    def follow(self, present: Callable[[], Labels], saved: Labels | None = None) -> None:
        """Take note of the labels, and of any that were saved. Raise if the `file` is not."""
        with self._lock:
            labels, self._saved = present(), self._saved if saved is None else saved
            self._present = labels
            try:
                if self.file is not None:
                    self.file.follow(labels)
                    self._saved = labels
                self.followed = labels
            finally:
                if common_start(self._saved, labels) < len(labels):
                    unsaved[self] = self._run()
                    self._prepare_rescue()
                else:
                    unsaved.pop(self, None)

    def end(self, which: str) -> None:
        """Let go of the directory, and say how to save any labels that no file has."""
        with self._lock:
            self.file = None
            if self in unsaved:
                unsaved[self] = unsaved.pop(self)  # So that it is the last.
                folder = unused_folder(Path())
                print(
                    f"nbkit: the labels painted on {which} are not saved. Until Python ends, "
                    f'nk.runs(unsaved=True)[-1].save_labels("{folder}") writes them as masks. With '
                    "directory=, a run saves each stroke at once."
                )

    def _prepare_rescue(self) -> None:
        """Recognise the painted images now, as some formats cannot be read while Python exits."""
        for name in {labelling.name for labelling in self._present}:
            with suppress(OSError, ValueError):
                fingerprint_of(label_set_of(self._recipe, "label"), name)

    def rescue(self) -> str:
        """Write the labels to a new temporary folder, and return what to say about that."""
        try:
            folder = Path(tempfile.mkdtemp(prefix="nbkit-labels-"))
            LabelFile(folder, self._recipe).follow(self._present)
        except (OSError, RuntimeError, ValueError) as error:
            return f"They are lost, as they could not be written now: {files.reason(error)}."
        return (
            f"They are now in the temporary folder {folder}. Move it to keep them, and make the "
            "run again with it as directory=."
        )


def _rescue_at_exit() -> None:
    for keeper in list(unsaved):
        print(f"nbkit: a run's painted labels were not saved. {keeper.rescue()}", file=sys.stderr)


threads.last_calls.append(_rescue_at_exit)
