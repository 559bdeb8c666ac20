"""The kernels' source text, in each variant that ships. generate.py writes the others."""

from __future__ import annotations

import functools
import itertools
import re
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "kernels"
OPTIONS = ("-std=c++17",)
COLUMNS = (8, 16, 32, 64)
THREADS, PRODUCT_THREADS = 256, 128
"""As in common.cuh and product.cu."""


class Mode(IntEnum):
    """The kinds of matrix product, numbered as in product.cu."""

    FORWARD = 0
    TRANSPOSED = 1
    WEIGHTS = 2


class Module(NamedTuple):
    """A file, the macros that pick its variant, and generated kernels. It is compiled on use."""

    file: str
    macros: tuple[tuple[str, int], ...] = ()
    generated: str = ""

    def source(self) -> str:
        defined = "".join(f"#define {name} {value:d}\n" for name, value in self.macros)
        return defined + _expanded(FOLDER / self.file) + self.generated


UPDATE, SLIDING, ROWS = Module("update.cu"), Module("sliding.cu"), Module("rows.cu")
CROPPING = Module("cropping.cu")


def product(mode: Mode, columns: int, vector: int, tf32: bool) -> Module:
    macros = ("MODE", mode), ("COLUMNS", columns), ("VECTOR", vector), ("TF32", tf32)
    return Module("product.cu", macros)


def every_module(tensor_cores: bool) -> list[Module]:
    precisions = [False, True] if tensor_cores else [False]
    variants = itertools.product(Mode, COLUMNS, (1, 4), precisions)
    return [UPDATE, SLIDING, ROWS, CROPPING, *itertools.starmap(product, variants)]


@functools.cache
def _expanded(path: Path) -> str:
    """Return a source with its includes pasted in: CuPy's cache misses a changed header."""
    include = re.compile(r'^#include "(.+)"$', re.MULTILINE)
    return include.sub(lambda match: _expanded(path.parent / match[1]), path.read_text())


@functools.cache
def parameters(module: Module, kernel: str) -> list[tuple[str, str]]:
    """The type and name of each of a kernel's parameters, without `const`."""
    pattern = rf"__global__ void (?:__launch_bounds__\(\w+\) )?{kernel}\(([^)]*)\)"
    match = re.search(pattern, module.source())
    if match is None:
        raise KeyError(f"{module.file} has no kernel {kernel!r}.")
    return [(words[-2], words[-1]) for words in map(str.split, match[1].split(","))]
