"""The native CPU back end: SIMD kernels on threads, a whole segment in one call."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable

from nbkit.backend.cpu.encode import encode, sizes_and_types
from nbkit.backend.cpu.library import KernelsMissingError, instruction_sets, load
from nbkit.backend.cpu.threads import get_threads
from nbkit.backend.device import KERNELS
from nbkit.backend.host import HostDevice
from nbkit.backend.ops import Op
from nbkit.base import checks

__all__ = ["CpuDevice", "KernelsMissingError"]


class CpuDevice(HostDevice):
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        available = instruction_sets()
        self.instruction_set = checks.choice(
            "The instruction set", instruction_set or available[0], available
        )
        self.has_bfloat16 = self.instruction_set == "avx512" and load().nbkit_has_bfloat16()
        if load().nbkit_has_quick_pairs():
            self.bfloat16_arithmetic = "bfloat16 pairs"
        self.arithmetic = f"cpu {self.instruction_set} float32 {KERNELS}"
        self.description = f"CPU, {self.instruction_set}"

    def compile(self, operations: list[Op]) -> Callable[[], None]:
        return _Segment(operations, self.instruction_set)


class _Segment:
    def __init__(self, operations: list[Op], instruction_set: str) -> None:
        self._library = library = load()
        self._operations = operations  # The native program points into their memory.
        self._handle = library.nbkit_new(instruction_set.encode(), get_threads())
        # Not at exit: a daemon thread may still be inside the program then.
        weakref.finalize(self, library.nbkit_free, self._handle).atexit = False
        for op in operations:
            ints, reals, buffers = encode(op)
            addresses = [b.storage.array.ctypes.data if b else None for b in buffers]
            self._check(
                library.nbkit_add(
                    self._handle,
                    type(op).__name__.encode(),
                    (ctypes.c_int64 * len(ints))(*ints),
                    (ctypes.c_float * len(reals))(*reals),
                    (ctypes.c_void_p * len(buffers))(*addresses),
                    (ctypes.c_int64 * (2 * len(buffers)))(*sizes_and_types(buffers)),
                )
            )

    def __call__(self) -> None:
        self._check(self._library.nbkit_run(self._handle))  # ctypes releases the GIL.

    @staticmethod
    def _check(problem: bytes | None) -> None:
        if problem is not None:
            error = MemoryError if problem == b"out of memory" else RuntimeError
            raise error(f"The CPU kernels failed: {problem.decode()}. Try a smaller batch_size.")
