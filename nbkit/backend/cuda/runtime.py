"""Every call that nbkit makes to CuPy, but for those to NCCL. Nothing else imports it.

All work on a GPU goes to one stream, whichever thread asks. That keeps it in order, and makes
memory safe to reuse, as CuPy's pool keeps its free lists by stream.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nbkit.backend.buffer import Array
from nbkit.backend.cuda import sources
from nbkit.base.threads import cached_property


def count_gpus() -> int:
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def name_of(index: int) -> str:
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()


def cupy_versions() -> tuple[str, int]:
    """CuPy's version, and that of the CUDA it was built for, as 1000 * major + 10 * minor."""
    import cupy

    return cupy.__version__, cupy.cuda.runtime.runtimeGetVersion()


class Gpu:
    """Streams and events are CuPy's own objects, which callers only hand back."""

    def __init__(self, index: int) -> None:
        import cupy

        self.xp: Any = cupy
        self.index = index
        self._cuda: Any = cupy.cuda
        properties = self._cuda.runtime.getDeviceProperties(index)
        self.name = name_of(index)
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.stream = self.new_stream()
        self._modules: dict[sources.Module, Any] = {}

    def selected(self) -> Any:
        """The current device is per thread. This context sets it, and leaves the stream alone."""
        return self._cuda.Device(self.index)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.selected(), self.stream:
            yield

    def bus_id(self) -> str:
        return self._cuda.runtime.deviceGetPCIBusId(self.index)

    @cached_property
    def nccl(self) -> Any:
        """CuPy's binding, or None where the library is not installed."""
        with warnings.catch_warnings(action="ignore"):  # CuPy warns of that.
            module = getattr(self._cuda, "nccl", None) or importlib.import_module("cupy.cuda.nccl")
        return module if module.available else None

    # Memory.

    def zeros(self, size: int, dtype: str = "float32") -> Array:
        try:
            with self.active():
                return self.xp.zeros(size, dtype)
        except self._cuda.memory.OutOfMemoryError:
            pass  # Raised anew below, so that CuPy's frames are not kept alive.
        used, total = self.memory()
        raise MemoryError(
            f"{self.name} is out of memory: {size * np.dtype(dtype).itemsize / 1e6:,.0f} MB more "
            f"were needed, and {(total - used) / 1e6:,.0f} MB are free."
        )

    def pinned(self, nbytes: int) -> np.ndarray:
        """Host bytes that the GPU can copy to and from while the CPU goes on."""
        with self.selected():
            return np.frombuffer(self._cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def memory(self) -> tuple[int, int]:
        with self.selected():
            free, total = self._cuda.runtime.memGetInfo()
            return total - free - self.xp.get_default_memory_pool().free_bytes(), total

    def release(self) -> None:
        with self.selected():
            self.xp.get_default_memory_pool().free_all_blocks()

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.xp.ndarray) and array.device.id == self.index

    def address(self, array: Array) -> int:
        if not array.flags.c_contiguous:
            raise ValueError("Only contiguous arrays can be copied to or from a GPU.")
        return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr

    def copy(self, dest: Array, source: Array, stream: Any) -> None:
        """Start to copy all of `source`. Both arrays must live until it is done."""
        if dest.nbytes < source.nbytes:
            raise ValueError(f"{source.nbytes} bytes do not fit in {dest.nbytes}.")
        runtime = self._cuda.runtime
        kind = runtime.memcpyDeviceToDevice
        if isinstance(source, np.ndarray):
            kind = runtime.memcpyHostToDevice
        elif isinstance(dest, np.ndarray):
            kind = runtime.memcpyDeviceToHost
        if source.nbytes:
            runtime.memcpyAsync(
                self.address(dest), self.address(source), source.nbytes, kind, stream.ptr
            )

    # Order.

    def new_stream(self) -> Any:
        with self.selected():
            return self._cuda.Stream(non_blocking=True)

    def current_stream(self) -> Any:
        return self._cuda.get_current_stream()

    def new_event(self, sleep: bool) -> Any:
        """Return a CUDA event. With `sleep`, a thread that waits for it does not spin."""
        with self.selected():
            return self._cuda.Event(block=sleep, disable_timing=True)

    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    def hold_until(self, stream: Any, event: Any) -> None:
        """Later work on the stream waits for the event. The host does not."""
        stream.wait_event(event)

    def is_done(self, event: Any) -> bool:
        return bool(event.done)

    def wait(self, event_or_stream: Any) -> None:
        event_or_stream.synchronize()

    # Kernels.

    def kernel(self, module: sources.Module, name: str) -> Callable[..., None]:
        """CuPy compiles a module on first use, and keeps the result on disk."""
        with self.selected():
            if module not in self._modules:
                self._modules[module] = self.xp.RawModule(
                    code=module.source(), options=sources.OPTIONS
                )
            return self._modules[module].get_function(name)

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """A graph freezes its addresses, and the pool knows nothing of it: keep the arrays."""
        private = self.new_stream()  # On the shared one, other threads' work would be captured.
        with self.selected(), private:
            private.begin_capture()
            try:
                for launch in launches:
                    launch()
            finally:
                graph = private.end_capture()
        return lambda: graph.launch(self.stream)
