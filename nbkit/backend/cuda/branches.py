"""Arranges a segment's launches on the two branches of a graph.

Nothing needs a weight's gradient until the update, so those go on a side branch, and fill the
multiprocessors that the main branch's small products leave idle.
"""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.backend import ops
from nbkit.backend.cuda.cudnn import Cudnn, CudnnLaunches
from nbkit.backend.cuda.launches import Launches
from nbkit.backend.cuda.runtime import Gpu, GraphLaunch


class CudaGraph:
    """Calling this starts a CUDA graph. It keeps the nodes, which keep the memory that it uses."""

    def __init__(self, gpu: Gpu, parts: Sequence[Sequence[GraphLaunch]]) -> None:
        self.parts, self._replay = parts, gpu.capture(parts)

    def __call__(self) -> None:
        self._replay()


def arrange(
    gpu: Gpu, operations: list[ops.Op], tf32: bool, cudnn: Cudnn | None = None
) -> list[GraphLaunch]:
    """Return a node for each operation. They give the result of running those in order."""
    ours = Launches(gpu, tf32), Launches(gpu, tf32)
    main, side = (CudnnLaunches(cudnn, each).launch if cudnn else each.launch for each in ours)
    nodes: list[GraphLaunch] = []
    running: dict[int, ops.Op] = {}  # On the side branch, and not yet waited for.
    last_main = None

    for index, op in enumerate(operations):
        if op.is_weight_gradient and last_main is not None:
            nodes.append(GraphLaunch(side(op), True, last_main))
            running[index] = op
            continue
        conflicts = (
            at
            for at, other in reversed(running.items())
            if gpu.overlap(op.outputs(), other.buffers())
            or gpu.overlap(op.buffers(), other.outputs())
        )
        if (after := next(conflicts, None)) is not None:
            running = {at: other for at, other in running.items() if at > after}
        nodes.append(GraphLaunch(main(op), False, after))
        last_main = index
    return nodes
