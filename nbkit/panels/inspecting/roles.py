"""Puts the files that a split has divided together again, and says what each slice is used for."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nbkit.batches import Batches, Crops
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.run.engine.overrides import Overrides
from nbkit.run.exclusions import HELD_OUT, is_held_out
from nbkit.run.recipe import Recipe


class Role(NamedTuple):
    """An image's part in a run, before any edit."""

    name: str
    """As `exclude` takes it."""
    has_target: bool = True

    def words(self, overrides: Overrides) -> str:
        if self.name in overrides.all_excluded:
            return "excluded"
        if not (self.has_target or any(each.name == self.name for each in overrides.labels)):
            return "not labelled"
        return "held out" if is_held_out(self.name) else "trained on"


def region_of(entry: Entry) -> Hashable:
    """Return what the slices of one file, or of one region of it, have in common."""
    return entry.origin, entry.top, entry.left


def _used(data: Batches) -> ImageSet:
    images = data.window_cutter.pairs.images if isinstance(data, Crops) else data.image_set
    assert images is not None
    return images


def whole_files(recipe: Recipe) -> tuple[ImageSet, dict[Hashable, Role]]:
    """Return a run's held-out images with the rest of their files, or else its training images.

    Each has its role, by its `region_of` and its page.
    """
    trained = _used(recipe.data)
    shown = trained if recipe.validation is None else _used(recipe.validation)
    files = {entry.origin: entry.origin for entry in shown.entries}
    is_alike = len({(s.mode, s.axes, s.targets is None) for s in (trained, shown)}) == 1
    rows: dict[tuple[Hashable, int], tuple[Entry, Entry]] = {}
    roles: dict[Hashable, Role] = {}
    for images, prefix in (shown, HELD_OUT), (trained, ""):
        for entry, target in zip(images.entries, (images.targets or images).entries, strict=True):
            if entry.origin in files:
                key = region_of(entry), entry.page
                roles[key] = Role(prefix + entry.name, not target.unlabelled)
                if is_alike or images is shown:
                    # The planes of a volume need the same object, even if it was read twice.
                    rows.setdefault(key, (replace(entry, origin=files[entry.origin]), target))
    places = {region: place for place, region in enumerate(dict.fromkeys(r for r, _ in rows))}
    order = sorted(rows, key=lambda key: (places[key[0]], key[1]))
    joined = shown.take([])
    joined.entries = tuple(rows[key][0] for key in order)
    if joined.targets is not None:
        joined.targets.entries = tuple(rows[key][1] for key in order)
    return joined, roles


def summary(words: Sequence[str]) -> str:
    """Return a sentence on which slices have which role, unless they all have the same."""
    spans, first = dict[str, list[str]](), 0
    for role, run in itertools.groupby(words):
        last = first + len(list(run)) - 1
        spans.setdefault(role, []).append(f"{first}–{last}" if last > first else str(first))
        first = last + 1
    parts = (
        f"{role} {', '.join(each[:8])}{', …' * (len(each) > 8)}" for role, each in spans.items()
    )
    return f"Slices: {'; '.join(parts)}." if len(spans) > 1 else ""
