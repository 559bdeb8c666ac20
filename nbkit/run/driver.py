"""What carries a run's commands to its loop, and the driver whose loop is on a thread here."""

from __future__ import annotations

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from nbkit.base import threads
from nbkit.data import GPULoader
from nbkit.run.autosave import Autosave
from nbkit.run.gil import quick_switching
from nbkit.run.history import History
from nbkit.run.loop import Loop
from nbkit.run.status import Status


class Driver(ABC):
    """It keeps `owner` alive while the loop trains, so that the run can always be found again."""

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)

    @property
    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def snapshot(self) -> tuple[Status, History]:
        """Both from the same moment."""

    @property
    @abstractmethod
    def progress(self) -> tuple[int, int] | None:
        """Of a command that takes many steps, such as a rewind, while it is carried out."""

    @property
    def busy(self) -> bool:
        """Whether a command might wait for long."""
        return self.progress is not None

    @property
    @abstractmethod
    def loader(self) -> Any:
        """A GPULoader, or something with those of its members that only look."""

    @property
    def on_own_thread(self) -> bool:
        """Whether the caller is a callback."""
        return False

    def park(self) -> None:
        """Pauses and, if it can, frees the device until the run is next needed."""
        self.call("pause")

    @abstractmethod
    def set_autosave(self, autosave: Autosave | None) -> None: ...

    @abstractmethod
    def call(self, command: str, *arguments: Any) -> Any:
        """Has the loop carry out a command between two steps. Gives its result, or raises."""

    @abstractmethod
    def submit(self, command: str, *arguments: Any) -> Future[Any]:
        """As `call`, without waiting."""

    @abstractmethod
    def cancel(self, future: Future[Any]) -> None:
        """Drops a command, or has a long one give up and leave the run as it was."""

    @abstractmethod
    def wait(self, timeout: float) -> bool:
        """Whether the loop stopped running in time."""


class ThreadDriver(Driver):
    """The thread exists only while there is work, so a run that is not training holds none."""

    def __init__(self, loop: Loop, owner: object) -> None:
        super().__init__(owner)
        self._loop = loop
        self._commands: deque[tuple[str, tuple[Any, ...], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._current: Future[Any] | None = None
        self._published = loop.status(), loop.journal.log

    @property
    def status(self) -> Status:
        return self._published[0]

    def snapshot(self) -> tuple[Status, History]:
        status, log = self._published
        return status, log.until(status.steps_done)

    @property
    def progress(self) -> tuple[int, int] | None:
        return self._loop.stepper.progress

    @property
    def loader(self) -> GPULoader:
        return self._loop.feeder.loader

    @property
    def on_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def set_autosave(self, autosave: Autosave | None) -> None:
        self._loop.autosave = autosave

    def call(self, command: str, *arguments: Any) -> Any:
        if command in Loop.OFFHAND:
            return getattr(self._loop, command)(*arguments)
        if self.on_own_thread:
            result = self._execute(command, arguments)
        else:
            future = self.submit(command, *arguments)
            # A callback of another run keeps that run answering, or two could wait for each other.
            while (caller := getattr(_serving, "driver", None)) and not futures.wait(
                [future], 0.001
            ).done:
                caller._answer_quick_ones()
            result = future.result()
        return result() if command in Loop.UNHURRIED else result

    def submit(self, command: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._changed:
            self._commands.append((command, arguments, future))
            if self._thread is None:
                # Exit waits for it however long it takes, as it may be saving.
                self._thread = threads.start("run", self._serve, self._owner(), patience=math.inf)
        return future

    def cancel(self, future: Future[Any]) -> None:
        with self._changed:
            if not future.cancel() and future is self._current:
                self._loop.stepper.cancelled.set()

    def wait(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.status.state != "running", timeout)

    def _answer_quick_ones(self) -> None:
        for _ in range(len(self._commands)):
            waiting = self._commands.popleft()
            if waiting[0] in Loop.LONG:  # Those would move the run from under its callback.
                self._commands.append(waiting)
            else:
                self._answer(*waiting)

    def _serve(self, owner: object) -> None:
        _serving.driver = self
        with quick_switching():
            while self._has_work():
                # Only those that wait now, so that a stream of commands cannot starve training.
                for _ in range(len(self._commands)):
                    self._answer(*self._commands.popleft())
                if threads.ending.is_set():
                    self._guarded(self._loop.settle)
                    self._guarded(self._loop.pause)
                if self._loop.state == "running":
                    self._guarded(self._loop.advance)
                if self._loop.state != "running":
                    self._guarded(self._loop.engine.rest)

    def _answer(self, command: str, arguments: tuple[Any, ...], future: Future[Any]) -> None:
        with self._changed:
            if not future.set_running_or_notify_cancel():
                return
            self._current = future
        try:
            future.set_result(self._execute(command, arguments))
        except BaseException as error:
            future.set_exception(error)
        with self._changed:
            self._current = None
            self._loop.stepper.cancelled.clear()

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

    def _guarded(self, work: Callable[[], None]) -> None:
        loop = self._loop
        try:
            with loop.device.active():
                try:
                    work()
                except BaseException as error:
                    loop.fail(error)
        except BaseException as error:  # Not even that worked. Nobody may be left waiting.
            loop.give_up(error)
        self._publish()

    def _publish(self) -> None:
        earlier = self.status.state
        self._published = self._loop.status(), self._loop.journal.log
        if self.status.state != earlier:
            with self._changed:
                self._changed.notify_all()


_serving = threading.local()
