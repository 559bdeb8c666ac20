"""Connects the ranks of a run, from worker to worker."""

from __future__ import annotations

import itertools
import logging
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.backend import Array, Device
from nbkit.backend.device import Communicator, CommunicatorError
from nbkit.cluster.protocol import serialize
from nbkit.cluster.protocol.messages import DeploymentSpec, Hardware
from nbkit.run.engine.parallel.process_group import GroupBrokenError, ProcessGroup

if TYPE_CHECKING:
    from nbkit.cluster.transport.channel import Channel, DaskWorker

SMALL = 2**14
"""Floats. Up to this many, one round of whole arrays is quicker than two rounds of pieces."""
_MESSAGES, _UNIQUE_ID, _CLOSE = "messages", "unique id", "close"


class Mailbox:
    """Delivers other workers' messages to this worker's ranks."""

    def __init__(self, worker: DaskWorker) -> None:
        self.worker = worker
        self.groups: dict[tuple[str, int], MailboxGroup] = {}
        self._claiming = threading.Lock()

    def deliver(self, box: Sequence[Any], content: Any) -> None:
        key, rank, name = box
        if (group := self.groups.get((key, rank))) is None:
            return
        if name == _CLOSE:
            group.close()
        else:
            group.box(name).put(content)

    def new_group(
        self, spec: DeploymentSpec, rank: int, device: Device, arithmetic: str
    ) -> MailboxGroup:
        """Add a rank. A card serves one NCCL group at a time, as two could deadlock on it."""
        card = device.communicator_id()
        gpu = None if card is None else (socket.gethostname(), card)
        with self._claiming:
            free = all(group.hardware.gpu != gpu for group in list(self.groups.values()))
            hardware = Hardware(arithmetic, gpu if free else None)
            self.groups[spec.key, rank] = group = MailboxGroup(self, spec, rank, device, hardware)
        return group


