"""The kernel launch that carries out each operation. All its memory is allocated here."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import Array, Buffer, Shape
from nbkit.backend.cuda import generate, sources, tables
from nbkit.backend.cuda.launcher import Launch
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.cuda.sources import PRODUCT_THREADS, ROWS, SLIDING, THREADS, UPDATE, Mode
from nbkit.backend.elementwise import Elementwise

WANTED_THREADS = 2**16
"""For kernels whose threads each add up a long series."""


class Launches:
    """Makes launches that run one after another, and so can share their scratch memory."""

    def __init__(self, gpu: Gpu, tf32: bool) -> None:
        self._gpu = gpu
        self._tf32 = tf32
        self._parts, self._arrivals = gpu.zeros(1), gpu.zeros(1, "uint32")

    def launch(self, op: ops.Op) -> Launch:
        match op:
            case Elementwise():
                return self._elementwise(op.merged())
            case ops.Convolve():
                return self._convolve(op) if op.groups == 1 else self._grouped(op)
            case ops.WeightGradient():
                return self._weight_gradient(op) if op.groups == 1 else self._grouped_gradient(op)
            case ops.MaxPool() | ops.MaxPoolGradient():
                name = "max_pool" if isinstance(op, ops.MaxPool) else "max_pool_gradient"
                geometry = self._geometry(op.x, op.buffers()[1], op.kernel, op.windows)
                return self._each(SLIDING, name, op.out.size, geometry, *op.buffers(), op.out.size)
            case ops.Matmul():
                count, height, width = op.out.shape
                grid = (count * -(-height // 16) * -(-width // 16),)
                return self._launch(
                    ROWS, "matmul", grid, *op.buffers(), height, op.a.shape[2], width
                )
            case ops.Gather():
                return self._gather(op)
            case ops.Guard():
                return self._each(UPDATE, "guard", 1, op.x, op.halted, op.x.size)
            case ops.Update():
                size = op.value.size
                numbers = size, op.state.size - size, op.rule
                return self._each(UPDATE, "update_all", size, *op.buffers(), *numbers)
            case _:
                raise NotImplementedError(f"{type(op).__name__} has no CUDA kernel.")

    def _launch(
        self, module: sources.Module, name: str, grid: tuple[int, ...], *given: Any
    ) -> Launch:
        threads = PRODUCT_THREADS if name == "product" else THREADS
        arguments = [value.array if isinstance(value, Buffer) else value for value in given]
        return Launch(self._gpu, module, name, grid, threads, *arguments)

    def _each(self, module: sources.Module, name: str, count: int, *arguments: Any) -> Launch:
        return self._launch(module, name, (generate.blocks_for(count),), *arguments)

    def _upload(self, table: np.ndarray) -> Array:
        return self._gpu.upload(table.astype(np.int32))

    def _scratch(self, blocks: int, size: int) -> tuple[Array, Array]:
        """Return the `parts` and the `arrivals` for `combine_blocks` in reduce.cuh."""
        if self._parts.size < 2 * blocks * size:
            self._parts = self._gpu.zeros(max(2 * blocks * size, 3 * self._parts.size // 2))
        if self._arrivals.size < blocks:
            self._arrivals = self._gpu.zeros(2 * blocks, "uint32")
        return self._parts, self._arrivals

    def _elementwise(self, op: Elementwise) -> Launch:
        kernel = generate.Kernel(op, self._scratch)
        return self._launch(kernel.module, "elementwise", kernel.grid, *kernel.arguments)

    def _gather(self, op: ops.Gather) -> Launch:
        outer, rows, inner = (op.out if op.transposed else op.x).shape
        buffers, sizes = (op.x, op.indices, op.weights, op.out), (rows, inner, *op.indices.shape)
        if op.transposed:
            span = min(-(-op.out.size // WANTED_THREADS), rows)
            count = outer * -(-rows // span) * inner
            return self._launch(
                ROWS, "scatter", (-(-count // THREADS),), *buffers, count, *sizes, span
            )
        return self._each(ROWS, "gather", op.out.size, *buffers, op.out.size, *sizes)

    def _geometry(
        self, image: Buffer, features: Buffer, kernel: Shape, windows: ops.Windows
    ) -> Array:
        sliding = [(side, *window) for side, window in zip(kernel, windows, strict=False)]
        return self._upload(np.array([image.shape, features.shape, *sliding]))

    def _grouped(self, op: ops.Convolve) -> Launch:
        image, features = (op.out, op.x) if op.transposed else (op.x, op.out)
        geometry = self._geometry(image, features, op.weight.shape, op.windows)
        buffers = op.x, op.weight, op.bias, op.gate, op.out
        numbers = op.out.size, op.groups, op.transposed, *op.activation, *op.gate_activation
        return self._each(SLIDING, "grouped", op.out.size, geometry, *buffers, *numbers)

    def _grouped_gradient(self, op: ops.WeightGradient) -> Launch:
        geometry = self._geometry(op.image, op.features, op.out.shape, op.windows)
        pixels, size = math.prod(op.features.shape[:3]), op.out.size
        length = max(-(-pixels * size // (4 * WANTED_THREADS)), 32)
        slices = -(-pixels // length)
        grid = -(-size // THREADS), slices
        scratch = self._scratch(math.prod(grid), THREADS)
        arguments = geometry, op.image, op.features, op.out, *scratch, size, length, op.groups
        return self._launch(SLIDING, "grouped_gradient", grid, *arguments)

    def _convolve(self, op: ops.Convolve) -> Launch:
        mode = Mode.TRANSPOSED if op.transposed else Mode.FORWARD
        geometry = tables.transposed(op) if op.transposed else tables.forward(op)
        finish = op.bias, op.addend, op.gate, *op.activation, *op.gate_activation
        return self._product(mode, geometry, op.x, op.weight, op.out, finish)

    def _weight_gradient(self, op: ops.WeightGradient) -> Launch:
        geometry, finish = tables.weight_gradient(op), (*[None] * 3, *ops.IDENTITY, *ops.IDENTITY)
        return self._product(Mode.WEIGHTS, geometry, op.image, op.features, op.out, finish, op)

    def _product(
        self,
        mode: Mode,
        geometry: tables.Tables,
        image: Buffer,
        matrix: Buffer,
        out: Buffer,
        finish: tuple[Any, ...],
        gradient: ops.WeightGradient | None = None,
    ) -> Launch:
        (_, height, width, channels), columns = image.shape, out.shape[3]
        tile_columns, slices = tables.tiling(geometry, columns)
        whole = channels % 4 == 0 and (mode is Mode.TRANSPOSED or columns % 4 == 0)
        aligned = all(self._gpu.address(buffer.array) % 16 == 0 for buffer in (image, matrix))
        module = sources.product(mode, tile_columns, 4 if whole and aligned else 1, self._tf32)
        down = -(-int(geometry.jobs[:, 1].max()) // tables.TILE_ROWS)
        across = -(-columns // tile_columns)
        sums: tuple[Any, ...] = None, None, 0, 0
        if gradient and gradient.sums:
            summed, count = image if gradient.sums_image else matrix, gradient.sums.size
            sums = summed, gradient.sums, summed.size // count, count
            down += -(-count // (8 * across))
        grid = down, across, len(geometry.jobs) * slices
        scratch = self._scratch(math.prod(grid) * (slices > 1), tables.TILE_ROWS * tile_columns)
        arrays = *map(self._upload, geometry), image, matrix, out, *scratch
        sizes = slices, height, width, columns, channels
        return self._launch(module, "product", grid, *arrays, *sizes, *finish, *sums)
