"""What ranks that share each batch need from whatever connects them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from nbkit.backend import Array


class TeamBrokenError(ConnectionError):
    """A rank can no longer be reached."""


class Team(ABC):
    """One rank's end. Any call may raise TeamBrokenError."""

    rank: int
    size: int

    def rows(self, batch_size: int) -> range:
        """This rank's share. The first ranks take one more where it does not divide."""
        each, more = divmod(batch_size, self.size)
        first = self.rank * each + min(self.rank, more)
        return range(first, first + each + (self.rank < more))

    @abstractmethod
    def tell(self, ranks: range, message: Any) -> None: ...

    @abstractmethod
    def hear(self) -> Any:
        """Waits for the next message. Those of one sender come in order."""

    @abstractmethod
    def summer(self, array: Array) -> Callable[[], None]:
        """As `Interconnect.summer`. Every rank calls the results in the same order."""

    @abstractmethod
    def check(self) -> None:
        """Raises if a sum may have been cut short."""
