"""A run that has no loop just now, and so holds no device."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Any

from nbkit.backend import Device
from nbkit.run.autosave import Autosave
from nbkit.run.callbacks import Callback
from nbkit.run.driver import Driver, ThreadDriver
from nbkit.run.history import History
from nbkit.run.loop import Handover, Loop, new_loop
from nbkit.run.status import Status


class DormantDriver(Driver):
    """Makes the loop again, on this machine, when a command needs it."""

    def __init__(
        self, handover: Handover, device: Device, callbacks: tuple[Callback, ...], owner: object
    ) -> None:
        super().__init__(owner)
        self._handover, self._device, self._callbacks = handover, device, callbacks
        self._autosave: Autosave | None = None
        self._awake: ThreadDriver | None = None
        self._waking = threading.Lock()

    @classmethod
    def awake(cls, loop: Loop, callbacks: tuple[Callback, ...], owner: object) -> DormantDriver:
        """Like a ThreadDriver until it is parked."""
        with loop.device.active():
            driver = cls(loop.hand_over(), loop.device, callbacks, owner)
        driver._awake = ThreadDriver(loop, owner)
        return driver

    def park(self) -> None:
        with self._waking:
            if self._awake is not None:
                self._awake.call("pause")
                handover = self._awake.call("hand_over")
                self._handover = handover._replace(record=handover.record.thinned())
                self._awake = None

    def _woken(self) -> ThreadDriver:
        if (awake := self._awake) is not None and awake.on_own_thread:
            return awake
        with self._waking:
            if self._awake is None:
                loop = new_loop(self._handover.record.recipe, self._device, self._callbacks)
                driver = ThreadDriver(loop, self._owner())
                driver.call("take_over", self._handover)
                driver.set_autosave(self._autosave)
                self._awake = driver
            return self._awake

    @property
    def status(self) -> Status:
        awake = self._awake
        return awake.status if awake else self._handover.status

    def snapshot(self) -> tuple[Status, History]:
        awake, handover = self._awake, self._handover
        return awake.snapshot() if awake else (handover.status, handover.record.history)

    @property
    def progress(self) -> tuple[int, int] | None:
        awake = self._awake
        return awake.progress if awake else None

    @property
    def loader(self) -> Any:
        return self._woken().loader

    @property
    def on_own_thread(self) -> bool:
        awake = self._awake
        return awake is not None and awake.on_own_thread

    def set_autosave(self, autosave: Autosave | None) -> None:
        self._autosave = autosave
        if awake := self._awake:
            awake.set_autosave(autosave)

    def call(self, command: str, *arguments: Any) -> Any:
        present = None if self._awake else self._handover.record.present
        if command == "weights" and present is not None:
            return present.state.weights
        return self._woken().call(command, *arguments)

    def submit(self, command: str, *arguments: Any) -> Future[Any]:
        return self._woken().submit(command, *arguments)

    def cancel(self, future: Future[Any]) -> None:
        self._woken().cancel(future)

    def wait(self, timeout: float) -> bool:
        awake = self._awake
        return awake is None or awake.wait(timeout)
