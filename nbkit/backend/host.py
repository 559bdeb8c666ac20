"""What the back ends that work in ordinary memory have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nbkit.backend.buffer import ALIGNMENT
from nbkit.backend.device import Device, Ring, StepChannel


class HostDevice(Device):
    xp = np

    def zeros(self, size: int) -> np.ndarray:
        spare = np.zeros(size + ALIGNMENT, np.float32)
        start = -(spare.ctypes.data // 4) % ALIGNMENT
        return spare[start : start + size]

    def upload(self, dest: np.ndarray, host: np.ndarray) -> None:
        dest[...] = host

    def download(self, array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            return array.copy()
        out[...] = array
        return out

    def ring(self, slots: int, nbytes: int) -> Ring:
        return _HostRing([self.zeros(-(-nbytes // 4)).view(np.uint8) for _ in range(slots)])

    def channel(self, settings: np.ndarray, report: np.ndarray, cropping: object) -> StepChannel:
        return _HostChannel(settings, report)


class _HostRing(Ring):
    def __init__(self, slots: list[np.ndarray]) -> None:
        self._slots = slots

    def host(self, slot: int) -> np.ndarray:
        return self._slots[slot]

    def claim(self, slot: int) -> None:
        pass

    def submit(self, slot: int, nbytes: int) -> None:
        pass

    def deliver(self, slot: int, dest: np.ndarray) -> None:
        if not isinstance(dest, np.ndarray):
            raise TypeError(f"dest must be a NumPy array on this device, not {type(dest)}.")
        # NumPy would release the GIL here, and beside a busy cell it takes 5 ms to get it back.
        dest.reshape(-1).view(np.uint8).data[:] = self._slots[slot].data[: dest.nbytes]

    def wait(self) -> None:
        pass


class _HostChannel(StepChannel):
    def __init__(self, settings: np.ndarray, report: np.ndarray) -> None:
        self._settings = settings
        self._report = report
        self._arrived: list[list[float]] = []

    def start(
        self, segments: Sequence[Callable[[], None]], settings: list[list[float]], windows: object
    ) -> None:
        (self._settings[:],) = settings
        for segment in segments:
            segment()
        self._arrived.append(self._report.tolist())

    def collect(self, wait: bool) -> list[list[float]]:
        arrived, self._arrived = self._arrived, []
        return arrived
