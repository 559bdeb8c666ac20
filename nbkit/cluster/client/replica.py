"""A client's copy of a remote run, kept up to date from the workers that the run is on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from nbkit.cluster.client.cached_run import CachedRun
from nbkit.cluster.client.deployment import Deployment
from nbkit.cluster.protocol import serialize
from nbkit.cluster.protocol.messages import LostError, SupersededError
from nbkit.cluster.protocol.updates import Cursor, RunUpdate
from nbkit.run.control.commands import Command, LoadState, Pause, R
from nbkit.run.control.loop import LoopState

POLL = 0.25
"""Seconds between updates, where no command brings any. Each costs a busy machine about 3 ms."""
KEEP_SECONDS = 5.0
KEEP_SHARE = 0.05
"""The state is fetched every KEEP_SECONDS of training, unless that would take more than this."""
MOST_LOST_WORKERS = 3


class Replica:
    """A cached run and its deployment. With no deployment the run is *suspended*."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment: Deployment | None = deployment
        self.cached = CachedRun(*deployment.server.fetch_state(Cursor(), 0, False))
        self.changed = threading.Condition()
        self.moving = threading.RLock()
        """Held while the deployment changes."""
        self._changing = 0
        """Commands under way that change the run."""
        self._kept_at, self._keep_cost = time.monotonic(), 0.0
        self._lost_workers, self._lost_at = 0, -1
        self._was_lost = False

    def _receive(self, deployment: Deployment, update: RunUpdate) -> bool:
        """Apply an update and return True, unless a command that changes the run is under way.

        The cache shows a command's effect only once that has been answered, so a command
        that was cut off can be repeated on the next worker.
        """
        with self.changed:
            if deployment is not self.deployment:
                return False
            if self._changing:
                self.cached.progress = update.progress
                return False
            self.cached.apply(update)
            self.changed.notify_all()
            return True

    def change(self, **fields: object) -> None:
        with self.changed:
            self.cached.change(**fields)
            self.changed.notify_all()

    def _cursor(self) -> Cursor:
        with self.changed:
            return self.cached.cursor()

    def poll(self, deployment: Deployment) -> bool:
        return self._receive(deployment, deployment.server.poll(self._cursor(), POLL))

    def command(self, deployment: Deployment, command: Command[R], request: str = "") -> R:
        changes = not command.read_only
        with self.changed:
            self._changing += changes
        try:
            update, result, error = deployment.server.command(self._cursor(), request, command)
            with self.changed:
                if changes and deployment is self.deployment:
                    self.cached.apply(update)
                    self.cached.progress = None
                    self.changed.notify_all()
        finally:
            with self.changed:
                self._changing -= changes
        if not changes:
            self._receive(deployment, update)
        if error is not None:
            raise error
        if changes and self._has_branched:  # What it left behind cannot be computed again.
            with suppress(ConnectionError, SupersededError):
                self.keep(deployment)
        return result

    @property
    def _has_branched(self) -> bool:
        return self.cached.kept.status.branch != self.cached.status.branch

    @property
    def keep_is_due(self) -> bool:
        can_wait = self.cached.status.state == "running" and not self._has_branched
        least = KEEP_SECONDS if can_wait else 0
        waited = time.monotonic() - self._kept_at >= max(least, self._keep_cost / KEEP_SHARE)
        return waited and not (self._changing or self.cached.is_kept)

    def keep(self, deployment: Deployment, full: bool = False) -> None:
        start = time.monotonic()
        branches = len(self.cached.kept.branches)
        update, kept = deployment.server.fetch_state(self._cursor(), branches, full)
        with self.changed:
            if self._receive(deployment, update):
                self.cached.keep(kept)
        self._kept_at = time.monotonic()
        self._keep_cost = min(self._kept_at - start, 30.0)

    def suspend(self) -> None:
        """Pause the run, and free its workers. Nothing is lost if they answer."""
        with self.moving:
            if (deployment := self.deployment) is not None:
                with suppress(ConnectionError, SupersededError):
                    if not deployment.is_lost:
                        self.command(deployment, Pause(holds=False))
                        self.keep(deployment, full=True)
                self._release(deployment)
            self.halt()

    def leave_running(self) -> None:
        with self.moving:
            if (deployment := self.deployment) is not None:
                with suppress(ConnectionError, SupersededError):
                    self.keep(deployment)
                with self.changed:
                    self.deployment = None
                    self.cached.drop_uncalled()
                deployment.leave()
            self.halt()

    def halt(self) -> None:
        """Mark a suspended run as halted."""
        if (status := self.cached.status).state == "running":
            self.change(state=status.state_when_paused)

    def _release(self, deployment: Deployment) -> str | None:
        """End a deployment. If its lease had run out, return the worker's message about that."""
        message, leader = None, deployment.clients[0]
        with self.changed:
            self.deployment, self.cached.progress = None, None
            self.cached.drop_uncalled()
        if deployment.is_lost and leader.member.usable:
            with suppress(ConnectionError):
                if (final := leader.service.final_state(deployment.key)) is not None:
                    update, kept, message = serialize.unpack(final, deployment.known)
                    with self.changed:
                        self.cached.apply(update)
                        self.cached.keep(kept)
        deployment.end()
        return message

    def lose(self, deployment: Deployment) -> None:
        with self.moving:
            if deployment is not self.deployment:
                return
            was_running = self.cached.status.state == "running"
            lost = [client.member.name for client in deployment.clients if not client.member.usable]
            message = self._release(deployment)
            step = self.cached.status.steps_done
            if message is not None and was_running:
                self.note(
                    f"The session's lease ran out, so the run halted at step {step:,}. {message}"
                )
            elif message is None:
                self._lost_workers, self._lost_at = (
                    self._lost_workers + 1 if step == self._lost_at else 1,
                    step,
                )
                self._was_lost = was_running
                if was_running:
                    who = f"Worker {lost[0]}" if lost else "A worker"
                    self.note(f"{who} stopped answering at step {step:,}.")

    def note(self, message: str) -> None:
        """Add a warning to a suspended run."""
        if self.cached.status.notice != message:
            self.change(notes=(*self.cached.status.notes, message), notice=message)

    def redeploy(self, make: Callable[[], Deployment]) -> None:
        """Put a suspended run on workers, where it goes on if it was running."""
        with self.moving:
            if self._lost_workers >= MOST_LOST_WORKERS:
                self._lost_workers = 0
                raise RuntimeError(
                    f"{MOST_LOST_WORKERS} workers in a row were lost at step {self._lost_at:,}, so "
                    "the run itself may be ending them. Look in their logs, and at their memory."
                )
            try:
                self._load_into(make())
            except LostError:
                self._lost_workers += 1
                self._lost_at = self.cached.status.steps_done
                raise

    def _load_into(self, deployment: Deployment) -> None:
        status, record, branches = self.cached.to_state()
        if self._was_lost and status.state == "running":
            names = dict.fromkeys(client.member.name for client in deployment.clients)
            message = (
                f"The run goes on from step {status.steps_done:,} on worker {', '.join(names)}."
            )
            status = status._replace(notes=(*status.notes, message), notice=message)
        try:
            load = LoadState(LoopState(status, record, branches))
            _, _, error = deployment.server.command(Cursor(), "", load)
            if error is not None:
                raise error
            cached = CachedRun(*deployment.server.fetch_state(Cursor(), 0, False))
        except BaseException:
            deployment.end()
            raise
        with self.changed:
            self.deployment, self.cached, self._was_lost = deployment, cached, False
            self.changed.notify_all()
