"""What ranks that share each batch need from whatever connects them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from nbkit.backend import Array


class GroupBrokenError(ConnectionError):
    """A rank can no longer be reached."""


class ProcessGroup(ABC):
    """One rank's connection to the others. Any call may raise GroupBrokenError."""

    rank: int
    size: int

    def rows(self, batch_size: int) -> range:
        """Return this rank's rows of a batch. The first ranks take any remainder."""
        each, more = divmod(batch_size, self.size)
        first = self.rank * each + min(self.rank, more)
        return range(first, first + each + (self.rank < more))

    @abstractmethod
    def send(self, ranks: range, message: Any) -> None: ...

    @abstractmethod
    def recv(self) -> Any:
        """Wait for the next message. Messages from one sender come in order."""

    @abstractmethod
    def all_reduce(self, array: Array) -> Callable[[], None]:
        """Return a function that sums `array` over the ranks, which all call such in one order."""

    @abstractmethod
    def check(self) -> None:
        """Raise if a sum may have been cut short."""
