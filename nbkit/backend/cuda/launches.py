"""The kernel launches that carry out each operation. All their memory is allocated here."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import Array, Buffer, Shape
from nbkit.backend.cuda import generate, sources, tables
from nbkit.backend.cuda.launcher import Launch
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.cuda.sources import PRODUCT_THREADS, ROWS, SLIDING, THREADS, UPDATE, Mode
from nbkit.backend.elementwise import Elementwise, Layout, Read, Reduce

WANTED_THREADS = 2**16
"""For kernels whose threads each add up a long series."""


class Launches(list[Launch]):
    def __init__(self, gpu: Gpu, tf32: bool) -> None:
        self._gpu = gpu
        self._tf32 = tf32

    def add(self, op: ops.Op) -> None:
        match op:
            case Elementwise():
                self._elementwise(op.merged())
            case ops.Convolve():
                self._convolve(op) if op.groups == 1 else self._grouped(op)
            case ops.WeightGradient():
                self._weight_gradient(op) if op.groups == 1 else self._grouped_gradient(op)
            case ops.MaxPool() | ops.MaxPoolGradient():
                name = "max_pool" if isinstance(op, ops.MaxPool) else "max_pool_gradient"
                geometry = self._geometry(op.x, op.buffers()[1], op.kernel, op.windows)
                self._each(SLIDING, name, op.out.size, geometry, *op.buffers(), op.out.size)
            case ops.Matmul():
                count, height, width = op.out.shape
                grid = (count * -(-height // 16) * -(-width // 16),)
                self._launch(ROWS, "matmul", grid, *op.buffers(), height, op.a.shape[2], width)
            case ops.Gather():
                self._gather(op)
            case ops.Guard():
                self._each(UPDATE, "guard", 1, op.x, op.halted, op.x.size)
            case ops.Update():
                size = op.value.size
                numbers = size, op.state.size - size, op.rule
                self._each(UPDATE, "update_all", size, *op.buffers(), *numbers)
            case _:
                raise NotImplementedError(f"{type(op).__name__} has no CUDA kernel.")

    def _launch(
        self, module: sources.Module, name: str, grid: tuple[int, ...], *given: Any
    ) -> None:
        threads = PRODUCT_THREADS if name == "product" else THREADS
        arguments = [value.array if isinstance(value, Buffer) else value for value in given]
        self.append(Launch(self._gpu, module, name, grid, threads, *arguments))

    def _each(self, module: sources.Module, name: str, count: int, *arguments: Any) -> None:
        self._launch(module, name, (generate.blocks_for(count),), *arguments)

    def _upload(self, table: np.ndarray) -> Array:
        gpu, table = self._gpu, np.ascontiguousarray(table, np.int32)
        array = gpu.zeros(max(table.size, 4), "int32")
        gpu.copy(array, table, gpu.stream)
        gpu.wait(gpu.stream)
        return array

    def _elementwise(self, op: Elementwise) -> None:
        slices = generate.Reducers(op).slices if op.reductions else 1
        results = op.reductions if slices > 1 else ()
        if results:
            parts = (
                r._replace(buffer=self._parts(slices, r.buffer.size), scale=1.0) for r in results
            )
            op = replace(op, reductions=tuple(parts))
        kernel = generate.Kernel(op)
        self._launch(kernel.module, "elementwise", kernel.grid, *kernel.arguments)
        for partial, result in zip(op.reductions, results, strict=False):
            self._total(partial.buffer, result)

    def _parts(self, slices: int, size: int) -> Buffer:
        return Buffer.of(self._gpu.zeros(slices * size).reshape(slices, size))

    def _total(self, parts: Buffer, result: Reduce) -> None:
        """Combine the rows of `parts`."""
        values = (Read(parts, Layout.dense(parts.shape)),)
        self.add(Elementwise(parts.shape, values, (), (result._replace(value=0),), (0,)))

    def _gather(self, op: ops.Gather) -> None:
        outer, rows, inner = (op.out if op.transposed else op.x).shape
        buffers, sizes = (op.x, op.indices, op.weights, op.out), (rows, inner, *op.indices.shape)
        if op.transposed:
            span = min(-(-op.out.size // WANTED_THREADS), rows)
            count = outer * -(-rows // span) * inner
            self._launch(ROWS, "scatter", (-(-count // THREADS),), *buffers, count, *sizes, span)
        else:
            self._each(ROWS, "gather", op.out.size, *buffers, op.out.size, *sizes)

    def _geometry(
        self, image: Buffer, features: Buffer, kernel: Shape, windows: ops.Windows
    ) -> Array:
        sliding = [(side, *window) for side, window in zip(kernel, windows, strict=False)]
        return self._upload(np.array([image.shape, features.shape, *sliding]))

    def _grouped(self, op: ops.Convolve) -> None:
        image, features = (op.out, op.x) if op.transposed else (op.x, op.out)
        geometry = self._geometry(image, features, op.weight.shape, op.windows)
        buffers = op.x, op.weight, op.bias, op.gate, op.out
        numbers = op.out.size, op.groups, op.transposed, *op.activation, *op.gate_activation
        self._each(SLIDING, "grouped", op.out.size, geometry, *buffers, *numbers)

    def _grouped_gradient(self, op: ops.WeightGradient) -> None:
        geometry = self._geometry(op.image, op.features, op.out.shape, op.windows)
        pixels, size = math.prod(op.features.shape[:3]), op.out.size
        length = max(-(-pixels * size // (4 * WANTED_THREADS)), 32)
        slices = -(-pixels // length)
        parts = op.out if slices == 1 else self._parts(slices, size)
        arguments = geometry, op.image, op.features, parts, parts.size, size, length, op.groups
        self._launch(SLIDING, "grouped_gradient", (-(-parts.size // THREADS),), *arguments)
        if slices > 1:
            self._total(parts, Reduce(0, op.out))

    def _convolve(self, op: ops.Convolve) -> None:
        mode = Mode.TRANSPOSED if op.transposed else Mode.FORWARD
        geometry = tables.transposed(op) if op.transposed else tables.forward(op)
        columns = _tile_columns(op.out.shape[3], op.out.size // op.out.shape[3])
        finish = *op.activation, *op.gate_activation
        arrays = op.bias, op.gate, op.out
        self._product(mode, columns, geometry, op.x, op.weight, op.out.shape[3], arrays, 0, finish)

    def _weight_gradient(self, op: ops.WeightGradient) -> None:
        channels, size = op.features.shape[3], op.out.size
        columns = _tile_columns(channels, None)
        geometry = tables.weight_gradient(op, columns)
        slices = len(geometry.jobs)
        parts = op.out if slices == 1 else self._parts(slices, size)
        arrays, finish = (None, None, parts), (*ops.IDENTITY, *ops.IDENTITY)
        self._product(
            Mode.WEIGHTS, columns, geometry, op.image, op.features, channels, arrays, size, finish
        )
        if slices > 1:
            self._total(parts, Reduce(0, op.out))

    def _product(
        self,
        mode: Mode,
        tile_columns: int,
        geometry: tables.Tables,
        image: Buffer,
        matrix: Buffer,
        columns: int,
        bias_gates_out: tuple[Any, Any, Any],
        job_stride: int,
        finish: tuple[Any, ...],
    ) -> None:
        _, height, width, channels = image.shape
        whole = channels % 4 == 0 and (mode is Mode.TRANSPOSED or columns % 4 == 0)
        aligned = all(self._gpu.address(buffer.array) % 16 == 0 for buffer in (image, matrix))
        module = sources.product(mode, tile_columns, 4 if whole and aligned else 1, self._tf32)
        most_rows = int(geometry.jobs[:, 1].max())
        grid = -(-most_rows // tables.TILE_ROWS), -(-columns // tile_columns), len(geometry.jobs)
        arrays = *map(self._upload, geometry), image, matrix, *bias_gates_out
        sizes = height, width, columns, channels, job_stride
        self._launch(module, "product", grid, *arrays, *sizes, *finish)


def _tile_columns(columns: int, rows: int | None) -> int:
    """The narrowest tile that holds the columns, or one less wide if few blocks would result."""
    width = next((width for width in sources.COLUMNS if width >= columns), sources.COLUMNS[-1])
    few = rows is not None and rows * columns < 64 * tables.TILE_ROWS * width
    return 32 if width == 64 and few else width
