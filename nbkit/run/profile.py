"""Where a step's time goes."""

from __future__ import annotations

import html
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nbkit.backend import Device, Plan, Program, ops

REPEATS = 7


class Timing(NamedTuple):
    """`layer` is empty for an operation that uses no layer's parameters."""

    layer: str
    operation: str
    milliseconds: float
    gflops: float | None


@dataclass(frozen=True, repr=False)
class Profile:
    """Each operation timed alone, in the order of a step. Within a step some overlap."""

    rows: tuple[Timing, ...]

    def _table(self) -> list[tuple[str, str, str, str]]:
        cells = [
            (*row[:2], f"{row.milliseconds:.3f}", f"{row.gflops:.0f}" if row.gflops else "")
            for row in self.rows
        ]
        total = sum(row.milliseconds for row in self.rows)
        return [("Layer", "Operation", "ms", "GFLOP/s"), *cells, ("", "all", f"{total:.3f}", "")]

    def __repr__(self) -> str:
        width = max(len(row[0]) for row in self._table())
        return "\n".join(
            f"{a:{width}}  {b:20} {c:>8} {d:>8}".rstrip() for a, b, c, d in self._table()
        )

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def flop(op: ops.Op) -> int:
    """Of a direct convolution, padding included."""
    if isinstance(op, ops.Convolve):
        return 2 * op.weight.size * math.prod((op.x if op.transposed else op.out).shape[:3])
    if isinstance(op, ops.WeightGradient):
        return 2 * op.out.size * math.prod(op.features.shape[:3])
    return 0


def measure(
    program: Program, device: Device, owners: Mapping[int, str], finish: Callable[[], object]
) -> Profile:
    """`owners` names layers by the addresses of parameters and gradients. It changes state."""
    rows, backward = [], False
    for op in program.operations:
        alone, times = Plan(), []
        alone.add(op)
        compiled = alone.compile(device)
        for _ in range(REPEATS):
            start = time.perf_counter()
            compiled.run()
            finish()
            times.append(time.perf_counter() - start)
        seconds = statistics.median(times)
        backward |= isinstance(op, ops.WeightGradient)
        whole = isinstance(op, ops.Update | ops.SquaredNorm)
        found = (owners.get(device.address(buffer.array)) for buffer in op.buffers())
        layer = "" if whole else next((owner for owner in found if owner), "")
        name = "InputGradient" if backward and isinstance(op, ops.Convolve) else type(op).__name__
        rows.append(Timing(layer, name, 1000 * seconds, flop(op) / seconds / 1e9 or None))
    return Profile(tuple(rows))
