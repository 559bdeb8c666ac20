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
from nbkit.cluster.messages import Booking, LostError, RunInfo
from nbkit.cluster.news import Cursor, News, Ring
from nbkit.cluster.parcels import Raised
from nbkit.cluster.worker import saving
from nbkit.cluster.worker.post import PostTeam
from nbkit.run.callbacks import Callback
from nbkit.run.control.driver import ThreadDriver
from nbkit.run.control.loop import Loop, LoopState, new_loop
from nbkit.run.engine.data_parallel import Follower
from nbkit.run.engine.process_group import GroupBrokenError
from nbkit.run.io import autosave
from nbkit.run.recipe import Recipe
from nbkit.run.state.history import History
from nbkit.run.state.record import Record

PATIENCE = 10.0


class FollowingRank:
    def __init__(self, booking: Booking, recipe: Recipe, device: Device, team: PostTeam) -> None:
        self.booking, self.device, self._team = booking, device, team
        self.follower = Follower(recipe, device, team)
        self._thread = threading.Thread(target=self.follower.follow, name="nbkit-rank", daemon=True)
        self._thread.start()

    def info(self) -> RunInfo:
        return RunInfo(self.booking.key, self.booking.name, None, "following", 0)

    def close(self) -> None:
        self._team.close()
        self._thread.join(5)


class Lodger:
    """The master calls `poll`, `command`, `cancel`, `keepsake` and `break_up`."""

    def __init__(
        self,
        booking: Booking,
        recipe: Recipe,
        callbacks: tuple[Callback, ...],
        device: Device,
        team: PostTeam | None,
        worker: str,
    ) -> None:
        self.booking, self.recipe, self.callbacks, self.device = booking, recipe, callbacks, device
        self._team, self._worker, self._where = team, worker, f"worker {worker}"
        self._others = f" and {team.size - 1} more" if team else ""
        self.driver = ThreadDriver(new_loop(recipe, device, callbacks, team), self)
        self._serials = itertools.count()
        self._telling = threading.Lock()
        self._long: dict[str, Future[Any]] = {}
        self._commanded = self.driver.status
        self._file = saving.file_name(booking)
        self._saved: tuple[float, object] = time.monotonic(), None

    def info(self) -> RunInfo:
        status, booking = self.driver.status, self.booking
        return RunInfo(
            booking.key, booking.name, booking.directory, status.state, status.steps_done
        )

    @property
    def _is_broken(self) -> bool:
        return self._team is not None and self._team.broken

    def news(self, since: Cursor) -> News:
        with self._telling:
            serial, (status, history) = next(self._serials), self.driver.snapshot()
        if isinstance(status.error, GroupBrokenError):  # It has not failed: it needs other workers.
            reached = self._commanded.state == "running" and status.steps_done < status.halt_at
            state = "running" if reached else "idle" if status.target is None else "paused"
            status = status._replace(state=state, error=None)
        elif status.error is not None:
            status = status._replace(error=Raised(status.error, self._where))  # type: ignore[arg-type]
        status = status._replace(device=f"{status.device} on {self._worker}{self._others}")
        loader = self.driver.loader
        ring = Ring(loader.n_buffers, loader.bytes_per_buffer, loader._revision)
        return News.after(since, serial, (status, history), self.driver.progress, ring)

    def poll(self, since: Cursor, patience: float) -> News:
        """Answers early if training halts."""
        if self.driver.status.state == "running":
            self.driver.wait(patience)
        if self._is_broken:
            raise LostError
        return self.news(since)

    def command(
        self, since: Cursor, token: str, name: str, arguments: tuple[Any, ...]
    ) -> tuple[News, Any, Raised | None]:
        result, raised = None, None
        try:
            if name in Loop.LONG:
                self._long[token] = future = self.driver.submit(name, *arguments)
                result = future.result()
            else:
                result = self.driver.call(name, *arguments)
        except BaseException as error:
            raised = Raised(error, self._where)
        self._long.pop(token, None)
        if self._is_broken:
            raise LostError
        self._commanded = self.driver.status
        return (
            self.news(since),
            result.thinned() if isinstance(result, Record) else result,
            raised,
        )

    def cancel(self, token: str) -> None:
        if (future := self._long.get(token)) is not None:
            self.driver.cancel(future)

    def _hand_over(self) -> LoopState:
        handover = self.driver.call("hand_over")
        if not self._is_broken:
            return handover
        # A sum that was cut short may have spoilt the present state.
        status, record, branches = handover
        earlier = replace(record, snapshots=record.snapshots[:-1])
        return LoopState(status._replace(steps_done=-1), earlier, branches)

    def keepsake(self, since: Cursor, branches: int, full: bool) -> tuple[News, LoopState]:
        """For a mirror that has that many branches. Only a `full` one has earlier states."""
        status, record, abandoned = self._hand_over()
        record = record.thinned() if full else record.thinned(0)
        status = status._replace(error=None)
        kept = LoopState(status, replace(record, history=History({}, {})), abandoned[branches:])
        return self.news(since), kept

    def break_up(self) -> None:
        if self._team is not None:
            self._team.close()

    def halt(self) -> None:
        """Pauses, even if it is waiting for a rank that will never answer."""
        for future in list(self._long.values()):
            self.driver.cancel(future)
        if not futures.wait([self.driver.submit("pause")], PATIENCE).done:
            self.break_up()
        self._commanded = self._commanded._replace(state="paused")

    def save(self, session: str) -> Path:
        record = self._hand_over().record
        if record.present is None:
            last = record.snapshots[-1:]
            if not last:
                raise ValueError("its workers were lost before it had a state to keep")
            record = replace(record.at(last[0].step), edits=last[0].edits, snapshots=last)
        return saving.save(record, self.booking, session, self._file)

    def save_if_due(self, session: str) -> None:
        status, (when, what) = self.driver.status, self._saved
        now = status.revision, status.steps_done
        waited = time.monotonic() - when >= autosave.INTERVAL
        if now != what and status.steps_done and (waited or status.state != "running"):
            self._saved = time.monotonic(), now
            self.save(session)

    def close(self) -> None:
        self.break_up()
        self.halt()
        self.driver.call("close")
