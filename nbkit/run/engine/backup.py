"""Makes a step of several passes change everything or nothing."""

from __future__ import annotations

from collections.abc import Iterable

from nbkit.backend import Array, Buffer, Device, Plan, elementwise
from nbkit.nn.objective import record_choices


class Backup:
    """Copies of the arrays that a step changes before its last loss is known to be finite."""

    def __init__(self, arrays: Iterable[Array], device: Device) -> None:
        self._pairs = [(Buffer.of(a), Buffer.of(device.zeros(a.size))) for a in arrays if a.size]

    def record_copying(self, plan: Plan) -> None:
        for original, copy in self._pairs:
            plan.add(elementwise.copy(original, copy))

    def record_restoring(self, plan: Plan, halted: Buffer) -> None:
        """Add what puts the copies back if the step has halted."""
        record_choices(plan, halted, [(original, copy, original) for original, copy in self._pairs])

    def restore(self) -> None:
        """Put the copies back, after a step has raised."""
        for original, copy in self._pairs:
            original.storage.array[...] = copy.storage.array
