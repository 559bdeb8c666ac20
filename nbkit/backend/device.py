"""What the rest of nbkit may ask of a back end.

Work on a device may be asynchronous, and is done in the order in which it was asked for. Only
`download`, `Ring.wait` and `StepChannel.collect` wait for it.
"""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nbkit.backend.buffer import Array
from nbkit.backend.cropping import Cropping
from nbkit.backend.ops import Op

KERNELS = "(kernels 4)"
"""Part of each device's `arithmetic`. Raise it in a release whose kernels round differently."""


class Ring(ABC):
    """The memory of a loader's slots. One thread fills slots while another empties them."""

    @abstractmethod
    def host(self, slot: int) -> np.ndarray:
        """The bytes of a slot's host side."""

    @abstractmethod
    def claim(self, slot: int) -> None:
        """Return once the host side may be overwritten."""

    @abstractmethod
    def submit(self, slot: int, nbytes: int) -> None:
        """Say that the host side is filled."""

    @abstractmethod
    def deliver(self, slot: int, dest: Array) -> None:
        """Start to copy the slot into `dest`, ahead of any work asked for later."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for every copy."""

    def device_state(self, slot: int) -> str | None:
        """What the slot's device side is doing, if it has one."""
        return None


class StepChannel(ABC):
    """Starts steps, and carries a few numbers to each and a few back, with no side waiting."""

    most_cropped = 0
    """The most steps with `windows` that one call takes. It is 0 if they cannot be cut here."""

    @abstractmethod
    def start(
        self,
        segments: Sequence[Callable[[], None]],
        settings: list[list[float]],
        windows: np.ndarray | None,
    ) -> None:
        """Run a program once for each row of `settings`, and ask for the report after each.

        With `windows`, each step first cuts its batch, as `Cropping` says. Without, there is one.
        """

    @abstractmethod
    def collect(self, wait: bool) -> list[list[float]]:
        """The requested reports that have arrived, or with `wait` all of them, oldest first."""


class CommunicatorError(ConnectionError):
    pass


class Communicator(ABC):
    """Joins devices, one in each rank's process, so that they sum without the hosts.

    Any call but `abort` may raise CommunicatorError.
    """

    @abstractmethod
    def wait_until_joined(self) -> None:
        """Return when every rank has made its communicator."""

    @abstractmethod
    def all_reduce(self, array: Array) -> Callable[[], None]:
        """What starts to replace `array` with its sum over the ranks, added in their order.

        Its length is the number of ranks times an aligned size.
        """

    @abstractmethod
    def check(self) -> None:
        """Raise if a sum may have been cut short."""

    @abstractmethod
    def abort(self) -> None:
        """Have the sums under way ended, from any thread. Their arrays are left undefined."""


class Device(ABC):
    name: str
    """What `device=` takes to get this device again."""
    description: str
    arithmetic: str
    """Results are bit-identical between devices on which this is the same."""
    xp: Any
    """NumPy or CuPy."""
    fault: str | None = None
    """What failed in the self-check, if this device is the fallback for a quicker one."""
    has_bfloat16 = False
    """Whether runs may use bfloat16. Every device computes with it, but without this, slowly."""
    bfloat16_arithmetic = "bfloat16"
    """What a run in bfloat16 adds to `arithmetic`."""
    overlap = 0
    """How many later operations may run beside a weight's gradient, which keeps its memory."""

    def active(self) -> AbstractContextManager[Any]:
        """A thread uses the device, and its arrays, only inside this context."""
        return nullcontext()

    def memory(self) -> tuple[int, int] | None:
        """Bytes used and bytes in all, for a device with memory of its own."""
        return None

    def release(self) -> None:
        """Return the memory that no array uses back to the system."""
        gc.collect()

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def communicator_id(self) -> str | None:
        """What tells it from the others on its machine, if it can join a Communicator."""
        return None

    def new_unique_id(self) -> bytes:
        """One rank makes this, and all pass it to `join`."""
        raise NotImplementedError

    def join(self, unique_id: bytes, rank: int, ranks: int) -> Communicator:
        """Begin to join the other ranks, without waiting for them."""
        raise NotImplementedError

    @abstractmethod
    def zeros(self, size: int) -> Array:
        """A flat, aligned float32 array."""

    @abstractmethod
    def upload(self, dest: Array, host: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """A NumPy copy, in `out` if that is given."""

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        """Start a download without waiting. Any thread may call the result to get it."""
        host = self.download(array)
        return lambda: host

    def prepare(self, operations: list[Op]) -> list[Op]:
        """Return the operations to run for a plan's, which have no working memory yet."""
        return operations

    def kernels_of(self, op: Op) -> str:
        """Whose kernels run an operation, if the device has a choice for it."""
        return ""

    @abstractmethod
    def compile(self, operations: list[Op]) -> Callable[[], None]:
        """One segment of a plan, as a function that neither allocates nor waits."""

    @abstractmethod
    def ring(self, slots: int, nbytes: int) -> Ring: ...

    @abstractmethod
    def channel(self, settings: Array, report: Array, cropping: Cropping | None) -> StepChannel: ...

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.description}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Device:
        return self
