"""cuDNN for the large products, inside our CUDA graphs and on CuPy's memory.

A call that cuDNN refuses, or whose results differ from our own kernel's, stays with that kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from nbkit.backend import ops
from nbkit.backend.buffer import BFLOAT16
from nbkit.backend.cuda.cudnn import calls, trial
from nbkit.backend.cuda.cudnn.frontend import Handle
from nbkit.backend.cuda.cudnn.rewriting import Rewriter
from nbkit.backend.cuda.launches import Launches, Work, in_turn
from nbkit.backend.cuda.runtime import Gpu

USED, REFUSED, DIFFERED = "cuDNN", "nbkit, as cuDNN refused", "nbkit, as cuDNN differed"
MOST_VERDICTS = 4096


class Verdict(NamedTuple):
    kernels: str
    """One of the three above."""
    reason: str = ""
    graph: Any = None
    workspace_bytes: int = 0


class Cudnn:
    """The calls that have been tried on a GPU. `package` is what `frontend.load` returns."""

    def __init__(self, package: Any, gpu: Gpu, tf32: bool) -> None:
        self.gpu, self.handle, self._tf32 = gpu, Handle(package, gpu), tf32
        self.fewest_flop: float = calls.FEWEST_FLOP
        self.verdicts: dict[calls.CudnnCall, Verdict] = {}
        self.trials = 0
        self._agreed: dict[calls.CudnnCall, bool] = {}
        """For each call without its sizes, whether all trials agreed."""

    def prepare(self, operations: Sequence[ops.Op]) -> list[ops.Op]:
        """Return a plan's operations with cuDNN's calls, of which the new ones are tried first.

        A trial takes longer than a prediction, so predictions try each layer at one size only.
        """
        before, rewriter = self.trials, Rewriter(self.gpu)
        trains = any(isinstance(op, ops.WeightGradient) for op in operations)
        for op in operations:
            match self._chosen(op, at_each_size=trains):
                case offer, Verdict(kernels, _, graph, nbytes) if kernels == USED:
                    rewriter.add_call(op, offer, graph=graph, workspace_bytes=nbytes)
                case _:
                    rewriter.add(op)
        if self.trials > before:
            with self.gpu.recording:  # Freeing waits for the whole device, which breaks a capture.
                self.gpu.release()
        return rewriter.result()

    def kernels_of(self, op: ops.Op) -> str:
        """Return whose kernels run an operation, or nothing if it is not for cuDNN."""
        if isinstance(op, calls.CudnnOp):
            return USED
        return chosen[1].kernels if (chosen := self._chosen(op)) else ""

    def _chosen(self, op: ops.Op, at_each_size: bool = True) -> tuple[ops.Op, Verdict] | None:
        """Return the first offer that cuDNN takes, or else the last, with its verdict."""
        if not calls.suits(op, self.fewest_flop, self.handle.version):
            return None
        offers = calls.offers(op)
        # A buffer that has no memory yet will be aligned.
        operands = calls.translate(offers[0])[0].operands
        if any(b.storage.array is not None and self.gpu.address(b.array) % 16 for b in operands):
            return None
        for offer in offers:
            if (verdict := self.tried(offer, at_each_size)).kernels == USED:
                break
        return offer, verdict

    def tried(self, op: ops.Op, at_each_size: bool = True) -> Verdict:
        """Return the verdict on one of an operation's offers, however small."""
        if known := self.verdicts.get(call := calls.translate(op)[0].call):
            return known
        with self.gpu.recording, self.gpu.active():
            if call not in self.verdicts:
                if len(self.verdicts) >= MOST_VERDICTS:
                    del self.verdicts[next(iter(self.verdicts))]
                self.verdicts[call] = self._try(op, call, at_each_size)
            return self.verdicts[call]

    def _try(self, op: ops.Op, call: calls.CudnnCall, at_each_size: bool) -> Verdict:
        tensor_cores = self._tf32 or call.outputs[0].dtype == BFLOAT16
        tolerance = trial.TOLERANCE if tensor_cores else trial.FLOAT32_TOLERANCE
        ours, kind = Launches(self.gpu, self._tf32), call.without_sizes()
        try:
            used = Verdict(USED, "", *self.handle.plan(call, tensor_cores))
            theirs = partial(self._alone, CudnnLaunches(self, ours), used)
            if self._agreed.get(kind) and not at_each_size:
                trial.load_kernels(self.gpu, op, theirs)
                return used
            self.trials += 1
            difference = trial.find_difference(self.gpu, op, ours, theirs, tolerance)
        except MemoryError:  # The choice must not depend on how much is free.
            raise
        except Exception as error:  # Its own class for an unsupported graph, and else any.
            return Verdict(REFUSED, " ".join(str(error).split())[:300])
        self._agreed[kind] = self._agreed.get(kind, True) and not difference
        return Verdict(DIFFERED, difference) if difference else used

    def _alone(self, launches: CudnnLaunches, verdict: Verdict, op: ops.Op) -> Work:
        """Return cuDNN's work on an offer outside a plan."""
        rewriter = Rewriter(self.gpu)
        rewriter.add_call(op, op, graph=verdict.graph, workspace_bytes=verdict.workspace_bytes)
        parts = rewriter.result()
        for storage in (buffer.storage for part in parts for buffer in part.buffers()):
            if storage.array is None:
                storage.bind(self.gpu.zeros(storage.floats))
        return in_turn(*map(launches.launch, parts))


class CudnnLaunches:
    """Like `Launches`, with one workspace for all of its calls, which run one after another."""

    def __init__(self, cudnn: Cudnn, ours: Launches) -> None:
        self._cudnn, self._ours = cudnn, ours
        self._workspace = cudnn.gpu.zeros(4)

    def launch(self, op: ops.Op) -> Work:
        if not isinstance(op, calls.CudnnOp):
            return self._ours.launch(op)
        gpu = self._cudnn.gpu
        if self._workspace.nbytes < op.workspace_bytes:  # No graph has its address yet.
            self._workspace = gpu.zeros(-(-op.workspace_bytes // 4))

        def execute() -> None:
            addresses = [gpu.address(buffer.array) for buffer in op.operands]
            self._cudnn.handle.execute(op.graph, addresses, gpu.address(self._workspace))

        return execute
