"""One thread draws for every open panel, within a small share of the time while a run trains."""

from __future__ import annotations

import threading
import time
from typing import Protocol

from nbkit.base import threads
from nbkit.base.interrupts import TICK
from nbkit.run.control import waiting

SHARE = 0.07
"""Of the wall-clock time. The rest is left to training."""
FASTEST = 0.08
"""The shortest time between two frames of one panel."""


class Live(Protocol):
    _priority: float
    """How often it is drawn, relative to the others."""
    _drawn_at: float
    _urgent: bool
    """Somebody has just acted on it and is waiting for the effect."""

    def _is_due(self) -> bool: ...
    def _is_training(self) -> bool: ...
    def _paint(self) -> None: ...


def _is_due(view: Live) -> bool:
    try:
        return view._is_due()
    except Exception:  # Such as a view that is being closed. Painting shows any lasting error.
        return True


class Painter:
    def __init__(self) -> None:
        self.views: tuple[Live, ...] = ()
        self._changing = threading.Lock()
        self._painting = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._rest_until = 0.0
        self._main_thread_until = 0.0

    def add(self, view: Live) -> None:
        with self._changing:
            self.views += (view,)
            if self._thread is None:
                self._thread = threads.start("panels", self._work)

    def remove(self, view: Live) -> None:
        with self._changing:
            self.views = tuple(other for other in self.views if other is not view)
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def paint_here(self) -> None:
        """Takes over from the thread for a moment: Colab shows only the main thread's updates."""
        self._main_thread_until = time.monotonic() + 4 * TICK
        self._paint()

    def _work(self) -> None:
        while True:
            self._wake.wait(0.04)
            self._wake.clear()
            with self._changing:
                if not self.views or threads.exiting.is_set():
                    self._thread = None
                    return
            if time.monotonic() > self._main_thread_until and self._paint():
                self.wake()

    def _paint(self) -> bool:
        """Draws the view that has waited longest, if any may be drawn."""
        with self._painting:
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
            view._paint()
            # One slow frame, such as a new layout, must not freeze the panels for seconds.
            rest = min((time.thread_time() - before) / SHARE, 1.0)
            self._rest_until = now + rest
            return True


painter = Painter()
waiting.while_waiting.append(painter.paint_here)
