"""What a worker reports of a run: only what the client does not have yet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbkit.run.state.history import History
from nbkit.run.state.status import Status


class Cursor(NamedTuple):
    """How much of a run the client has. The default is nothing."""

    branch: int | None = None
    counts: Mapping[str, int] = {}
    edits: int = 0
    notes: int = 0
    images: frozenset[tuple[str, int]] = frozenset()
    """Each logged image's name and step."""


class LoaderInfo(NamedTuple):
    n_buffers: int
    bytes_per_buffer: int
    revision: tuple[int, int]


class RunUpdate(NamedTuple):
    """A run's status and history, with only the entries, edits and notes after `since`."""

    serial: int
    since: Cursor
    status: Status
    history: History
    images: Mapping[tuple[str, int], np.ndarray | None]
    """All that the run still keeps, by name and step. Those that the client has are None."""
    progress: tuple[int, int] | None
    loader: LoaderInfo
