"""Every call that nbkit makes to CuPy, and the import of NCCL. Nothing else imports them.

All work on a GPU goes to one stream, whichever thread asks. That keeps it in order, and makes
memory safe to reuse, as CuPy's pool keeps its free lists by stream.
"""

from __future__ import annotations

import importlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nbkit.backend.buffer import Array, Buffer, Storage
from nbkit.backend.cuda import sources
from nbkit.base.threads import cached_property

CAPTURE_ATTEMPTS = 50
_CAPTURE_INVALIDATED = 901
"""The status of that error, both in the driver's interface and in the runtime's."""


class GraphLaunch(NamedTuple):
    """A launch in a graph. It follows the last on its branch, and number `after` on the other."""

    launch: Callable[[], None]
    on_side: bool = False
    after: int | None = None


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
        self.recording = threading.RLock()
        """Held during a capture, in which cuDNN's handle and its own streams take part."""
        self._modules: dict[sources.KernelModule, Any] = {}

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the thread's current device, and leave the stream alone.

        CuPy's `with Device(n)` always goes back, in a new thread to device 0, and selecting a
        device makes a context that takes hundreds of megabytes. So this goes back only to a device
        that the thread was using.
        """
        runtime = self._cuda.runtime
        earlier = runtime.getDevice() if self._cuda.driver.ctxGetCurrent() else None
        if earlier != self.index:
            runtime.setDevice(self.index)
        try:
            yield
        finally:
            if earlier not in (None, self.index):
                runtime.setDevice(earlier)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.selected(), self.stream:
            yield

    def bus_id(self) -> str:
        return self._cuda.runtime.deviceGetPCIBusId(self.index)

    @cached_property
    def nccl(self) -> Any:
        """NVIDIA's binding of NCCL, or None where that or the library is not installed."""
        try:
            module = importlib.import_module("nccl.bindings.nccl")
            module.get_version()  # This loads the library.
        except (ImportError, RuntimeError):
            return None
        return module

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

    def upload(self, host: np.ndarray) -> Array:
        """Return a flat copy on the device, with room for at least four values."""
        array = self.zeros(max(host.size, 4), host.dtype.name)
        self.copy(array, np.ascontiguousarray(host), self.stream)
        self.wait(self.stream)
        return array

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

    def overlap(self, some: Sequence[Buffer], others: Sequence[Buffer]) -> bool:
        """Return whether two lists of buffers share memory, which they need not have yet."""

        def share(a: Storage, b: Storage) -> bool:
            if a.array is None or b.array is None:
                return a is b
            return -a.array.nbytes < a.array.data.ptr - b.array.data.ptr < b.array.nbytes

        return any(share(a.storage, b.storage) for a in some for b in others)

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
        with self.selected():
            return bool(event.done)

    def wait(self, event_or_stream: Any) -> None:
        with self.selected():
            event_or_stream.synchronize()

    # Kernels.

    def kernel(self, module: sources.KernelModule, name: str) -> Callable[..., None]:
        """CuPy compiles a module on first use, and keeps the result on disk."""
        with self.selected():
            if module not in self._modules:
                self._modules[module] = self.xp.RawModule(
                    code=module.source(), options=sources.OPTIONS
                )
            return self._modules[module].get_function(name)

    def capture(self, parts: Sequence[Sequence[GraphLaunch]]) -> Callable[[], None]:
        """Return a function that starts a graph of `parts`, each after all of the one before.

        A graph freezes its addresses, and the pool knows nothing of it: keep the arrays. Any thread
        that waits for the whole device, as freeing memory does, breaks a capture, so it is retried.
        """
        for attempt in itertools.count(1):
            try:
                with self.recording, self.selected():
                    graph = self._capture(parts)
                break
            except RuntimeError as error:
                if getattr(error, "status", 0) != _CAPTURE_INVALIDATED:
                    raise
                if attempt == CAPTURE_ATTEMPTS:
                    raise RuntimeError(
                        "A CUDA graph cannot be recorded while another thread keeps waiting for "
                        "the whole device, as torch.cuda.synchronize() does. Pause that work."
                    ) from error
                time.sleep(0.001 * attempt)
        return lambda: graph.launch(self.stream)

    def _capture(self, parts: Sequence[Sequence[GraphLaunch]]) -> Any:
        # On the shared stream, other threads' work would be captured.
        main, _ = streams = self.new_stream(), self.new_stream()
        main.begin_capture()
        try:
            for nodes in parts:
                on_side = [index for index, node in enumerate(nodes) if node.on_side]
                awaited = {node.after for node in nodes}.union(on_side[-1:])
                events = {index: self.new_event(False) for index in awaited if index is not None}
                for index, node in enumerate(nodes):
                    with (stream := streams[node.on_side]):
                        if node.after is not None:
                            self.hold_until(stream, events[node.after])
                        node.launch()
                        if index in events:
                            self.record(events[index], stream)
                if on_side:
                    self.hold_until(main, events[on_side[-1]])
        finally:
            graph = main.end_capture()
        return graph
