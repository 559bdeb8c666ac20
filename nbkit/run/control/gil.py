"""Keeps training going beside a cell that is busy with Python.

A thread that wants the GIL from a busy one waits for Python's switch interval, 5 ms, and a step
needs it a few times. So while any run trains the interval is shorter. That costs nothing unless
two threads compete.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nbkit.base.threads import shared_lock

INTERVAL = 1e-4

_users = 0
_usual = 0.0


@contextmanager
def quick_switching() -> Iterator[None]:
    global _users, _usual
    with shared_lock:
        if _users == 0:
            _usual = sys.getswitchinterval()
            sys.setswitchinterval(min(INTERVAL, _usual))
        _users += 1
    try:
        yield
    finally:
        with shared_lock:
            _users -= 1
            if _users == 0 and sys.getswitchinterval() <= INTERVAL:  # Unless somebody else set it.
                sys.setswitchinterval(_usual)
