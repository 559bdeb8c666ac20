"""A session, as its worker holds it."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbkit.backend import Device, get_device
from nbkit.backend.cpu.threads import get_threads
from nbkit.cluster import parcels
from nbkit.cluster.goods import Shipment
from nbkit.cluster.messages import Booking, Hardware, Held, LostError, SessionInfo, Terms, Ticket
from nbkit.cluster.store import Store
from nbkit.cluster.worker.lodgers import FollowingRank, Lodger
from nbkit.cluster.worker.models import ResidentModel
from nbkit.cluster.worker.post import Post
from nbkit.data import Crops
from nbkit.nn import Layer
from nbkit.run.callbacks import Callback
from nbkit.run.recipe import Recipe

LARGE = 2**20
"""Bytes. A result of this size stays on the worker."""


class _Objects(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise LostError("That is not in this session. It belongs to another, or has been freed.")


class Tenancy:
    """Requests name one of its `objects`, and a method. It is itself the one called "session"."""

    def __init__(self, ticket: Ticket, terms: Terms, store: Store, post: Post) -> None:
        self.ticket, self.terms = ticket, terms
        self.renewed = time.monotonic()
        self.store, self._post = store, post
        self.objects = _Objects(session=self, store=store)
        self._devices: set[Device] = set()

    @property
    def lease(self) -> float | None:
        seconds = self.terms.keep_alive
        return None if seconds is None else self.renewed + seconds - time.monotonic()

    def ranks(self) -> list[Lodger | FollowingRank]:
        return [o for o in list(self.objects.values()) if isinstance(o, Lodger | FollowingRank)]

    def lodgers(self) -> list[Lodger]:
        return [rank for rank in self.ranks() if isinstance(rank, Lodger)]

    def info(self) -> SessionInfo:
        runs, store = tuple(rank.info() for rank in self.ranks()), self.store
        return SessionInfo(
            self.ticket, self.terms, self.lease, runs, store.received, store.cache.nbytes
        )

    def _hold(self, value: Any) -> str:
        self.objects[key := secrets.token_hex(8)] = value
        return key

    def _device(self, name: str, tf32: bool) -> Device:
        device = get_device(name, tf32)
        self._devices.add(device)
        return device

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        nbytes = result.nbytes if isinstance(result, np.ndarray) else None
        if nbytes is None:
            with suppress(Exception):  # What cannot be pickled can still be passed to other calls.
                shipment = parcels.pack(result)
                nbytes = None if shipment.keys() else len(shipment.payload)
        if nbytes is not None and nbytes < LARGE:
            return result
        return Held(self._hold(result), type(result).__name__, nbytes)

    def send_home(self, key: str) -> tuple[str, int]:
        """Packs a result, or what a run is made of. Gives the shipment's key and size."""
        value = self.objects[key]
        if isinstance(value, Lodger):
            value = value.booking, value.recipe, value.callbacks
        shipment: Shipment = parcels.pack(value, self.ticket.process)
        return self._hold(shipment), len(shipment.payload)

    def register(self, model: Layer, device: str, tf32: bool) -> str:
        return self._hold(ResidentModel(model, self._device(device, tf32)))

    def lodge(
        self,
        booking: Booking,
        rank: int,
        recipe: Recipe,
        callbacks: tuple[Callback, ...],
        followers: Sequence[Hardware],
    ) -> Hardware:
        device = self._device(booking.device, booking.tf32)
        for data in recipe.data, recipe.validation:
            if isinstance(data, Crops):
                data.workers = get_threads()
        team = self._post.new_team(booking, rank, device) if len(booking.seats) > 1 else None
        try:
            if team is not None and rank > 0:
                with device.active():
                    self.objects[booking.key] = FollowingRank(booking, recipe, device, team)
                return team.hardware
            if team is not None:
                team.everyone = team.hardware, *followers
            worker = self._post.end.name
            self.objects[booking.key] = Lodger(booking, recipe, callbacks, device, team, worker)
        except BaseException:
            if team is not None:
                team.close()
            raise
        return Hardware(device.arithmetic, None)

    def save(self, key: str) -> str:
        """Halts a run and saves it. Says where, or why not."""
        lodger, worker = self.objects[key], self._post.end.name
        lodger.halt()
        try:
            return f"Worker {worker} saved it as {lodger.save(self.ticket.session)}."
        except Exception as error:
            return f"Worker {worker} could not save it: {error}"

    def forget(self, *keys: str) -> None:
        ranks = False
        for key in keys:
            if isinstance(self.objects.get(key), Lodger | FollowingRank):
                ranks = True
                with suppress(KeyError):
                    self.objects.pop(key).close()
            self.objects.pop(key, None)
        if ranks:
            self._release()

    def _release(self) -> None:
        for device in list(self._devices):
            device.release()

    def vacate(self) -> None:
        self.forget(*self.objects)
        self._release()
