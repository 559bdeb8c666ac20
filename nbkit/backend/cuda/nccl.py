"""Sums over several GPUs with NCCL.

NCCL's own all-reduce adds in an order that depends on how the cards are wired, so a run that
moved to other workers would change by rounding. Here each rank is sent one piece of every
rank's array, adds those in the ranks' order, and gives all the others the result. That moves as
many bytes as a ring does.

A call on a blocking communicator can wait for a lost rank for good, and it is not safe to abort one
while a call is under way. CuPy's binding makes no other kind, so this uses NVIDIA's, nccl4py.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nbkit.backend import elementwise
from nbkit.backend.buffer import Array, Buffer
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.device import Communicator, CommunicatorError, Device

JOIN_SECONDS = 60.0
WATCH_SECONDS = 0.05
"""How often the communicator is asked for errors while the ranks wait for their GPUs."""


class Nccl(Communicator):
    """Holds a lock around each call to NCCL, none of which blocks. A thread of its own aborts."""

    def __init__(self, device: Device, gpu: Gpu, unique_id: bytes, rank: int, ranks: int) -> None:
        self._device, self._gpu, self._nccl, self._ranks = device, gpu, gpu.nccl, ranks
        self._calling, self._ended, self._reason = threading.Lock(), threading.Event(), ""
        self._config = self._nccl.Config()
        self._config.blocking = 0
        with self._call():
            self._communicator = self._nccl.comm_init_rank_config(
                ranks, bytearray(unique_id), rank, self._config.ptr
            )
        threading.Thread(target=self._watch, name="nbkit-nccl", daemon=True).start()

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self._calling, self._gpu.selected():
            self.check()
            try:
                yield
            except self._nccl.NCCLError as error:
                self._end(f"NCCL failed: {error}")
                raise CommunicatorError(self._reason) from error

    def _is_busy(self) -> bool:
        with self._call():
            state = self._nccl.comm_get_async_error(self._communicator)
            self._nccl.check_status(state)
        return bool(state == self._nccl.Result.InProgress)

    def _watch(self) -> None:
        with suppress(CommunicatorError):
            while not self._ended.wait(WATCH_SECONDS):
                self._is_busy()
        with self._calling, self._gpu.selected(), suppress(self._nccl.NCCLError):
            self._nccl.comm_abort(self._communicator)

    def wait_until_joined(self) -> None:
        deadline = time.monotonic() + JOIN_SECONDS
        while self._is_busy():
            if time.monotonic() > deadline:
                self._end(f"NCCL could not connect the GPUs within {JOIN_SECONDS:g} s.")
            time.sleep(0.001)

    @contextmanager
    def _group(self) -> Iterator[None]:
        """Make some calls together, and return once their work is on the stream."""
        with self._call():
            self._nccl.group_start()
            try:
                yield
            finally:  # An open group would swallow this thread's later calls.
                self._nccl.group_end()
        while self._is_busy():
            time.sleep(0)

    def all_reduce(self, array: Array) -> Callable[[], None]:
        gpu, nccl, communicator = self._gpu, self._nccl, self._communicator
        size, stream = array.size // self._ranks, gpu.stream.ptr
        pieces, floats = array.reshape(self._ranks, size), nccl.DataType.Float32
        received = gpu.zeros(array.size).reshape(self._ranks, size)
        total, *others = (Buffer.of(received[rank]) for rank in range(self._ranks))
        add = self._device.compile([elementwise.accumulate(other, total) for other in others])

        def start() -> None:
            with self._group():
                for peer in range(self._ranks):
                    nccl.send(gpu.address(pieces[peer]), size, floats, peer, communicator, stream)
                    nccl.recv(gpu.address(received[peer]), size, floats, peer, communicator, stream)
            add()
            with self._group():
                summed, whole = gpu.address(received), gpu.address(array)
                nccl.all_gather(summed, whole, size, floats, communicator, stream)

        return start

    def _end(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._ended.set()

    def check(self) -> None:
        if self._ended.is_set():
            raise CommunicatorError(self._reason)

    def abort(self) -> None:
        self._end("NCCL was stopped.")
