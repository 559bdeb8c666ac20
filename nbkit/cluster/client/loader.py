"""A worker's loader, for looking at."""

from __future__ import annotations

from collections.abc import Callable

from nbkit.batches.loading.loader import Part, Slot, Usage
from nbkit.cluster.protocol.updates import LoaderInfo
from nbkit.run.control.commands import ReadLoader
from nbkit.run.control.driver import Driver


class RemoteLoader:
    """A `Loader` that asks the worker for the buffers' contents."""

    def __init__(self, driver: Driver, info: Callable[[], LoaderInfo]) -> None:
        self._driver, self._info = driver, info

    @property
    def n_buffers(self) -> int:
        return self._info().n_buffers

    @property
    def bytes_per_buffer(self) -> int:
        return self._info().bytes_per_buffer

    @property
    def revision(self) -> tuple[int, int]:
        return self._info().revision

    def inspect(
        self, samples: int = 0, only: int | None = None, part: Part | None = None
    ) -> list[Slot]:
        return self._driver.call(ReadLoader(lambda loader: loader.inspect(samples, only, part)))

    def slot(self, index: int) -> Slot:
        return self._driver.call(ReadLoader(lambda loader: loader.slot(index)))

    def usage(self) -> Usage:
        return self._driver.call(ReadLoader(lambda loader: loader.usage()))

    def __repr__(self) -> str:
        return f"<A worker's loader: {self.n_buffers} buffers of {self.bytes_per_buffer:,} bytes>"
