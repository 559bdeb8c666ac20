"""Keeps training going beside a cell that is busy with Python.

A thread that wants the GIL from a busy one waits for Python's switch interval, 5 ms, and a step
needs it a few times. So while any run trains the interval is shorter. That costs nothing unless
two threads compete.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERVAL = 1e-4

_lock = threading.Lock()
_users = 0
_usual = 0.0


@contextmanager
def quick_switching() -> Iterator[None]:
    global _users, _usual
    with _lock:
        if _users == 0:
            _usual = sys.getswitchinterval()
            sys.setswitchinterval(min(INTERVAL, _usual))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0 and sys.getswitchinterval() <= INTERVAL:  # Unless somebody else set it.
                sys.setswitchinterval(_usual)
