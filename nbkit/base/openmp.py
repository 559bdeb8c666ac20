"""Ends the OpenMP threads that PyTorch keeps for a thread which no longer needs them.

Each thread that has used PyTorch keeps a team of its own. Once all teams together outnumber the
processors, GNU's OpenMP sleeps after each operation where it would spin, idle teams or not. A
module then trains a third slower in the background than in a cell.
"""

from __future__ import annotations

import ctypes
import sys

_SOFT = 1


def release_threads() -> None:
    """End the calling thread's team, if it has one. PyTorch makes another when it needs it."""
    if sys.platform == "linux" and (library := sys.modules.get("torch._C")) is not None:
        pause = getattr(ctypes.CDLL(library.__file__), "omp_pause_resource_all", None)
        if pause is not None:
            pause(_SOFT)
