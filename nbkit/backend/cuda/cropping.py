"""Steps that cut their own batches, several of them for each call from the host.

The host sends a table with a row for each step: the optimizers' settings, and the windows. A cursor
on the device picks the row, so the same graph serves every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nbkit.backend.buffer import ALIGNMENT, Array, aligned
from nbkit.backend.cropping import Cropping
from nbkit.backend.cuda.branches import CudaGraph
from nbkit.backend.cuda.launcher import Launch
from nbkit.backend.cuda.runtime import Gpu, GraphLaunch
from nbkit.backend.cuda.sources import CROPPING, THREADS
from nbkit.base import random

Segments = Sequence[Callable[[], None]]

MOST_STEPS, MOST_FLOATS = 64, 2**18
"""Limits on a table."""
STEPS_IN_GRAPH, NODES_IN_GRAPH = 8, 512
"""Limits on a graph of several steps."""


class Cropper:
    def __init__(self, gpu: Gpu, settings: Array, report: Array, cropping: Cropping) -> None:
        self._gpu, self._settings_size, self._report_size = gpu, settings.size, report.size
        x, y = cropping.x, cropping.y
        self._crops_at = aligned(settings.size)
        self._row_size = self._crops_at + 2 * len(x) * cropping.words
        self.most_steps = min(max(MOST_FLOATS // self._row_size, 1), MOST_STEPS)
        self.table = gpu.zeros(ALIGNMENT + self.most_steps * self._row_size)
        """The cursor, and then the rows."""
        self.reports = gpu.zeros(self.most_steps * report.size)
        cursor, rows = self.table[:1], self.table[ALIGNMENT:]
        row = rows, self._row_size, settings, settings.size, self._crops_at, cropping.words
        noise = gpu.upload(random.quantiles()), int(random.Purpose.NOISE), cropping.first_sample
        sides = [value for a in (x, y) for value in (a, a.size // len(a), *a.shape[-3:])]
        grid = len(x), min(-(-max(x.size, y.size) // (2 * THREADS * len(x))), 1024), 2
        arguments = cursor, *row, gpu.upload(cropping.ranges), *noise, *sides
        self._begin = Launch(gpu, CROPPING, "begin_step", grid, THREADS, *arguments)
        arguments = cursor, report, self.reports, report.size
        self._end = Launch(gpu, CROPPING, "end_step", (1,), THREADS, *arguments)
        self._segments: Segments = ()
        self._graphs: dict[int, CudaGraph] = {}
        """For `_segments`, by their number of steps, the longest first."""

    def start(
        self, segments: Segments, settings: list[list[float]], windows: np.ndarray, pinned: Array
    ) -> Array:
        """Start steps, with `pinned` as the host's side of the table. Return their reports."""
        gpu, count = self._gpu, len(settings)
        table = pinned[: ALIGNMENT + count * self._row_size]
        rows = table[ALIGNMENT:].reshape(count, -1)
        table[0], rows[:, : self._settings_size] = 0, settings
        rows[:, self._crops_at :].view(np.int64)[...] = windows.reshape(count, -1)
        gpu.copy(self.table, table, gpu.stream)
        if segments is not self._segments:
            self._segments, self._graphs = segments, self._capture(segments)
        left = count
        for steps, graph in self._graphs.items():
            times, left = divmod(left, steps)
            for _ in range(times):
                graph()
        step: Segments = self._begin, *segments, self._end
        for work in [*step] * left:
            work()
        return self.reports[: count * self._report_size]

    def _capture(self, segments: Segments) -> dict[int, CudaGraph]:
        """Return graphs of whole steps, unless Python has to run within a step."""
        if len(segments) != 1 or not isinstance(segments[0], CudaGraph):
            return {}
        (nodes,) = segments[0].parts
        step = [GraphLaunch(self._begin)], nodes, [GraphLaunch(self._end)]
        most = min(max(NODES_IN_GRAPH // len(nodes), 1), STEPS_IN_GRAPH)
        return {steps: CudaGraph(self._gpu, step * steps) for steps in dict.fromkeys([most, 1])}
