"""The one way to launch a kernel.

CuPy checks nothing: it would pass a Python float as a double, take any dtype or stride, and turn
an empty grid into one block. So each argument is checked against the kernel's own declaration.
"""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from nbkit.backend.cuda import sources
from nbkit.backend.cuda.runtime import Gpu

_POINTERS = {
    "float*": ("float32", 4),
    "BFloat16*": ("uint16", 2),
    "AnyFloats": ("float32", 4),
    "int4*": ("int32", 16),
    "Geometry*": ("int32", 16),
    "unsigned*": ("uint32", 4),
}
"""The dtype and alignment for each type of pointer."""
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)


class Launch:
    """A kernel with its checked arguments, which it keeps alive. None is a null pointer."""

    def __init__(
        self,
        gpu: Gpu,
        module: sources.KernelModule,
        name: str,
        grid: tuple[int, ...],
        threads: int,
        *arguments: Any,
    ) -> None:
        declared = sources.parameters(module, name)
        if len(arguments) != len(declared):
            raise TypeError(f"{name} takes {len(declared)} arguments, but got {len(arguments)}.")
        if not all(1 <= size <= most for size, most in zip(grid, _MOST_BLOCKS, strict=False)):
            raise ValueError(f"{name} cannot run on a grid of {grid}.")
        self._arguments = tuple(
            _checked(gpu, f"{name}: {parameter}", kind, value)
            for (kind, parameter), value in zip(declared, arguments, strict=True)
        )
        self.name, self.grid = name, grid
        self._kernel, self._threads = gpu.kernel(module, name), threads

    def __call__(self) -> None:
        self._kernel(self.grid, (self._threads,), self._arguments)


def _checked(gpu: Gpu, label: str, kind: str, value: Any) -> Any:
    if kind == "float" and isinstance(value, float):
        return np.float32(value)
    if kind == "int" and isinstance(value, numbers.Integral):
        if not -(2**31) <= int(value) < 2**31:
            raise ValueError(f"{label} is {value}, beyond 32 bits. Use a smaller batch_size.")
        return np.int32(int(value))
    if kind in _POINTERS and value is None:
        return np.uint64(0)
    if kind in _POINTERS and gpu.owns(value):
        is_marked = kind == "AnyFloats" and value.dtype == "uint16"
        dtype, alignment = _POINTERS["BFloat16*" if is_marked else kind]
        if value.dtype != dtype or not value.flags.c_contiguous or gpu.address(value) % alignment:
            raise TypeError(f"{label} must be a contiguous, aligned array of {dtype}.")
        if value.size >= 2**31:
            raise ValueError(f"{label} has {value.size:,} values. Use a smaller batch_size.")
        return value.reshape(-1).view("uint8")[1:] if is_marked else value  # See common.cuh.
    raise TypeError(f"{label} is declared {kind}, but got {type(value).__name__}.")
