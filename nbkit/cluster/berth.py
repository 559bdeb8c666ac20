"""One generation of a session, on one worker: the master's end of its requests."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from nbkit.cluster import parcels
from nbkit.cluster.goods import PIECE, Shipment, ship
from nbkit.cluster.messages import LapsedError, LostError, Opened, SupersededError, Terms, Ticket
from nbkit.cluster.roster import Member, Roster
from nbkit.cluster.store import Store


class NoWorkerError(ConnectionError):
    pass


class _Stub:
    """An object on the worker, whose methods can be called from here."""

    def __init__(self, berth: Berth, key: str) -> None:
        self._ask = partial(berth.ask, key)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._ask, method)


def _packed(arguments: tuple[Any, ...], known: Mapping[str, object] | None, scope: str) -> Shipment:
    try:
        return parcels.pack(arguments, known=known, scope=scope)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"This cannot be sent to a worker: {error}. A function or class takes along the "
            "global variables that it uses."
        ) from error


def _in_background() -> bool:
    return threading.current_thread() is not threading.main_thread()


class Berth:
    def __init__(
        self, roster: Roster, member: Member, wanted: Ticket, terms: Terms, take_over: bool
    ) -> None:
        self._roster, self.member = roster, member
        roster.serve(terms.keep_alive)
        self.opened: Opened = self.ask_worker("open", wanted, terms, take_over)
        self.ticket = self.opened.info.ticket
        self.over = False
        self.superseded = False
        self._unwanted = member.held[self.ticket] = set[str]()

    @property
    def is_lost(self) -> bool:
        return self.over or not self.member.usable

    def ask_worker(self, method: str, *arguments: Any) -> Any:
        body, member = parcels.pack(arguments).payload, self.member
        return self._roster.ask(member, (None, "", method), body, None, lambda: member.silent)

    def ask(
        self,
        target: str,
        method: str,
        *arguments: Any,
        known: Mapping[str, object] | None = None,
        scope: str = "",
        unless: Callable[[], bool] | None = None,
    ) -> Any:
        """By default it gives up once the worker is silent."""
        if self.member.gone or (self.over and not (self.superseded or self.member.usable)):
            raise LostError(f"That was lost with worker {self.member.name}.")
        if self.over and not self.superseded:
            name = self.ticket.session
            raise LostError(f"That was freed when the session {name!r} ended or moved.")
        shipment = _packed(arguments, known, scope)
        ship(shipment, _Stub(self, "store"), quiet=_in_background())
        request, unless = (self.ticket, target, method), unless or (lambda: self.is_lost)
        try:
            return self._roster.ask(self.member, request, shipment.payload, known, unless)
        except (LapsedError, SupersededError) as error:
            self.superseded = isinstance(error, SupersededError)
            self.leave()
            raise error from None

    def fetch(self, key: str) -> Any:
        """A copy of one of the session's objects, with any images that this machine lacks."""
        parcel, size = self.ask("session", "send_home", key, unless=lambda: self.over)
        try:
            shipment, store = _Stub(self, parcel), Store()
            ship(shipment, store, quiet=_in_background())
            payload = b"".join(map(shipment.read_payload, range(0, size, PIECE)))
        finally:
            self.forget(parcel)
        return parcels.unpack(payload, store=store)

    def forget(self, key: str) -> None:
        """With the next heartbeat. It waits for nothing, so a finalizer may call it."""
        self._unwanted.add(key)

    def forget_now(self, key: str) -> None:
        self.forget(key)
        if not self.is_lost:
            with suppress(ConnectionError, SupersededError):
                self.ask("session", "forget", key)

    def leave(self) -> None:
        """Stops renewing the lease, and leaves the worker as it is."""
        self.over = True
        self.member.held.pop(self.ticket, None)

    def close(self) -> list[str]:
        """Frees the state, now or when the worker answers again. Gives what it has to say."""
        self.leave()
        if self.member.usable:
            with suppress(ConnectionError):
                return self.ask_worker("close", self.ticket)
        self.member.ended.add(self.ticket)
        return []
