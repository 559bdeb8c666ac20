"""Copies between host and GPU that overlap training."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbkit.backend.buffer import Array
from nbkit.backend.cuda.cropping import Cropper, Segments
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.device import Ring, StepChannel

CALLS_IN_FLIGHT = 4
"""How far the host may run ahead."""


def keep_until_done(owner: object, gpu: Gpu, events: Sequence[Any], *memory: object) -> None:
    """CuPy would hand memory out again as soon as `owner` dies, with copies still under way."""

    def drain(memory: object) -> None:
        for event in events:
            gpu.wait(event)

    weakref.finalize(owner, drain, memory).atexit = False


class CudaRing(Ring):
    """A ring whose slots have a pinned host side, a device side, and an event for each direction.

    *Copied*: the batch has reached the device, so it may be read and the host side refilled.
    *Consumed*: it has been read, so the device side may be overwritten.
    """

    def __init__(self, gpu: Gpu, slots: int, nbytes: int) -> None:
        self._gpu = gpu
        self._stream = gpu.new_stream()
        self._hosts = [gpu.pinned(nbytes) for _ in range(slots)]
        self._devices = [gpu.zeros(nbytes, "uint8") for _ in range(slots)]
        gpu.wait(gpu.stream)  # They are zeroed on that stream, and filled on ours.
        self._copied = [gpu.new_event(sleep=True) for _ in range(slots)]
        self._consumed = [gpu.new_event(sleep=True) for _ in range(slots)]
        self._unread = [False] * slots
        keep_until_done(self, gpu, self._copied + self._consumed, self._hosts, self._devices)

    def host(self, slot: int) -> np.ndarray:
        return self._hosts[slot]

    def claim(self, slot: int) -> None:
        self._gpu.wait(self._copied[slot])

    def submit(self, slot: int, nbytes: int) -> None:
        gpu = self._gpu
        with gpu.selected():
            gpu.hold_until(self._stream, self._consumed[slot])
            gpu.copy(self._devices[slot], self._hosts[slot][:nbytes], self._stream)
            gpu.record(self._copied[slot], self._stream)
        self._unread[slot] = True

    def deliver(self, slot: int, dest: Array) -> None:
        gpu = self._gpu
        if not gpu.owns(dest):
            raise TypeError(f"dest must be a CuPy array on GPU {gpu.index}, not {type(dest)}.")
        with gpu.selected():
            stream = (
                gpu.current_stream()
            )  # The reader's own, so that its next kernel sees the batch.
            gpu.hold_until(stream, self._copied[slot])
            gpu.copy(dest, self._devices[slot][: dest.nbytes], stream)
            gpu.record(self._consumed[slot], stream)
        self._unread[slot] = False

    def wait(self) -> None:
        for event in self._copied + self._consumed:
            self._gpu.wait(event)

    def device_state(self, slot: int) -> str:
        if not self._gpu.is_done(self._copied[slot]):
            return "copying"
        return (
            "holding"
            if self._unread[slot] or not self._gpu.is_done(self._consumed[slot])
            else "free"
        )


class CudaChannel(StepChannel):
    """Carries settings to the GPU and reports back, in pinned memory for each call in flight."""

    def __init__(self, gpu: Gpu, settings: Array, report: Array, cropper: Cropper | None) -> None:
        self._gpu, self._cropper = gpu, cropper
        self._settings, self._report = settings, report
        self.most_cropped = cropper.most_steps if cropper else 0
        self._outgoing, self._incoming = (
            gpu.pinned(CALLS_IN_FLIGHT * array.nbytes).view(np.float32).reshape(CALLS_IN_FLIGHT, -1)
            for array in ((cropper.table, cropper.reports) if cropper else (settings, report))
        )
        self._done = [gpu.new_event(sleep=False) for _ in range(CALLS_IN_FLIGHT)]
        self._waiting: deque[tuple[Any, np.ndarray]] = deque()
        self._turn = 0
        keep_until_done(self, gpu, self._done, self._outgoing, self._incoming)

    def start(
        self, segments: Segments, settings: list[list[float]], windows: np.ndarray | None
    ) -> None:
        assert len(self._waiting) < CALLS_IN_FLIGHT, "collect must be called after each start"
        gpu, outgoing, reports = self._gpu, self._outgoing[self._turn], self._report
        if self._cropper and windows is not None:
            reports = self._cropper.start(segments, settings, windows, outgoing)
        else:
            outgoing = outgoing[: self._settings.size]
            (outgoing[:],) = settings
            gpu.copy(self._settings, outgoing, gpu.stream)
            for segment in segments:
                segment()
        incoming = self._incoming[self._turn, : reports.size].reshape(len(settings), -1)
        gpu.copy(incoming, reports, gpu.stream)
        gpu.record(self._done[self._turn], gpu.stream)
        self._waiting.append((self._done[self._turn], incoming))
        self._turn = (self._turn + 1) % CALLS_IN_FLIGHT

    def collect(self, wait: bool) -> list[list[float]]:
        reports = []
        while self._waiting:
            event, incoming = self._waiting[0]
            if wait or len(self._waiting) == CALLS_IN_FLIGHT:
                self._gpu.wait(event)
            elif not self._gpu.is_done(event):
                break
            reports += incoming.tolist()
            self._waiting.popleft()
        return reports


class Download:
    """An array as the work asked for so far will leave it. Calling this waits for it."""

    def __init__(self, gpu: Gpu, array: Array) -> None:
        self._gpu = gpu
        self._host = gpu.pinned(array.nbytes).view(array.dtype).reshape(array.shape)
        self._done = gpu.new_event(sleep=True)
        gpu.copy(self._host, array, gpu.stream)
        gpu.record(self._done, gpu.stream)
        keep_until_done(self, gpu, [self._done], self._host)

    def __call__(self) -> np.ndarray:
        self._gpu.wait(self._done)
        return self._host.copy()