class MailboxGroup(ProcessGroup):
    """Sums by NCCL if every rank has a card of its own, and else over Dask's comms.

    Both add in the ranks' order.
    """

    def __init__(
        self, mailbox: Mailbox, spec: DeploymentSpec, rank: int, device: Device, hardware: Hardware
    ) -> None:
        self.rank, self.size = rank, len(spec.ranks)
        self.hardware = hardware
        self.everyone: Sequence[Hardware] = ()
        """Every rank's hardware, which only rank 0 knows."""
        self._boxes: dict[str, queue.SimpleQueue[Any]] = {}
        self.broken = False
        self._mailbox, self._spec, self._device = mailbox, spec, device
        self._others = [other for other in range(self.size) if other != rank]
        self._channels: dict[int, Channel] = {}
        self._joined = False
        self._communicator: Communicator | None = None
        self._joining: Communicator | None = None
        """The same, from before it is known to work."""

    def _post(self, rank: int, box: str, content: Any) -> None:
        if box != _CLOSE:
            self.check()
        if rank not in self._channels:
            self._channels[rank] = self._mailbox.worker.channel_to(
                self._spec.ranks[rank].address, self.close
            )
        self._channels[rank].send((self._spec.key, rank, box), content)

    def box(self, name: str) -> queue.SimpleQueue[Any]:
        return self._boxes.setdefault(name, queue.SimpleQueue())

    def _receive(self, name: str) -> Any:
        box = self.box(name)  # First, so that closing cannot miss it.
        self.check()
        content = box.get()
        self.check()
        return content

    def check(self) -> None:
        if self.broken:
            raise GroupBrokenError("A worker that shares this run's batches cannot be reached.")
        if self._communicator is not None:
            with self._closing_on_failure():
                self._communicator.check()

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CommunicatorError as error:
            self.close()
            raise GroupBrokenError(str(error)) from error

    def close(self) -> None:
        if self.broken:
            return
        self.broken = True
        for rank in list(self._channels) if self.rank else self._others:
            self._post(rank, _CLOSE, b"")
        self._mailbox.groups.pop((self._spec.key, self.rank), None)
        for box in list(self._boxes.values()):
            box.put(None)
        for channel in list(self._channels.values()):
            channel.close()
        if self._joining is not None:
            self._joining.abort()

    def send(self, ranks: range, message: Any) -> None:
        if isinstance(message, BaseException):
            message = serialize.with_traceback(
                message, f"rank {self.rank}, worker {self._mailbox.worker.name}"
            )
        payload = serialize.pack(message, scope=self._spec.key).pickled
        for rank in ranks:
            self._post(rank, _MESSAGES, payload)

    def recv(self) -> Any:
        return serialize.unpack(self._receive(_MESSAGES))

    def _join(self) -> None:
        if self.rank == 0:
            gpus = {hardware.gpu for hardware in self.everyone} - {None}
            try:
                unique_id = self._device.new_unique_id() if len(gpus) == self.size else b""
            except CommunicatorError as error:
                _warn_without_nccl(error)
                unique_id = b""
            for rank in self._others:
                self._post(rank, _UNIQUE_ID, unique_id)
        else:
            unique_id = bytes(self._receive(_UNIQUE_ID))
        self._joined = True
        if unique_id:
            self._join_gpus(unique_id)

    def _join_gpus(self, unique_id: bytes) -> None:
        """Use NCCL if it connects on every rank."""
        try:
            self._joining = self._device.join(unique_id, self.rank, self.size)
            self.check()  # In case the group was closed just before.
            self._joining.wait_until_joined()
            connected = True
        except CommunicatorError as error:
            self.check()
            _warn_without_nccl(error)
            connected = False
        finally:
            if self.broken and self._joining is not None:
                self._joining.abort()
        if np.all(self._exchange([np.array([connected], np.float32)] * self.size)):
            self._communicator = self._joining
        elif self._joining is not None:
            self._joining.abort()

    def all_reduce(self, array: Array) -> Callable[[], None]:
        """Return a function that sums `array`. Ranks join at the first sum, when all exist."""
        chosen: list[Callable[[], None]] = []

        def add_up() -> None:
            self.check()
            if not self._joined:
                self._join()
            if not chosen:
                direct = self._communicator
                chosen.append(
                    direct.all_reduce(array) if direct else self._relayed_all_reduce(array)
                )
            with self._closing_on_failure():
                chosen[0]()

        return add_up

    def _relayed_all_reduce(self, array: Array) -> Callable[[], None]:
        """Sum through the hosts. A large array goes in pieces, as it does with NCCL."""
        # Fresh memory costs page faults, so two sets of arrays take turns. By the time that one is
        # used again every rank has sent its next values, and so has received what was in it.
        turns = itertools.cycle(np.empty((2, 2, array.size), np.float32))

        def add_up() -> None:
            values, total = next(turns)
            self._device.download(array, values)
            if self.size == 2 or array.size <= SMALL:
                _add_in_order(self._exchange([values] * self.size), total)
            else:
                pieces = np.split(total, self.size)
                _add_in_order(self._exchange(np.split(values, self.size)), pieces[self.rank])
                summed = self._exchange([pieces[self.rank]] * self.size)
                for rank in self._others:
                    pieces[rank][...] = summed[rank]
            self._device.upload(array, total)

        return add_up

    def _exchange(self, for_each: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send each rank its array, and return the arrays that they sent to this rank."""
        for rank in self._others:
            self._post(rank, f"sum {self.rank}", for_each[rank])
        ranks = range(self.size)
        return [for_each[r] if r == self.rank else self._receive(f"sum {r}") for r in ranks]


def _add_in_order(parts: list[np.ndarray], total: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # Overflow is reported as divergence.
        np.add(parts[0], parts[1], out=total)
        for part in parts[2:]:
            total += part


def _warn_without_nccl(error: CommunicatorError) -> None:
    logging.getLogger("nbkit").warning("%s Gradients go over Dask's connections.", error)
