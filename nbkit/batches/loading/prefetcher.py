"""The thread that keeps a run's ring full."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from nbkit.backend import Device
from nbkit.base import threads
from nbkit.batches import stage_timer
from nbkit.batches.batches import Batches
from nbkit.batches.crops import Crops
from nbkit.batches.loading.device_batch import DeviceBatch
from nbkit.batches.loading.device_crops import DeviceCrops, WindowLoader, fits, is_painted
from nbkit.batches.loading.loader import GPULoader, LoaderClosedError

BUFFERS = 8
MOST_BYTES = 256 * 2**20
"""Large batches get fewer buffers, down to two."""
_NO_WINDOWS = np.empty(0, np.int64)


def ring_size(nbytes: int) -> tuple[int, int]:
    """Return the number and size of the buffers for batches of `nbytes`."""
    return min(max(MOST_BYTES // nbytes, 2), BUFFERS), nbytes


class _OutgrownError(Exception):
    """A batch with shapes of its own is too large for the ring's buffers."""


class Prefetcher:
    """Puts the `rows` of each batch into the ring. Its thread ends when it has nothing to do.

    If the engine can cut up to `most_cropped` batches at a time, and the images fit on the device,
    the ring holds windows in place of pixels.
    """

    def __init__(
        self,
        data: Batches,
        seed: int,
        rows: range,
        device: Device,
        check: Callable[[np.ndarray], None],
        most_cropped: int = 0,
    ) -> None:
        self._data, self._rows, self._seed, self._check_targets = data, rows, seed, check
        self._layout = data.layout
        self._buffers: int | None = None
        """The ring's length, if somebody has chosen it."""
        self._device, self._most_cropped = device, most_cropped
        self._largest = 0
        """The bytes that buffers need at least, as batches of varying shapes have shown."""
        self._crops: DeviceCrops | None = None
        if most_cropped and fits(data, device):
            self._crops = DeviceCrops(data, seed, rows, device, check)
        self.loader, self._ring_rows = self._new_loader(), len(rows)
        self._windows = _NO_WINDOWS
        """What is left of the last slot that was read."""
        self._stages = {"decoding"}
        """Those timed so far. One that a batch does without counts as taking no time."""
        self._next = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._wanted = False
        self._cancelled = False

    def _new_loader(self, buffers: int | None = None) -> GPULoader:
        if self._crops is not None:
            return WindowLoader(self._crops, buffers or BUFFERS, self._most_cropped)
        nbytes = 4 * self._layout.size(self._layout.shapes(len(self._rows)))
        usual, nbytes = ring_size(max(nbytes, self._largest))
        return GPULoader(self._device, buffers or usual, nbytes)

    def feed(self) -> None:
        """Start the thread, or keep it going."""
        with self._changed:
            self._wanted = True
            if self._thread is None:
                self._thread = threads.start("loader", self._work)
            self._changed.notify()

    def read(
        self, dest: DeviceBatch, timeout: float, most: int = 1
    ) -> tuple[bool, np.ndarray | None]:
        """Return whether the next batch came in time, and the windows of up to `most` batches.

        Without windows, one batch is being copied to `dest`.
        """
        if not len(self._windows):
            self.feed()
            if not self.loader._wait_ready(timeout):
                return False, None
            if not isinstance(self.loader, WindowLoader):
                return self._deliver(dest), None
            try:
                self._windows = self.loader._take()
            except MemoryError:  # The images do not fit after all.
                self._crop_on_host()
                return False, None
        windows, self._windows = self._windows[:most], self._windows[most:]
        return True, windows

    def _deliver(self, dest: DeviceBatch) -> bool:
        if dest.varies and (shapes := self.loader._next_shapes()):
            dest.resize(shapes)
        try:
            self.loader.async_load_mem(dest.flat)
        except _OutgrownError:
            self.resize(self._buffers, self._next)
            return False
        return True

    def _crop_on_host(self) -> None:
        """Free the device's images, and only then make the ring of pixels."""
        self.seek(self._next)
        assert self._crops is not None
        crops, self._crops = self._crops, None
        crops.clear()
        try:
            self.resize(None, self._next)
        except MemoryError:
            self._crops = crops
            raise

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
        self._windows = _NO_WINDOWS
        self._next, self._cancelled, self._thread = batch, False, None

    def resize(self, buffers: int | None, batch: int) -> None:
        """Replace the ring with one of another length, which starts at `batch`."""
        earlier, later = self.loader, self._new_loader(buffers)
        self.seek(batch)
        self.loader, self._buffers, self._ring_rows = later, buffers, len(self._rows)
        earlier.close()

    def use(self, data: Batches, rows: range, most_cropped: int, batch: int) -> None:
        """Make the batches from `batch` on from a changed copy of the data."""
        self.seek(batch)
        self._data, self._rows, self._most_cropped = data, rows, most_cropped
        if self._crops is not None and isinstance(data, Crops):
            self._crops.use(data, rows)
            if is_painted(data):
                self._crop_on_host()
        if len(rows) == self._ring_rows:
            self.loader._clear(used=True)
        else:
            self._largest = 0
            self.resize(self._buffers, batch)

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
            with self._device.active():
                while self._has_room():
                    self._next += self._fill_slot()
        except LoaderClosedError:
            pass  # The reader gets the same error from the loader.
        except BaseException as error:
            self.loader.fail(error)

    def _fill_slot(self) -> int:
        """Return the number of batches that the slot got."""
        if self._crops is None:
            self._fill_with_batch()
            return 1
        with self._timed():
            windows = self._crops.windows(self._next, self._most_cropped)
        with self.loader._filling([windows.shape], windows.dtype, self._next) as (slot,):
            slot[...] = windows
        return len(windows)

    def _fill_with_batch(self) -> None:
        """Make a batch in its slot or, if its shapes are not known before, copy it there."""
        data, layout = self._data, self._layout
        shapes, made = layout.shapes(len(self._rows)), None
        if layout.varies:
            with self._timed():
                made = data.varying_rows(self._next, self._seed, self._rows)
            shapes = [array.shape for array in made]
            if (nbytes := 4 * layout.size(shapes)) > self.loader.bytes_per_buffer:
                self._largest = nbytes + nbytes // 2
                raise _OutgrownError
        with self.loader._filling(shapes, batch=self._next, fields=layout.fields) as arrays:
            if made is None:
                with self._timed():
                    data.fill_some_rows(self._next, self._seed, self._rows.start, *arrays)
            else:
                for array, values in zip(arrays, made, strict=True):
                    array[...] = values
            if layout.has_target:
                self._check_targets(arrays[-1])

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        with stage_timer.timing() as seconds:
            yield
        seconds["cropping"] = max(time.perf_counter() - start - sum(seconds.values()), 0)
        self._stages.update(seconds)
        for name in self._stages:
            self.loader._note(name, seconds[name])
