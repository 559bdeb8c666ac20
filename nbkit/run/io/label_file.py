"""The painted labels in a run's directory: a file to which each change is added at once.

It depends on no checkpoint, and names classes and images in ways that outlast the run's recipe.
See docs/reference/files.md.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbkit.base import checks, files
from nbkit.base.threads import cached_property
from nbkit.batches.label_set import LabelSet
from nbkit.images import mask_colours
from nbkit.images.strokes import Labelling, Stroke, common_start
from nbkit.run.io.fingerprints import fingerprint_of, present_name
from nbkit.run.recipe import Recipe
from nbkit.run.state.label_edits import label_set_of

NAME = "labels.jsonl"
FORMAT, VERSION = "nbkit-labels", 1


class StoredLabelling(NamedTuple):
    """A line of the file. A stroke's value is its class's name, or None."""

    id: int
    image: str
    fingerprint: str
    strokes: tuple[tuple[str | None, float, tuple[tuple[float, float], ...]], ...]


class LabelFile:
    """Reads a directory's labels, and then keeps the file in step with one run's."""

    def __init__(self, directory: Path, recipe: Recipe | None = None) -> None:
        self.path, self._recipe = directory / NAME, recipe
        self.in_force: dict[int, StoredLabelling] = {}
        """As they were read, by id and oldest first."""
        self._ever = list[StoredLabelling]()
        """Every line that was read, also those that were taken back."""
        self._next = self._end = 0
        """The next id, and the number of bytes up to the end of the last whole line."""
        self._followed: list[tuple[int, Labelling]] = []
        self.damaged: list[int] = []
        """The numbers of the lines that could not be read, but for a last one that is cut short."""
        if self.path.exists():
            self._read(self.path.read_bytes())

    def _read(self, content: bytes) -> None:
        head, *lines = content.split(b"\n")
        try:
            header = json.loads(head)
            version = int(header["version"]) if header["format"] == FORMAT else None
        except (ValueError, KeyError, TypeError):
            version = None
        if version is None:
            raise ValueError(f"{self.path} is not a file of nbkit's labels. Move it elsewhere.")
        if version > VERSION:
            raise ValueError(
                f"{self.path} is from a newer nbkit: its format is version {version}, and this "
                f"one reads up to {VERSION}. Update nbkit."
            )
        self._end = len(content)
        for number, line in enumerate(lines, 2):
            try:
                self._take(json.loads(line) if line.strip() else {"drop": []})
            except (ValueError, KeyError, TypeError):
                if number <= len(lines):
                    self.damaged.append(number)
                else:  # Its writer was killed, and so never said that it was saved.
                    self._end -= len(line) + 1

    def _take(self, fields: dict[str, Any]) -> None:
        if "drop" in fields:
            for each in fields["drop"]:
                self.in_force.pop(each, None)
                self._next = max(self._next, each + 1)
            return
        strokes = tuple(
            (value, float(radius), tuple((float(y), float(x)) for y, x in points))
            for value, radius, points in fields["strokes"]
        )
        line = StoredLabelling(int(fields["id"]), fields["image"], fields["fingerprint"], strokes)
        self.in_force[line.id], self._next = line, max(self._next, line.id + 1)
        self._ever.append(line)

    # Giving the labels to a run.

    @property
    def _label_set(self) -> LabelSet:
        assert self._recipe is not None
        return label_set_of(self._recipe, "label")

    @cached_property
    def _values(self) -> dict[str | None, int | None]:
        """Each class's position by its name, and by its value, as it was called without one."""
        units = self._label_set.units
        known = mask_colours.names(units.classes, units.in_colour), units.class_names
        return {None: None} | {name: place for each in known for place, name in enumerate(each)}

    def _strokes(self, line: StoredLabelling) -> tuple[Stroke, ...]:
        """Return a line's strokes as the run has them, with -1 for a class that it lacks."""
        return tuple(Stroke(self._values.get(own[0], -1), *own[1:]) for own in line.strokes)

    def match(self) -> tuple[list[Labelling], str]:
        """Return the labels that fit the run's images and classes, and a message about the rest."""
        if not (self.in_force and self._recipe and self._recipe.label_set):
            return [], ""
        lines, reasons = self.in_force.values(), dict[str, None]()
        names = {key: present_name(self._label_set, *key) for key in {line[1:3] for line in lines}}
        self._followed = []
        for line in lines:
            if (name := names[line[1:3]]) is None:
                reasons[f"the image {line.image!r} is gone or has changed"] = None
            elif gone := [value for value, _, _ in line.strokes if value not in self._values]:
                reasons[f"there is no class {gone[0]!r}"] = None
            else:
                self._followed.append((line.id, Labelling(0, name, self._strokes(line))))
        message = (
            f"{len(lines) - len(self._followed):,} of the {len(lines):,} labels in {self.path} do "
            f"not fit this run: {'; '.join(list(reasons)[:3])}. They stay in that file, and come "
            "back in a run that they fit."
        )
        return [labelling for _, labelling in self._followed], message * bool(reasons)

    def merged(self, labels: Sequence[Labelling]) -> list[Labelling]:
        """Return the labels of a run that was restored with these, and warn of any left out.

        They are the file's, and any of the run's that the file knows nothing of.
        """
        fitting, message = self.match()
        if message:
            checks.warn(message)
        if self.damaged:
            checks.warn(f"Line {self.damaged[0]:,} of {self.path} is damaged, and is left out.")
        lines = self._ever if labels else ()
        ever = {(image, self._strokes(line)) for line in lines for image in line[1:3]}
        for place, each in enumerate(labels):
            images = each.name, fingerprint_of(self._label_set, each.name)
            if ever.isdisjoint((image, each.strokes) for image in images):
                fitting.insert(place, each)
        return fitting

    # Writing.

    def _stored(self, labelling: Labelling) -> tuple[Any, ...]:
        names = self._label_set.class_names
        return tuple(
            (None if value is None else names[value], *rest) for value, *rest in labelling.strokes
        )

    def follow(self, labels: Sequence[Labelling]) -> None:
        """Make the run's labels those of the file, on the disk, or raise and change nothing."""
        kept = common_start([labelling for _, labelling in self._followed], labels)
        dropped, new = self._followed[kept:], list(enumerate(labels[kept:], self._next))
        # The drop comes last, so that a write which is cut short loses nothing.
        lines: list[Any] = [
            StoredLabelling(
                number, each.name, fingerprint_of(self._label_set, each.name), self._stored(each)
            )._asdict()
            for number, each in new
        ]
        if lines := lines + [{"drop": [number for number, _ in dropped]}] * bool(dropped):
            self._append("".join(f"\n{json.dumps(line, separators=(',', ':'))}" for line in lines))
        ids = [number for number, _ in self._followed[:kept] + new]
        self._followed, self._next = list(zip(ids, labels, strict=True)), self._next + len(new)

    def _append(self, text: str) -> None:
        if not self._end:
            with files.replacing(self.path) as file:
                size = file.write(json.dumps({"format": FORMAT, "version": VERSION}).encode())
            self._end = size
        with files.writing_to(self.path), self.path.open("r+b") as file:
            file.truncate(file.seek(self._end))
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        self._end += len(text)


def read(directory: Path) -> list[StoredLabelling]:
    """Return the labels in force in a run's directory, oldest first. No image is opened."""
    return list(LabelFile(directory).in_force.values())


def copy(source: Path, target: Path, renamed: Mapping[str, str]) -> None:
    """Give a new directory the labels in force in another, with some of their classes renamed."""
    lines = [{"format": FORMAT, "version": VERSION}]
    for line in read(source):
        strokes = [(value and renamed.get(value, value), *rest) for value, *rest in line.strokes]
        lines.append(line._asdict() | {"strokes": strokes})
    with files.replacing(target / NAME) as file:
        file.write("\n".join(json.dumps(line, separators=(",", ":")) for line in lines).encode())
