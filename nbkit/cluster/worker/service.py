"""A worker's sessions: who may speak to each, and what happens when a lease runs out."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbkit.backend.choose import list_devices
from nbkit.backend.cpu.threads import get_threads, set_threads
from nbkit.cluster import parcels
from nbkit.cluster.messages import (
    Introduction,
    LapsedError,
    LostError,
    Opened,
    SessionInfo,
    SupersededError,
    Terms,
    Ticket,
)
from nbkit.cluster.news import Cursor
from nbkit.cluster.store import Store
from nbkit.cluster.worker import saving
from nbkit.cluster.worker.lodgers import Lodger
from nbkit.cluster.worker.post import Post
from nbkit.cluster.worker.tenancy import Tenancy

if TYPE_CHECKING:
    from nbkit.cluster.wire import WorkerEnd

TICK = 0.25
UNATTENDED = 5.0
"""Seconds without a heartbeat after which the worker takes over the saving of a session's runs."""
MOST_FAREWELLS = 32

logger = logging.getLogger("distributed.worker.nbkit")


class Service:
    """A request with no ticket is for the service itself."""

    def __init__(self, end: WorkerEnd) -> None:
        if "NBKIT_THREADS" not in os.environ:
            set_threads(end.threads)
        self._end = end
        self.post = Post(end)
        self.sessions: dict[str, Tenancy] = {}
        self._shared = Store(end.scratch)
        self._latest: dict[str, Ticket] = {}
        """By session name, also once it has ended."""
        self._farewells: OrderedDict[str, bytes] = OrderedDict()
        """By run key: the last news of those whose leases ran out, for a master that comes back."""
        self._leaving: Tenancy | None = None
        """One whose runs are being saved. It is still reported, so that nobody stops the worker."""
        self._changing = threading.RLock()
        self._pool = ThreadPoolExecutor(512, "nbkit-request")
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="nbkit-leases", daemon=True).start()

    async def answer(self, header: bytes, body: bytes) -> tuple[bool, bytes]:
        """Whether it worked, and the result or the error."""
        return await asyncio.wrap_future(self._pool.submit(self._answer, header, body))

    def _answer(self, header: bytes, body: bytes) -> tuple[bool, bytes]:
        master, ticket, name, method = pickle.loads(header)
        try:
            if ticket is None:
                return True, parcels.pack(getattr(self, method)(*parcels.unpack(body))).payload
            session = self._session(ticket)
            target = session.objects[name]
            known = {"recipe": target.recipe} if isinstance(target, Lodger) else {}
            arguments = parcels.unpack(body, known or session.objects, session.store)
            return True, parcels.pack(getattr(target, method)(*arguments), master, known).payload
        except BaseException as error:
            raised = parcels.Raised(error, f"worker {self._end.name}")
            return False, parcels.pack(raised, master).payload

    def _check(self, ticket: Ticket) -> None:
        latest = self._latest.get(ticket.session)
        if latest is not None and latest.master != ticket.master:
            raise SupersededError(
                f"Another notebook has taken over the session {ticket.session!r}."
            )
        if latest != ticket:
            raise LostError(f"Generation {ticket.generation} of {ticket.session!r} is over.")

    def _session(self, ticket: Ticket) -> Tenancy:
        self._check(ticket)
        if (session := self.sessions.get(ticket.session)) is None:
            with self._changing:  # Until its runs have been saved.
                raise LapsedError(f"The lease of the session {ticket.session!r} has run out.")
        session.renewed = time.monotonic()
        return session

    # Requests.

    def introduce(self) -> Introduction:
        return Introduction(socket.gethostname(), os.getpid(), get_threads(), list_devices())

    def beat(
        self, tickets: Sequence[tuple[Ticket, Sequence[str]]], ended: Sequence[Ticket]
    ) -> tuple[SessionInfo, ...]:
        """Renews these leases. Each comes with the objects that the master is done with."""
        for ticket in ended:
            self._pool.submit(self.close, ticket, False)
        for ticket, unwanted in tickets:
            session = self.sessions.get(ticket.session)
            if session is not None and session.ticket == ticket:
                session.renewed = time.monotonic()
                if unwanted:
                    self._pool.submit(session.forget, *unwanted)
        return tuple(session.info() for session in self.held())

    def held(self) -> list[Tenancy]:
        return [*self.sessions.values(), *filter(None, [self._leaving])]

    def saved(self, name: str) -> tuple[Path, ...]:
        return saving.saved_for(name)

    def open(self, wanted: Ticket, terms: Terms, take_over: bool) -> Opened:
        """With `take_over` it inherits what is here. Without, it replaces its own earlier self."""
        name = wanted.session
        with self._changing:
            latest = self._latest.get(name, wanted._replace(generation=0))
            if not take_over and latest.master != wanted.master and name in self.sessions:
                raise SupersededError(f"Another notebook has taken over the session {name!r}.")
            ticket = wanted._replace(generation=max(wanted.generation, latest.generation + 1))
            self._latest[name] = ticket
            if (session := self.sessions.get(name)) is not None and take_over:
                keep_alive = session.terms.keep_alive and terms.keep_alive  # Detached stays so.
                session.ticket, session.renewed = ticket, time.monotonic()
                session.terms = session.terms._replace(keep_alive=keep_alive)
                runs = {"session", "store", *(rank.booking.key for rank in session.ranks())}
                session.forget(*session.objects.keys() - runs)
            else:
                if session is not None:
                    self._pool.submit(session.vacate)
                store = self._shared if terms.shared else Store(self._end.scratch)
                self.sessions[name] = session = Tenancy(ticket, terms, store, self.post)
        return Opened(session.info(), saving.untold(name) if take_over else None)

    def close(self, ticket: Ticket, save: bool = True) -> list[str]:
        """With `save`, the runs that this master never took up are not lost."""
        with self._changing:
            session = self.sessions.get(ticket.session)
            if session is None or session.ticket != ticket:
                return []
            del self.sessions[ticket.session]
        said = [session.save(lodger.booking.key) for lodger in session.lodgers() if save]
        session.vacate()
        return said

    def farewell(self, key: str) -> bytes | None:
        return self._farewells.pop(key, None)

    # Leases.

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._stopped.wait(TICK):
            # While this whole process stood still, no master could have reached it.
            stood = max(time.monotonic() - last - 4 * TICK, 0)
            for session in list(self.sessions.values()):
                session.renewed = min(session.renewed + stood, time.monotonic())
            self._look_after_sessions()
            last = time.monotonic()

    def _look_after_sessions(self) -> None:
        for session in list(self.sessions.values()):
            if (lease := session.lease) is not None and lease <= 0:
                self._lapse(session)
            elif time.monotonic() - session.renewed > UNATTENDED:
                for lodger in session.lodgers():
                    self._pool.submit(self._save_if_due, lodger, session.ticket.session)

    def _save_if_due(self, lodger: Lodger, session: str) -> None:
        try:
            lodger.save_if_due(session)
        except Exception:
            logger.exception("Could not save a run of the session %r", session)

    def _lapse(self, session: Tenancy) -> None:
        with self._changing:
            ticket = session.ticket
            if self.sessions.get(ticket.session) is not session or (session.lease or 0) > 0:
                return
            self._leaving = session
            del self.sessions[ticket.session]
            for lodger in session.lodgers():
                with suppress(Exception):
                    self._see_off(session, lodger)
            session.vacate()
            self._leaving = None

    def _see_off(self, session: Tenancy, lodger: Lodger) -> None:
        ticket, said = session.ticket, session.save(lodger.booking.key)
        logger.warning("The session %r has ended with a run in it. %s", ticket.session, said)
        last: Any = *lodger.keepsake(Cursor(), 0, False), said
        shipment = parcels.pack(last, ticket.process, {"recipe": lodger.recipe})
        self._farewells[lodger.booking.key] = shipment.payload
        while len(self._farewells) > MOST_FAREWELLS:
            self._farewells.popitem(last=False)

    def shut_down(self) -> None:
        """Saves the runs that no notebook is watching."""
        self._stopped.set()
        for session in list(self.sessions.values()):
            if time.monotonic() - session.renewed > UNATTENDED:
                for lodger in session.lodgers():
                    with suppress(Exception):
                        self._see_off(session, lodger)
            session.vacate()
        self._pool.shutdown(wait=False, cancel_futures=True)
