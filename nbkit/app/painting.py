"""Painting on one of the page's runs: the painter's replies in the page's words, and its masks."""

from __future__ import annotations

import shutil
from pathlib import Path

from nbkit.app import storage
from nbkit.app.storage import Json
from nbkit.app.words import plain
from nbkit.images import mask_colours
from nbkit.painting import Painter
from nbkit.run import Run, view_of
from nbkit.run.control.view import RunView

LABELS = "labels"
"""The folder of masks beside some results, and that of all saved masks in the page's directory."""
BUTTONS = "start", "pause", "resume"
"""Those of the panel for which the page has its own."""


class PagePainter:
    """Each press of “Save labels” writes a new folder in `parent`, as a run may read an old one."""

    def __init__(self, run: Run, parent: Path) -> None:
        self._run, self._parent = run, parent
        self._painter = Painter(run, self._save)
        self._saved: dict[str, str] = {}
        """The folder's name for each note that masks are saved."""

    def _save(self) -> str:
        folder = storage.new_folder(self._parent, "masks")
        try:
            self._run.save_labels(folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
        self._saved[note := f"The labels are downloaded, and saved in {folder}."] = folder.name
        return note

    def answer(self, request: Json) -> Json:
        """Return the painter's reply. If that ends a save, it has the name of the `download`."""
        reply = _in_words(self._painter.answer(request), "problem", "refused")
        if status := reply.get("status"):
            reply["status"] = _in_words(status, "text") | dict.fromkeys(BUTTONS, False)
        if (job := reply.get("job")) and job.get("note") in self._saved:
            reply["download"] = self._saved[job["note"]]
        elif job:
            reply["job"] = _in_words(job, "note")
        return reply


def _in_words(reply: Json, *keys: str) -> Json:
    return reply | {key: plain(reply[key]) for key in keys if reply.get(key)}


def what_to_do(run: RunView, state: str) -> str:
    """Return the next thing for somebody who paints a run that has no masks."""
    assert run.recipe.label_set is not None
    painted = {stroke.value for each in run.overrides.labels for stroke in each.strokes}
    missing = [
        n for value, n in enumerate(run.recipe.label_set.class_names) if value not in painted
    ]
    if state == "waiting":
        return "Choose a class and paint a stroke on the image. Then do so for each of the others."
    if missing:
        return f"Paint some {' and some '.join(missing[:3])} too, so that the model learns of it."
    return (
        "Paint where the overlay is wrong, and press “Next” to see where the model is least sure. "
        "There is no score: apply the model once the overlay is right on images without strokes."
    )


def save_beside_results(run: Run, directory: Path) -> list[str]:
    """Write any labels that were painted. Return notes on those, and on the classes' values."""
    view, notes = view_of(run), []
    if (label_set := view.recipe.label_set) is not None and (units := label_set.units).names:
        values = mask_colours.names(units.classes, units.in_colour)
        meanings = (f"{value} is {name}" for value, name in zip(values, units.names, strict=True))
        notes.append(f"The model's classes: {', '.join(meanings)}.")
    if view.overrides.labels:
        run.save_labels(directory / LABELS)
        notes.append(f"The folder {LABELS} holds your strokes, as masks.")
    return notes
