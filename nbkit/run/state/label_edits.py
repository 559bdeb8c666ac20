"""The edits that paint labels, take them back and make them again."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from nbkit.base.threads import cached_property
from nbkit.batches.label_set import LabelSet
from nbkit.images.strokes import Labelling, checked_strokes, common_start
from nbkit.run.engine.overrides import Overrides
from nbkit.run.recipe import Recipe
from nbkit.run.state.edits import Edit, LabelEdit, Optimizers, Write


def label_set_of(recipe: Recipe, action: str) -> LabelSet:
    """Return the images that can be painted on, or raise if a run has none."""
    if recipe.label_set is None:
        raise ValueError(
            f"{action} is for a run that sorts pixels into classes, and this run does not. Make "
            "one with nk.preset('segment', images, classes=['background', 'cell']), or give its "
            "Crops classes=."
        )
    return recipe.label_set


class _OfLabels(LabelEdit):
    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        label_set_of(recipe, self.action)
        return self

    def _learnt_from(self, name: str, overrides: Overrides, recipe: Recipe) -> Overrides:
        """Note that there is something new to learn, unless the image is not trained on."""
        known = label_set_of(recipe, self.action)
        is_unused = name in overrides.excluded or known.why_unused(known.index(name))
        return overrides if is_unused else replace(overrides, labelled_at=self.step)


class Label(_OfLabels):
    action = "label"
    name: Any
    """An image's name or position. Once checked, its name."""
    strokes: Any
    """Once checked, a tuple of `Stroke`. A checkpoint has their JSON as one text."""

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        known = label_set_of(recipe, self.action)
        name = os.fspath(self.name) if isinstance(self.name, os.PathLike) else self.name
        try:
            entry = known.images.entries[known.index(name)]
            strokes = checked_strokes(self.strokes, known.class_names, (entry.height, entry.width))
        except (TypeError, ValueError) as error:
            raise type(error)(f"label: {error}") from None
        return replace(self, name=entry.name, strokes=strokes)

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        labels = (*overrides.labels, Labelling(self.step, self.name, self.strokes))
        return self._learnt_from(self.name, replace(overrides, labels=labels, undone=()), recipe)

    @cached_property
    def _json(self) -> str:
        """Made once, since a run may have millions of points, and is saved again and again."""
        return json.dumps(self.strokes, separators=(",", ":"))

    @property
    def arguments(self) -> Mapping[str, Any]:
        return {"name": self.name, "strokes": self.strokes}

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"arguments": {"name": self.name, "strokes": self._json}}

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(arguments["name"], json.loads(arguments["strokes"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def call(self, write: Write) -> str:
        count = len(self.strokes)
        return f"label({self.name!r}, {count:,} stroke{'s' * (count != 1)})"

    def __repr__(self) -> str:
        return f"Edit(step={self.step}, {self})"

    def script_line(self, recipe: Recipe, write: Write) -> str:
        strokes = [(value, radius, list(points)) for value, radius, points in self.strokes]
        return f"run.label({self.name!r}, {strokes!r})"


class UndoLabel(_OfLabels):
    action = "undo_label"

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        if not (labels := overrides.labels):
            raise ValueError("There is no label to undo.")
        undone = (*overrides.undone, labels[-1])
        overrides = replace(overrides, labels=labels[:-1], undone=undone)
        return self._learnt_from(labels[-1].name, overrides, recipe)


class RedoLabel(_OfLabels):
    action = "redo_label"

    def new_overrides(self, overrides: Overrides, recipe: Recipe) -> Overrides:
        if not (undone := overrides.undone):
            raise ValueError("There is no label to redo: none was undone since the last was made.")
        labels = (*overrides.labels, undone[-1]._replace(step=self.step))
        overrides = replace(overrides, labels=labels, undone=undone[:-1])
        return self._learnt_from(labels[-1].name, overrides, recipe)


def relabelling(labels: Sequence[Labelling], wanted: Sequence[Labelling]) -> list[Edit]:
    """Return the edits that turn some labels into others."""
    kept = common_start(labels, wanted)
    undoing: list[Edit] = [UndoLabel()] * (len(labels) - kept)
    return undoing + [Label(name, strokes) for _, name, strokes in wanted[kept:]]
