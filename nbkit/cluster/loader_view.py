"""A worker's loader, for looking at."""

from __future__ import annotations

from nbkit.cluster.link import Link
from nbkit.data.loader import Slot, Usage
from nbkit.run.control.driver import Driver


class LoaderView:
    def __init__(self, driver: Driver, link: Link) -> None:
        self._driver, self._link = driver, link

    @property
    def n_buffers(self) -> int:
        return self._link.mirror.ring.n_buffers

    @property
    def bytes_per_buffer(self) -> int:
        return self._link.mirror.ring.bytes_per_buffer

    @property
    def _revision(self) -> tuple[int, int]:
        return self._link.mirror.ring.revision

    def inspect(self, samples: int = 0, only: int | None = None) -> list[Slot]:
        return self._driver.call("loader_slots", samples, only)

    def _whole_slot(self, index: int) -> Slot:
        return self._driver.call("loader_slot", index)

    def _usage(self) -> Usage:
        return self._driver.call("loader_usage")

    def __repr__(self) -> str:
        return f"<A worker's loader: {self.n_buffers} buffers of {self.bytes_per_buffer:,} bytes>"
