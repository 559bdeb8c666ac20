"""Gives a run the edits that browsers send: in order, and once however often each arrives."""

from __future__ import annotations

import secrets
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbkit.batches.label_set import LabelSet
from nbkit.images import strokes
from nbkit.painting.sight import corners, find_plane
from nbkit.painting.stacks import SliceStack, places_in
from nbkit.run.control import commands
from nbkit.run.control.view import RunView
from nbkit.run.state.edits import Edit
from nbkit.run.state.label_edits import Label, RedoLabel, UndoLabel

_deliveries = weakref.WeakKeyDictionary[RunView, "Delivery"]()


class Delivery:
    """What has reached one run from any of its panels."""

    def __init__(self, view: RunView) -> None:
        self.token = secrets.token_hex(8)
        self._done: set[str] = set()
        self._earlier = dict(enumerate(view.status.edits))
        """The run's edits from before this object, such as those of a kernel that was killed."""
        self._first_count = len(self._earlier)
        self._lock = threading.Lock()

    @classmethod
    def of(cls, view: RunView) -> Delivery:
        return _deliveries.setdefault(view, cls(view))

    def take(
        self,
        view: RunView,
        label_set: LabelSet,
        stacks: Sequence[SliceStack],
        request: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Make a request's edits, and return the ids of those that need not be sent again.

        If the last one is an undo or a redo, the reply says where it has `changed` the labels.
        """
        reply: dict[str, Any] = {"done": []}
        with self._lock:
            if (after := request.get("after")) and after not in self._done:
                return reply
            for sent in request["edits"]:
                count = len(view.status.edits)
                reply.pop("changed", None)
                try:
                    is_new = sent["id"] not in self._done
                    edit = _as_edit(sent, view, label_set, stacks) if is_new else None
                    token, known = sent["made"]
                    if edit and not self._is_earlier(edit, token, known, len(request["edits"])):
                        view.call(commands.Paint(edit))
                        if not isinstance(edit, Label):
                            now = view.overrides
                            moved = now.undone if isinstance(edit, UndoLabel) else now.labels
                            reply["changed"] = _place(moved[-1], label_set, stacks)
                except Exception as error:
                    is_wrong = isinstance(error, ValueError | TypeError | LookupError)
                    is_made = len(view.status.edits) > count
                    if not is_made and (isinstance(error, OSError) or not is_wrong):
                        return reply | {"problem": str(error)}
                    reply["refused"] = str(error)
                self._done.add(sent["id"])
                reply["done"].append(sent["id"])
        return reply

    def _is_earlier(self, edit: Edit, token: str, count: int, resent: int) -> bool:
        """Return whether an earlier kernel has made an edit, but could not say so.

        It was drawn when that kernel's run had `count` edits, and is one of `resent` that wait.
        """
        if isinstance(edit, Label):  # A run that has taken the labels from a file has fewer edits.
            count = min(count, self._first_count - resent)
        for position, earlier in self._earlier.items() if token != self.token else ():
            if position >= count and replace(earlier, step=edit.step) == edit:
                del self._earlier[position]
                return True
        return False


def _place(
    labelling: strokes.Labelling, label_set: LabelSet, stacks: Sequence[SliceStack]
) -> dict[str, Any]:
    """Return the stack, the slice and the box of a labelling's last stroke."""
    position, number = places_in(stacks)[label_set.index(labelling.name)]
    box = labelling.strokes[-1].box((stacks[position].height, stacks[position].width))
    return {"stack": position, "slice": number, "box": corners(box)}


def _as_edit(
    sent: Mapping[str, Any], view: RunView, label_set: LabelSet, stacks: Sequence[SliceStack]
) -> Edit | None:
    """Return the edit for a browser's message, or None if it would change nothing."""
    if sent["kind"] == "undo":
        return UndoLabel() if view.overrides.labels else None
    if sent["kind"] == "redo":
        return RedoLabel() if view.overrides.undone else None
    stack, number = find_plane(sent["plane"], stacks)
    points = tuple((float(y), float(x)) for y, x in sent["points"])
    stroke = strokes.Stroke(sent["value"], float(sent["radius"]), points)
    if next(strokes.spans(stroke, stroke.box((stack.height, stack.width))), None) is None:
        return None
    return Label(label_set.images.entries[stack.planes[number]].name, (stroke,))
