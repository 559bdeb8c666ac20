"""The courses of a run that rewinds have left behind."""

from __future__ import annotations

import itertools
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from nbkit.run.state.history import without_images
from nbkit.run.state.record import Record

FEWEST_WITH_STATE, MOST_WITH_STATE = 4, 10
BUDGET = 128 * 2**20
"""Bytes for the states of more than the fewest branches."""


class Branch(NamedTuple):
    name: str
    record: Record


def unused_name(name: str, taken: Container[str]) -> str:
    """Return a name as it is or, if that is taken, with the first free number after it."""
    names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)


def add_branch(branches: tuple[Branch, ...], branch: Branch) -> tuple[Branch, ...]:
    """Add an abandoned branch. Only the latest branches keep their last state, and their images."""
    last = branch.record.snapshots[-1:]
    added = (*branches, Branch(branch.name, replace(branch.record, snapshots=last, keyframes={})))
    affordable = BUDGET // max([1, *(snapshot.state.nbytes for snapshot in last)])
    count = min(max(affordable, FEWEST_WITH_STATE), MOST_WITH_STATE)
    older = (
        Branch(name, replace(each, snapshots=(), best=None, history=without_images(each.history)))
        for name, each in added[:-count]
    )
    return (*older, *added[-count:])
