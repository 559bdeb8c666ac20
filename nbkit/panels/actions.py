"""Carries out what buttons ask for, in the order of the clicks, while the kernel stays free."""

from __future__ import annotations

import threading
from collections.abc import Callable

from nbkit.base import threads


class ActionQueue:
    def __init__(self) -> None:
        self._last: threading.Thread | None = None
        self._key: str | None = None
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._last is not None and self._last.is_alive()

    def add(self, action: Callable[[], object], key: str | None = None) -> threading.Thread:
        """Return the thread that runs an action after the earlier ones.

        With the `key` of the latest action, while that is unfinished, this is a double click and
        adds nothing.
        """
        with self._lock:
            if self._last is None or not (self.is_busy and key is not None and key == self._key):
                self._last, self._key = threads.start("action", _after, self._last, action), key
            return self._last


def _after(earlier: threading.Thread | None, action: Callable[[], object]) -> None:
    if earlier is not None:
        earlier.join()
    action()
