"""The images that can be painted on, as stacks of slices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nbkit.images import ImageSet
from nbkit.images.sets.names import split_page


class SliceStack(NamedTuple):
    """What the slice slider goes through. A single image is a stack of one."""

    name: str
    planes: list[int]
    """The slices' positions among the images."""
    height: int
    width: int
    channels: int

    def described(self) -> dict[str, object]:
        sizes = {"height": self.height, "width": self.width}
        return {"name": self.name, "count": len(self.planes), **sizes}


def places_in(stacks: Sequence[SliceStack]) -> dict[int, tuple[int, int]]:
    """Return for each image the positions of its stack, and of the image in that."""
    return {
        index: (position, number)
        for position, stack in enumerate(stacks)
        for number, index in enumerate(stack.planes)
    }


def stacks_of(images: ImageSet, along: str | None) -> list[SliceStack]:
    """Return the volumes `along` an axis or, without one, each file's slices of one size."""
    entries = images.entries

    def kind(index: int) -> tuple[object, ...]:
        entry = entries[index]
        return split_page(entry.name)[0], entry.height, entry.width, entry.channels

    files = [list(group) for _, group in itertools.groupby(range(len(entries)), kind)]
    whole = {tuple(planes) for planes in files}
    stacks = []
    for planes in images.volumes(along) if along else files:
        first = entries[planes[0]]
        name = split_page(first.name)[0] if planes[1:] and tuple(planes) in whole else first.name
        stacks.append(SliceStack(name, planes, first.height, first.width, first.channels))
    return stacks
