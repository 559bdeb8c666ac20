"""Runs every kernel once, in each variant that the card can use, beside the NumPy reference.

It needs neither pytest nor PyTorch, and is also the load for compute-sanitizer.
"""

import argparse
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

from nbkit.backend import BFLOAT16, FLOAT32, Buffer, Device, DType, get_device, ops
from nbkit.backend.cuda import generate, sources, tables
from nbkit.backend.elementwise import Apply, Elementwise, Function, Layout, Read, Reduce, Write
from scripts.gpu_checks import UNFINISHED, is_out_of_time
from tests.support import devices, small
from tests.support.harness import Bench

TOLERANCE = 2e-2
"""Of the largest value. The tests are stricter; a wrong kernel misses by far more."""
WINDOWS = ops.Window(2, 1), ops.Window(2, 1), ops.Window(1, 1)
IMAGE, FEATURES = (4, 9, 10), (2, 5, 10)
"""The sides of volumes. Images have the last two."""


class Operands(Bench):
    """Makes the same random buffers on each device."""

    def __init__(self, device: Device, dtype: DType) -> None:
        super().__init__(device)
        self.dtype, self._rng = dtype, np.random.default_rng(0)

    def random(self, *shape: int) -> Buffer:
        return self.put(self._rng.standard_normal(shape), self.dtype)

    def result(self, *shape: int) -> Buffer:
        return self.blank(*shape, dtype=self.dtype)


