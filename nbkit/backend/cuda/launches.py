"""The kernel launches that carry out each operation. All their memory is allocated here."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import Array, Buffer
from nbkit.backend.cuda import sources, tables
from nbkit.backend.cuda.launcher import Launch
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.cuda.sources import ELEMENTWISE, SUMS, Mode

THREADS, PRODUCT_THREADS = 256, 128
"""As in common.cuh and product.cu."""


def _blocks(count: int, each: int, most: int) -> int:
    return min(-(-count // (THREADS * each)), most)


class Launches(list[Launch]):
    def __init__(self, gpu: Gpu, tf32: bool) -> None:
        self._gpu = gpu
        self._tf32 = tf32

    def add(self, op: ops.Op) -> None:
        match op:
            case ops.Convolve():
                self._convolve(op)
            case ops.WeightGradient():
                self._weight_gradient(op)
            case ops.ChannelSum():
                self._channel_sum(op)
            case ops.Normalize() | ops.NormalizeGradient():
                name = (
                    "normalize_all" if isinstance(op, ops.Normalize) else "normalize_gradient_all"
                )
                self._each(name, op.x.size, *op.buffers(), op.x.size, op.mean.size, op.eps)
            case ops.Mix():
                factors = map(float, (op.a, op.b, op.c))
                self._each("mix_all", op.x.size, op.x, op.y, op.out, op.halted, op.x.size, *factors)
            case ops.Drop():
                numbers = op.x.size, op.salt, op.threshold, op.origin, 1 / (1 - op.rate)
                self._each("drop_all", op.x.size, *op.buffers(), *numbers)
            case ops.SoftmaxLoss():
                pixels = op.x.size // op.x.shape[-1]
                parts, sizes = (
                    self._parts(4 * pixels),
                    (pixels, op.x.shape[-1], op.target.shape[-1]),
                )
                buffers = op.x, op.target, op.gradient, parts
                self._launch(SUMS, "softmax_parts", (parts.size,), *buffers, *sizes, 1 / pixels)
                self._total(parts, op.out.array, 1 / pixels)
            case ops.Activate():
                self._each("activate_all", op.x.size, op.x, op.out, op.x.size, *op.activation)
            case ops.Gate():
                self._each("gate_all", op.x.size, op.x, op.gate, op.out, op.x.size, *op.activation)
            case ops.Copy():
                self._copy(op)
            case ops.Zero():
                self._each("zero_all", op.out.size, op.out, op.out.size)
            case ops.Loss():
                parts, size = self._parts(op.x.size), op.x.size
                arguments = op.x, op.target, op.gradient, parts, size, op.distance, 1 / size
                self._launch(SUMS, "loss_parts", (parts.size,), *arguments)
                self._total(parts, op.out.array, 1 / size)
            case ops.SquaredNorm():
                parts = self._parts(op.x.size)
                self._launch(SUMS, "squared_norm_parts", (parts.size,), op.x, parts, op.x.size)
                self._total(parts, op.out.array)
            case ops.Guard():
                self._each("guard", 1, op.x, op.halted, op.x.size)
            case ops.Update():
                size = op.value.size
                self._each("update_all", size, *op.buffers(), size, op.state.size - size, op.rule)
            case _:
                raise NotImplementedError(f"{type(op).__name__} has no CUDA kernel.")

    def _launch(
        self, module: sources.Module, name: str, grid: tuple[int, ...], *given: Any
    ) -> None:
        threads = PRODUCT_THREADS if name == "product" else THREADS
        arguments = [value.array if isinstance(value, Buffer) else value for value in given]
        self.append(Launch(self._gpu, module, name, grid, threads, *arguments))

    def _each(self, name: str, count: int, *arguments: Any) -> None:
        self._launch(ELEMENTWISE, name, (_blocks(count, 2, 4096),), *arguments)

    def _upload(self, table: np.ndarray) -> Array:
        gpu, table = self._gpu, np.ascontiguousarray(table, np.int32)
        array = gpu.zeros(max(table.size, 4), "int32")
        gpu.copy(array, table, gpu.stream)
        gpu.wait(gpu.stream)
        return array

    def _copy(self, op: ops.Copy) -> None:
        axes = np.array([op.shape, op.source.strides, op.target.strides, op.shape]).T[::-1]
        count, offsets = math.prod(op.shape), (op.source.offset, op.target.offset, op.add)
        self._each(
            "copy_block", count, self._upload(axes), op.x, op.out, count, len(axes), *offsets
        )

    def _parts(self, count: int) -> Array:
        return self._gpu.zeros(_blocks(count, 4, 512))

    def _total(
        self,
        x: Array,
        out: Array,
        scale: float = 1.0,
        parts: int = 1,
        factors: tuple[Any, Any] = (None, None),
    ) -> None:
        """Add up the rows of `x`, into `parts` rows of `out`."""
        columns = out.size // parts
        rows = x.size // columns
        # A few rows are quickest with a thread for each column, and many with several.
        lanes = min(1 << (columns - 1).bit_length(), THREADS if rows <= 16 else 32)
        grid = -(-columns // lanes), parts
        self._launch(SUMS, "total", grid, x, *factors, out, rows, columns, lanes, scale)

    def _channel_sum(self, op: ops.ChannelSum) -> None:
        x, out, factors = op.x.array, op.out.array, (op.centre, op.other)
        count = min(x.size // max(out.size, 32) // 128, 128)
        if count > 1:
            parts = self._gpu.zeros(count * out.size)
            self._total(x, parts, parts=count, factors=factors)
            x, factors = parts, (None, None)
        self._total(x, out, op.scale, factors=factors)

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
        parts = op.out.array if slices == 1 else self._gpu.zeros(slices * size)
        arrays, finish = (None, None, parts), (*ops.IDENTITY, *ops.IDENTITY)
        self._product(
            Mode.WEIGHTS, columns, geometry, op.image, op.features, channels, arrays, size, finish
        )
        if slices > 1:
            self._total(parts, op.out.array)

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
