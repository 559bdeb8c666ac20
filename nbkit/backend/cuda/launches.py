"""The kernel launch that carries out each operation. All its memory is allocated here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbkit.backend import ops
from nbkit.backend.buffer import BFLOAT16, Array, Buffer, Shape
from nbkit.backend.cuda import generate, sources, tables
from nbkit.backend.cuda.launcher import Launch
from nbkit.backend.cuda.runtime import Gpu
from nbkit.backend.cuda.sources import ROWS, THREADS, TILE_THREADS, UPDATE, Mode
from nbkit.backend.elementwise import Apply, Elementwise, Function, Layout, Read, Reduce

WANTED_THREADS = 2**16
"""For kernels whose threads each add up a long series."""
ATTENTION_TILE = 64
_PLAIN = None, None, None, *ops.IDENTITY, *ops.IDENTITY
"""The end of a product with no bias, addend, activation or gate."""

Work = Callable[[], None]
"""Puts an operation on the current stream, and keeps the memory that it uses alive."""


def in_turn(*parts: Work) -> Work:
    def work() -> None:
        for part in parts:
            part()

    return work


class Launches:
    """Makes launches that run one after another, and so can share their scratch memory."""

    def __init__(self, gpu: Gpu, tf32: bool) -> None:
        self._gpu = gpu
        self._tf32 = tf32
        self._parts, self._arrivals = gpu.zeros(1), gpu.zeros(1, "uint32")

    def launch(self, op: ops.Op) -> Work:
        match op:
            case Elementwise():
                return self._elementwise(op.merged())
            case ops.Convolve():
                return self._convolve(op) if op.groups == 1 else self._grouped(op)
            case ops.WeightGradient():
                return self._weight_gradient(op) if op.groups == 1 else self._grouped_gradient(op)
            case ops.MaxPool():
                return self._pooling("max_pool", op, op.x, op.out)
            case ops.MaxPoolGradient():
                return self._pooling("max_pool_gradient", op, op.x, op.dy, op.out)
            case ops.Matmul():
                return self._product(Mode.FORWARD, tables.matmul(op), op.a, op.b, op.out, _PLAIN)
            case ops.Attention():
                return self._attention("attention", op, op.y, op.y, op.log_sums)
            case ops.AttentionGradient():
                return self._attention_gradient(op)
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
        self, module: sources.KernelModule, name: str, grid: tuple[int, ...], *given: Any
    ) -> Launch:
        threads = TILE_THREADS if module.file in ("product.cu", "attention.cu") else THREADS
        arguments = [value.array if isinstance(value, Buffer) else value for value in given]
        return Launch(self._gpu, module, name, grid, threads, *arguments)

    def _each(self, module: sources.KernelModule, name: str, count: int, *arguments: Any) -> Launch:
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

    def _is_aligned(self, buffer: Buffer) -> bool:
        return self._gpu.address(buffer.array) % 16 == 0

    def _elementwise(self, op: Elementwise) -> Launch:
        kernel = generate.Kernel(op, self._scratch, self._is_aligned)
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
        """Return sliding.cu's `Geometry`, in which an image is a volume of one plane."""
        missing = 3 - len(windows)
        sliding = [(side, *window) for side, window in zip(kernel, windows, strict=False)]
        sides = [(*[1] * missing, *each.shape[1:]) for each in (image, features)]
        return self._upload(np.array([*sides, *[(1, *ops.Window())] * missing, *sliding]))

    def _pooling(
        self, name: str, op: ops.MaxPool | ops.MaxPoolGradient, *buffers: Buffer
    ) -> Launch:
        """`buffers` begin with the image and one of the pooled shape."""
        geometry = self._geometry(buffers[0], buffers[1], op.kernel, op.windows)
        vector = sources.VECTORS[op.x.dtype]
        in_vectors = op.x.shape[-1] % vector == 0 and all(map(self._is_aligned, buffers))
        count, module = op.out.size // (vector if in_vectors else 1), sources.sliding(op.x.dtype)
        return self._each(module, name, count, geometry, *buffers, count, in_vectors)

    def _grouped(self, op: ops.Convolve) -> Launch:
        image, features = (op.out, op.x) if op.transposed else (op.x, op.out)
        geometry = self._geometry(image, features, op.weight.shape, op.windows)
        buffers = op.x, op.weight, op.bias, op.gate, op.out
        numbers = op.out.size, op.groups, op.transposed, *op.activation, *op.gate_activation
        module = sources.sliding(op.x.dtype)
        return self._each(module, "grouped", op.out.size, geometry, *buffers, *numbers)

    def _grouped_gradient(self, op: ops.WeightGradient) -> Launch:
        geometry = self._geometry(op.image, op.features, op.out.shape, op.windows)
        pixels, size = math.prod(op.features.shape[:-1]), op.out.size
        length = max(-(-pixels * size // (4 * WANTED_THREADS)), 32)
        slices = -(-pixels // length)
        grid = -(-size // THREADS), slices
        scratch = self._scratch(math.prod(grid), THREADS)
        arguments = geometry, op.image, op.features, op.out, *scratch, size, pixels, length
        module = sources.sliding(op.image.dtype)
        return self._launch(module, "grouped_gradient", grid, *arguments, op.groups)

    def _convolve(self, op: ops.Convolve) -> Launch:
        mode = Mode.TRANSPOSED if op.transposed else Mode.FORWARD
        geometry = tables.transposed(op) if op.transposed else tables.forward(op)
        finish = op.bias, op.addend, op.gate, *op.activation, *op.gate_activation
        return self._product(mode, geometry, op.x, op.weight, op.out, finish)

    def _weight_gradient(self, op: ops.WeightGradient) -> Launch:
        geometry = tables.weight_gradient(op)
        return self._product(Mode.WEIGHTS, geometry, op.image, op.features, op.out, _PLAIN, op)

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
        channels, columns = image.shape[-1], out.shape[-1]
        tile_columns, slices = tables.tiling(geometry, columns)
        vector, is_transposed = sources.VECTORS[image.dtype], mode is Mode.TRANSPOSED
        whole_rows = self._is_aligned(matrix) and (is_transposed or columns % vector == 0)
        in_vectors = self._is_aligned(image) and channels % vector == 0
        in_vectors &= whole_rows or not is_transposed
        # Products of bfloat16 are exact on tensor cores, so they need no permission.
        cores = self._gpu.capability >= 80 if image.dtype == BFLOAT16 else self._tf32
        module = sources.product(mode, tile_columns, in_vectors, image.dtype, cores)
        down = -(-int(geometry.jobs[:, 1].max()) // tables.TILE_ROWS)
        across = -(-columns // tile_columns)
        sums: tuple[Any, ...] = None, None, 0, 0
        if gradient and gradient.sums:
            summed, count = image if gradient.sums_image else matrix, gradient.sums.size
            sums = summed, gradient.sums, summed.size // count, count
            down += -(-count // (8 * across))
        grid = down * len(geometry.jobs) * slices, across
        scratch = self._scratch(math.prod(grid) * (slices > 1), tables.TILE_ROWS * tile_columns)
        arrays = *map(self._upload, geometry[:3]), image, matrix, out, *scratch
        sizes = down, slices, *geometry.bounds, columns, channels, whole_rows
        return self._launch(module, "product", grid, *arrays, *sizes, *finish, *sums)

    def _attention(
        self, name: str, op: ops.Attention | ops.AttentionGradient, result: Buffer, *more: Any
    ) -> Launch:
        """Return a launch with a block for each tile of `result`, and `more` arguments."""
        batch, length, heads, width = result.shape
        grid = batch * heads * -(-length // ATTENTION_TILE), -(-width // ATTENTION_TILE)
        sides = op.mask.shape if op.mask else (1, 1, 1, 1)
        strides = [
            stride * (side > 1)
            for side, stride in zip(sides, Layout.dense(sides).strides, strict=True)
        ]
        sizes = heads, op.query.shape[1], op.key.shape[1], op.query.shape[3], op.value.shape[3]
        shared = (
            op.query,
            op.key,
            op.value,
            op.mask,
            *sizes,
            *strides[:3],
            float(op.scale),
            op.causal,
        )
        module = sources.attention(op.query.dtype, self._tf32)
        return self._launch(module, name, grid, *shared, *more)

    def _attention_gradient(self, op: ops.AttentionGradient) -> Work:
        centres, dense = Buffer.of(self._gpu.zeros(op.log_sums.size)), Layout.dense(op.y.shape)
        products = Read(op.dy, dense), Read(op.y, dense), Apply(Function.MULTIPLY, (0, 1))
        gradients = (
            self._attention("attention_gradient", op, out, op.dy, op.log_sums, centres, of, out)
            for of, out in enumerate(op.outputs())
        )
        sums = Elementwise(op.y.shape, products, (), (Reduce(2, centres),), (3,))
        return in_turn(self.launch(sums), *gradients)
