"""A strict stand-in for the part of CuPy that nbkit uses. It runs kernels under emulation.

test_standin.py holds its names and signatures to those of the real wheel.
"""

import ctypes
import math
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.cuda.emulation import arrays, kernels
from tests.cuda.emulation.machine import CUDARuntimeError, Machine, OutOfMemoryError, Queue
from tests.cuda.emulation.nccl import make_nccl

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3


def make_cupy(**options):
    machine = Machine(**options)
    cupy = ModuleType("cupy")
    cupy.machine, cupy.__version__, cupy.ndarray = machine, "14", arrays.ndarray
    cupy.cuda = _cuda(machine)
    cupy.RawModule = _raw_module(machine, cupy.cuda)
    cupy.settle = lambda: machine.wait(cupy.cuda.get_current_stream()._queue)

    def empty(shape, dtype=float):
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        allocation = machine.allocate(nbytes)
        return arrays.ndarray(
            cupy, allocation.bytes[:nbytes].view(dtype).reshape(shape), allocation
        )

    def zeros(shape, dtype=float):
        array = empty(shape, dtype)
        values, queue = array._values, cupy.cuda.get_current_stream()._queue
        machine.submit(queue, lambda: values.fill(0), [array._allocation])
        return array

    def as_strided(x, shape=None, strides=None):
        return x._view(np.lib.stride_tricks.as_strided(x._values, shape, strides))

    def computed(name):
        return lambda *given, **more: arrays.compute(cupy, getattr(np, name), *given, **more)

    cupy.empty, cupy.zeros = empty, zeros
    cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=as_strided))
    cupy.get_default_memory_pool = lambda: SimpleNamespace(
        free_bytes=lambda: 0, free_all_blocks=lambda: None
    )
    cupy.add = SimpleNamespace(at=lambda *given: arrays.compute(cupy, np.add.at, *given))
    for name in "arange", "full", "isfinite", "where":
        setattr(cupy, name, computed(name))
    return cupy


def _cuda(machine):
    class Device:
        def __init__(self, device=None):
            if not 0 <= device < machine.gpus:
                raise CUDARuntimeError("cudaErrorInvalidDevice")
            self._id = device

        def __enter__(self):
            machine.stack("devices").append(self._id)

        def __exit__(self, *args):
            machine.stack("devices").pop()

    class Graph:
        def __init__(self, nodes):
            self._nodes = nodes

        def launch(self, stream=None):
            machine.count("graph")
            allocations = [reference() for _, used in self._nodes for reference in used]
            if None in allocations:
                raise CUDARuntimeError("cudaErrorIllegalAddress: a graph uses freed memory")
            nodes, queue = self._nodes, (stream or get_current_stream())._queue
            machine.submit(queue, lambda: [work() for work, _ in nodes], allocations)

    class Event:
        def __init__(self, block=False, disable_timing=False):
            self._mark = None

        def record(self, stream=None):
            queue = (stream or get_current_stream())._queue
            with machine.lock:
                self._mark = queue, queue.position()

        def synchronize(self):
            if not self.done:
                machine.count("wait")
                machine.wait(*self._mark)

        @property
        def done(self):
            return self._mark is None or self._mark[0].finished >= self._mark[1]

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            if not (null or non_blocking):
                raise NotImplementedError("A blocking stream would wait for the default one.")
            self._queue, self._null = Queue(machine.device()), null
            machine.queues[self.ptr] = self._queue

        @property
        def ptr(self):
            return id(self._queue)

        def __enter__(self):
            machine.stack("streams").append(self)

        def __exit__(self, *args):
            machine.stack("streams").pop()

        def synchronize(self):
            machine.count("wait")
            machine.wait(self._queue)

        def wait_event(self, event):
            if mark := event._mark:  # The event as it is now, not as it is recorded later.
                machine.submit(self._queue, lambda: mark[0].run_until(mark[1]))

        def begin_capture(self):
            if self._null:
                raise RuntimeError("cannot capture on the default (legacy) stream")
            machine.count("capture")
            self._queue.captured = []

        def end_capture(self):
            nodes, self._queue.captured = self._queue.captured, None
            return Graph(nodes)

    defaults = {}

    def get_current_stream():
        own = [s for s in machine.stack("streams") if s._queue.device == machine.device()]
        if not own and machine.device() not in defaults:
            defaults[machine.device()] = Stream(null=True)
        return own[-1] if own else defaults[machine.device()]

    def alloc_pinned_memory(size):
        allocation = machine.allocate(size, pinned=True)
        memory = (ctypes.c_uint8 * allocation.bytes.size).from_buffer(allocation.bytes)
        memory.allocation = allocation
        return memory

    return SimpleNamespace(
        Device=Device,
        Event=Event,
        Graph=Graph,
        Stream=Stream,
        alloc_pinned_memory=alloc_pinned_memory,
        get_current_stream=get_current_stream,
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        nccl=make_nccl(machine),
        runtime=_runtime(machine),
    )


