"""The driver of a loop in this process."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, cast

from nbkit.backend import Device
from nbkit.base import threads
from nbkit.base.interrupts import TICK, uninterrupted
from nbkit.batches import GPULoader
from nbkit.run.control.callbacks import Callback
from nbkit.run.control.commands import Command, GetWeights, LoadState, R, ReadLoader
from nbkit.run.control.driver import Driver
from nbkit.run.control.gil import quick_switching
from nbkit.run.control.loop import Loop, LoopState, new_loop
from nbkit.run.io.autosave import Autosave
from nbkit.run.state.history import History, Log
from nbkit.run.state.status import Status

_serving = threading.local()


def in_callback() -> bool:
    """Return whether this thread is the one of any run's loop."""
    return hasattr(_serving, "driver")


class _Save(Command[None]):
    def apply(self, loop: Loop) -> None:
        loop.save()


class _Suspend(Command[LoopState]):
    def apply(self, loop: Loop) -> LoopState:
        loop.pause()
        loop.save_edits(at_once=True)
        state = loop.export()
        return state._replace(record=state.record.thinned())


class LocalDriver(Driver):
    """Runs a loop on a thread that exists only while there is work.

    A suspended run has a `LoopState` in place of the loop, and so holds no device. The next
    command makes the loop again.
    """

    def __init__(
        self, loop: Loop | LoopState, device: Device, callbacks: tuple[Callback, ...], owner: object
    ) -> None:
        super().__init__(owner)
        self._loop, self._device, self._callbacks = loop, device, callbacks
        self._autosave: Autosave | None = None
        self._commands: deque[tuple[Command[Any], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._current: Future[Any] | None = None
        self._process = os.getpid()
        self._published = self._to_publish()

    @property
    def status(self) -> Status:
        return self._published[0]

    def snapshot(self) -> tuple[Status, History]:
        status, log = self._published
        return status, log.until(status.steps_done) if isinstance(log, Log) else log

    @property
    def progress(self) -> tuple[int, int] | None:
        return loop.stepper.progress if isinstance(loop := self._loop, Loop) else None

    @property
    def loader(self) -> GPULoader:
        if isinstance(loop := self._loop, Loop):
            return loop.prefetcher.loader
        return self.call(ReadLoader(lambda loader: loader))

    @property
    def on_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def suspend(self) -> None:
        if isinstance(self._loop, Loop):
            self.call(_Suspend())

    def flush_autosave(self) -> None:
        autosave = loop.autosave if isinstance(loop := self._loop, Loop) else None
        if autosave and autosave.lacks_edits(self.status):
            self.call(_Save())

    @uninterrupted
    def check_saved(self) -> None:
        self._follow_fork()
        loop = self._loop
        autosave = loop.autosave if isinstance(loop, Loop) else self._autosave
        if autosave and autosave.error and self.status.state != "running" and not in_callback():
            if isinstance(loop, Loop):
                self.call(_Save())
            else:
                autosave.save(lambda: loop.record, loop.status, loop.branches.__getitem__)
            autosave.check()

    def set_autosave(self, autosave: Autosave | None) -> None:
        self._autosave = autosave
        if isinstance(loop := self._loop, Loop):
            loop.autosave = autosave

    @uninterrupted
    def call(self, command: Command[R]) -> R:
        self._follow_fork()
        loop = self._loop
        if isinstance(loop, LoopState):
            if isinstance(command, GetWeights) and (present := loop.record.present):
                return cast(R, present.state.get_weights(command.averaged))
        elif command.any_thread:
            return command.apply(loop)
        if self.on_own_thread:
            result = self._execute(command)
        else:
            future = self.submit(command)
            # A callback of another run keeps that run answering, or two could wait for each other.
            caller = getattr(_serving, "driver", None)
            while caller and not futures.wait([future], 0.001).done:
                caller._answer_all(long=False)
            # An interrupt must not cancel a change, such as a pause.
            result = self.result(future) if command.read_only or command.long else future.result()
        return cast(Callable[[], R], result)() if command.deferred else result

    @uninterrupted
    def submit(self, command: Command[R]) -> Future[R]:
        self._follow_fork()
        future: Future[R] = Future()
        with self._changed:
            if self._thread is None:
                # Exit waits for it however long it takes, as it may be saving.
                self._thread = threads.start("run", self._serve, self.owner(), grace=math.inf)
            self._commands.append((command, future))
            self._changed.notify_all()
        return future

    @uninterrupted
    def cancel(self, future: Future[Any]) -> None:
        with self._changed:
            if not future.cancel() and future is self._current and isinstance(self._loop, Loop):
                self._loop.stepper.cancelled.set()

    @uninterrupted
    def wait(self, timeout: float) -> bool:
        self._follow_fork()
        with self._changed:
            return self._changed.wait_for(lambda: self.status.state != "running", timeout)

    def _follow_fork(self) -> None:
        """In a forked process, drop the threads and locks of the parent, and its autosave."""
        if self._process == os.getpid():
            return
        with threads.shared_lock:
            if self._current is not None or self.status.state == "running":
                raise RuntimeError(
                    "This run was training when this process was forked, so only the parent can "
                    "use it. Pause it before the fork, or make a new run here."
                )
            if isinstance(self._loop, Loop):
                self._loop = self._loop.export()
            self._changed, self._commands = threading.Condition(), deque()
            self._process, self._thread, self._autosave = os.getpid(), None, None

    # The rest runs on the driver's thread.

    def _serve(self, owner: object) -> None:
        _serving.driver = self
        with quick_switching():
            while self._has_work():
                self._answer_all(long=True)
                if isinstance(self._loop, Loop):
                    self._advance(self._loop)

    def _has_work(self) -> bool:
        loop = self._loop if isinstance(self._loop, Loop) else None
        if self._commands or (loop and loop.state == "running"):
            return True
        with self._changed:
            if loop and loop.has_unsaved_edits:
                self._changed.wait_for(lambda: self._commands, TICK)
            elif not self._commands:
                self._thread = None
                return False
            return True

    def _advance(self, loop: Loop) -> None:
        if exiting := threads.exiting.is_set():
            self._guarded(loop, loop.synchronize)
            self._guarded(loop, loop.pause)
        if loop.state == "running":
            self._guarded(loop, loop.advance)
        if loop.state != "running":
            self._guarded(loop, loop.engine.rest)
            self._guarded(loop, lambda: loop.save_edits(at_once=exiting))

    def _answer_all(self, long: bool) -> None:
        # Only those that wait now, so that a stream of commands cannot starve training.
        for _ in range(len(self._commands)):
            command, future = self._commands.popleft()
            if long or not (command.long or isinstance(command, _Suspend)):
                self._answer(command, future)
            else:  # It would move the run from under its callback.
                self._commands.append((command, future))

    def _answer(self, command: Command[Any], future: Future[Any]) -> None:
        with self._changed:
            if not future.set_running_or_notify_cancel():
                return
            self._current = future
        try:
            try:
                result = self._execute(command)
            finally:
                with self._changed:
                    self._current = None
                    if isinstance(self._loop, Loop):
                        self._loop.stepper.cancelled.clear()
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)

    def _execute(self, command: Command[R]) -> R:
        loop = self._loop if isinstance(self._loop, Loop) else self._resumed(self._loop)
        if not command.deferred:
            self._guarded(loop, loop.synchronize)
        try:
            with loop.device.active():
                result = command.apply(loop)
            if isinstance(command, _Suspend):
                self._loop, self._autosave = cast(LoopState, result), loop.autosave
            return result
        finally:
            self._publish()

    def _resumed(self, state: LoopState) -> Loop:
        loop = new_loop(state.record.recipe, self._device, self._callbacks)
        with loop.device.active():
            LoadState(state).apply(loop)
        loop.autosave, self._loop = self._autosave, loop
        return loop

    def _guarded(self, loop: Loop, work: Callable[[], None]) -> None:
        try:
            with loop.device.active():
                try:
                    work()
                except BaseException as error:
                    loop.fail(error)
        except BaseException as error:  # Not even that worked. Nobody may be left waiting.
            loop.give_up(error)
        self._publish()

    def _to_publish(self) -> tuple[Status, Log | History]:
        if isinstance(loop := self._loop, Loop):
            return loop.status(), loop.journal.log
        return loop.status, loop.record.history

    def _publish(self) -> None:
        earlier, self._published = self.status.state, self._to_publish()
        if self.status.state != earlier:
            with self._changed:
                self._changed.notify_all()
