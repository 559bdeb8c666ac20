"""Refuses an image that a model can take only whole, if that would exhaust the memory."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from nbkit.backend import Device, Shape

SHARE = 0.8
"""Of the free memory, the most that one image may take. Back ends need some for themselves."""
_CONTAINER = Path("/sys/fs/cgroup")


def free_bytes(device: Device | None) -> int:
    """Return what may still be allocated on a device, within any limit on this process."""
    if device is not None and (memory := device.memory()) is not None:
        return memory[1] - memory[0]
    free, process = [psutil.virtual_memory().available], psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(limit - process.memory_info().vms)
    with suppress(OSError, ValueError):  # There is no container, or its limit is "max".
        free.append(int((_CONTAINER / "memory.max").read_text()) - process.memory_info().rss)
    return max(min(free), 0)


def refusal(shape: Shape, needed: Callable[[Shape], int], free: int, multiple: int) -> MemoryError:
    """Return the error for an image of `shape`, with the largest pieces that would fit."""
    longest = range(multiple, max(shape[:-1]) + 1, multiple)

    def piece(side: int) -> Shape:
        return tuple(min(side, own) for own in shape[:-1])

    def is_too_large(side: int) -> bool:
        try:
            return needed((*piece(side), shape[-1])) > SHARE * free
        except ValueError:  # The model does not take so small an image.
            return False

    fix = "Free some memory"
    if fitting := bisect.bisect_left(longest, True, key=is_too_large):
        fix = f"Cut it into pieces of up to {_written(piece(longest[fitting - 1]))} pixels"
    return MemoryError(
        f"At {_written(shape[:-1])} pixels the image needs about {needed(shape) / 1e6:,.0f} MB, "
        f"and {free / 1e6:,.0f} MB are free. The model cannot work in tiles that are smaller, as "
        f"its result depends on all of that. {fix}."
    )


def tile_refusal(shape: Shape, needed: int, free: int) -> MemoryError:
    """Return the error for a tile of `shape`."""
    return MemoryError(
        f"A tile of {_written(shape[:-1])} pixels needs about {needed / 1e6:,.0f} MB, and "
        f"{free / 1e6:,.0f} MB are free. Free some memory, or use another device."
    )


def _written(sides: Shape) -> str:
    return "×".join(f"{side:,}" for side in sides)
