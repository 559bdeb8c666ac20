"""A client's connections, on Dask's half-internal connection pools and `proxy`.

A client speaks only to the scheduler, which passes each request on, so workers need not be
reachable from it. Dask's actors and tasks would not do: actors share one thread, and tasks
restart silently and cannot be cancelled.
"""

from __future__ import annotations

import asyncio
import pickle
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from distributed.core import ConnectionPool

from nbkit.base import interrupts
from nbkit.cluster.protocol.messages import CLOSED, UnreachableError, versions
from nbkit.cluster.transport import tls

T = TypeVar("T")
CONNECT_SECONDS = 10


class Comm:
    """A client's connections. They have their own thread, so a long cell does not stop them."""

    def __init__(self, address: str, security: Any) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="nbkit-cluster", daemon=True
        )
        self._thread.start()
        self._address = address
        self._starting, self._closed = threading.Lock(), False
        self._arguments = security.get_connection_args("client")
        self._pool = self.start(self._new_pool()).result()

    async def _new_pool(self) -> Any:
        return await ConnectionPool(connection_args=self._arguments, timeout=CONNECT_SECONDS)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            if not self._closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise UnreachableError(CLOSED)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            while not futures.wait([future], interrupts.TICK).done:
                interrupts.check()
            return future.result()
        except CancelledError:
            raise UnreachableError(CLOSED) from None

    async def reconnect(self) -> None:
        """Open new connections, and fail the requests under way: theirs may be dead unnoticed."""
        earlier, self._pool = self._pool, await self._new_pool()
        await earlier.close()

    async def workers(self) -> dict[str, str]:
        """Return the workers' names by address."""
        identity = await self._pool(self._address).identity(n_workers=-1)
        return {address: str(worker["name"]) for address, worker in identity["workers"].items()}

    async def patch_tls(self) -> None:
        """Apply the TLS patch on the scheduler too, if it has nbkit and needs the patch."""
        code = f"try: import {tls.__name__}\nexcept ImportError: pass"
        with suppress(Exception):  # It may refuse to run functions.
            asked = self._pool(self._address).run_function(
                function=pickle.dumps(exec), args=pickle.dumps((code, {}))
            )
            await asyncio.wait_for(asked, CONNECT_SECONDS)

    async def _proxy(self, worker: str, **message: Any) -> Any:
        return await self._pool(self._address).proxy(worker=worker, msg=message)

    async def handshake(self, worker: str, start: Callable[..., Any]) -> tuple[str, ...]:
        """Run `start` on a worker with this process's versions, and return the worker's."""
        arguments = pickle.dumps((versions(),))
        try:
            reply = await self._proxy(
                worker, op="run", function=pickle.dumps(start), args=arguments
            )
        except OSError:
            raise
        except Exception as error:  # The scheduler passes on only its text.
            raise ImportError(str(error)) from None
        if reply["status"] != "OK":
            raise ImportError(reply["exception_text"])
        return tuple(reply["result"])

    async def ask(self, worker: str, header: bytes, body: bytes) -> tuple[bool, bytes]:
        return await self._proxy(worker, op="nbkit-ask", header=header, body=body)

    def close(self) -> None:
        async def finish() -> None:
            # Once is not enough: wait_for swallows a cancellation that meets its result.
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=0.05)
            await self._pool.close()

        with self._starting:
            self._closed = True
        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def count_sessions(scheduler: Any) -> int:
    """Return the number of sessions on a scheduler's workers, from its own process."""
    return sum((await scheduler.broadcast(msg={"op": "nbkit-count"})).values())
