"""The driver of a run that trains on workers.

The run is in one of three places:

- Deployed. Commands go to its workers, and a thread here polls them for updates.
- Suspended, because its workers were lost or needed for something else. A copy on this machine
  answers read-only commands, and any other command deploys the run again.
- Local, for good, once it or its session is closed. It is then a run like any other.
"""

from __future__ import annotations

import functools
import secrets
import threading
import time
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from nbkit.base import checks, threads
from nbkit.base.interrupts import uninterrupted
from nbkit.cluster.client.cached_run import position
from nbkit.cluster.client.deployment import Deployment, Target
from nbkit.cluster.client.loader import RemoteLoader
from nbkit.cluster.client.replica import POLL, Replica
from nbkit.cluster.client.sessions import HostedDriver, Session
from nbkit.cluster.protocol.messages import (
    LostError,
    NoWorkerError,
    SupersededError,
    UnreachableError,
)
from nbkit.cluster.protocol.serialize import naming_unsendable
from nbkit.cluster.worker.saving import Course
from nbkit.run.control import commands
from nbkit.run.control.commands import Command, R
from nbkit.run.control.local import LocalDriver
from nbkit.run.control.placement import RunSpec
from nbkit.run.io.autosave import Autosave
from nbkit.run.state.history import History
from nbkit.run.state.record import Record
from nbkit.run.state.status import UNTIL_LABELLED, Status

WAITING = "No worker is left, so the run is waiting for one. It goes on as soon as one joins."
_TRAINS = commands.Start | commands.TakeSteps | commands.Resume
_HALTS = commands.Pause | commands.Stop


