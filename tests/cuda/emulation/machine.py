"""A pretend GPU: its memory, and streams whose work is put off until something waits for it."""

import os
import threading
import weakref
from collections import Counter, deque

import numpy as np


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class Allocation:
    """Fresh memory holds NaN. Work in a queue keeps `bytes`, so this dies with its last array."""

    def __init__(self, nbytes, device):
        self.bytes, self.device = np.full(max(nbytes, 1), 0xFF, np.uint8), device
        self.start = self.bytes.ctypes.data


class Queue:
    def __init__(self, device):
        self.device, self.work, self.finished, self.captured = device, deque(), 0, None

    def position(self):
        return self.finished + len(self.work)

    def run_until(self, position):
        while self.finished < position:
            self.work.popleft()()
            self.finished += 1


class Machine:
    def __init__(self, capability=90, memory=2**31, gpus=1, falling=False):
        self.capability, self.memory, self.gpus, self.falling = capability, memory, gpus, falling
        self.bus_id = f"{os.getpid()}"
        self.lock = threading.RLock()
        self.calls = Counter()
        """How often each kind of thing was asked for, by (what, the thread's name)."""
        self.allocations = weakref.WeakValueDictionary()
        self.queues = {}
        self.local = threading.local()

    def count(self, what):
        self.calls[what, threading.current_thread().name] += 1

    def stack(self, name):
        return self.local.__dict__.setdefault(name, [])

    def device(self):
        return (self.stack("devices") or [0])[-1]

    def used(self):
        with self.lock:
            return sum(
                a.bytes.size for a in list(self.allocations.values()) if a.device is not None
            )

    def allocate(self, nbytes, pinned=False):
        self.count("allocate")
        with self.lock:
            if not pinned and self.used() + nbytes > self.memory:
                raise OutOfMemoryError(nbytes)
            allocation = Allocation(nbytes, None if pinned else self.device())
            self.allocations[allocation.start] = allocation
        return allocation

    def find(self, address, nbytes=1):
        """The live allocation that holds these bytes, or None for ordinary host memory."""
        with self.lock:
            for allocation in list(self.allocations.values()):
                if 0 <= address - allocation.start < allocation.bytes.size:
                    if address + nbytes > allocation.start + allocation.bytes.size:
                        raise CUDARuntimeError("cudaErrorInvalidValue: past an allocation's end")
                    return allocation
        return None

    def submit(self, queue, work, allocations=()):
        """Captured work keeps only addresses, as a real graph does."""
        if queue.device != self.device() or any(
            a.device not in (None, queue.device) for a in allocations
        ):
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle: not on the current device")
        if queue.captured is not None:
            queue.captured.append((work, [weakref.ref(a) for a in allocations]))
        else:
            kept = [a.bytes for a in allocations]
            with self.lock:
                queue.work.append(lambda: (work(), kept))

    def wait(self, queue, position=None):
        if queue.captured is not None:
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")
        with self.lock:
            queue.run_until(queue.position() if position is None else position)
