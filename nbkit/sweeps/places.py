"""Where trials can train, one in each place at a time."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from nbkit.cluster import Cluster, WorkerSession

Place = WorkerSession | None
"""None is this process."""


class Places:
    def __init__(self, places: list[Place]) -> None:
        self._places = places

    @property
    def is_open(self) -> bool:
        return any(place is None or place._is_open for place in self._places)

    def free(self, taken: Collection[Place]) -> list[Place]:
        return [p for p in self._places if p not in taken and (p is None or p._is_open)]

    def close(self) -> None:
        """Sessions that the user gave stay open."""


class WorkersOf(Places):
    """A session on each worker, also on those that join later."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__([])
        self._cluster, self._name = cluster, f"sweep-{secrets.token_hex(2)}"

    @property
    def is_open(self) -> bool:
        return not self._cluster._closed

    def free(self, taken: Collection[Place]) -> list[Place]:
        busy = {session.worker for session in taken if session}
        idle = {s.worker: s for s in super().free(taken) if s}
        for worker in self._cluster.workers:
            if worker.name not in busy and worker.name not in idle:
                with suppress(ConnectionError, ValueError):  # It has just left.
                    name = f"{self._name}-{len(self._places)}"
                    idle[worker.name] = self._cluster._leased_session(name, worker.name)
                    self._places.append(idle[worker.name])
        present = (worker.name for worker in self._cluster.workers)
        return [idle[name] for name in present if name in idle and name not in busy]

    def close(self) -> None:
        for session in filter(None, self._places):
            session.close()


def places_for(on: Any) -> Places:
    if isinstance(on, Cluster):
        places: Places = WorkersOf(on)
    else:
        given = list(dict.fromkeys(on)) if isinstance(on, list | tuple) else [on]
        if on is not None and not (given and all(isinstance(s, WorkerSession) for s in given)):
            raise TypeError(f"on must be a cluster, or one or more sessions, but got {on!r}.")
        places = Places(given)
    if not places.is_open:
        raise RuntimeError("What on= names is closed. Connect again, or open another session.")
    return places
