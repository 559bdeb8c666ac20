"""Which workers there are and whether they answer, as a master sees it.

Dask reports a killed worker at once, but a frozen one only after minutes. So the master sends
heartbeats, which also renew its leases. It counts missed beats and not seconds, so that a
notebook that was asleep, or cut off from the scheduler, does not blame the workers.
"""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbkit.cluster import parcels
from nbkit.cluster.addresses import is_protected
from nbkit.cluster.messages import (
    CLOSED,
    PROCESS,
    Introduction,
    LostError,
    SessionInfo,
    Ticket,
    UnreachableError,
    versions,
)

if TYPE_CHECKING:
    from nbkit.cluster.wire import Wire

BEAT = 1.0
"""Seconds between heartbeats, unless a short lease needs more of them."""
SILENCE = 6.0
SCHEDULER_SECONDS = 15
GREETING_SECONDS = 60


@dataclass(eq=False)
class Member:
    """One worker process. A worker that is restarted keeps its name, but is a new member."""

    address: str
    name: str
    introduction: Introduction | None = None
    problem: str | None = None
    """Why it cannot be used at all."""
    sessions: tuple[SessionInfo, ...] = ()
    gone: bool = False
    missed: float = 0
    """Seconds' worth of beats, since it last answered."""
    answered: int = 0
    held: dict[Ticket, set[str]] = field(default_factory=dict)
    """This master's sessions there, each with the objects that it should forget."""
    ended: set[Ticket] = field(default_factory=set)
    """Those that it could not yet be told to close."""
    beating: asyncio.Task[None] | None = None

    @property
    def silent(self) -> bool:
        return self.missed >= SILENCE

    @property
    def usable(self) -> bool:
        return self.introduction is not None and not (self.gone or self.silent or self.problem)


def _header(ticket: Ticket | None, target: str, method: str) -> bytes:
    return pickle.dumps((PROCESS, ticket, target, method))


class Roster:
    def __init__(self, wire: Wire, address: str, allow_unencrypted: bool) -> None:
        self._wire, self._address = wire, address
        self._allow_unencrypted = allow_unencrypted
        self.members: tuple[Member, ...] = ()
        self.trouble: BaseException | None = None
        """Why the scheduler did not answer last time."""
        self._interval = BEAT
        self._closed = threading.Event()
        self._hurry = asyncio.Event()
        wire.start(self._watch())

    async def _watch(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await self._hurry.wait()
            self._hurry.clear()
            await self._look()
            for member in self.members:
                if self.trouble is None and not self._start_beat(member):
                    member.missed += self._interval

    def serve(self, keep_alive: float | None) -> None:
        """Beats often enough for a lease of this length."""

        async def hurry() -> None:
            self._hurry.set()

        if keep_alive is not None and keep_alive / 4 < self._interval:
            self._interval = keep_alive / 4
            self._wire.start(hurry())

    async def _look(self) -> None:
        try:
            names = await asyncio.wait_for(self._wire.workers(), SCHEDULER_SECONDS)
        except Exception as error:
            self.trouble = error
            return await self._wire.reconnect()
        self.trouble, known = None, {member.address: member for member in self.members}
        for member in known.values():
            member.gone = member.address not in names
        present = (known.get(address) or Member(address, name) for address, name in names.items())
        self.members = tuple(sorted(present, key=lambda member: (len(member.name), member.name)))

    def _start_beat(self, member: Member) -> bool:
        """Unless the last one is still unanswered."""
        if member.beating is not None and not member.beating.done():
            return False
        if member.problem is None:
            member.beating = asyncio.create_task(self._beat(member))
        return True

    async def _beat(self, member: Member) -> None:
        held = [(ticket, tuple(keys)) for ticket, keys in list(member.held.items())]
        ended = tuple(member.ended)
        try:
            if member.introduction is None:
                await self._greet(member)
            if member.problem is None:
                member.sessions = await self._request(member, "beat", held, ended)
        except Exception:
            member.missed += self._interval
            return
        member.missed, member.answered = 0, member.answered + 1
        member.ended.difference_update(ended)
        for ticket, keys in held:
            member.held.get(ticket, set()).difference_update(keys)

    async def _request(self, member: Member, method: str, *arguments: Any) -> Any:
        body = parcels.pack(arguments).payload
        worked, payload = await self._wire.ask(member.address, _header(None, "", method), body)
        if not worked:
            raise parcels.unpack(payload)
        return parcels.unpack(payload)

    async def _greet(self, member: Member) -> None:
        ours = "nbkit {} on Python {}".format(*versions())
        fix = f"Install {ours} there, with the extra 'cluster', and restart it."
        if not (self._allow_unencrypted or is_protected(member.address)):
            member.problem = (
                f"Worker {member.name} listens on {member.address} without TLS. Start the cluster "
                "with TLS, or pass allow_unencrypted=True."
            )
            return
        try:
            theirs = await self._wire.greet(member.address)
        except ImportError as error:
            member.problem = f"Worker {member.name} cannot load nbkit: {error}. {fix}"
            return
        if theirs != versions():
            has = "nbkit {} on Python {}".format(*theirs)
            member.problem = f"Worker {member.name} has {has}, but this is {ours}. {fix}"
            return
        member.introduction = await self._request(member, "introduce")

    def refresh(self) -> None:
        """Asks now. It waits for a worker that is new, but not for one that is silent."""

        async def work() -> None:
            await self._look()
            if self.trouble is None:
                await asyncio.gather(*map(hear_from, self.members))

        async def hear_from(member: Member) -> None:
            seconds = GREETING_SECONDS if member.introduction is None else SILENCE
            while not member.silent or member.introduction is None:
                fresh = self._start_beat(member)
                if member.beating is None or (fresh and member.problem):
                    return
                done, _ = await asyncio.wait([member.beating], timeout=seconds)
                if fresh or not done:
                    return

        self.check_open()
        self._wire.run(work())
        self._check_reachable()

    def check_open(self) -> None:
        if self._closed.is_set():
            raise UnreachableError(CLOSED)

    def _check_reachable(self) -> None:
        self.check_open()
        if (trouble := self.trouble) is not None:
            reason = str(trouble.__cause__ or trouble) or "it does not answer"
            raise UnreachableError(f"The scheduler at {self._address} cannot be reached: {reason}")

    def ask(
        self,
        member: Member,
        request: tuple[Ticket | None, str, str],
        body: bytes,
        known: Mapping[str, object] | None,
        unless: Callable[[], bool],
    ) -> Any:
        """Calls a method of one of a session's objects, and waits `unless` that becomes true."""
        self._check_reachable()
        future = self._wire.start(self._wire.ask(member.address, _header(*request), body))
        try:
            while not futures.wait([future], 0.1).done:
                self._check_reachable()
                if member.gone or unless():
                    raise LostError(f"Worker {member.name} has stopped answering.")
        finally:
            future.cancel()
        try:
            worked, payload = future.result()
        except (OSError, futures.CancelledError):
            raise self._verdict(member) from None
        result = parcels.unpack(payload, known)
        if not worked:
            raise result
        return result

    def _verdict(self, member: Member) -> ConnectionError:
        """After a broken connection: whether it was the worker, or the way to it."""
        answered = member.answered
        while member.usable and member.answered < answered + 2:
            time.sleep(0.05)
            self._wire.run(self._look())
            self._check_reachable()
        if member.usable:
            return UnreachableError(f"The connection to worker {member.name} broke. Try again.")
        return LostError(f"Worker {member.name} has stopped answering.")

    def close(self) -> None:
        self._closed.set()
        self._wire.close()
        self.members = ()
