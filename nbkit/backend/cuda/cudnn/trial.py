"""Compares a call of cuDNN with our own kernel, on the GPU, at its real size, on random values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from nbkit.backend import elementwise, ops
from nbkit.backend.buffer import Buffer, Storage
from nbkit.backend.cuda.launches import Launches, Work
from nbkit.backend.cuda.runtime import Gpu, GraphLaunch
from nbkit.backend.elementwise import Apply, Constant, Function, Layout, Read, Reduce, Write

TOLERANCE, FLOAT32_TOLERANCE = 2e-2, 1e-4
"""Of the largest value. The second is too tight for TF32 to pass where it was not allowed."""
_FLAT = Layout((1,))


def find_difference(
    gpu: Gpu, op: ops.Op, ours: Launches, theirs: Callable[[ops.Op], Work], tolerance: float
) -> str | None:
    """Return how `theirs` fails on an operation like `op`, if it does. `op` is left alone.

    It runs once directly, which also loads its kernels, and then from a CUDA graph, on the
    workspace as the first run left it.
    """
    given: dict[str, Any] = {name: _like(gpu, buffer) for name, buffer in _buffers(op).items()}
    results = [name for name, buffer in _buffers(op).items() if buffer in op.outputs()]
    first = replace(op, **given)
    others: dict[str, Any] = {name: _like(gpu, given[name]) for name in results}
    second = replace(first, **others)
    key = Buffer.of(gpu.upload(np.zeros(4, np.float32)))
    for salt, buffer in enumerate(given.values()):
        ours.launch(_noise(buffer, key, salt))()
    if isinstance(first, ops.AttentionGradient):
        shared = {field.name: getattr(first, field.name) for field in fields(ops.Attention)}
        ours.launch(ops.Attention(**shared))()

    def run(work: Work, outputs: list[Buffer]) -> float:
        """Return the largest difference between the two sets of results, after work on one."""
        for buffer in outputs:
            ours.launch(elementwise.fill(buffer, math.nan))()
        work()
        pairs = zip(first.outputs(), second.outputs(), strict=True)
        return float(np.max([_difference(gpu, ours, *pair) for pair in pairs]))

    ours.launch(first)()
    if not (difference := run(theirs(second), second.outputs())) <= tolerance:
        return f"its results are off by {difference:.2g} of the largest"
    work = theirs(first)
    if run(gpu.capture([[GraphLaunch(work)]]), first.outputs()) != 0:
        return "its results do not repeat in a CUDA graph"
    return None


def load_kernels(gpu: Gpu, op: ops.Op, theirs: Callable[[ops.Op], Work]) -> None:
    """Run `theirs` once on zeros, as cuDNN cannot load a kernel while a graph is recorded."""
    zeros: dict[str, Any] = {name: _like(gpu, buffer) for name, buffer in _buffers(op).items()}
    (work := theirs(replace(op, **zeros)))()
    gpu.wait(gpu.stream)
    del work  # Only now may its memory be used again.


def _buffers(op: ops.Op) -> dict[str, Buffer]:
    return {name: value for name, value in vars(op).items() if isinstance(value, Buffer)}


def _like(gpu: Gpu, buffer: Buffer) -> Buffer:
    storage = Storage(buffer.size, dtype=buffer.dtype)
    storage.bind(gpu.zeros(storage.floats))
    return Buffer(storage, buffer.shape)


def _noise(out: Buffer, key: Buffer, salt: int) -> ops.Op:
    """Return what fills a buffer with numbers of mean 0 and variance 1."""
    centred = elementwise.Uniform(key, salt), Constant(0.5), Apply(Function.SUBTRACT, (0, 1))
    values = *centred, Constant(math.sqrt(12)), Apply(Function.MULTIPLY, (2, 3))
    return elementwise.Elementwise((out.size,), values, (Write(4, out, _FLAT),))


def _difference(gpu: Gpu, ours: Launches, a: Buffer, b: Buffer) -> float:
    """Return the largest difference, as a share of the largest of `a`. A NaN gives NaN."""
    maxima, host = gpu.zeros(2), np.empty(2, np.float32)
    values = Read(a, _FLAT), Read(b, _FLAT), Apply(Function.SUBTRACT, (0, 1))
    sizes = Apply(Function.ABS, (2,)), Apply(Function.ABS, (0,))
    largest = tuple(Reduce(3 + i, Buffer.of(maxima[i : i + 1]), maximum=True) for i in range(2))
    ours.launch(elementwise.Elementwise((a.size,), values + sizes, (), largest, (0,)))()
    gpu.copy(host, maxima, gpu.stream)
    gpu.wait(gpu.stream)
    return float(host[0]) / max(float(host[1]), 1e-30)
