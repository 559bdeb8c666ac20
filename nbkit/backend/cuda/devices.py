"""The two back ends that run on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from nbkit.backend.buffer import Array
from nbkit.backend.cropping import Cropping
from nbkit.backend.cuda.branches import CudaGraph, arrange
from nbkit.backend.cuda.cropping import Cropper
from nbkit.backend.cuda.cudnn import Cudnn
from nbkit.backend.cuda.nccl import Nccl
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.cuda.transfers import CudaChannel, CudaRing, Download
from nbkit.backend.device import KERNELS, Communicator, CommunicatorError, Device, Ring, StepChannel
from nbkit.backend.ops import Op
from nbkit.backend.reference.operations import run_all


class _GpuDevice(Device):
    def __init__(self, gpu: Gpu, method: str) -> None:
        self.gpu = gpu
        self.xp = gpu.xp
        self.name = f"cuda:{gpu.index}"
        self.description = f"{gpu.name}, {method}"
        self.arithmetic = f"cuda sm_{gpu.capability} {method.lower()} {KERNELS}"

    def active(self) -> AbstractContextManager[Any]:
        return self.gpu.active()

    def memory(self) -> tuple[int, int]:
        return self.gpu.memory()

    def release(self) -> None:
        super().release()
        self.gpu.release()

    def address(self, array: Array) -> int:
        return self.gpu.address(array)

    def communicator_id(self) -> str | None:
        return None if self.gpu.nccl is None else self.gpu.bus_id()

    def new_unique_id(self) -> bytes:
        try:
            return bytes(self.gpu.nccl.get_unique_id())
        except self.gpu.nccl.NCCLError as error:
            raise CommunicatorError(f"NCCL failed: {error}") from error

    def join(self, unique_id: bytes, rank: int, ranks: int) -> Communicator:
        return Nccl(self, self.gpu, unique_id, rank, ranks)

    def zeros(self, size: int) -> Array:
        return self.gpu.zeros(size)

    def upload(self, dest: Array, host: np.ndarray) -> None:
        source = np.ascontiguousarray(np.broadcast_to(host, dest.shape), dest.dtype)
        self.gpu.copy(dest, source, self.gpu.stream)
        self.gpu.wait(self.gpu.stream)

    def download(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        host = np.empty(array.shape, array.dtype) if out is None else out
        self.gpu.copy(host, array, self.gpu.stream)
        self.gpu.wait(self.gpu.stream)
        return host

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        return Download(self.gpu, array)

    def ring(self, slots: int, nbytes: int) -> Ring:
        return CudaRing(self.gpu, slots, nbytes)

    def channel(self, settings: Array, report: Array, cropping: Cropping | None) -> StepChannel:
        return CudaChannel(self.gpu, settings, report, None)


class CudaDevice(_GpuDevice):
    """Our own kernels, and cuDNN's if its package is given, with each segment as one CUDA graph."""

    overlap = 4
    without_cudnn = ""
    """Why it has none, if it was looked for."""

    def __init__(self, gpu: Gpu, tf32: bool, cudnn: Any = None) -> None:
        self.has_bfloat16 = gpu.capability >= 80
        self._tf32 = tf32 and gpu.capability >= 80
        super().__init__(gpu, "TF32" if self._tf32 else "float32")
        self.cudnn = None if cudnn is None else Cudnn(cudnn, gpu, self._tf32)
        if self.cudnn:  # Its heuristics go by the card, and not only by the architecture.
            self.description += f", {self.cudnn.handle.name}"
            self.arithmetic += f", {self.cudnn.handle.name} on {gpu.name}"

    def prepare(self, operations: list[Op]) -> list[Op]:
        return self.cudnn.prepare(operations) if self.cudnn else operations

    def kernels_of(self, op: Op) -> str:
        return self.cudnn.kernels_of(op) if self.cudnn else ""

    def compile(self, operations: list[Op]) -> Callable[[], None]:
        return CudaGraph(self.gpu, [arrange(self.gpu, operations, self._tf32, self.cudnn)])

    def channel(self, settings: Array, report: Array, cropping: Cropping | None) -> StepChannel:
        cropper = cropping and Cropper(self.gpu, settings, report, cropping)
        return CudaChannel(self.gpu, settings, report, cropper)


class CupyReferenceDevice(_GpuDevice):
    """The reference definitions on CuPy arrays: slow, and independent of our kernels."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, "CuPy reference")

    def compile(self, operations: list[Op]) -> Callable[[], None]:
        return lambda: run_all(operations, self.xp)
