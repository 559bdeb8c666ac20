"""A worker's connections to other workers, on Dask's own comms."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from distributed.comm import connect
from distributed.protocol import to_serialize

from nbkit.cluster.transport.comm import CONNECT_SECONDS


class DaskWorker:
    """What nbkit needs of the Dask worker whose process it runs in."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self.name = str(worker.name)
        self.threads: int = worker.state.nthreads
        self.scratch: str = worker.local_directory

    def channel_to(self, address: str, broken: Callable[[], None]) -> Channel:
        return Channel(self._loop, address, self._worker.connection_args, broken)


def _cork(comm: Any, on: bool) -> None:
    """Hold back partial packets, or each 16 kB of TLS wakes the receiver."""
    if hasattr(socket, "TCP_CORK") and (
        found := getattr(getattr(comm, "stream", None), "socket", None)
    ):
        found.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)


class Channel:
    """A one-way connection to another worker. Messages arrive in order. Sending never waits."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        address: str,
        arguments: dict[str, Any],
        broken: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._waiting: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self._task = asyncio.run_coroutine_threadsafe(self._work(address, arguments, broken), loop)

    async def _work(
        self, address: str, arguments: dict[str, Any], broken: Callable[[], None]
    ) -> None:
        comm = None
        try:
            comm = await connect(address, timeout=CONNECT_SECONDS, **arguments)
            while (message := await self._waiting.get()) is not None:
                _cork(comm, True)
                await comm.write(message)
                _cork(comm, False)
            await comm.close()
        except OSError:
            broken()
        finally:
            if comm is not None:
                comm.abort()

    def send(self, box: tuple[Any, ...], content: Any) -> None:
        """Queue bytes, or an array that the caller leaves unchanged until it has arrived."""
        message = {"op": "nbkit-post", "reply": False, "box": box, "content": to_serialize(content)}
        self._loop.call_soon_threadsafe(self._waiting.put_nowait, message)

    def close(self) -> None:
        """Close once the queued messages are out, or after five seconds."""
        self._loop.call_soon_threadsafe(self._waiting.put_nowait, None)
        self._loop.call_soon_threadsafe(self._loop.call_later, 5, self._task.cancel)
