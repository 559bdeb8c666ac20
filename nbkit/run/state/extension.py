"""The edit that makes a run longer than it was planned to be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from typing import Any, Self

from nbkit.base.arguments import changed
from nbkit.run.recipe import Recipe
from nbkit.run.state.edits import EarlyStop, Edit, Optimizers, SetArguments, Write


class Extend(Edit):
    """Holds the stretched schedules themselves, so a stored run does not depend on their making."""

    action = "extend"
    steps: int
    earlier_goal: int | None = None
    """The target that a rewind to before this edit brings back."""
    schedules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By group, the new `schedule` and any `momentum_schedule`."""

    def _settings(self) -> list[SetArguments]:
        return [SetArguments(values, group=group) for group, values in self.schedules.items()]

    def checked(self, recipe: Recipe, optimizers: Optimizers) -> Self:
        settings = (each.checked(recipe, optimizers) for each in self._settings())
        return replace(self, schedules={str(each.group): each.values for each in settings})

    def new_optimizers(self, optimizers: Optimizers) -> Optimizers:
        return {group: changed(optimizers[group], new) for group, new in self.schedules.items()}

    def _written_arguments(self, group: list[str], write: Write) -> list[str]:
        return [f"steps={self.steps}"]

    def script_line(self, recipe: Recipe, write: Write) -> str:
        lines = (f"run.{each.call(write)}" for each in self._settings())
        return "\n".join([f"# The run was extended by {self.steps:,} steps.", *lines])


def stopped_at(edits: Iterable[Edit], step: int) -> bool:
    """Return whether a callback ended training at a step, and no extension has followed."""
    ends = [edit for edit in edits if edit.step == step and isinstance(edit, EarlyStop | Extend)]
    return bool(ends) and isinstance(ends[-1], EarlyStop)
