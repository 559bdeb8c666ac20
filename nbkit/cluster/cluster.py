"""The master's view of the workers, and its sessions on them."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from nbkit.backend.choose import list_devices
from nbkit.base import checks
from nbkit.cluster.berth import Berth, NoWorkerError
from nbkit.cluster.listing import DeviceInfo, WorkerInfo, devices_of, worker_of
from nbkit.cluster.messages import PROCESS, SessionInfo, Terms, Ticket
from nbkit.cluster.roster import Member, Roster
from nbkit.cluster.session import WorkerSession

KEEP_ALIVE = 600


class Cluster:
    """Made by `connect`. `address` is the scheduler's."""

    def __init__(
        self, address: str, roster: Roster, keep_alive: float | None, closed: Callable[[bool], None]
    ) -> None:
        self.address = address
        self._roster, self._keep_alive, self._when_closed = roster, keep_alive, closed
        self._master = f"{PROCESS}-{secrets.token_hex(4)}"
        self._sessions: dict[str, WorkerSession] = {}
        self._opening = threading.RLock()
        self._closed = False

    def _usable(self) -> list[Member]:
        return [member for member in self._roster.members if member.usable]

    @property
    def workers(self) -> list[WorkerInfo]:
        """Those that answer now."""
        return [worker_of(member) for member in self._usable()]

    def devices(self) -> list[DeviceInfo]:
        """This process's own, and then each worker's."""
        own = [DeviceInfo(None, *device) for device in list_devices().items()]
        return own + [device for member in self._usable() for device in devices_of(member)]

    def session(
        self, name: str, worker: str | WorkerInfo | None = None, shared: bool = False
    ) -> WorkerSession:
        """The session of that name: an open one, one that an earlier notebook left, or a new one.

        A new one goes to `worker`, or to the one with the fewest. It owns the images that it gets
        and decodes, unless it is `shared`: then it borrows the worker's, which outlive it.
        """
        if not isinstance(name, str) or not 0 < len(name.encode()) <= 64:
            raise ValueError(f"A session's name must be text of 1 to 64 bytes, but got {name!r}.")
        terms = Terms(checks.flag("shared", shared), self._keep_alive)
        wanted = worker.name if isinstance(worker, WorkerInfo) else worker
        with self._opening:
            self._roster.check_open()
            session = self._sessions.get(name)
            if session is None or not session._is_open:
                session = self._open(name, wanted, terms)
        if wanted is not None and str(wanted) != session.worker:
            checks.warn(f"The session {name!r} is on worker {session.worker} already, and stays.")
        if shared and not session.shared:
            checks.warn(f"The session {name!r} owns its state already. Close it to make it shared.")
        return session

    def _open(self, name: str, worker: Any, terms: Terms) -> WorkerSession:
        self._roster.refresh()
        found = [
            (info.ticket.generation, member)
            for member, info in self._all_sessions()
            if info.ticket.session == name and info.ticket not in member.ended
        ]
        if found:
            generation, member = max(found, key=lambda pair: pair[0])
        else:
            generation, member = 0, self._least_busy() if worker is None else self._named(worker)
        berth = Berth(self._roster, member, Ticket(name, self._master, generation + 1), terms, True)
        self._sessions[name] = session = WorkerSession(self, berth)
        if count := len(session._unattached):
            print(
                f"nbkit: the session {name!r} has {count} run{'s' * (count > 1)} from an earlier "
                "notebook, in its list `runs`."
            )
        elif not found and berth.opened.saved:
            print(f"nbkit: worker {member.name} saved a run of {name!r} as {berth.opened.saved}.")
        return session

    def _leased_session(self, name: str, worker: str) -> WorkerSession:
        """For work that this notebook directs, and that cannot go on without it."""
        with self._opening:
            return self._open(name, worker, Terms(False, self._keep_alive or KEEP_ALIVE))

    def _look_now(self) -> None:
        with suppress(ConnectionError):
            self._roster.refresh()

    def _sibling(self, session: WorkerSession, name: str) -> WorkerSession:
        """That of another rank of one of `session`'s runs."""
        with self._opening:
            other = self._sessions.get(name)
            return other if other and other._is_open else self._open(name, None, session._terms)

    def _all_sessions(self) -> list[tuple[Member, SessionInfo]]:
        return [(member, info) for member in self._usable() for info in member.sessions]

    def _named(self, worker: Any) -> Member:
        members = {member.name: member for member in self._roster.members}
        member = members[checks.choice("worker", str(worker), members)]
        if not member.usable:
            raise NoWorkerError(member.problem or f"Worker {worker} does not answer. Use another.")
        return member

    def _least_busy(self) -> Member:
        def load(member: Member) -> int:
            others = (info for info in member.sessions if info.ticket.master != self._master)
            return len(member.held) + sum(1 for _ in others)

        if not (usable := self._usable()):
            problems = (member.problem for member in self._roster.members if member.problem)
            raise NoWorkerError(
                next(problems, None)
                or "No worker is answering. Start one, or wait for the cluster to, and try again."
            )
        return min(usable, key=load)

    def close(self) -> None:
        """Closes its sessions, but for detached ones with runs. Stops the workers that it started,
        unless they hold such a session.
        """
        with self._opening:
            if self._closed:
                return
            self._closed = True
        try:
            sessions = {session: session._should_stay for session in self._sessions.values()}
            for session in sorted(sessions, key=sessions.__getitem__):
                session._end(leave_going=sessions[session])
            self._look_now()
        finally:
            staying = self._all_sessions()
            self._roster.close()
            self._when_closed(bool(staying))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        count = len(self._usable())
        return f"<Cluster: {'closed' if self._closed else f'{count} worker' + 's' * (count != 1)}>"
