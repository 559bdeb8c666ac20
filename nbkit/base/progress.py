"""Progress bars."""

from __future__ import annotations

import sys
import threading
from typing import Any


def bar(total: int | None, initial: int = 0, **options: Any) -> Any:
    """A text bar, which unlike a widget is still there in a saved notebook."""
    from tqdm import tqdm

    quiet: Any = type("Bar", (tqdm,), {"monitor_interval": 0})  # No watchdog thread.
    quiet.set_lock(threading.RLock())  # An interrupt or a fork may leave tqdm's own lock held.
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    options = {"unit": "step", "file": stream, "mininterval": 0.25} | options
    return quiet(total=total, initial=initial, **options)
