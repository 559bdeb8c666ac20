"""Sums over several GPUs with NCCL.

NCCL's own all-reduce adds in an order that depends on how the cards are wired, so a run that
moved to other workers would change by rounding. Here each rank is sent one piece of every
rank's array, adds those in the ranks' order, and gives all the others the result. That moves as
many bytes as a ring does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from nbkit.backend import elementwise
from nbkit.backend.buffer import Array, Buffer
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.device import Communicator, Device


class Nccl(Communicator):
    def __init__(self, device: Device, gpu: Gpu, unique_id: bytes, rank: int, ranks: int) -> None:
        self._device, self._gpu = device, gpu
        self._rank, self._ranks = rank, ranks
        self._aborted = False
        self._using = threading.Lock()
        with gpu.selected():
            self._communicator = gpu.nccl.NcclCommunicator(ranks, unique_id, rank)

    def all_reduce(self, array: Array) -> Callable[[], None]:
        gpu, nccl, communicator = self._gpu, self._gpu.nccl, self._communicator
        size, stream = array.size // self._ranks, gpu.stream.ptr
        pieces = array.reshape(self._ranks, size)
        received = gpu.zeros(array.size).reshape(self._ranks, size)
        total, *others = (Buffer.of(received[rank]) for rank in range(self._ranks))
        add = self._device.compile([elementwise.accumulate(other, total) for other in others])

        def start() -> None:
            with self._using:
                if self._aborted:  # The communicator has been freed.
                    return
                nccl.groupStart()
                for peer in range(self._ranks):
                    ours, theirs = gpu.address(pieces[peer]), gpu.address(received[peer])
                    communicator.send(ours, size, nccl.NCCL_FLOAT32, peer, stream)
                    communicator.recv(theirs, size, nccl.NCCL_FLOAT32, peer, stream)
                nccl.groupEnd()
                add()
                summed, whole = gpu.address(received), gpu.address(array)
                communicator.allGather(summed, whole, size, nccl.NCCL_FLOAT32, stream)

        return start

    def abort(self) -> None:
        if self._aborted:
            return
        self._aborted = True
        # A call that still holds the lock after this long is stuck in NCCL, and aborting frees it.
        held = self._using.acquire(timeout=1)
        with self._gpu.selected():
            self._communicator.abort()
        if held:
            self._using.release()
