"""Runs a loop on a thread, and carries commands to it."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from typing import Any

from nbkit.data import GPULoader
from nbkit.run.history import History
from nbkit.run.loop import Loop
from nbkit.run.status import Status


class ThreadDriver:
    """The thread exists only while there is work, so a run that is not training holds none."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._commands: deque[tuple[str, tuple[Any, ...], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._published = loop.status(), loop.log
        _drivers.add(self)

    @property
    def status(self) -> Status:
        return self._published[0]

    def snapshot(self) -> tuple[Status, History]:
        """Both from the same moment."""
        status, log = self._published
        return status, log.until(status.steps_done)

    @property
    def loader(self) -> GPULoader:
        return self._loop.feeder.loader

    def call(self, command: str, *arguments: Any) -> Any:
        """Has the loop carry out a command between two steps. Gives its result, or raises."""
        result = self._send(command, arguments)
        return result() if command in Loop.UNHURRIED else result

    def _send(self, command: str, arguments: tuple[Any, ...]) -> Any:
        if threading.current_thread() is self._thread:
            return self._execute(command, arguments)
        future: Future[Any] = Future()
        with self._changed:
            self._commands.append((command, arguments, future))
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="nbkit-run", daemon=True)
                thread.start()
                self._thread = thread
        return future.result()

    def wait(self, timeout: float) -> bool:
        """Whether the loop stopped running in time."""
        with self._changed:
            return self._changed.wait_for(lambda: self.status.state != "running", timeout)

    def _serve(self) -> None:
        with self._changed:  # Until `call` has noted this thread.
            pass
        while self._has_work():
            # Only those that are waiting now, so that a stream of commands cannot starve training.
            for _ in range(len(self._commands)):
                command, arguments, future = self._commands.popleft()
                try:
                    future.set_result(self._execute(command, arguments))
                except BaseException as error:
                    future.set_exception(error)
            if self._loop.state == "running":
                self._guarded(self._loop.advance)

    def _has_work(self) -> bool:
        if self._commands or self._loop.state == "running":
            return True
        with self._changed:
            if not self._commands:
                self._thread = None
            return bool(self._commands)

    def _execute(self, command: str, arguments: tuple[Any, ...]) -> Any:
        if command not in Loop.UNHURRIED:
            self._guarded(self._loop.settle)
        try:
            with self._loop.device.active():
                return getattr(self._loop, command)(*arguments)
        finally:
            self._publish()

    def _guarded(self, work: Any) -> None:
        try:
            with self._loop.device.active():
                work()
        except BaseException as error:
            self._loop.fail(error)
        self._publish()

    def _publish(self) -> None:
        earlier = self.status.state
        self._published = self._loop.status(), self._loop.log
        if self.status.state != earlier:
            with self._changed:
                self._changed.notify_all()


_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()


@atexit.register
def _pause_all() -> None:
    """No thread may be inside a kernel while Python frees the memory that it works on."""
    for driver in list(_drivers):
        if driver.status.state == "running":
            driver.call("pause")
