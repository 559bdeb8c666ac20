"""A computation recorded once, as operations on buffers, and then replayed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import FLOAT32, Buffer, DType, Shape, Storage, aligned
from nbkit.backend.device import Device


@dataclass(frozen=True)
class Program:
    """A compiled plan. It holds the operations so that their memory outlives every replay."""

    operations: list[ops.Op]
    segments: list[Callable[[], None]]
    nbytes: int

    def run(self) -> None:
        for segment in self.segments:
            segment()


class Plan:
    def __init__(self) -> None:
        self.operations: list[ops.Op] = []
        self._constants: dict[Storage, np.ndarray] = {}

    def buffer(self, shape: Shape, dtype: DType = FLOAT32) -> Buffer:
        """Working memory, which is given to others once its last reader has run."""
        return Buffer(Storage(math.prod(shape), dtype=dtype), tuple(shape))

    def constant(self, values: np.ndarray) -> Buffer:
        """Memory that `compile` fills once."""
        buffer = self.buffer(values.shape)
        self._constants[buffer.storage] = values
        return buffer

    def add(self, op: ops.Op) -> None:
        self.operations.append(op)

    def working_bytes(self, device: Device, keep: tuple[Buffer, ...] = ()) -> int:
        """What `compile` would allocate."""
        return 4 * _place(self.operations, keep, device.overlap)[1]

    def compile(self, device: Device, keep: tuple[Buffer, ...] = ()) -> Program:
        """Allocate and bind. Only the working buffers in `keep` can be read after a run."""
        for storage, values in self._constants.items():
            storage.array = device.zeros(storage.size)
            device.upload(storage.array, values.reshape(-1))
        operations = device.prepare(list(self.operations))
        offsets, size = _place(operations, keep, device.overlap)
        arena = device.zeros(size)
        for storage, offset in offsets.items():
            storage.bind(arena[offset:])
        segments: list[Callable[[], None]] = []
        for is_call, run in itertools.groupby(operations, lambda op: isinstance(op, ops.Call)):
            if is_call:
                segments += [_bind(op) for op in run if isinstance(op, ops.Call)]
            else:
                segments.append(device.compile(list(run)))
        return Program(operations, segments, 4 * size)


def _bind(call: ops.Call) -> Callable[[], None]:
    return partial(call.function, *(buffer.array for buffer in call.arguments))


def _place(
    operations: list[ops.Op], keep: tuple[Buffer, ...], overlap: int
) -> tuple[dict[Storage, int], int]:
    """Return offsets in a float32 arena, at which buffers overlap only if their lives do not."""
    lives: dict[Storage, tuple[int, int]] = {}
    kept = {buffer.storage for buffer in keep}
    for index, op in enumerate(operations):
        # A large gradient fills a GPU by itself, and keeping its operands would raise the peak.
        is_small = op.is_weight_gradient and sum(buffer.size for buffer in op.buffers()) < 2**23
        end = index + overlap * is_small
        for storage in (buffer.storage for buffer in op.buffers()):
            if storage.array is None:
                first, last = lives.get(storage, (index, end))
                lives[storage] = first, len(operations) if storage in kept else max(last, end)
    order = sorted(lives, key=lambda storage: -storage.floats)
    firsts, lasts = np.array([lives[storage] for storage in order]).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(order)), np.int64)
    for i, storage in enumerate(order):  # Each takes the lowest gap between those that it meets.
        (met,) = np.nonzero((firsts[:i] <= lasts[i]) & (firsts[i] <= lasts[:i]))
        met = met[np.argsort(starts[met], kind="stable")]
        gaps = np.maximum.accumulate(np.concatenate([[0], ends[met]]))
        fits = np.append(starts[met] - gaps[:-1] >= storage.floats, True)
        starts[i] = gaps[fits.argmax()]
        ends[i] = starts[i] + aligned(storage.floats)
    offsets = dict(zip(order, starts.tolist(), strict=True))
    return offsets, max((offset + s.floats for s, offset in offsets.items()), default=0)
