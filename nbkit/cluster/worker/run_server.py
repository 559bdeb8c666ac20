"""A run on a worker: its loop, or one of the ranks that follow that."""

from __future__ import annotations

import itertools
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbkit.backend import Device
from nbkit.cluster.protocol.messages import DeploymentSpec, LostError, RunInfo
from nbkit.cluster.protocol.serialize import with_traceback
from nbkit.cluster.protocol.updates import Cursor, LoaderInfo, RunUpdate
from nbkit.cluster.worker import saving
from nbkit.cluster.worker.mailbox import MailboxGroup
from nbkit.run.control.callbacks import Callback
from nbkit.run.control.commands import Close, Command, GetState, Pause
from nbkit.run.control.local import LocalDriver
from nbkit.run.control.loop import LoopState, new_loop
from nbkit.run.engine.choice import new_rank
from nbkit.run.engine.parallel.process_group import GroupBrokenError
from nbkit.run.engine.parallel.ranks import Follower
from nbkit.run.io import autosave
from nbkit.run.recipe import Recipe
from nbkit.run.state.history import History, images_in, tail
from nbkit.run.state.record import Record

PATIENCE = 10.0


class FollowingRank:
    """A rank other than the first, which computes its rows of each batch."""

    def __init__(
        self, spec: DeploymentSpec, recipe: Recipe, device: Device, group: MailboxGroup
    ) -> None:
        self.spec, self.device, self._group = spec, device, group
        self.follower = Follower(new_rank(recipe, device, group), recipe, device, group)
        self._thread = threading.Thread(target=self.follower.follow, name="nbkit-rank", daemon=True)
        self._thread.start()

    def info(self) -> RunInfo:
        return RunInfo(self.spec.key, self.spec.name, None, "following", 0)

    def close(self) -> None:
        self._group.close()
        self._thread.join(5)


class RunServer:
    """Holds a run's loop on a worker, and answers the client's requests for it."""

    def __init__(
        self,
        spec: DeploymentSpec,
        recipe: Recipe,
        callbacks: tuple[Callback, ...],
        device: Device,
        group: MailboxGroup | None,
        worker: str,
    ) -> None:
        self.spec, self.recipe, self.callbacks, self.device = spec, recipe, callbacks, device
        self._group, self._worker, self._where = group, worker, f"worker {worker}"
        self._others = f" and {group.size - 1} more" if group else ""
        self.driver = LocalDriver(
            new_loop(recipe, device, callbacks, group), device, callbacks, self
        )
        self._serials = itertools.count()
        self._reporting = threading.Lock()
        self._long: dict[str, Future[Any]] = {}
        self._cancelled: set[str] = set()
        self._commanded = self.driver.status
        self._file = saving.file_name(spec)
        self._saved: tuple[float, object] = time.monotonic(), None
        self._retry_at = 0.0

    def info(self) -> RunInfo:
        status, spec = self.driver.status, self.spec
        return RunInfo(spec.key, spec.name, spec.directory, status.state, status.steps_done)

    @property
    def _is_broken(self) -> bool:
        return self._group is not None and self._group.broken

    def _update(self, since: Cursor) -> RunUpdate:
        with self._reporting:
            serial, (status, history) = next(self._serials), self.driver.snapshot()
        if isinstance(status.error, GroupBrokenError):  # It has not failed: it needs other workers.
            reached = self._commanded.state == "running" and status.steps_done < status.halt_at
            state = "running" if reached else status.state_when_paused
            status = status._replace(state=state, error=None)
        elif status.error is not None:
            status = status._replace(error=with_traceback(status.error, self._where))
        status = status._replace(device=f"{status.device} on {self._worker}{self._others}")
        since = since if since.branch == status.branch else Cursor()
        status = status._replace(
            edits=status.edits[since.edits :], notes=status.notes[since.notes :]
        )
        loader = self.driver.loader
        info = LoaderInfo(loader.n_buffers, loader.bytes_per_buffer, loader.revision)
        new = tail(history, since.counts)
        images = {
            (name, step): None if (name, step) in since.images else pixels
            for name, step, pixels in images_in(history)
        }
        return RunUpdate(serial, since, status, new, images, self.driver.progress, info)

    def poll(self, since: Cursor, patience: float) -> RunUpdate:
        """Return an update after `patience` seconds, or sooner if training halts."""
        if self.driver.status.state == "running":
            self.driver.wait(patience)
        if self._is_broken:
            raise LostError
        return self._update(since)

    def command(
        self, since: Cursor, request: str, command: Command[Any]
    ) -> tuple[RunUpdate, Any, BaseException | None]:
        """Carry out a command, and return an update with its result or error."""
        result, raised = None, None
        try:
            if command.long:
                self._long[request] = future = self.driver.submit(command)
                if request in self._cancelled:
                    self.driver.cancel(future)
                result = future.result()
            else:
                result = self.driver.call(command)
        except BaseException as error:
            raised = with_traceback(error, self._where)
        self._long.pop(request, None)
        if self._is_broken:
            raise LostError
        self._commanded = self.driver.status
        result = result.thinned() if isinstance(result, Record) else result
        return self._update(since), result, raised

    def cancel(self, request: str) -> None:
        """Cancel a long command, even one that has not arrived yet."""
        self._cancelled.add(request)
        if (future := self._long.get(request)) is not None:
            self.driver.cancel(future)

    def _export(self) -> LoopState:
        state = self.driver.call(GetState())
        if not self._is_broken:
            return state
        # A sum that was cut short may have spoilt the present state.
        status, record, branches = state
        earlier = replace(record, snapshots=record.snapshots[:-1])
        return LoopState(status._replace(steps_done=-1), earlier, branches)

    def fetch_state(self, since: Cursor, branches: int, full: bool) -> tuple[RunUpdate, LoopState]:
        """Return the state, without the first `branches`. Only `full` adds earlier snapshots."""
        status, record, abandoned = self._export()
        record = record.thinned() if full else record.thinned(0)
        status = status._replace(error=None)
        kept = LoopState(status, replace(record, history=History({}, {})), abandoned[branches:])
        return self._update(since), kept

    def close_group(self) -> None:
        if self._group is not None:
            self._group.close()

    def halt(self) -> None:
        """Pause, even if the loop is waiting for a rank that will never answer."""
        for future in list(self._long.values()):
            self.driver.cancel(future)
        if not futures.wait([self.driver.submit(Pause(holds=False))], PATIENCE).done:
            self.close_group()
        self._commanded = self._commanded._replace(state="paused")

    def save(self, session: str) -> Path:
        record = self._export().record
        if record.present is None:
            last = record.snapshots[-1:]
            if not last:
                raise ValueError("its workers were lost before it had a state to keep")
            record = replace(record.at(last[0].step), edits=last[0].edits, snapshots=last)
        return saving.save(record, self.spec, session, self._file)

    def save_if_due(self, session: str) -> None:
        status, (when, what) = self.driver.status, self._saved
        now = status.revision, status.steps_done
        waited = time.monotonic() - when >= autosave.INTERVAL
        is_due = (waited or status.state != "running") and time.monotonic() >= self._retry_at
        if now != what and status.steps_done and is_due:
            self._saved = time.monotonic(), now
            try:
                self.save(session)
            except OSError:
                self._retry_at = time.monotonic() + autosave.INTERVAL
                self._saved = when, what
                raise

    def close(self) -> None:
        self.close_group()
        self.halt()
        self.driver.call(Close())