def _runtime(machine):
    def memcpyAsync(dst, src, size, kind, stream):
        queue, ends = machine.queues[stream], [machine.find(dst, size), machine.find(src, size)]
        on_device = tuple(end is not None and end.device is not None for end in ends)
        kinds = {
            (True, False): HOST_TO_DEVICE,
            (False, True): DEVICE_TO_HOST,
            (True, True): DEVICE_TO_DEVICE,
        }
        if kinds.get(on_device) != kind:
            raise CUDARuntimeError("cudaErrorInvalidMemcpyDirection")
        pinned = [weakref.ref(end) for end in ends if end and end.device is None]

        def copy():
            if any(reference() is None for reference in pinned):
                raise CUDARuntimeError("pinned memory was freed while a copy was under way")
            ctypes.memmove(dst, src, size)

        machine.submit(queue, copy, [end for end in ends if end])
        if None in ends:  # Pageable memory makes the copy wait.
            machine.count("wait")
            machine.wait(queue)

    def getDeviceProperties(device):
        major, minor = divmod(machine.capability, 10)
        return {"name": b"Emulated GPU", "major": major, "minor": minor}

    return SimpleNamespace(
        deviceGetPCIBusId=lambda device: f"{machine.bus_id}:{device}",
        getDeviceCount=lambda: machine.gpus,
        getDeviceProperties=getDeviceProperties,
        memGetInfo=lambda: (machine.memory - machine.used(), machine.memory),
        memcpyAsync=memcpyAsync,
        memcpyDeviceToDevice=DEVICE_TO_DEVICE,
        memcpyDeviceToHost=DEVICE_TO_HOST,
        memcpyHostToDevice=HOST_TO_DEVICE,
        runtimeGetVersion=lambda: 13000,
    )


def _raw_module(machine, cuda):
    def raw(value):
        """As CuPy converts: nothing is checked against the kernel's declaration."""
        if isinstance(value, arrays.ndarray):
            return np.uint64(value.data.ptr).tobytes()
        if isinstance(value, np.generic | int | float):
            return np.asarray(value).tobytes()
        raise TypeError(f"Unsupported type {type(value)}")

    class RawKernel:
        def __init__(self, function):
            self._function = function

        def __call__(self, grid, block, args):
            machine.count("kernel")
            grid = [max(size, 1) for size in (*grid, 1, 1)[:3]]
            function, frozen = self._function, [raw(value) for value in args]
            machine.submit(
                cuda.get_current_stream()._queue,
                lambda: kernels.run(function, grid, math.prod(block), frozen, machine.falling),
                [value._allocation for value in args if isinstance(value, arrays.ndarray)],
            )

    class RawModule:
        def __init__(self, code=None, *, options=()):
            if not isinstance(options, tuple):
                raise TypeError("options must be a tuple")
            if "#define TF32 1" in code and machine.capability < 80:
                raise RuntimeError("mma with TF32 needs sm_80")
            self._code = code

        def get_function(self, name):
            return RawKernel(getattr(kernels.build(self._code), f"launch_{name}"))

    RawModule._kernel = RawKernel
    return RawModule
