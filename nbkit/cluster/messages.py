"""What a master and a worker say to each other, besides a run's news."""

from __future__ import annotations

import secrets
import sys
from pathlib import Path
from typing import NamedTuple

PROCESS = secrets.token_hex(8)
"""Tells this process from every other, as a master or as a worker."""

CLOSED = "This cluster is closed. Call nk.connect again."


def versions() -> tuple[str, str]:
    """Of nbkit and Python. Both must be the same at both ends, as code travels as bytecode."""
    return sys.modules["nbkit"].__version__, "{}.{}".format(*sys.version_info)


class LostError(ConnectionError):
    """What was asked for is no longer on the worker, or the worker itself is gone."""


class UnreachableError(ConnectionError):
    """The way to the workers is broken. They may well be going on."""


class LapsedError(LostError):
    """The session's lease ran out."""


class SupersededError(RuntimeError):
    """The session now belongs to a later master or generation."""


class Ticket(NamedTuple):
    """Every request to a session carries one."""

    session: str
    master: str
    """Its PROCESS, a hyphen, and what tells it from other clusters of that process."""
    generation: int

    @property
    def process(self) -> str:
        return self.master.partition("-")[0]


class Terms(NamedTuple):
    shared: bool
    keep_alive: float | None


class RunInfo(NamedTuple):
    key: str
    name: str | None
    directory: Path | None
    state: str
    """A run's state, or "following" for a rank other than the first."""
    steps_done: int


class SessionInfo(NamedTuple):
    ticket: Ticket
    terms: Terms
    lease: float | None
    """Seconds left."""
    runs: tuple[RunInfo, ...]
    received: int
    """Bytes of images and arrays that were sent to its state."""
    decoded: int


class Held(NamedTuple):
    """A result that stays on the worker."""

    key: str
    kind: str
    nbytes: int | None


class Introduction(NamedTuple):
    host: str
    pid: int
    threads: int
    devices: dict[str, str]


class Opened(NamedTuple):
    info: SessionInfo
    saved: Path | None
    """The latest checkpoint written for a session of this name, if no master has been told."""


class Seat(NamedTuple):
    """Where one rank of a run is."""

    session: str
    address: str


class Booking(NamedTuple):
    """What a worker needs to know of a run besides its recipe."""

    key: str
    """New each time that the run is put on workers."""
    name: str | None
    directory: Path | None
    device: str
    tf32: bool
    seats: tuple[Seat, ...]


class Hardware(NamedTuple):
    arithmetic: str
    gpu: tuple[str, str] | None
    """The machine and the card, if it is free to use NCCL."""
