"""Puts a run on worker sessions, or finds one that is there."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nbkit.backend import Device, get_device
from nbkit.backend.cuda import get_tf32
from nbkit.base import checks
from nbkit.cluster.driver import RemoteDriver
from nbkit.cluster.lodging import Lodging
from nbkit.cluster.messages import Booking, LapsedError, RunInfo, Seat
from nbkit.run import Run, registry
from nbkit.run.control.driver import Driver
from nbkit.run.control.placement import Placement
from nbkit.run.io.autosave import LOCK, Autosave
from nbkit.run.steering import Steering

if TYPE_CHECKING:
    from nbkit.cluster.session import WorkerSession


def device_name(device: str | Device) -> str:
    """The worker checks the rest."""
    if not isinstance(device, str | Device):
        raise TypeError(f"device must be a name such as 'cuda', but got {device!r}.")
    return device if isinstance(device, str) else device.name


class OnWorkers(Placement):
    """Side work is done on this machine's CPU: its GPU, if it has one, may be a worker's."""

    def __init__(self, sessions: Sequence[WorkerSession], device: str, tf32: bool) -> None:
        super().__init__(get_device("reference" if device == "reference" else "cpu"))
        self.sessions = tuple(sessions)
        self._settings = device, tf32

    @classmethod
    def checked(cls, sessions: Sequence[WorkerSession], device: str | Device) -> OnWorkers:
        if len(set(sessions)) < len(sessions):
            raise ValueError("on lists a session twice. Open one with its own name for each rank.")
        if len({session._cluster for session in sessions}) > 1:
            raise ValueError("on lists sessions of different clusters. Use those of one.")
        for session in sessions:
            session._berth()
        return cls(sessions, device_name(device), get_tf32())

    def moved_to(self, session: WorkerSession) -> OnWorkers:
        return OnWorkers([session], *self._settings)

    @property
    def is_open(self) -> bool:
        return all(session._is_open for session in self.sessions)

    def recall(self, name: str | None, directory: Path | None) -> None:
        def is_rival(run: RunInfo) -> bool:
            same_name = name is not None and run.name == name
            return same_name or (directory is not None and run.directory == directory)

        for session in self.sessions if self.is_open else ():
            session._attach(is_rival)

    def new_driver(self, run: Run) -> Driver:
        """The relative of a run whose session has ended stays on this machine."""
        if not self.is_open:
            return super().new_driver(run)
        if (size := run._recipe.data.batch_size) < len(self.sessions):
            raise ValueError(
                f"{len(self.sessions)} sessions cannot share a batch of {size}. Raise batch_size."
            )
        return RemoteDriver(self, run, self.lodge(run))

    def lodge(self, run: Run) -> Lodging:
        for _ in self.sessions:  # Each may turn out to have lapsed, and is then opened anew.
            with suppress(LapsedError):
                return self._lodge(run)
        return self._lodge(run)

    def _lodge(self, run: Run) -> Lodging:
        berths = [session._berth() for session in self.sessions]
        seats = tuple(Seat(berth.ticket.session, berth.member.address) for berth in berths)
        booking = Booking(secrets.token_hex(8), run.name, run.directory, *self._settings, seats)
        lodging, ranks = Lodging.new(booking, berths, run._recipe, run._callbacks)
        if len(kinds := sorted({rank.arithmetic for rank in ranks})) > 1:
            lodging.end()
            raise ValueError(
                f"Workers that share batches must compute alike, or their weights would drift "
                f"apart, but these use {' and '.join(kinds)}. Choose workers of one kind."
            )
        return lodging


def attach(session: WorkerSession, key: str) -> Run:
    """Takes up a run that an earlier notebook left, and with it the sessions of its other ranks."""
    booking, recipe, callbacks = session._berth().fetch(key)
    sessions = [
        session,
        *(session._cluster._sibling(session, s.session) for s in booking.seats[1:]),
    ]
    placement = OnWorkers(sessions, booking.device, booking.tf32)
    berths = [each._berth() for each in sessions]
    if not all(any(run.key == key for run in berth.opened.info.runs) for berth in berths):
        berths[0].ask(key, "break_up")
    lodging, run = Lodging(key, berths, recipe), object.__new__(Run)
    try:
        run._describe(recipe, placement, callbacks, booking.name, None)
        Steering.__init__(run, RemoteDriver(placement, run, lodging))
    except BaseException:
        lodging.leave()
        raise
    if booking.directory is not None and (booking.directory / LOCK).exists():
        try:
            run._driver.set_autosave(Autosave(booking.directory, booking.name))
            run.directory = booking.directory
        except (OSError, RuntimeError):
            checks.warn(f"Another run is saving to {booking.directory}, so this one does not.")
    registry.add(run, in_cell=False)
    return run
