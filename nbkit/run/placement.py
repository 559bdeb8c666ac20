"""Where a run's loop lives: in this process, or wherever a worker session puts it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbkit.backend import Device, get_device
from nbkit.run.dormant import DormantDriver
from nbkit.run.driver import Driver, ThreadDriver
from nbkit.run.loop import new_loop

if TYPE_CHECKING:
    from nbkit.run.run import Run


class Placement:
    """In this process. `device` also does a run's side work, such as `predict`."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def recall(self, name: str | None, directory: Path | None) -> None:
        """Lists the runs of that name or directory which an earlier process left here."""

    def new_driver(self, run: Run) -> Driver:
        """For the run's recipe, at step 0."""
        loop = new_loop(run._recipe, self.device, run._callbacks)
        return (
            DormantDriver.awake(loop, run._callbacks, run)
            if is_trial()
            else ThreadDriver(loop, run)
        )


class Host(ABC):
    """What `on=` takes."""

    @staticmethod
    @abstractmethod
    def _placement(hosts: Sequence[Any], device: str | Device) -> Placement: ...


_trial: ContextVar[tuple[Host | None] | None] = ContextVar("trial", default=None)


@contextmanager
def making_trial(host: Host | None) -> Iterator[None]:
    """A run that is made meanwhile goes to `host`, and neither replaces another nor is listed."""
    token = _trial.set((host,))
    try:
        yield
    finally:
        _trial.reset(token)


def is_trial() -> bool:
    return _trial.get() is not None


def place(device: str | Device, on: Any) -> Placement:
    if on is None and (trial := _trial.get()):
        (on,) = trial
    if on is None:
        return Placement(get_device(device))
    hosts = list(on) if isinstance(on, list | tuple) else [on]
    if not hosts or not all(isinstance(host, Host) for host in hosts):
        raise TypeError(
            f"on must be a worker session or a list of them, but got {on!r}. Open one with "
            "nk.connect().session(name)."
        )
    return hosts[0]._placement(hosts, device)
