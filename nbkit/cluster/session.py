"""A named, leased place on a worker."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from nbkit.backend import Device
from nbkit.cluster.berth import Berth
from nbkit.cluster.handles import RemoteModel, RemoteResult
from nbkit.cluster.listing import DeviceInfo, devices_of
from nbkit.cluster.messages import Held, LapsedError, RunInfo, SupersededError, Terms
from nbkit.cluster.placing import OnWorkers, attach, device_name
from nbkit.nn import Layer
from nbkit.run import Run
from nbkit.run.control.placement import Host, Placement

if TYPE_CHECKING:
    from nbkit.cluster.cluster import Cluster
    from nbkit.cluster.driver import RemoteDriver

T = TypeVar("T")


class WorkerSession(Host):
    """Made by `cluster.session(name)`. Pass it to `Run` or `sweep` as `on=`.

    If its worker is lost it moves to another, as a new generation with nothing in it. Runs and
    registered models follow by themselves.
    """

    def __init__(self, cluster: Cluster, berth: Berth) -> None:
        self.name = berth.ticket.session
        self._cluster, self._current = cluster, berth
        self._terms: Terms = berth.opened.info.terms
        self._closed = False
        self._moving = threading.RLock()
        self._drivers: weakref.WeakKeyDictionary[RemoteDriver, None] = weakref.WeakKeyDictionary()
        self._kept: list[Run] = []
        """A detached session's runs stay on the worker even if the notebook drops them."""
        self._unattached = [run for run in berth.opened.info.runs if run.state != "following"]
        self._attaching = threading.Lock()

    @property
    def worker(self) -> str:
        """The name of the worker that it is on."""
        return self._current.member.name

    @property
    def devices(self) -> list[DeviceInfo]:
        return devices_of(self._current.member)

    @property
    def shared(self) -> bool:
        return self._terms.shared

    @property
    def keep_alive(self) -> float | None:
        """The lease in seconds, or None if it is detached."""
        return self._terms.keep_alive

    @property
    def runs(self) -> list[Run]:
        """Its runs, oldest first, with those that an earlier notebook left in it."""
        self._attach(lambda run: True)
        owners = (driver._owner() for driver in list(self._drivers) if driver.belongs)
        return [run for run in owners if isinstance(run, Run)]

    def _attach(self, wanted: Callable[[RunInfo], bool]) -> None:
        with self._attaching:
            for run in list(filter(wanted, self._unattached)):
                self._kept.append(attach(self, run.key))
                self._unattached = [other for other in self._unattached if other is not run]

    @property
    def saved(self) -> list[Path]:
        """The checkpoints that the worker wrote for this name while no notebook was in touch.

        The paths are the worker's, and the newest is last.
        """
        berth = self._berth() if self._is_open else self._current
        return list(berth.ask_worker("saved", self.name))

    @property
    def _is_open(self) -> bool:
        return not (self._closed or self._current.superseded)

    @property
    def _is_settled(self) -> bool:
        """Whether it can be reached where it is."""
        return not self._current.is_lost and self._cluster._roster.trouble is None

    def _berth(self) -> Berth:
        """Moves first, if it must."""
        with self._moving:
            earlier = self._current
            if earlier.superseded:
                raise SupersededError(
                    f"Another notebook has taken over the session {self.name!r}. To take it back, "
                    "call cluster.session with its name."
                )
            if self._closed:
                raise RuntimeError(f"The session {self.name!r} is closed. Open another.")
            if earlier.is_lost:
                member = earlier.member if earlier.member.usable else self._cluster._least_busy()
                wanted = earlier.ticket._replace(generation=earlier.ticket.generation + 1)
                try:
                    self._current = Berth(self._cluster._roster, member, wanted, self._terms, False)
                except SupersededError:
                    earlier.superseded = True
                    raise
                earlier.leave()
                earlier.member.ended.add(earlier.ticket)
                self._unattached = []
            return self._current

    def _insisting(self, request: Callable[[Berth], T]) -> T:
        """A request that met a lapsed lease was never begun, so it is safe to make it again."""
        try:
            return request(self._berth())
        except LapsedError:
            return request(self._berth())

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs `function(*args, **kwargs)` on the worker, and gives its result.

        One of a megabyte or more stays there, and a handle with `fetch()` comes instead.
        """
        if not callable(function):
            raise TypeError(f"call takes a function and then its arguments, but got {function!r}.")

        def request(berth: Berth) -> Any:
            # A function that holds the GIL silences its worker, which is no reason to give up.
            result = berth.ask("session", "call", function, args, kwargs, unless=lambda: berth.over)
            return RemoteResult(berth, *result) if isinstance(result, Held) else result

        return self._insisting(request)

    def register(self, model: Layer, *, device: str = "auto") -> RemoteModel:
        """Sends a copy of a model once. The handle can be called, and can `predict`."""
        if not isinstance(model, Layer):
            raise TypeError(f"register takes a model, such as run.model, but got {model!r}.")
        return RemoteModel(self, model, device_name(device))

    @staticmethod
    def _placement(hosts: Sequence[WorkerSession], device: str | Device) -> Placement:
        return OnWorkers.checked(hosts, device)

    def _enrol(self, driver: RemoteDriver, run: Run) -> None:
        self._drivers[driver] = None
        if self.keep_alive is None:
            self._kept.append(run)

    @property
    def _should_stay(self) -> bool:
        """When its cluster is closed."""
        inherited = self._current.opened.info.runs
        return self.keep_alive is None and (
            bool(self._unattached)
            or any(driver.is_lodged for driver in list(self._drivers))
            or (not self._drivers and any(run.state == "following" for run in inherited))
        )

    def close(self) -> None:
        """Frees what it owns. Its runs are paused, and become runs of this machine."""
        self._end(leave_going=False)

    def _end(self, leave_going: bool) -> None:
        if self._closed:
            return
        self._closed = True
        for driver in list(self._drivers):
            driver.go_home(leave_going)
        self._kept = []
        if leave_going:
            self._current.leave()
        else:
            for said in self._current.close():
                print(
                    f"nbkit: the session {self.name!r} had a run from an earlier notebook. {said}"
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = f"on worker {self.worker}" if self._is_open else "closed"
        return f"<WorkerSession {self.name!r}: {where}>"
