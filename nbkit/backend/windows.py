"""Cuts windows out of images in host memory, natively where the kernels were built."""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbkit.backend.cpu.library import KernelsMissingError, load
from nbkit.backend.cropping import (
    FLIP_ACROSS,
    FLIP_DEEP,
    FLIP_DOWN,
    SWAP_AXES,
    SWAP_DEEP_DOWN,
    walk,
)

Window = tuple[np.ndarray, int, int, int]
"""A contiguous HWC image of uint8, uint16 or float32; the window's top, its left, and its turn."""


def to_float(pixels: np.ndarray) -> np.ndarray:
    """A float32 copy, with the whole range of uint8 or uint16 mapped to 0..1."""
    result = pixels.astype(np.float32)
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        result /= np.float32(np.iinfo(pixels.dtype).max)
    return result


def cut_windows(out: np.ndarray, windows: Sequence[Window], twin: np.ndarray | None = None) -> None:
    """Fill `out`, a contiguous float32 batch, and `twin` alike. Only squares may swap axes."""
    native = _native()
    if native is None:
        cut_windows_plainly(out, windows)
        if twin is not None:
            twin[...] = out
        return
    count, height, width, channels = out.shape
    if len(windows) != count or (twin is not None and twin.shape != out.shape):
        raise ValueError(f"{len(windows)} windows do not fill a batch of {out.shape}.")
    images = {id(window[0]): window[0] for window in windows}
    layouts = {key: (i.ctypes.data, i.itemsize, *i.shape) for key, i in images.items()}
    table: list[int] = []
    for image, top, left, turn in windows:
        address, itemsize, rows, columns, depth = layouts[id(image)]
        if depth != channels or not (0 <= top <= rows - height and 0 <= left <= columns - width):
            raise ValueError(f"A window of {out.shape[1:]} does not fit an image of {image.shape}.")
        table += walk(address, itemsize, columns, top, left, turn, out.shape[1:])
    # Beside a busy cell it takes 5 ms to get the GIL back, so a short copy keeps it.
    cut, second = native[out.size > 2**20], None if twin is None else twin.ctypes.data
    cut(out.ctypes.data, second, array.array("q", table).tobytes(), count, height, width, channels)


def cut_windows_plainly(out: np.ndarray, windows: Sequence[Window]) -> None:
    _, height, width, _ = out.shape
    for sample, (image, top, left, turn) in zip(out, windows, strict=True):
        window = image[top : top + height, left : left + width]
        window = window[:: -1 if turn & FLIP_DOWN else 1, :: -1 if turn & FLIP_ACROSS else 1]
        sample[...] = to_float(window.swapaxes(0, 1) if turn & SWAP_AXES else window)


def turn_volumes(out: np.ndarray, turns: Sequence[int]) -> None:
    """Finish the turns of a batch of volumes in place, whose planes were cut with those turns."""
    for sample, turn in zip(out, turns, strict=True):
        if turn >= FLIP_DEEP:
            flipped = sample[::-1] if turn & FLIP_DEEP else sample
            sample[...] = flipped.swapaxes(0, turn // SWAP_DEEP_DOWN).copy()


@functools.cache
def _native() -> list[Callable[..., None]] | None:
    """The native function twice: keeping the GIL, and releasing it."""
    try:
        library = load()
    except KernelsMissingError:
        return None
    signature: tuple[Any, ...] = (None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)
    kinds = ctypes.PYFUNCTYPE(*signature), ctypes.CFUNCTYPE(*signature)
    return [kind(("nbkit_cut_windows", library)) for kind in kinds]
