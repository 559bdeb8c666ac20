"""Every use of Dask's half-internal calls: connection pools, `proxy` and `worker.handlers`.

A master speaks only to the scheduler, which passes each request on, so workers need not be
reachable from it. Dask's actors and tasks would not do: actors share one thread, and tasks
restart silently and cannot be cancelled.
"""

from __future__ import annotations

import asyncio
import pickle
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from distributed import WorkerPlugin
from distributed.comm import connect
from distributed.core import ConnectionPool
from distributed.protocol import to_serialize

from nbkit.cluster import tls
from nbkit.cluster.messages import CLOSED, UnreachableError, versions

T = TypeVar("T")
CONNECT_SECONDS = 10


class Wire:
    """A master's connections. They have their own thread, so a long cell does not stop them."""

    def __init__(self, address: str, security: Any) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="nbkit-cluster", daemon=True
        )
        self._thread.start()
        self._address = address
        self._starting, self._closed = threading.Lock(), False
        self._arguments = security.get_connection_args("client")
        self._pool = self.run(self._new_pool())

    async def _new_pool(self) -> Any:
        return await ConnectionPool(connection_args=self._arguments, timeout=CONNECT_SECONDS)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            if not self._closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise UnreachableError(CLOSED)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self.start(work).result()
        except CancelledError:
            raise UnreachableError(CLOSED) from None

    async def reconnect(self) -> None:
        """Fails the requests under way, whose connections may be dead without knowing it."""
        earlier, self._pool = self._pool, await self._new_pool()
        await earlier.close()

    async def workers(self) -> dict[str, str]:
        """Names by address."""
        identity = await self._pool(self._address).identity(n_workers=-1)
        return {address: str(worker["name"]) for address, worker in identity["workers"].items()}

    async def mend_tls(self) -> None:
        """On the scheduler too, if it has nbkit."""
        code = f"try: import {tls.__name__}\nexcept ImportError: pass"
        with suppress(Exception):  # It may refuse to run functions.
            asked = self._pool(self._address).run_function(
                function=pickle.dumps(exec), args=pickle.dumps((code, {}))
            )
            await asyncio.wait_for(asked, CONNECT_SECONDS)

    async def _pass_on(self, worker: str, **message: Any) -> Any:
        return await self._pool(self._address).proxy(worker=worker, msg=message)

    async def greet(self, worker: str) -> tuple[str, ...]:
        """Starts nbkit there, if its versions are ours. Gives those."""
        arguments = pickle.dumps((versions(),))
        try:
            reply = await self._pass_on(
                worker, op="run", function=pickle.dumps(greeted), args=arguments
            )
        except OSError:
            raise
        except Exception as error:  # The scheduler passes on only its text.
            raise ImportError(str(error)) from None
        if reply["status"] != "OK":
            raise ImportError(reply["exception_text"])
        return tuple(reply["result"])

    async def ask(self, worker: str, header: bytes, body: bytes) -> tuple[bool, bytes]:
        return await self._pass_on(worker, op="nbkit-ask", header=header, body=body)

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
    """On all of a scheduler's workers, from within its process."""
    return sum((await scheduler.broadcast(msg={"op": "nbkit-count"})).values())


async def greeted(wanted: tuple[str, str], dask_worker: Any) -> tuple[str, str]:
    """Runs on the worker. Every version of nbkit must keep this name and this result."""
    if tuple(wanted) == versions() and "nbkit" not in dask_worker.plugins:
        await dask_worker.plugin_add(plugin=Plugin(), catch_errors=False)
    return versions()


class Plugin(WorkerPlugin):
    name = "nbkit"

    def setup(self, worker: Any) -> None:
        from nbkit.cluster.worker.service import Service

        self.service = service = Service(WorkerEnd(worker))
        worker.handlers["nbkit-ask"] = service.answer
        worker.handlers["nbkit-count"] = lambda: len(service.held())
        worker.handlers["nbkit-post"] = service.post.deliver

    async def teardown(self, worker: Any) -> None:
        await asyncio.to_thread(self.service.shut_down)


class WorkerEnd:
    """What nbkit needs of the Dask worker that it lives in."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self.name = str(worker.name)
        self.threads: int = worker.state.nthreads
        self.scratch: str = worker.local_directory

    def line_to(self, address: str, broken: Callable[[], None]) -> Line:
        return Line(self._loop, address, self._worker.connection_args, broken)


def _cork(comm: Any, on: bool) -> None:
    """TLS writes 16 kB at a time, and without this each write wakes the receiver."""
    if hasattr(socket, "TCP_CORK") and (
        found := getattr(getattr(comm, "stream", None), "socket", None)
    ):
        found.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)


class Line:
    """One way, to another worker. Messages arrive in order, and sending does not wait."""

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
        """`content` is bytes, or an array that stays as it is until it has arrived."""
        message = {"op": "nbkit-post", "reply": False, "box": box, "content": to_serialize(content)}
        self._loop.call_soon_threadsafe(self._waiting.put_nowait, message)

    def close(self) -> None:
        """After what has been sent, if that takes little time."""
        self._loop.call_soon_threadsafe(self._waiting.put_nowait, None)
        self._loop.call_soon_threadsafe(self._loop.call_later, 5, self._task.cancel)
