"""The thread that keeps a run's ring full."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import numpy as np

from nbkit.backend import Array, Device
from nbkit.base import threads
from nbkit.data.loader import GPULoader, LoaderClosedError, pack
from nbkit.data.source import Batches

BUFFERS = 8
MOST_BYTES = 256 * 2**20
"""Large batches get fewer buffers, down to two."""


def ring_size(nbytes: int) -> tuple[int, int]:
    """Return the number and size of the buffers for batches of `nbytes`."""
    return min(max(MOST_BYTES // nbytes, 2), BUFFERS), nbytes


class Prefetcher:
    """Puts the `rows` of each batch into the ring. Its thread ends when it has nothing to do."""

    def __init__(
        self,
        data: Batches,
        seed: int,
        rows: range,
        device: Device,
        check: Callable[[np.ndarray], None],
    ) -> None:
        self._first = rows.start
        self._check_targets = check
        self._data = data
        self._seed = seed
        self._shapes = [(len(rows), *data.x_shape), (len(rows), *data.y_shape)]
        nbytes = 4 * pack(self._shapes)[1]
        self.loader = GPULoader(device, *ring_size(nbytes))
        self._next = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._wanted = False
        self._cancelled = False

    def feed(self) -> None:
        """Start the thread, or keep it going."""
        with self._changed:
            self._wanted = True
            if self._thread is None:
                self._thread = threads.start("loader", self._work)
            self._changed.notify()

    def read(self, dest: Array, timeout: float) -> bool:
        """Start copying the next batch to `dest`, and return True, if it comes in time."""
        self.feed()
        if ready := self.loader._wait_ready(timeout):
            self.loader.async_load_mem(dest)
        return ready

    def rest(self) -> None:
        """Let the thread fill the ring and then end."""
        self.loader._note_pause()
        with self._changed:
            self._wanted = False
            self._changed.notify()

    def seek(self, batch: int) -> None:
        """End the thread and empty the ring. The next batch will be `batch`."""
        with self._changed:
            self._cancelled = True
            thread = self._thread
            self._changed.notify()
        if thread is not None:
            thread.join()
        self.loader._clear()
        self._next, self._cancelled, self._thread = batch, False, None

    def resize(self, buffers: int, batch: int) -> None:
        """Replace the ring with one of another length, which starts at `batch`."""
        earlier = self.loader
        larger = GPULoader(earlier.device, buffers, earlier.bytes_per_buffer)
        self.seek(batch)
        self.loader = larger
        earlier.close()

    def close(self) -> None:
        self.seek(0)
        self.loader.close()

    def _has_room(self) -> bool:
        with self._changed:
            while self.loader._full and self._wanted and not self._cancelled:
                self._changed.wait()
            if self.loader._full or self._cancelled:
                self._thread = None
                return False
            return True

    def _work(self) -> None:
        try:
            with self.loader.device.active():
                while self._has_room():
                    with self.loader._filling(self._shapes, batch=self._next) as (x, y):
                        start, decoded = time.perf_counter(), self._data._decoding_seconds()
                        self._data._fill_part(self._next, self._seed, self._first, x, y)
                        decoded = self._data._decoding_seconds() - decoded
                        self.loader._note("decoding", decoded)
                        self.loader._note("cropping", max(time.perf_counter() - start - decoded, 0))
                        self._check_targets(y)
                    self._next += 1
        except LoaderClosedError:
            pass  # The reader gets the same error from the loader.
        except BaseException as error:
            self.loader.fail(error)
