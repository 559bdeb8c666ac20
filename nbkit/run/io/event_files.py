"""Keeps TensorBoard's event files in step with a run's history, images and edits."""

from __future__ import annotations

import itertools
import re
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import imagecodecs
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from nbkit.base import files
from nbkit.plots.logged import all_views
from nbkit.plots.rendering.section import Section
from nbkit.run.state.edits import in_brief
from nbkit.run.state.history import History, images_in
from nbkit.run.state.journal import Journal

_MARK = ".nbkit-"
"""Starts the name of the file that says whose a folder is. It holds the last step written."""


def _claim(folder: Path, label: str, key: str) -> Path:
    """Return a run's mark, in `folder` itself if no other run is there, or else in a subfolder."""
    folder.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^\w ,.=+-]", "_", label).strip(". ")[:100] or "run"
    with filelock.FileLock(folder / ".lock"):
        for mark in itertools.chain(folder.glob(_MARK + key), folder.glob(f"*/{_MARK}{key}")):
            return mark
        if any(folder.glob(f"{_MARK}*")) or any(folder.glob("*tfevents*")):
            names = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
            folder = next(folder / name for name in names if not (folder / name).exists())
            folder.mkdir()
        (mark := folder / (_MARK + key)).touch()
    return mark


class EventFiles:
    """One run's events. `key` stays the same if the run goes on in another loop or process.

    TensorBoard's own writers keep a thread and an open file, and a run need never be closed. So
    this appends records itself, with TensorBoard's `RecordWriter`.
    """

    def __init__(self, folder: Path, label: str, key: str) -> None:
        self._folder, self._label, self._key = folder, label, key
        self._files: tuple[Path, Path] | None = None
        """The mark, and the file to append to."""
        self._restart: int | None = 0
        """The step from which what has been written no longer holds."""
        self._counts: dict[str, int] = {}
        self._images: dict[str, int] = {}
        """The last step written, by name."""
        self._edits = 0
        self._rewind: tuple[int, str] | None = None
        self._has_failed = False
        self.is_wanted = False
        """A run that is only looked at, as a branch is, writes nothing."""

    def go_on_from(self, step: int) -> None:
        """Note that the run has been put back to a step, or loaded there."""
        unwritten = self._restart if self.is_wanted else None
        self._restart = step if unwritten is None else min(step, unwritten)

    def note_rewind(self, journal: Journal, earlier: int) -> None:
        self._rewind = journal.step, f"rewind({journal.step}), from step {earlier}"
        self.go_on_from(journal.step)
        self.is_wanted = True

    def write(self, journal: Journal) -> list[str]:
        """Write what is new. If that fails, return a warning at first, and catch up later."""
        if not self.is_wanted:
            return []
        try:
            self._write(journal)
        except OSError as error:
            has_failed, self._has_failed = self._has_failed, True
            self._files = None  # It may end in half a record.
            self._restart = journal.step if self._restart is None else self._restart
            message = (
                f"Could not write TensorBoard's files to {self._folder}: {files.reason(error)}. "
                "The run goes on, and will try again."
            )
            return [] if has_failed else [message]
        self._has_failed = False
        return []

    def _write(self, journal: Journal) -> None:
        history, events = journal.log.until(journal.step), []
        if self._files is None:
            mark = _claim(self._folder, self._label, self._key)
            written = mark.read_text()
            self._restart = min(self._restart or 0, int(written) if written.isdigit() else 0)
            # TensorBoard reads the files in the order of their names.
            self._files = mark, mark.with_name(f"events.out.tfevents.{time.time():.6f}.nbkit")
            events.append(Event(file_version="brain.Event:2"))
        if (step := self._restart) is not None:
            events.append(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
            self._counts = {key: int(np.searchsorted(history.steps(key), step)) for key in history}
            self._images = {image.name: step - 1 for image in images_in(history)}
            self._edits = sum(edit.step < step for edit in journal.edits)
        by_step = defaultdict(list)
        new = self._scalars(history), self._pictures(journal, history), self._texts(journal)
        for step, value in itertools.chain(*new):
            by_step[step].append(value)
        events += [Event(step=at, summary=Summary(value=by_step[at])) for at in sorted(by_step)]
        mark, path = self._files
        with path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())
        mark.write_text(str(journal.step))
        self._restart = None

    def _scalars(self, history: History) -> Iterator[tuple[int, Any]]:
        for key, values in history.items():
            first, self._counts[key] = self._counts.get(key, 0), len(values)
            new = zip(history.steps(key, first).tolist(), values[first:].tolist(), strict=True)
            for step, value in new:
                yield step, Summary.Value(tag=key, simple_value=value)

    def _pictures(self, journal: Journal, history: History) -> Iterator[tuple[int, Any]]:
        for name, step, pixels in images_in(history):
            if step > self._images.get(name, -1):
                self._images[name] = step
                picture = all_views(pixels, Section.of_data(journal.recipe.data), aspect=2)
                image = Summary.Image(
                    height=picture.shape[0],
                    width=picture.shape[1],
                    colorspace=3,
                    encoded_image_string=bytes(imagecodecs.png_encode(picture)),
                )
                # TensorBoard takes a tag for one kind of data only.
                is_taken = name in history or name == "edits"
                yield step, Summary.Value(tag=name + "/image" * is_taken, image=image)

    def _texts(self, journal: Journal) -> Iterator[tuple[int, Any]]:
        """Yield all that happened at a step as one text, as TensorBoard keeps one for each step."""
        steps = {edit.step for edit in journal.edits[self._edits :]}
        self._edits, rewind = len(journal.edits), self._rewind
        if rewind is not None and self._restart is not None and self._restart <= rewind[0]:
            steps.add(rewind[0])
        for step in steps:
            lines = [rewind[1]] if rewind is not None and rewind[0] == step else []
            lines += [words for _, words in in_brief(e for e in journal.edits if e.step == step)]
            # As a block of code, it is not read as Markdown.
            yield step, text_pb("edits", textwrap.indent("\n".join(lines), "    ")).value[0]
