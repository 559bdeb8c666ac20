"""Background threads, which must not keep Python from exiting, nor be at work when it does.

Python ends a daemon thread wherever it next wants the GIL. If that is inside C++ code, such as
matplotlib's, the process aborts. So at exit they are asked to end, and are waited for.
"""

from __future__ import annotations

import atexit
import math
import threading
import time
import weakref
from collections.abc import Callable

ending = threading.Event()
"""Set when Python exits. A thread that loops must look at it."""

_patience: weakref.WeakKeyDictionary[threading.Thread, float] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def start(
    name: str, work: Callable[..., object], *arguments: object, patience: float = 5.0
) -> threading.Thread:
    """At exit it is given `patience` seconds to end."""
    thread = threading.Thread(target=work, args=arguments, name=f"nbkit-{name}", daemon=True)
    with _lock:
        thread.start()
        _patience[thread] = patience
    return thread


@atexit.register
def _end_all() -> None:
    ending.set()
    since = time.monotonic()
    while True:  # One may start another as it ends.
        with _lock:
            if not _patience:
                return
            thread, patience = _patience.popitem()
        thread.join(None if patience == math.inf else since + patience - time.monotonic())
