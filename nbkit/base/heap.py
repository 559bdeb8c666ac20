"""Gives freed memory back to the system."""

from __future__ import annotations

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed() -> None:
    """Have glibc return what it keeps of freed arrays, which it does for each thread apart.

    A cache that one thread fills after another would otherwise take its budget once for each.
    """
    if _trim is not None:
        _trim(0)
