"""Keeps KeyboardInterrupt out of the code that changes shared state.

Python raises it on the main thread only, but there between any two instructions, also inside
`Thread.start` and `Condition.wait`. So the main thread neither waits on nbkit's conditions nor
changes a run. A function marked `uninterrupted` runs on a helper thread while the main thread
waits, using only operations that are atomic. An interrupt then only sets a flag, which the helper
reads with `check` wherever stopping is safe.
"""

from __future__ import annotations

import _thread
import contextvars
import functools
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

TICK = 0.05
"""Seconds between two looks at the flag, for a helper that is waiting."""


class _Helper(threading.Thread):
    """Runs one call for the main thread."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="nbkit-call", daemon=True)
        self.interrupted = self.was_interrupted = False
        self.for_main: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._work = [work]
        """Emptied by the helper as it begins, or by the main thread to keep it from beginning."""
        self._outcome: list[tuple[Any, BaseException | None]] = []

    def run(self) -> None:
        with suppress(IndexError):
            self._outcome.append(_attempt(self._work.pop()))
            self.for_main.put(None)

    def _launch(self) -> None:
        _, error = _attempt(self.start)
        if error is not None and self.ident is None:
            self._outcome.append((None, error))

    def call(self) -> Any:
        __tracebackhide__ = True  # IPython leaves such frames out of a traceback.
        try:
            try:
                _thread.start_new_thread(self._launch, ())  # Atomic, which `start` is not.
            except RuntimeError:  # From Python 3.12, no thread starts while Python exits.
                self.run()
            self._serve()
        except BaseException:
            self.interrupted = self.was_interrupted = True
            try:
                self._work.pop()
            except IndexError:
                self._serve()  # A second interrupt ends this wait. The helper still finishes.
            raise
        result, error = self._outcome.pop()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Or its traceback would be a reference cycle.

    def _serve(self) -> None:
        while not (self._outcome and self.for_main.empty()):
            try:
                job = self.for_main.get(timeout=TICK)
            except queue.Empty:
                continue
            if job is not None:
                job()


def _attempt(work: Callable[[], R]) -> tuple[R | None, BaseException | None]:
    __tracebackhide__ = True
    try:
        return work(), None
    except BaseException as error:
        return None, error


def _is_importing() -> bool:
    """Return whether this thread holds a module's import lock, for which a helper could wait."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        frame = frame.f_back
    return frame is not None


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Make an interrupt wait until `function` has returned, or has stopped itself at a `check`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        if threading.get_ident() != threading.main_thread().ident or _is_importing():
            return function(*args, **kwargs)
        context = contextvars.copy_context()
        return _Helper(functools.partial(context.run, function, *args, **kwargs)).call()

    return call


def check() -> None:
    """Raise KeyboardInterrupt, once, if the call that this thread is running was interrupted."""
    helper = threading.current_thread()
    if isinstance(helper, _Helper) and helper.interrupted:
        helper.interrupted = False
        raise KeyboardInterrupt


def in_foreground() -> bool:
    """Return whether this is the main thread, or a helper that the main thread is waiting for."""
    thread = threading.current_thread()
    return thread is threading.main_thread() or isinstance(thread, _Helper)


def on_calling_thread(job: Callable[[], object]) -> None:
    """Run `job` here or, from a helper, on the main thread. Wait for it, and raise its error."""
    helper = threading.current_thread()
    if not isinstance(helper, _Helper):
        job()
        return
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            job()
        except Exception as error:
            return outcome.put(error)
        outcome.put(None)

    helper.for_main.put(run)
    while not helper.was_interrupted:  # After an interrupt, the main thread may never run it.
        with suppress(queue.Empty):
            if (error := outcome.get(timeout=TICK)) is not None:
                raise error
            return


def when_idle(job: Callable[[], object]) -> None:
    """From a helper, have the main thread run `job` unless it has other work. Else run it here."""
    helper = threading.current_thread()
    if not isinstance(helper, _Helper):
        job()
    elif helper.for_main.empty():
        helper.for_main.put(job)