class RemoteDriver(HostedDriver):
    """Sends commands to the loop on a worker, and moves the run when that worker is lost."""

    def __init__(self, spec: RunSpec, owner: object, target: Target, first: Deployment) -> None:
        super().__init__(owner)
        self._spec, self.target = spec, target
        self._replica = Replica(first)
        self._copy: tuple[object, LocalDriver] | None = None
        self._local: LocalDriver | None = None
        self._warned = self._retired = False
        self._taken_over: str | None = None
        """The session that another notebook has taken, until a call has raised that."""
        self._autosave: Autosave | None = None
        self._saving = threading.RLock()
        self._requests: dict[Future[Any], str] = {}
        self._cancelled: set[str] = set()
        self._woken = threading.Event()
        self._waking = threading.Lock()
        self._thread: threading.Thread | None = None
        for session in target.sessions:
            session.add(self)
        self._wake()

    # Reading.

    @property
    def status(self) -> Status:
        return self._with_notice((self._local or self._replica.cached).status)

    def _with_notice(self, status: Status) -> Status:
        if (autosave := self._autosave) and autosave.error and status.state != "running":
            return status._replace(notice=str(autosave.error))
        return status

    def snapshot(self) -> tuple[Status, History]:
        status, history = (self._local or self._replica.cached).snapshot()
        return self._with_notice(status), history

    @property
    def progress(self) -> tuple[int, int] | None:
        return (self._local or self._replica.cached).progress

    @property
    def busy(self) -> bool:
        if self._local:
            return self._local.busy
        deployment, cached = self._replica.deployment, self._replica.cached
        if deployment is None:
            return cached.status.state == "running" or not cached.is_kept
        return deployment.is_doubtful or super().busy

    @property
    def is_in_session(self) -> bool:
        """Whether the run is still one of its sessions' runs."""
        return self._local is None and not self._retired

    @property
    def is_deployed(self) -> bool:
        return self._replica.deployment is not None

    @property
    def loader(self) -> Any:
        if self._local:
            return self._local.loader
        return RemoteLoader(self, lambda: self._replica.cached.loader)

    @property
    def on_own_thread(self) -> bool:
        return self._local is not None and self._local.on_own_thread

    @uninterrupted
    def wait(self, timeout: float) -> bool:
        if self._local:
            return self._local.wait(timeout)
        with self._replica.changed:
            halted = self._replica.changed.wait_for(lambda: self.status.state != "running", timeout)
        if halted:
            self._save_if_due()
        return halted

    # Commands.

    @uninterrupted
    def call(self, command: Command[R], request: str = "") -> R:
        if isinstance(command, commands.Retire) and self._local is None:
            return cast(R, self._retire(close=isinstance(command, commands.Close)))
        while self._local is None:
            deployment = None
            try:
                if (deployment := self._deployment_for(command)) is None:
                    if self._local is None:
                        return self._while_suspended(command)
                    break
                if request in self._cancelled:
                    raise CancelledError
                arguments = command.edit.arguments if isinstance(command, commands.MakeEdit) else {}
                with naming_unsendable(arguments):
                    result = self._replica.command(deployment, command, request)
            except LostError:
                if deployment is not None:
                    self._replica.lose(deployment)
            except SupersededError as error:
                self._on_superseded(error)
            except (NoWorkerError, UnreachableError):
                if command.read_only:
                    return self._local_copy().call(command)
                self._wake()
                raise
            else:
                if not command.read_only or isinstance(command, commands.Prefetch):
                    self._retired &= command.read_only
                    self._wake()
                    self._save_if_due()
                return result
        self._tell_of_takeover(command)
        if isinstance(command, _TRAINS) and not (self._warned or self.status.closed):
            self._warned = True
            checks.warn(
                "This run no longer has a worker, so it trains on this machine's CPU. For a "
                "worker, use run.fork(on=session); for a GPU here, run.fork(device='auto')."
            )
        return self._local.call(command)

    def _tell_of_takeover(self, command: Command[Any]) -> None:
        """Refuse the first change to a copy of a run that now belongs to another notebook."""
        if self._taken_over and not (command.read_only or isinstance(command, commands.Retire)):
            name, self._taken_over = self._taken_over, None
            raise SupersededError(
                f"Another notebook has taken over the session {name!r}, so nothing was changed. "
                "Further calls change only this machine's copy of the run. To take the session "
                "back, call cluster.session with its name."
            )

    def _deployment_for(self, command: Command[Any]) -> Deployment | None:
        """Return the run's deployment, after making one if the command needs it."""
        replica = self._replica
        with replica.moving:
            if replica.deployment is not None and replica.deployment.is_lost:
                replica.lose(replica.deployment)
            if replica.deployment is None and self._local is None:
                needed = not (command.read_only and replica.cached.is_kept)
                if not self.target.is_open:
                    self.make_local(leave_running=False)
                elif needed and not isinstance(command, _HALTS):
                    replica.redeploy(lambda: self.target.deploy(self._spec))
                    self._copy = None
                    self._wake()
            return replica.deployment

    def _while_suspended(self, command: Command[R]) -> R:
        if command.read_only:
            return self._local_copy().call(command)
        with self._replica.moving:
            if self.is_deployed:  # It has found a worker meanwhile.
                return self.call(command)
            self._replica.halt()
            is_ready = self.status.state in UNTIL_LABELLED
            self._replica.change(is_held=True, state="paused" if is_ready else self.status.state)
            if isinstance(command, commands.Stop):
                self._drop_target()
        return cast(R, self._save_if_due())

    def _drop_target(self) -> None:
        status = self.status
        state = "idle" if status.state in ("paused", *UNTIL_LABELLED) else status.state
        goal = status.goal if status.target is None else None
        self._replica.change(state=state, target=None, goal=goal, follows_labels=False)

    def _local_copy(self) -> LocalDriver:
        """Return the driver of a halted copy of the run on this machine."""
        with self._replica.changed:
            state = self._replica.cached.to_state()
        version = position(state.status), state.status.goal
        if self._copy is None or self._copy[0] != version:
            state = state._replace(status=state.status._replace(state="idle"))
            self._copy = version, LocalDriver(state, self._spec.placement.device, (), self)
        return self._copy[1]

    @uninterrupted
    def submit(self, command: Command[R]) -> Future[R]:
        if self._local:
            self._tell_of_takeover(command)
            return self._local.submit(command)
        future: Future[R] = Future()
        self._requests[future] = request = secrets.token_hex(8)

        def work(owner: object) -> None:
            try:
                future.set_result(self.call(command, request))
            except BaseException as error:
                future.set_exception(error)
            del self._requests[future]

        self._wake()
        threads.start("request", work, self.owner())
        return future

    @uninterrupted
    def cancel(self, future: Future[Any]) -> None:
        if (request := self._requests.get(future)) is not None:
            self._cancelled.add(request)
            if (deployment := self._replica.deployment) is not None:
                with suppress(ConnectionError, SupersededError):
                    deployment.server.cancel(request)
        elif self._local:
            self._local.cancel(future)

    # Leaving the workers.

    @uninterrupted
    def suspend(self) -> None:
        if self._local:
            return self._local.suspend()
        self._replica.suspend()
        self._save_if_due(at_once=True)

    def move_to(self, session: Session) -> None:
        """Have a suspended run of one rank go on in another session."""
        with self._replica.moving:
            if len(self.target.sessions) == 1 and not self.is_deployed:
                self.target.sessions[0].drivers.pop(self, None)
                self.target = self.target._replace(sessions=(session,))
                session.add(self)

    def _retire(self, close: bool) -> None:
        replica = self._replica
        with replica.moving:
            is_detached = self.target.sessions[0].options.keep_alive is None
            if is_detached and not close and self.status.steps_done and replica.deployment:
                with suppress(ConnectionError, SupersededError):  # Detached work is never dropped.
                    message = replica.deployment.clients[0].state().save(replica.deployment.key)
                    print(f"nbkit: a detached run is being replaced. {message}")
            self.suspend()
            if (autosave := self._autosave) is not None:
                self._save(autosave)
                self._autosave = None
                autosave.release()
            self._drop_target()
            self._retired = True
            if close:
                replica.change(closed=True)
                self.make_local(leave_running=False)
            if autosave is not None:
                autosave.check()

    def _on_superseded(self, error: SupersededError) -> None:
        with self._replica.moving:
            if self._local is None:
                self._replica.leave_running()
                self._replica.note(f"{error} This is the run as it was last seen here.")
                self.make_local(leave_running=True)

    def make_local(self, leave_running: bool) -> None:
        """Move the run to this machine. With `leave_running`, the worker's goes on, and saves."""
        replica, spec = self._replica, self._spec
        with replica.moving:
            if self._local is not None:
                return
            if leave_running:
                replica.leave_running()
            else:
                self.suspend()
            autosave, self._autosave = self._autosave, None
            if leave_running and autosave is not None:
                autosave.release()
            state, owner = replica.cached.to_state(), self.owner() or self
            local = LocalDriver(state, spec.placement.device, spec.callbacks, owner)
            local.set_autosave(None if leave_running else autosave)
            taken = (each.name for each in self.target.sessions if each.current.superseded)
            self._taken_over = next(taken, None)
            self._local, self._copy = local, None

    # Autosave. The directory is this machine's, so the saving is done here, when it says so.

    def set_autosave(self, autosave: Autosave | None) -> None:
        if self._local:
            return self._local.set_autosave(autosave)
        self._autosave = autosave

    def flush_autosave(self) -> None:
        if self._local:
            return self._local.flush_autosave()
        self._save_if_due(at_once=True)

    @uninterrupted
    def check_saved(self) -> None:
        if self._local:
            return self._local.check_saved()
        with self._saving:
            if (autosave := self._autosave) and autosave.error and self.status.state != "running":
                self._save(autosave)
                autosave.check()

    def note_saved(self, record: Record, path: Path) -> None:
        """Have the run's worker delete its own earlier copies of the run."""
        session = self.target.sessions[0]
        if session.current.member.usable and not session.pool.closed:
            with suppress(OSError):
                course = Course.of(record, self._spec.name)
                session.current.service.delete_superseded(session.name, course, path)

    @property
    def _has_unsaved_work(self) -> bool:
        can_save = self.is_deployed or self._replica.cached.is_kept
        return (
            can_save
            and (autosave := self._autosave) is not None
            and autosave.is_behind(self.status)
        )

    def _save_if_due(self, at_once: bool = False) -> None:
        with self._saving:
            if (autosave := self._autosave) is None or not self._has_unsaved_work:
                return
            problems = self._save(autosave) if at_once or autosave.is_due(self.status) else []
        for problem in problems:
            if self.is_deployed:
                self.call(commands.Note(problem))
            else:
                self._replica.note(problem)

    def _save(self, autosave: Autosave) -> list[str]:
        def ask(query: Command[R]) -> R:
            if (deployment := self._replica.deployment) is None:
                return self._local_copy().call(query)
            return self._replica.command(deployment, query)

        record = functools.cache(lambda: ask(commands.GetRecord()))
        with self._saving:
            status = self.status
            is_last = status.state != "running" and not autosave.is_for_edit(status)
            problems = autosave.save(record, status, lambda index: ask(commands.GetBranch(index)))
            if is_last and autosave.error is None:
                self.note_saved(record(), autosave.path)
            return problems

    # Polling, on a thread that exists only while the run may change.

    def _wake(self) -> None:
        with self._waking:
            self._woken.set()
            if self._thread is None:
                self._thread = threads.start("poll", self._keep_polling, self.owner())

    def _should_poll(self) -> bool:
        with self._waking:
            behind = not self._replica.cached.is_kept or self._has_unsaved_work
            active = self.status.state == "running" or self._requests or self._woken.is_set()
            if self._local is None and (active or (behind and self.is_deployed)):
                return True
            self._thread = None
            return False

    def _keep_polling(self, owner: object) -> None:
        while self._should_poll():
            running = self.status.state == "running"
            self._woken.clear()
            if not running:  # So that the loader has filled its ring, or a command has begun.
                self._woken.wait(POLL)
            if not self._poll():
                time.sleep(POLL)

    def _poll(self) -> bool:
        """Return whether an update came."""
        replica, deployment = self._replica, None
        try:
            with replica.moving:  # Or a run that is just being suspended would be put back.
                running = self.status.state == "running"
                deployment = self._deployment_for(
                    commands.Resume() if running else commands.Pause()
                )
            if deployment is None:
                return False
            updated = replica.poll(deployment)
            if replica.keep_is_due:
                replica.keep(deployment)
            self._save_if_due()
            return updated
        except LostError:
            if deployment is not None:
                replica.lose(deployment)
        except NoWorkerError:
            replica.note(WAITING)
        except UnreachableError as error:
            replica.change(notice=f"{error} The run may be going on there.")
        except SupersededError as error:
            self._on_superseded(error)
        except Exception as error:
            replica.suspend()
            replica.change(state="failed", error=error)
        return False
