"""A ring of buffers between a thread that makes batches and one that trains on them."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nbkit.backend import Array, Device, Shape, get_device
from nbkit.base import checks
from nbkit.batches.layout import Field, pack, split
from nbkit.batches.stage_timer import OPTIONAL_STAGES

FILL_SECONDS = 0.5
"""How long a viewer waits for a slot that is being filled."""


class LoaderClosedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("This loader is closed. Make a new GPULoader.")


Part = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Slot:
    """One buffer, as `GPULoader.inspect` saw it.

    `state` is "empty", "filling", "ready", or "used" (read, and free to be filled again).
    `samples` holds copies of the first few samples of each array in the slot. Where a GPU cuts the
    crops, a slot holds the windows of several `batches`, and the samples are from the first.
    """

    index: int
    state: str = "empty"
    batch: int | None = None
    nbytes: int = 0
    shapes: tuple[Shape, ...] = ()
    dtype: str = "float32"
    device_state: str | None = None
    samples: tuple[np.ndarray, ...] = ()
    batches: int = 1
    fields: tuple[Field, ...] = ()
    """What each array is, in a run's loader."""


@dataclass(frozen=True)
class Usage:
    """How the ring has fared. `fullness` is the number of ready slots at each recent read."""

    slots: int
    reads: int
    fullness: tuple[int, ...]
    memory: tuple[int, int] | None
    positions: tuple[int, int]
    """The next slot to be read, and the next to be written."""
    waiting: float
    """The share of the reader's recent time that it waited for a batch."""
    seconds: dict[str, float]
    """For a recent batch: "decoding", "cropping", `OPTIONAL_STAGES`, "copying" and "waiting"."""
    images_on_device: int | None = None
    """Their bytes, where the device cuts the crops."""


class Loader(ABC):
    """What can be seen of a ring of buffers, here or on a worker."""

    n_buffers: int
    bytes_per_buffer: int

    @property
    @abstractmethod
    def revision(self) -> tuple[int, int]:
        """Changes whenever a slot has been filled or read."""

    @abstractmethod
    def inspect(
        self, samples: int = 0, only: int | None = None, part: Part | None = None
    ) -> list[Slot]:
        """Describe each slot, with copies of the first `samples` of all or of `only` one."""

    @abstractmethod
    def slot(self, index: int) -> Slot:
        """Return a slot with copies of all its samples. Wait a little if it is being filled."""

    @abstractmethod
    def usage(self) -> Usage:
        """Return how the ring has fared lately."""


