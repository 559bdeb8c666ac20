"""Shares the model's work in `restore` among workers, which need to see no file."""

from __future__ import annotations

import functools
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import closing, suppress
from typing import Any, NamedTuple

from nbkit.backend import Device, get_device
from nbkit.backend.cuda import get_tf32
from nbkit.base import checks, interrupts
from nbkit.cluster.client.membership import WorkerProcess
from nbkit.cluster.client.placement import device_name
from nbkit.cluster.client.sessions import Session, SessionPool
from nbkit.cluster.cluster import KEEP_ALIVE, Cluster, pool_of
from nbkit.cluster.protocol.messages import LostError, SessionOptions, UnreachableError
from nbkit.cluster.protocol.serialize import naming_unsendable
from nbkit.cluster.session import WorkerSession, session_of
from nbkit.cluster.worker.models import Behaviour, ResidentModel
from nbkit.inference import write
from nbkit.inference.executor import A, Executor, ExecutorLostError, R
from nbkit.inference.predictor import Predictor, new_predictor
from nbkit.nn import Layer

ATTEMPTS = 3
"""A call that loses so many workers is probably what ends them."""
PATIENCE = 60.0
"""Seconds to wait while there is no worker."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    argument: Any
    result: futures.Future[Any]
    lost: set[WorkerProcess]
    """The workers that were lost while they had it."""


class WorkerExecutor(Executor):
    """Keeps a queue of calls, from which each worker takes the next, also one that joins later.

    Only workers that round as the first does are used, so no bit depends on who computed it.
    """

    def __init__(self, on: Any, model: Layer, device: str | Device) -> None:
        self._pool, self._chosen = _pool_and_sessions(on)
        self._resident = model, device_name(device), get_tf32()
        super().__init__(new_predictor(model, get_device("cpu")))
        _, self._probe = write.identify(model)
        self._calls, self._closed = queue.SimpleQueue[_Call](), threading.Event()
        self._threads: dict[WorkerProcess, threading.Thread] = {}
        self._sessions: dict[WorkerProcess, Session] = {}
        self._refused: dict[WorkerProcess, Exception] = {}
        self._first, self._joining = futures.Future[Behaviour](), threading.Lock()

    def __enter__(self) -> Executor:
        try:
            self.predictor.tile_bytes = self._wait(self._first).tile_bytes
        except BaseException:
            self.__exit__()
            raise
        return self

    @property
    def ahead(self) -> int:
        return 3 * sum(thread.is_alive() for thread in self._threads.values())

    @interrupts.uninterrupted
    def submit(self, function: Callable[[Predictor, A], R], argument: A) -> Callable[[], R]:
        self._start_threads()
        result = futures.Future[R]()
        self._calls.put(_Call(function, argument, result, set()))
        return lambda: self._wait(result)

    @interrupts.uninterrupted
    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        for session in list(self._sessions.values()):
            session.close()
        for worker, error in list(self._refused.items()):
            checks.warn(f"restore left out worker {worker.name}. {error}")

    @interrupts.uninterrupted
    def _wait(self, result: futures.Future[R]) -> R:
        deadline = time.monotonic() + PATIENCE
        while True:
            self._start_threads()
            if futures.wait([result], interrupts.TICK).done:
                return result.result()
            interrupts.check()
            if any(not session.current.is_lost for session in list(self._sessions.values())):
                deadline = time.monotonic() + PATIENCE
            elif self._pool.closed or time.monotonic() > deadline:
                why = "The cluster is closed" if self._pool.closed else "No worker is answering"
                raise ExecutorLostError(f"{why}. Call restore again to go on where it was.")

    def _start_threads(self) -> None:
        """Give a thread to each worker that has none."""
        workers = sorted(self._pool.usable(), key=lambda worker: worker.name)
        if self._chosen is not None:
            workers = []
            for session in self._chosen:
                with suppress(ConnectionError):
                    workers.append(session.client().member)
        for worker in workers if self._first.done() else workers[:1]:
            thread = self._threads.get(worker)
            if worker not in self._refused and not (thread and thread.is_alive()):
                thread = threading.Thread(None, self._serve, "nbkit-restore", [worker], daemon=True)
                self._threads[worker] = thread
                thread.start()

    def _serve(self, worker: WorkerProcess) -> None:
        """Put the model on a worker, and give it calls until it is lost or all is done."""
        name, options = f"restore-{secrets.token_hex(4)}", SessionOptions(False, KEEP_ALIVE)
        try:
            with closing(self._pool.get(name, worker.name, options)) as session:
                self._sessions[worker] = session
                feed = functools.partial(self._feed, session, self._placed(session))
                # A second thread sends the next call while the worker computes.
                threading.Thread(None, feed, "nbkit-restore", daemon=True).start()
                feed()
        except Exception as error:
            if isinstance(error, ConnectionError) or self._closed.is_set() or not worker.usable:
                return
            with self._joining:
                if self._first.done():
                    self._refused[worker] = error
                else:
                    self._first.set_exception(error)
        finally:
            self._sessions.pop(worker, None)

    def _placed(self, session: Session) -> ResidentModel:
        """Return the model on a session's worker, or raise if it computes something else there."""
        client = session.current
        with naming_unsendable({"The model": self._resident[0]}):
            key = client.state(scope=session.name).register(*self._resident)
        found = (model := client.remote(ResidentModel, key)).behaviour()
        if not write.probes_agree(found.probe, self._probe):
            raise ValueError(
                f"On worker {client.member.name} the model gives another output than here. Give it "
                "the same versions of the libraries that the model uses."
            )
        with self._joining:
            if not self._first.done():
                self._first.set_result(found)
        if found.arithmetic != (first := self._first.result().arithmetic):
            raise ValueError(
                f"It would round otherwise than the first worker, with {found.arithmetic} in the "
                f"place of {first}. To choose workers of one kind, give sessions on them as on=."
            )
        return model

    def _feed(self, session: Session, model: ResidentModel) -> None:
        while not (self._closed.is_set() or session.current.is_lost):
            try:
                call = self._calls.get(timeout=interrupts.TICK)
            except queue.Empty:
                continue
            try:
                call.result.set_result(model.apply(call.function, call.argument))
            except (LostError, UnreachableError):  # Any other is an error of the model's own code.
                if not (worker := session.current.member).usable:
                    call.lost.add(worker)
                if len(call.lost) == ATTEMPTS:
                    reason = f"{ATTEMPTS} workers were lost on it: they may lack the memory"
                    call.result.set_exception(RuntimeError(reason))
                else:
                    self._calls.put(call)
                return
            except Exception as error:
                call.result.set_exception(error)


def _pool_and_sessions(on: Any) -> tuple[SessionPool, list[Session] | None]:
    """Return the cluster that `on` stands for, and any sessions whose workers alone are meant."""
    if isinstance(on, Cluster):
        return pool_of(on), None
    given = list(on) if isinstance(on, list | tuple) else [on]
    if not given or not all(isinstance(each, WorkerSession) for each in given):
        raise TypeError(
            f"restore: on must be a cluster, or one or more of its sessions, but got {on!r}. Make "
            "one with nk.connect()."
        )
    sessions = list(map(session_of, given))
    if len({session.pool for session in sessions}) > 1:
        raise ValueError("restore: on lists sessions of different clusters. Use those of one.")
    return sessions[0].pool, sessions
