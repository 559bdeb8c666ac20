"""Connects the ranks of a run, from worker to worker."""

from __future__ import annotations

import itertools
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbkit.backend import Array, Device
from nbkit.backend.device import Interconnect
from nbkit.cluster import parcels
from nbkit.cluster.messages import Booking, Hardware
from nbkit.run.engine.process_group import GroupBrokenError, ProcessGroup

if TYPE_CHECKING:
    from nbkit.cluster.wire import Line, WorkerEnd

SMALL = 2**14
"""Floats. Up to this many, one round of whole arrays is quicker than two rounds of pieces."""
_MESSAGES, _INVITATION, _GOODBYE = "messages", "invitation", "goodbye"


class Post:
    """A worker's ranks, by their run's key and their number."""

    def __init__(self, end: WorkerEnd) -> None:
        self.end = end
        self.teams: dict[tuple[str, int], PostTeam] = {}
        self._claiming = threading.Lock()

    def deliver(self, box: Sequence[Any], content: Any) -> None:
        key, rank, name = box
        if (team := self.teams.get((key, rank))) is None:
            return
        if name == _GOODBYE:
            team.close()
        else:
            team.box(name).put(content)

    def new_team(self, booking: Booking, rank: int, device: Device) -> PostTeam:
        """A card serves one NCCL team at a time. Two could each wait for the other's stream."""
        card = device.interconnect_id()
        gpu = None if card is None else (socket.gethostname(), card)
        with self._claiming:
            free = all(team.hardware.gpu != gpu for team in list(self.teams.values()))
            hardware = Hardware(device.arithmetic, gpu if free else None)
            self.teams[booking.key, rank] = team = PostTeam(self, booking, rank, device, hardware)
        return team


class PostTeam(ProcessGroup):
    """Sums by NCCL if every rank has a card of its own, and else over Dask's comms.

    Both add in the ranks' order.
    """

    def __init__(
        self, post: Post, booking: Booking, rank: int, device: Device, hardware: Hardware
    ) -> None:
        self.rank, self.size = rank, len(booking.seats)
        self.hardware = hardware
        self.everyone: Sequence[Hardware] = ()
        """The leader is told this."""
        self._boxes: dict[str, queue.SimpleQueue[Any]] = {}
        self.broken = False
        self._post, self._booking, self._device = post, booking, device
        self._others = [other for other in range(self.size) if other != rank]
        self._lines: dict[int, Line] = {}
        self._joined = False
        self._interconnect: Interconnect | None = None

    def _send(self, rank: int, box: str, content: Any) -> None:
        if box != _GOODBYE:
            self.check()
        if rank not in self._lines:
            self._lines[rank] = self._post.end.line_to(
                self._booking.seats[rank].address, self.close
            )
        self._lines[rank].send((self._booking.key, rank, box), content)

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

    def close(self) -> None:
        if self.broken:
            return
        self.broken = True
        for rank in list(self._lines) if self.rank else self._others:
            self._send(rank, _GOODBYE, b"")
        self._post.teams.pop((self._booking.key, self.rank), None)
        for box in list(self._boxes.values()):
            box.put(None)
        for line in list(self._lines.values()):
            line.close()
        if self._interconnect is not None:  # Not on the worker's event loop, as it may wait.
            threading.Thread(
                target=self._interconnect.abort, name="nbkit-abort", daemon=True
            ).start()

    def tell(self, ranks: range, message: Any) -> None:
        if isinstance(message, BaseException):
            message = parcels.Raised(message, f"rank {self.rank}, worker {self._post.end.name}")
        payload = parcels.pack(message, scope=self._booking.key).payload
        for rank in ranks:
            self._send(rank, _MESSAGES, payload)

    def hear(self) -> Any:
        return parcels.unpack(self._receive(_MESSAGES))

    def _join(self) -> None:
        if self.rank == 0:
            gpus = {hardware.gpu for hardware in self.everyone} - {None}
            invitation = self._device.new_invitation() if len(gpus) == self.size else b""
            for rank in self._others:
                self._send(rank, _INVITATION, invitation)
        else:
            invitation = bytes(self._receive(_INVITATION))
        self._joined = True
        if invitation:
            self._interconnect = self._device.join(invitation, self.rank, self.size)

    def summer(self, array: Array) -> Callable[[], None]:
        """Ranks join at their first sum, when all of them exist."""
        chosen: list[Callable[[], None]] = []

        def add_up() -> None:
            self.check()
            if not self._joined:
                self._join()
            if not chosen:
                direct = self._interconnect
                chosen.append(direct.summer(array) if direct else self._relaying_summer(array))
            chosen[0]()

        return add_up

    def _relaying_summer(self, array: Array) -> Callable[[], None]:
        """Through the hosts. A large array goes in pieces, as it does with NCCL."""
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
        """Gives what each rank has for this one."""
        for rank in self._others:
            self._send(rank, f"sum {self.rank}", for_each[rank])
        ranks = range(self.size)
        return [for_each[r] if r == self.rank else self._receive(f"sum {r}") for r in ranks]


def _add_in_order(parts: list[np.ndarray], total: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # Overflow is reported as divergence.
        np.add(parts[0], parts[1], out=total)
        for part in parts[2:]:
            total += part
