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
from nbkit.base import files
from nbkit.cluster.protocol import serialize
from nbkit.cluster.protocol.blobs import Payload
from nbkit.cluster.protocol.messages import (
    DeploymentSpec,
    Hardware,
    LostError,
    ResultRef,
    SessionInfo,
    SessionOptions,
    SessionToken,
)
from nbkit.cluster.protocol.store import BlobStore
from nbkit.cluster.worker.mailbox import Mailbox
from nbkit.cluster.worker.models import ResidentModel
from nbkit.cluster.worker.run_server import FollowingRank, RunServer
from nbkit.nn import Layer
from nbkit.run.control.callbacks import Callback
from nbkit.run.control.placement import DeviceKind
from nbkit.run.own_code import probe
from nbkit.run.recipe import Recipe

LARGE = 2**20
"""Bytes. A result of this size stays on the worker."""


class _Objects(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise LostError("That is not in this session. It belongs to another, or has been freed.")


class SessionState:
    """A session's `objects`, whose methods requests call. It is itself the one named "session"."""

    def __init__(
        self, token: SessionToken, options: SessionOptions, store: BlobStore, mailbox: Mailbox
    ) -> None:
        self.token, self.options = token, options
        self.renewed = time.monotonic()
        self.store, self._mailbox = store, mailbox
        self.objects = _Objects(session=self, store=store)
        self._devices: set[Device] = set()

    @property
    def lease(self) -> float | None:
        seconds = self.options.keep_alive
        return None if seconds is None else self.renewed + seconds - time.monotonic()

    def ranks(self) -> list[RunServer | FollowingRank]:
        return [o for o in list(self.objects.values()) if isinstance(o, RunServer | FollowingRank)]

    def servers(self) -> list[RunServer]:
        return [rank for rank in self.ranks() if isinstance(rank, RunServer)]

    def info(self) -> SessionInfo:
        runs, store = tuple(rank.info() for rank in self.ranks()), self.store
        return SessionInfo(
            self.token, self.options, self.lease, runs, store.received, store.cache.nbytes
        )

    def _hold(self, value: Any) -> str:
        self.objects[key := secrets.token_hex(8)] = value
        return key

    def _device(self, name: str, tf32: bool) -> Device:
        device = get_device(name, tf32)
        self._devices.add(device)
        return device

    def device_kind(self, name: str, tf32: bool) -> DeviceKind:
        return DeviceKind.of(self._device(name, tf32))

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        nbytes = result.nbytes if isinstance(result, np.ndarray) else None
        if nbytes is None:
            with suppress(Exception):  # What cannot be pickled can still be passed to other calls.
                payload = serialize.pack(result)
                nbytes = None if payload.keys() else len(payload.pickled)
        if nbytes is not None and nbytes < LARGE:
            return result
        return ResultRef(self._hold(result), type(result).__name__, nbytes)

    def prepare_fetch(self, key: str) -> tuple[str, int]:
        """Pickle a result, or what a run is made of. Return the payload's key and size."""
        value = self.objects[key]
        if isinstance(value, RunServer):
            value = value.spec, value.recipe, value.callbacks
        payload: Payload = serialize.pack(value, self.token.process)
        return self._hold(payload), len(payload.pickled)

    def register(self, model: Layer, device: str, tf32: bool) -> str:
        return self._hold(ResidentModel(model, self._device(device, tf32)))

    def deploy(
        self,
        spec: DeploymentSpec,
        rank: int,
        recipe: Recipe,
        callbacks: tuple[Callback, ...],
        followers: Sequence[Hardware],
        probes: probe.Stored,
    ) -> Hardware:
        if found := probe.compare(probes, recipe, {}).differences:
            raise ValueError(
                f"On worker {self._mailbox.worker.name}, {'; '.join(found)}. It has another "
                "version of a module that your code uses, or a global has changed since the run "
                "was made. Update the module there and restart the worker, or undo the change."
            )
        device = self._device(spec.device, spec.tf32)
        for data in recipe.data, recipe.validation:
            if data is not None and data.image_set is not None:
                data.workers = get_threads()
        arithmetic, is_shared = recipe.arithmetic_on(device), len(spec.ranks) > 1
        group = self._mailbox.new_group(spec, rank, device, arithmetic) if is_shared else None
        try:
            if group is not None and rank > 0:
                with device.active():
                    self.objects[spec.key] = FollowingRank(spec, recipe, device, group)
                return group.hardware
            if group is not None:
                group.everyone = group.hardware, *followers
            worker = self._mailbox.worker.name
            self.objects[spec.key] = RunServer(spec, recipe, callbacks, device, group, worker)
        except BaseException:
            if group is not None:
                group.close()
            raise
        return Hardware(arithmetic, None)

    def save(self, key: str) -> str:
        """Halt a run and save it. Return a message that says where, or why it never can be.

        Raise if the fault is the disk's, so that the run must stay here for now.
        """
        server, worker = self.objects[key], self._mailbox.worker.name
        server.halt()
        try:
            return f"Worker {worker} saved it as {server.save(self.token.session)}."
        except OSError as error:
            message = (
                f"Worker {worker} could not save a run: {files.reason(error)}. It is still in the "
                f"session {self.token.session!r}, paused: take it from the session's list `runs`, "
                "and keep it with run.save(path)."
            )
            raise files.WriteError.caused_by(error, message) from error
        except Exception as error:
            return f"Worker {worker} could not save it: {error}"

    def forget(self, *keys: str) -> None:
        ranks = False
        for key in keys:
            if isinstance(self.objects.get(key), RunServer | FollowingRank):
                ranks = True
                with suppress(KeyError):
                    self.objects.pop(key).close()
            self.objects.pop(key, None)
        if ranks:
            self._release()

    def _release(self) -> None:
        for device in list(self._devices):
            device.release()

    def clear(self) -> None:
        self.forget(*self.objects)
        self._release()