def convolutions(
    make: Operands, inputs: int, outputs: int, groups: int = 1, rank: int = 2
) -> list[ops.Op]:
    x, dy = make.random(2, *IMAGE[-rank:], inputs), make.random(2, *FEATURES[-rank:], outputs)
    w, relu = make.random(*[3] * rank, inputs // groups, outputs), ops.Activation(slope=0.0)
    windows = WINDOWS[-rank:]
    bias, sums = make.put(np.arange(outputs) / 8), make.blank(outputs) if groups == 1 else None
    return [
        ops.Convolve(x, w, make.result(*dy.shape), windows, bias=bias, activation=relu),
        ops.Convolve(dy, w, make.result(*x.shape), windows, True, gate=x, gate_activation=relu),
        ops.WeightGradient(x, dy, make.blank(*w.shape), windows, sums),
    ]


def matmul(make: Operands) -> list[ops.Op]:
    return [ops.Matmul(make.random(3, 70, 40), make.random(3, 40, 24), make.result(3, 70, 24))]


def attention(make: Operands) -> list[ops.Op]:
    query, key, value, dy = (make.random(2, 70, 2, width) for width in (24, 24, 9, 9))
    mask, y = make.put(np.linspace(-2, 2, 70).reshape(1, 1, 1, 70)), make.result(*dy.shape)
    shared = query, key, value, mask, y, make.blank(2, 2, 70), 0.2, True
    gradients = (make.result(*each.shape) for each in (query, key, value))
    return [ops.Attention(*shared), ops.AttentionGradient(*shared, dy, *gradients)]


def pooling(make: Operands, channels: int, rank: int = 2) -> list[ops.Op]:
    x, dy = make.random(2, *IMAGE[-rank:], channels), make.random(2, *FEATURES[-rank:], channels)
    y, sliding = make.result(*dy.shape), ((3,) * rank, WINDOWS[-rank:])
    gradient = ops.MaxPoolGradient(x, y, dy, make.result(*x.shape), *sliding)
    return [ops.MaxPool(x, y, *sliding), gradient]


def gathers(make: Operands) -> list[ops.Op]:
    x, indices, y = make.random(2, 3, 5), make.put([[2], [0], [2], [1]]), make.blank(2, 4, 5)
    back = ops.Gather(y, indices, None, make.blank(*x.shape), transposed=True)
    return [ops.Gather(x, indices, None, y), back]


def elementwise(make: Operands, rows: int) -> list[ops.Op]:
    """A program alone, and with sums along each axis."""
    x, dense = make.random(rows, 64), Layout((64, 1))
    values = Read(x, dense), Apply(Function.TANH, (0,))
    sums = [((), ()), *(((Reduce(1, make.blank(x.shape[1 - a])),), (a,)) for a in (0, 1))]
    return [
        Elementwise(x.shape, values, (Write(1, make.result(*x.shape), dense),), *end)
        for end in sums
    ]


def difference(device: Device, dtype: DType, case: Callable[..., list[ops.Op]], *sizes: int) -> Any:
    def results(each: Device) -> list[np.ndarray]:
        with each.active():
            make = Operands(each, dtype)
            make.run(*(operations := case(make, *sizes)))
            return [make.get(buffer) for op in operations for buffer in op.outputs()]

    pairs = zip(results(device), results(get_device("reference")), strict=True)
    return np.max([np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs])


def tiled(device: Device, dtype: DType, tiling: tuple[int, int], *channels: int) -> Any:
    with mock.patch.object(tables, "tiling", return_value=tiling):
        return difference(device, dtype, convolutions, *channels)


def training(device: Device) -> Any:
    """Steps that cut their own batches, and update the weights."""
    losses = []
    for each in device, "reference":
        with small.run(device=each) as run:
            run.step(4)
            losses.append(run.history["loss"])
    return np.abs(losses[0] / losses[1] - 1).max()


def checks(device: Device, without_tf32: Device) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield each check's name and what gives its error: every kernel first, then the variants."""
    kinds: list[tuple[str, Device, DType]] = [
        ("as by default", device, FLOAT32),
        ("in bfloat16", device, BFLOAT16),
        ("without TF32", without_tf32, FLOAT32),
    ]
    yield "training", functools.partial(training, device)
    yield "gathers", functools.partial(difference, device, FLOAT32, gathers)
    cases = {
        "convolutions": (convolutions, 16, 24),
        "grouped convolutions": (convolutions, 12, 18, 3),
        "3-D convolutions": (convolutions, 16, 24, 1, 3),
        "grouped 3-D convolutions": (convolutions, 12, 18, 3, 3),
        "matrix products": (matmul,),
        "attention": (attention,),
        "pooling": (pooling, 5),
        "pooling on vectors": (pooling, 16),
        "3-D pooling": (pooling, 16, 3),
        "element-wise programs": (elementwise, 600),
        "element-wise programs on vectors": (elementwise, generate.FEWEST_FOR_VECTORS // 64),
    }
    for (kind, *where), (name, case) in itertools.product(kinds, cases.items()):
        yield f"{name} {kind}", functools.partial(difference, *where, *case)
    yield (
        "attention in bfloat16 without TF32",
        functools.partial(difference, without_tf32, BFLOAT16, attention),
    )
    sizes = (1, (72, 80)), (18, (5, 7))  # Slices, and channels that are whole vectors or not.
    for (kind, *where), width, (slices, channels) in itertools.product(
        kinds, sources.COLUMNS, sizes
    ):
        name = f"tiles of {width} columns on {channels[0]} channels {kind}"
        yield name, functools.partial(tiled, *where, (width, slices), *channels)


def run(device: Any, without_tf32: Any) -> bool:
    """Print a line for each check, whose name comes first, in case it ends the process."""
    gpu, start, is_right = device.gpu, time.monotonic(), True
    gpu.kernel(sources.UPDATE, "guard")  # CuPy loads its compiler on first use, not thread-safely.
    modules = [m for m in sources.every_module(gpu.capability) if m.macros]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:  # This takes most of the time.
        for module in modules:  # One that fails is reported by its check.
            pool.submit(gpu.kernel, module, next(iter(sources.kernels(module))))
    for name, check in checks(device, without_tf32):
        if is_out_of_time():
            print(UNFINISHED)
            break
        print(f"{time.monotonic() - start:5.1f} s  {name}: ", end="", flush=True)
        try:
            error = check()
            verdict = f"{'ok' if error <= TOLERANCE else 'WRONG'}, off by {error:.1e}"
        except Exception as error:
            verdict = f"FAILED with {type(error).__name__}: {error}"
        print(verdict, flush=True)
        is_right &= verdict.startswith("ok")
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=["cuda", "emulated"], default="cuda")
    parser.add_argument("--no-pool", action="store_true", help="give each array its own bounds")
    options = parser.parse_args()
    device, without_tf32 = devices.make(options.kind), devices.make(f"{options.kind}-fma")
    if options.no_pool:
        device.xp.cuda.set_allocator(None)
    return int(not run(device, without_tf32))


if __name__ == "__main__":
    raise SystemExit(main())