class GPULoader(Loader):
    """A ring of buffers that one thread fills with batches and another reads, in order.

    On a GPU a slot is pinned host memory and device memory, and copies overlap training. A run
    makes its own loader.

    Args:
        device: A name such as "cuda" or "cpu".
        n_buffers: The number of slots.
        bytes_per_buffer: The size of each.

    Example:
        >>> batch = np.zeros(4, np.float32)
        >>> with nk.GPULoader("cpu", 2, 1024) as loader:
        ...     loader.load_buffer(np.arange(4, dtype=np.float32))
        ...     loader.async_load_mem(batch)
        ...     loader.sync_stream()
        >>> batch.tolist()
        [0.0, 1.0, 2.0, 3.0]
    """

    def __init__(self, device: str | Device, n_buffers: int, bytes_per_buffer: int) -> None:
        self.n_buffers = checks.integer("GPULoader: n_buffers", n_buffers, at_least=1)
        self.bytes_per_buffer = checks.integer(
            "GPULoader: bytes_per_buffer", bytes_per_buffer, at_least=1
        )
        self.device = get_device(device)
        with self.device.active():
            self._ring = self.device.ring(self.n_buffers, self.bytes_per_buffer)
        self._slots = [Slot(index) for index in range(self.n_buffers)]
        self._written = self._read = 0
        self._lock = threading.RLock()  # An interrupt could split a Condition's own `with`.
        self._changed = threading.Condition(self._lock)
        self._writing = threading.Lock()
        self._error: BaseException | None = None
        self._closed = False
        self._fullness: deque[int] = deque(maxlen=256)
        self._reads = 0
        self._waited = 0.0
        self._last_read: float | None = None
        self._times: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=128))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("n_buffers", "bytes_per_buffer") and "_ring" in vars(self):
            raise AttributeError(
                f"A loader's {name} is fixed. Use run.set_loader(buffers=...), or a new GPULoader."
            )
        super().__setattr__(name, value)

    def load_buffer(self, array: Any) -> None:
        """Copy a batch into the ring, waiting while the ring is full.

        Args:
            array: Numbers that fit in one buffer.

        Example:
            >>> nk.GPULoader("cpu", 2, 1024).load_buffer(np.ones((8, 8), np.float32))
        """
        array = np.asarray(array)
        if array.dtype.kind not in "buif":
            raise TypeError(f"load_buffer takes an array of numbers, but got {array.dtype}.")
        with self._filling([array.shape], array.dtype) as (slot,):
            slot[...] = array

    @contextmanager
    def _filling(
        self,
        shapes: Sequence[Shape],
        dtype: Any = np.float32,
        batch: int | None = None,
        fields: tuple[Field, ...] = (),
    ) -> Iterator[list[np.ndarray]]:
        """Lend the next slot as arrays of `shapes`, so that a batch can be made in place."""
        dtype = np.dtype(dtype)
        nbytes = pack(shapes, fields)[1] * dtype.itemsize
        if nbytes > self.bytes_per_buffer:
            raise ValueError(
                f"This batch needs {nbytes:,} bytes, but a buffer holds {self.bytes_per_buffer:,}."
                f" Use a smaller batch, or bytes_per_buffer={nbytes}."
            )
        with self._writing:
            with self._lock:
                self._changed.wait_for(lambda: self._closed or not self._full)
                if self._closed:
                    raise LoaderClosedError
                index = self._written % self.n_buffers
                batch = self._written if batch is None else batch
                slot = Slot(
                    index, "filling", batch, nbytes, tuple(shapes), dtype.str, fields=fields
                )
                self._slots[index] = slot
            try:
                self._ring.claim(index)
                yield self._arrays(slot)
                start = time.perf_counter()
                self._ring.submit(index, nbytes)
                self._note("submitting", time.perf_counter() - start)
            except BaseException:
                with self._lock:
                    self._slots[index] = Slot(index)
                    self._changed.notify_all()
                raise
            with self._lock:
                self._slots[index] = _in_state(slot, "ready")
                self._written += 1
                self._changed.notify_all()

    def _arrays(self, slot: Slot) -> list[np.ndarray]:
        flat = self._ring.host(slot.index)[: slot.nbytes].view(slot.dtype)
        return split(flat, slot.shapes, slot.fields)

    def _note(self, activity: str, seconds: float) -> None:
        """Add to the timings of recent batches."""
        self._times[activity].append(seconds)

    def _note_pause(self) -> None:
        """The time until the next read is not the reader's."""
        self._last_read = None

    def fail(self, error: BaseException) -> None:
        """Have the reader raise an error, once it has read the batches that are ready.

        Args:
            error: What went wrong in the producer.

        Example:
            >>> loader = nk.GPULoader("cpu", 2, 1024)
            >>> loader.fail(OSError("no more data"))
            >>> loader.async_load_mem(np.zeros(4, np.float32))
            Traceback (most recent call last):
            OSError: no more data
        """
        with self._lock:
            self._error = error
            self._changed.notify_all()

    @property
    def revision(self) -> tuple[int, int]:
        return self._written, self._read

    @property
    def _full(self) -> bool:
        return self._written - self._read >= self.n_buffers

    def _wait_ready(self, timeout: float | None = None) -> bool:
        """Whether a read would now return, or raise, without waiting."""
        if self._written > self._read:
            return True
        start = time.perf_counter()
        with self._lock:
            ready = self._changed.wait_for(
                lambda: self._written > self._read or self._closed or self._error is not None,
                timeout,
            )
            self._waited += time.perf_counter() - start
        return ready

    def _next_shapes(self) -> tuple[Shape, ...]:
        """Return the shapes of the oldest batch, or () if none is ready."""
        return self._slots[self._read % self.n_buffers].shapes if self._written > self._read else ()

    def async_load_mem(self, dest: Array) -> None:
        """Start copying the oldest batch out of the ring, waiting while the ring is empty.

        Args:
            dest: An array on the loader's device, of the batch's size and type.

        Example:
            >>> loader, batch = nk.GPULoader("cpu", 2, 1024), np.zeros(4, np.float32)
            >>> loader.load_buffer(np.ones(4, np.float32))
            >>> loader.async_load_mem(batch)
        """
        with self._lock:
            self._wait_ready()
            if self._closed:
                raise LoaderClosedError
            if self._written == self._read:
                assert self._error is not None
                raise self._error
            slot = self._slots[self._read % self.n_buffers]
            _check_destination(dest, slot)
            start = time.perf_counter()
            self._ring.deliver(slot.index, dest)
            self._note("delivering", time.perf_counter() - start)
            self._note("waiting", self._waited)
            self._note(
                "reading", self._waited if self._last_read is None else start - self._last_read
            )
            self._waited, self._last_read = 0.0, start
            self._slots[slot.index] = _in_state(slot, "used")
            self._fullness.append(self._written - self._read)
            self._read += 1
            self._reads += 1
            self._changed.notify_all()

    def sync_stream(self) -> None:
        """Wait for the copies that have been started.

        Example:
            >>> nk.GPULoader("cpu", 2, 1024).sync_stream()
        """
        self._ring.wait()

    def _clear(self, used: bool = False) -> None:
        """Forget any error and the batches that are ready, or also those that have been `used`."""
        with self._lock:
            for number in range(self.n_buffers) if used else range(self._read, self._written):
                self._slots[number % self.n_buffers] = Slot(number % self.n_buffers)
            self._read = self._written
            self._error = None
            self._changed.notify_all()

    def inspect(
        self, samples: int = 0, only: int | None = None, part: Part | None = None
    ) -> list[Slot]:
        """Describe each slot by its `state`, `batch`, `nbytes` and `shapes`, changing nothing.

        Args:
            samples: How many of a slot's first samples to copy into its description.
            only: The one slot whose samples are copied. By default, every slot's are.
            part: A function that picks what to copy from an array of samples, such as one plane.

        Example:
            >>> loader = nk.GPULoader("cpu", 2, 1024)
            >>> loader.load_buffer(np.ones(4, np.float32))
            >>> [slot.state for slot in loader.inspect()]
            ['ready', 'empty']
        """
        with self._lock:
            described = []
            for slot in self._slots:
                readable = (
                    samples and slot.state in ("ready", "used") and only in (None, slot.index)
                )
                arrays = self._arrays(slot) if readable else []
                chosen = (np.atleast_1d(array)[:samples] for array in arrays)
                copies = tuple((part(array) if part else array).copy() for array in chosen)
                side = self._ring.device_state(slot.index)
                described.append(replace(slot, samples=copies, device_state=side))
            return described

    def slot(self, index: int) -> Slot:
        with self._lock:
            self._changed.wait_for(lambda: self._slots[index].state != "filling", FILL_SECONDS)
            return self.inspect(2**31, only=index)[index]

    def usage(self) -> Usage:
        means = defaultdict(
            float, {k: float(np.mean(v.copy() or 0)) for k, v in self._times.copy().items()}
        )
        seconds = {name: means[name] for name in ("decoding", "cropping")}
        seconds |= {name: means[name] for name in OPTIONAL_STAGES if name in means}
        seconds |= {
            "copying": means["submitting"] + means["delivering"],
            "waiting": means["waiting"],
        }
        waiting = min(means["waiting"] / (means["reading"] or 1), 1.0)
        positions = self._read % self.n_buffers, self._written % self.n_buffers
        recent = tuple(self._fullness.copy())
        return Usage(
            self.n_buffers, self._reads, recent, self.device.memory(), positions, waiting, seconds
        )

    def close(self) -> None:
        """Wake every waiting thread with an error, and refuse further batches.

        Example:
            >>> nk.GPULoader("cpu", 2, 1024).close()
        """
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        self._ring.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<GPULoader: {self.n_buffers} buffers of {self.bytes_per_buffer:,} bytes>"


def _in_state(slot: Slot, state: str) -> Slot:
    return Slot(
        slot.index, state, slot.batch, slot.nbytes, slot.shapes, slot.dtype, fields=slot.fields
    )


def _check_destination(dest: Array, slot: Slot) -> None:
    if not hasattr(dest, "flags") or not dest.flags.c_contiguous:
        raise TypeError("dest must be a contiguous array. Make one with empty(shape, dtype).")
    if dest.nbytes != slot.nbytes or dest.dtype != slot.dtype:
        raise ValueError(
            f"dest is {dest.dtype} of shape {dest.shape}, but the next batch is "
            f"{np.dtype(slot.dtype)} of shape {slot.shapes[0]}. The batch is still in the ring."
        )
