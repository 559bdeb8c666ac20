"""The log of what was changed while a run trained."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbkit.base import checks
from nbkit.run.engine import Engine


@dataclass(frozen=True)
class Edit:
    """A change that was made when `step` steps were done. A `group` of None means all."""

    step: int
    action: str
    group: str | None
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [] if self.group is None else [repr(self.group)]
        parts += [f"{name}={value!r}" for name, value in self.arguments.items()]
        return f"{self.action}({', '.join(parts)})"


def apply(edit: Edit, engine: Engine) -> Edit:
    """Makes the change and gives it back with checked arguments, or raises and changes nothing."""
    names = list(engine.optimizers)
    groups = names if edit.group is None else [checks.choice("group", edit.group, names)]
    if not edit.arguments:
        raise TypeError("set needs something to change, as in set(learning_rate=1e-3).")
    if len(groups) > 1 and set(edit.arguments) != {"rate_scale"}:
        raise ValueError(
            f"This run has several groups: say which, as in set({names[0]!r}, ...). Choose from "
            f"{', '.join(map(repr, names))}. Only rate_scale can be set for all at once."
        )
    changed = {group: engine.optimizers[group].changed(edit.arguments) for group in groups}
    for group, optimizer in changed.items():
        engine.use(group, optimizer)
    checked = {name: getattr(changed[groups[0]], name) for name in edit.arguments}
    return Edit(edit.step, edit.action, edit.group, checked)
