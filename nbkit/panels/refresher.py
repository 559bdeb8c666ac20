"""One thread draws for every open panel, within a small share of the time while a run trains."""

from __future__ import annotations

import queue
import threading
import time
from contextlib import suppress
from typing import Protocol

from nbkit.base import threads
from nbkit.base.interrupts import TICK, uninterrupted
from nbkit.run.control import waiting

SHARE = 0.035
"""The share of the wall-clock time that drawing may take. The rest is left to training."""
FASTEST = 0.08
"""The shortest time between two frames of one panel."""


class Refreshable(Protocol):
    _priority: float
    """How often the view is drawn, relative to the others."""
    _drawn_at: float
    _urgent: bool
    """Whether somebody has just acted on the view and is waiting for the effect."""

    def _is_due(self) -> bool: ...
    def _is_training(self) -> bool: ...
    def _redraw(self) -> None: ...


def _is_due(view: Refreshable) -> bool:
    try:
        return view._is_due()
    except Exception:  # Such as a view that is being closed. Drawing shows any lasting error.
        return True


class Refresher:
    def __init__(self) -> None:
        self.views: tuple[Refreshable, ...] = ()
        self._changing = threading.Lock()
        self._drawing_lock = threading.Lock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Interrupts cannot harm it.
        self._thread: threading.Thread | None = None
        self._rest_until = 0.0
        self._main_thread_until = 0.0

    @uninterrupted
    def add(self, view: Refreshable) -> None:
        with self._changing:
            self.views += (view,)
            if self._thread is None:
                self._thread = threads.start("panels", self._work)

    def remove(self, view: Refreshable) -> None:
        with self._changing:
            self.views = tuple(other for other in self.views if other is not view)
        self.wake()

    def wake(self) -> None:
        if self._wake.empty():
            self._wake.put(None)

    def refresh_here(self) -> None:
        """Take over from the thread for a moment: Colab shows only the main thread's updates."""
        self._main_thread_until = time.monotonic() + 4 * TICK
        self._redraw()

    def _work(self) -> None:
        while True:
            with suppress(queue.Empty):
                self._wake.get(timeout=0.04)
            with self._changing:
                if not self.views or threads.exiting.is_set():
                    self._thread = None
                    return
            if time.monotonic() > self._main_thread_until and self._redraw():
                self.wake()

    def _redraw(self) -> bool:
        """Draw the view that has waited longest, and return whether any was due."""
        with self._drawing_lock:
            now = time.monotonic()
            resting = now < self._rest_until and any(view._is_training() for view in self.views)
            due = [
                view
                for view in self.views
                if (view._urgent or (not resting and now - view._drawn_at > FASTEST))
                and _is_due(view)
            ]
            if not due:
                return False
            view = max(
                due, key=lambda view: (view._urgent, view._priority * (now - view._drawn_at))
            )
            before = time.thread_time()
            view._redraw()
            # One slow frame, such as a new layout, must not freeze the panels for seconds.
            rest = min((time.thread_time() - before) / SHARE, 1.0)
            self._rest_until = now + rest
            return True


refresher = Refresher()
waiting.while_waiting.append(refresher.refresh_here)
