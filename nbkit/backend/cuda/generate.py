"""Writes the CUDA kernel of an element-wise program.

Sizes, strides and constants are the kernel's arguments, so that one compiled kernel serves every
shape, and CuPy's cache on disk serves later runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nbkit.backend.buffer import Buffer
from nbkit.backend.cuda.sources import THREADS, Module
from nbkit.backend.elementwise import Apply, Constant, Elementwise, Layout, Read, Uniform

WANTED_BLOCKS = 512
"""Enough to fill a large GPU. Fixed, so that the order of a sum is the same on every card."""
TERMS_PER_THREAD = 8


def blocks_for(count: int) -> int:
    """Return the grid for a kernel whose threads stride over `count` elements."""
    return min(-(-count // (2 * THREADS)), 4096)


class Reducers:
    """How threads share out the reductions of a program whose axes are merged.

    `together` threads of a block add to the same total, and `slices` blocks each give a part of it.
    """

    def __init__(self, op: Elementwise) -> None:
        self.terms = math.prod(op.shape[axis] for axis in op.axes)
        self.totals = math.prod(op.shape) // self.terms
        # Neighbouring threads go along the last axis, so that their reads coalesce.
        self.along_terms = len(op.shape) - 1 in op.axes
        if self.along_terms:
            self.together = min(_power_of_two(self.terms), THREADS)
        else:
            lanes = min(_power_of_two(self.totals), THREADS if self.terms <= 16 else 32)
            self.together = THREADS // lanes
        self.blocks = -(-self.totals * self.together // THREADS)
        enough = self.terms // (self.together * TERMS_PER_THREAD)
        self.slices = 1 if enough < 4 else max(min(enough, WANTED_BLOCKS // self.blocks), 1)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class Kernel:
    """The `module`, `grid` and `arguments` for a program whose axes are merged.

    `scratch` gives the memory of `combine_blocks`, for so many blocks of so many values.
    """

    def __init__(self, op: Elementwise, scratch: Callable[[int, int], tuple[Any, Any]]) -> None:
        self._op, self._scratch = op, scratch
        self._declarations: list[str] = []
        self.arguments: list[Any] = []
        self.grid: tuple[int, ...]
        lines = self._reduction() if op.reductions else self._loop()
        head = f'extern "C" __global__ void elementwise({", ".join(self._declarations)}) {{'
        self.module = Module("reduce.cuh", generated="\n".join([head, *lines, "}", ""]))

    def _argument(self, kind: str, value: Any) -> str:
        name = f"a{len(self.arguments)}"
        self._declarations.append(f"{kind} {name}")
        self.arguments.append(value)
        return name

    def _loop(self) -> list[str]:
        count, axes = math.prod(self._op.shape), list(range(len(self._op.shape)))
        self.grid = (blocks_for(count),)
        head = f"FOR_EACH(flat, {self._argument('int', count)}) {{"
        return [head, *self._indices("int(flat)", axes), *self._body("int(flat)"), "}"]

    def _reduction(self) -> list[str]:
        op, threads = self._op, Reducers(self._op)
        self.grid = threads.blocks, threads.slices
        together, totals, terms = (
            self._argument("int", n) for n in (threads.together, threads.totals, threads.terms)
        )
        kept = [axis for axis in range(len(op.shape)) if axis not in op.axes]
        if threads.along_terms:
            roles = f"part = threadIdx.x % {together}, lane = threadIdx.x / {together}, apart = 1"
        else:
            roles = "part = threadIdx.x / lanes, lane = threadIdx.x % lanes, apart = lanes"
        starts, steps, ends, stores, maxima = [], [], [], [], 0
        for number, (value, buffer, scale, maximum) in enumerate(op.reductions):
            r, out = f"r[{number}]", self._argument("float*", buffer)
            maxima |= maximum << number
            starts.append("logf(0.f)" if maximum else "0.f")
            steps.append(f"{r} = maximum({r}, v{value});" if maximum else f"{r} += v{value};")
            ends.append(f"{r} = combine_threads<{maximum:d}>({r}, part, {together}, apart);")
            stores.append(f"{out}[total] = {self._argument('float', float(scale))} * {r};")
        if threads.slices > 1:
            parts, arrivals = self._scratch(math.prod(self.grid), len(starts) * THREADS)
            memory = f"{self._argument('float*', parts)}, {self._argument('unsigned*', arrivals)}"
            combine = f"combine_blocks<THREADS, {maxima}>(r, {memory}, blockIdx.x, blockIdx.y"
            ends.append(f"if (!{combine}, gridDim.y)) return;")
        return [
            f"const int lanes = THREADS / {together}, {roles};",
            "const int total = blockIdx.x * lanes + lane;",
            *self._indices("total", kept),
            f"float r[] = {{{', '.join(starts)}}};",
            f"for (long long term = blockIdx.y * {together} + part; total < {totals} && "
            f"term < {terms}; term += gridDim.y * {together}) {{",
            *self._indices("int(term)", list(op.axes)),
            f"[[maybe_unused]] const int flat = {self._strided(Layout.dense(op.shape).strides)};",
            *self._body("flat"),
            *steps,
            "}",
            *ends,
            f"if (part != 0 || total >= {totals}) return;",
            *stores,
        ]

    def _indices(self, place: str, axes: list[int]) -> list[str]:
        """Return lines that split a place in C order into an index along each axis."""
        lines = []
        for axis in reversed(axes):
            size = self._argument("int", self._op.shape[axis])
            index = place if axis == axes[0] else f"{place} % {size}"
            lines.append(f"[[maybe_unused]] const int i{axis} = {index};")
            place = f"{place} / {size}"
        return lines

    def _strided(self, strides: tuple[int, ...]) -> str:
        terms = [
            f"i{axis}" if stride == 1 else f"i{axis} * {self._argument('int', stride)}"
            for axis, stride in enumerate(strides)
            if stride
        ]
        return " + ".join(terms) or "0"

    def _element(self, kind: str, buffer: Buffer, layout: Layout, flat: str) -> str:
        index = flat if layout.is_dense(self._op.shape) else self._strided(layout.strides)
        offset = f" + {self._argument('int', layout.offset)}" if layout.offset else ""
        return f"{self._argument(kind, buffer)}[{index}{offset}]"

    def _body(self, flat: str) -> list[str]:
        lines = []
        for number, value in enumerate(self._op.values):
            match value:
                case Read():
                    text = self._element("const float*", *value, flat)
                case Constant():
                    text = self._argument("float", float(value.value))
                case Uniform():
                    key = self._argument("const float*", value.key)
                    origin, salt = (self._argument("int", n) for n in (value.origin, value.salt))
                    words = f"unsigned({key}[0]), unsigned({key}[1])"
                    text = f"uniform(unsigned({origin}) + {flat}, {words}, {salt})"
                case Apply():
                    arguments = ", ".join(f"v{argument}" for argument in value.arguments)
                    text = f"apply(Function::{value.function.name}, {arguments})"
            lines.append(f"const float v{number} = {text};")
        for index, buffer, layout in self._op.writes:
            lines.append(f"{self._element('float*', buffer, layout, flat)} = v{index};")
        return lines
