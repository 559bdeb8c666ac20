"""A master's hold on a run: the mirror, and the workers that the run is on, if any."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nbkit.cluster import parcels
from nbkit.cluster.lodging import Lodging
from nbkit.cluster.messages import LostError, SupersededError
from nbkit.cluster.news import Cursor, Mirror, News
from nbkit.run.control.loop import LoopState

POLL = 0.25
"""Seconds between news, where no command brings any. Each costs a busy machine about 3 ms."""
KEEP_SECONDS = 5.0
KEEP_SHARE = 0.05
"""The state is fetched every KEEP_SECONDS of training, unless that would take more than this."""
MOST_STRIKES = 3


class Link:
    """A run with no lodging is *parked*: the mirror is all there is of it."""

    def __init__(self, lodging: Lodging) -> None:
        self.lodging: Lodging | None = lodging
        self.mirror = Mirror(*lodging.ask("keepsake", Cursor(), 0, False))
        self.changed = threading.Condition()
        self.moving = threading.RLock()
        """Held while the lodging changes."""
        self._changing = 0
        """Commands under way that change the run."""
        self._kept_at, self._keep_cost = time.monotonic(), 0.0
        self._strikes, self._lost_at = 0, -1
        self._was_lost = False

    def _hear(self, lodging: Lodging, news: News) -> bool:
        """The mirror shows a command's effect only once that has been answered.

        So a command that was cut off can be repeated on the next worker.
        """
        with self.changed:
            if lodging is not self.lodging:
                return False
            if self._changing:
                self.mirror.progress = news.progress
                return False
            self.mirror.hear(news)
            self.changed.notify_all()
            return True

    def change(self, **fields: object) -> None:
        with self.changed:
            self.mirror.change(**fields)
            self.changed.notify_all()

    def _cursor(self) -> Cursor:
        with self.changed:
            return self.mirror.cursor()

    def poll(self, lodging: Lodging) -> bool:
        return self._hear(lodging, lodging.ask("poll", self._cursor(), POLL))

    def command(self, lodging: Lodging, changes: bool, *command: Any) -> Any:
        with self.changed:
            self._changing += changes
        try:
            news, result, error = lodging.ask("command", self._cursor(), *command)
            with self.changed:
                if changes and lodging is self.lodging:
                    self.mirror.hear(news)
                    self.mirror.progress = None
                    self.changed.notify_all()
        finally:
            with self.changed:
                self._changing -= changes
        if not changes:
            self._hear(lodging, news)
        if error is not None:
            raise error
        if changes and self._has_branched:  # What it left behind cannot be computed again.
            with suppress(ConnectionError, SupersededError):
                self.keep(lodging)
        return result

    @property
    def _has_branched(self) -> bool:
        return self.mirror.kept.status.branch != self.mirror.status.branch

    @property
    def keep_is_due(self) -> bool:
        can_wait = self.mirror.status.state == "running" and not self._has_branched
        least = KEEP_SECONDS if can_wait else 0
        waited = time.monotonic() - self._kept_at >= max(least, self._keep_cost / KEEP_SHARE)
        return waited and not (self._changing or self.mirror.is_kept)

    def keep(self, lodging: Lodging, full: bool = False) -> None:
        start = time.monotonic()
        news, kept = lodging.ask("keepsake", self._cursor(), len(self.mirror.kept.branches), full)
        with self.changed:
            if self._hear(lodging, news):
                self.mirror.keep(kept)
        self._kept_at = time.monotonic()
        self._keep_cost = min(self._kept_at - start, 30.0)

    def park(self) -> None:
        """Pauses the run, and frees its workers. It loses nothing if they answer."""
        with self.moving:
            if (lodging := self.lodging) is not None:
                with suppress(ConnectionError, SupersededError):
                    if not lodging.is_lost:
                        self.command(lodging, True, "", "pause", ())
                        self.keep(lodging, full=True)
                self._let_go(lodging)
            self.halt()

    def leave_going(self) -> None:
        with self.moving:
            if (lodging := self.lodging) is not None:
                with suppress(ConnectionError, SupersededError):
                    self.keep(lodging)
                with self.changed:
                    self.lodging = None
                    self.mirror.drop_uncalled()
                lodging.leave()
            self.halt()

    def halt(self) -> None:
        """Of a parked run."""
        if (status := self.mirror.status).state == "running":
            self.change(state="idle" if status.target is None else "paused")

    def _let_go(self, lodging: Lodging) -> str | None:
        """Gives what the worker said, if the lease had run out."""
        said, leader = None, lodging.berths[0]
        with self.changed:
            self.lodging, self.mirror.progress = None, None
            self.mirror.drop_uncalled()
        if lodging.is_lost and leader.member.usable:
            with suppress(ConnectionError):
                if (farewell := leader.ask_worker("farewell", lodging.key)) is not None:
                    news, kept, said = parcels.unpack(farewell, lodging.known)
                    with self.changed:
                        self.mirror.hear(news)
                        self.mirror.keep(kept)
        lodging.end()
        return said

    def lose(self, lodging: Lodging) -> None:
        with self.moving:
            if lodging is not self.lodging:
                return
            was_running = self.mirror.status.state == "running"
            lost = [berth.member.name for berth in lodging.berths if not berth.member.usable]
            said = self._let_go(lodging)
            step = self.mirror.status.steps_done
            if said is not None and was_running:
                self.note(
                    f"The session's lease ran out, so the run halted at step {step:,}. {said}"
                )
            elif said is None:
                self._strikes, self._lost_at = (
                    self._strikes + 1 if step == self._lost_at else 1,
                    step,
                )
                self._was_lost = was_running
                if was_running:
                    who = f"Worker {lost[0]}" if lost else "A worker"
                    self.note(f"{who} stopped answering at step {step:,}.")

    def note(self, message: str) -> None:
        """Of a parked run."""
        if self.mirror.status.notice != message:
            self.change(notes=(*self.mirror.status.notes, message), notice=message)

    def lodge(self, make: Callable[[], Lodging]) -> None:
        """Puts a parked run on workers, where it goes on if it was running."""
        with self.moving:
            if self._strikes >= MOST_STRIKES:
                self._strikes = 0
                raise RuntimeError(
                    f"{MOST_STRIKES} workers in a row were lost at step {self._lost_at:,}, so the "
                    "run itself may be ending them. Look in their logs, and at their memory."
                )
            try:
                self._move_in(make())
            except LostError:
                self._strikes += 1
                self._lost_at = self.mirror.status.steps_done
                raise

    def _move_in(self, lodging: Lodging) -> None:
        status, record, branches = self.mirror.handover()
        if self._was_lost and status.state == "running":
            names = dict.fromkeys(berth.member.name for berth in lodging.berths)
            said = f"The run goes on from step {status.steps_done:,} on worker {', '.join(names)}."
            status = status._replace(notes=(*status.notes, said), notice=said)
        try:
            handover = LoopState(status, record, branches)
            _, _, error = lodging.ask("command", Cursor(), "", "take_over", (handover,))
            if error is not None:
                raise error
            mirror = Mirror(*lodging.ask("keepsake", Cursor(), 0, False))
        except BaseException:
            lodging.end()
            raise
        with self.changed:
            self.lodging, self.mirror, self._was_lost = lodging, mirror, False
            self.changed.notify_all()
