"""What a preset takes from the run that its directory holds, so that it goes on as it began."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nbkit.base import files
from nbkit.batches import manifest
from nbkit.images import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.presets import split
from nbkit.run.io.autosave import latest_in
from nbkit.run.io.checkpoint import Checkpoint


class EarlierRun:
    """The choices in a stored run: its `recipe`, and the settings of its `data`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.recipe: dict[str, Any] = checkpoint.document["recipe"]
        described = [checkpoint.data(role) or {"content": {}} for role in ("data", "validation")]
        self.data: dict[str, Any] = described[0]["content"]
        self._entries = [d["content"].get("images", {}).get("entries", []) for d in described]
        is_deep = np.size(self.data.get("size")) == 3
        self.along: str | None = self.data.get("along", "Z") if is_deep else None
        """The axis of its volumes, if it takes any."""
        self._targets = [d["content"].get("targets", {}).get("entries", []) for d in described]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> EarlierRun | None:
        """Return the run in the `directory` among these arguments of `Run`, if there is one."""
        directory = options.get("directory")
        stored = None if directory is None else latest_in(files.as_path("directory", directory))
        return None if stored is None else cls(stored)

    def with_its_unlabelled(self, pairs: ImageSet) -> ImageSet:
        """Return the pairs with those targets marked that the run has marked as unlabelled."""
        marked = [entry for side in self._targets for entry in side if entry[8:9] == [True]]
        if not marked or pairs.targets is None:
            return pairs
        known = {(digest, page) for _, digest, page, *_ in marked}
        now = enumerate(manifest.content_of(pairs.targets)["entries"])
        return pairs.with_unlabelled([i for i, (_, *own) in now if tuple(own[:2]) in known])

    def parts(
        self, images: ImageSet, spare: Collection[Entry], holds_out: bool
    ) -> tuple[ImageSet, ImageSet | None] | None:
        """Return the images that it trains on and holds out, or None if these are other images.

        The run may have left out any of the `spare` ones. Unless it `holds_out` some of them, its
        validation is another set.
        """
        entries, sides = images.entries, [self._entries[0], self._entries[1] * holds_out]
        train, held = ({name for name, *_ in side} for side in sides)
        if held and train == held and sides[1][0][9:]:  # It has cut each image in two.
            with suppress(ValueError):
                return _region(images, sides[0][0]), _region(images, sides[1][0])
        roles = [e.name in held if e.name in train or e.name in held else None for e in entries]
        if sum(role is not None for role in roles) < len(train | held):
            roles = _roles_by_content(images, sides)
        left_out = [entry for entry, role in zip(entries, roles, strict=True) if role is None]
        if False not in roles or not all(entry in spare for entry in left_out):
            return None
        used = [index for index, role in enumerate(roles) if role is not None]
        places = [place for place, index in enumerate(used) if roles[index]]
        return split.parts(images[used] if left_out else images, places)


def _region(images: ImageSet, stored: list[Any]) -> ImageSet:
    """Return the part of some images that a stored entry covers. Raise if they are too small."""
    height, width, top, left = *stored[3:5], *stored[9:11]
    top, left = top - (images.entries[0].top or 0), left - images.entries[0].left
    return images.region((top, top + height), (left, left + width))


def _roles_by_content(images: ImageSet, sides: list[list[Any]]) -> list[bool | None]:
    """Return whether each image is held out, or None if it is unknown, whatever its name."""
    waiting = defaultdict[tuple[Any, ...], list[bool]](list)
    for is_held, side in enumerate(sides):
        for _, *content in side:
            waiting[tuple(content)].append(bool(is_held))
    now = (waiting[tuple(content)] for _, *content in manifest.content_of(images)["entries"])
    return [roles.pop(0) if roles else None for roles in now]
