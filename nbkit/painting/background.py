"""A thread that lives only while it has work, and the errors of that work."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable

import numpy as np

from nbkit.base import threads

RETRY_SECONDS = 5.0


class Failures:
    """Errors of background work, each of which is shown for a while before it is tried again."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[float, str]] = {}

    def attempt(self, key: Hashable, work: Callable[[], object]) -> None:
        try:
            work()
            self._latest.pop(key, None)
        except Exception as error:  # Decoders and users' models raise all kinds of errors.
            self._latest[key] = time.monotonic(), str(error) or type(error).__name__

    def text(self, key: Hashable) -> str:
        return self._latest.get(key, (0, ""))[1]

    def is_recent(self, key: Hashable) -> bool:
        return time.monotonic() - self._latest.get(key, (-np.inf, ""))[0] < RETRY_SECONDS


class Worker:
    """Calls `step` on a thread until that returns False. Each request of a browser wakes it."""

    def __init__(self, name: str, step: Callable[[], bool]) -> None:
        self._name, self._step = name, step
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threads.start(self._name, self._work)

    def _work(self) -> None:
        while not threads.exiting.is_set() and self._step():
            pass
