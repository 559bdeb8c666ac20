"""How many threads the kernels use. Results do not depend on it."""

from __future__ import annotations

import math
import os
from pathlib import Path

from nbkit.base import checks

MOST_BY_DEFAULT = 16
"""Beyond this, networks of nbkit's size have too little work in a layer to share out."""

_chosen: int | None = None


def set_threads(count: int | None) -> None:
    """Set the number of CPU threads for runs made from now on.

    Args:
        count: The number, or None for the default: NBKIT_THREADS if that is set, or else the
            processors that this process may use.

    Example:
        >>> nk.set_threads(1)
        >>> nk.set_threads(None)
    """
    global _chosen
    _chosen = None if count is None else checks.integer("count", count, at_least=1, at_most=1024)


def chosen_threads() -> int | None:
    """Return the number of threads that was asked for, if one was."""
    if _chosen is not None:
        return _chosen
    if text := os.environ.get("NBKIT_THREADS"):
        value = int(text) if text.isdecimal() else text
        return checks.integer("NBKIT_THREADS", value, at_least=1, at_most=1024)
    return None


def get_threads() -> int:
    if (chosen := chosen_threads()) is not None:
        return chosen
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, container_limit() or MOST_BY_DEFAULT, MOST_BY_DEFAULT)


def container_limit(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The processors' worth of time that the control group allows, in version 2 or 1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / f).read_text() for f in files).split())
        except (OSError, ValueError):  # No such controller, or the quota is "max".
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None
