"""How a master keeps a copy of a run that lives on a worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from nbkit.run.control.loop import LoopState
from nbkit.run.state.history import History, Log
from nbkit.run.status import Status


class Cursor(NamedTuple):
    """How much the master has. The default is nothing."""

    branch: int | None = None
    counts: Mapping[str, int] = {}
    edits: int = 0
    notes: int = 0


class Ring(NamedTuple):
    n_buffers: int
    bytes_per_buffer: int
    revision: tuple[int, int]


class News(NamedTuple):
    """The history, and the status's edits and notes, hold only what comes after `since`."""

    serial: int
    since: Cursor
    status: Status
    history: History
    progress: tuple[int, int] | None
    ring: Ring

    @classmethod
    def after(
        cls,
        since: Cursor,
        serial: int,
        moment: tuple[Status, History],
        progress: tuple[int, int] | None,
        ring: Ring,
    ) -> News:
        status, history = moment
        since = since if since.branch == status.branch else Cursor()
        status = status._replace(
            edits=status.edits[since.edits :], notes=status.notes[since.notes :]
        )
        return cls(serial, since, status, history._without(since.counts), progress, ring)


def position(status: Status) -> tuple[int, int, int]:
    """Changes whenever the weights or the optimizers do."""
    return status.branch, len(status.edits), status.steps_done


class Mirror:
    """The latest status and history, and a recent state to go on from. Its user holds a lock."""

    def __init__(self, news: News, kept: LoopState) -> None:
        self.serial, self.kept = -1, kept
        self.hear(news)
        self.keep(kept)

    def cursor(self) -> Cursor:
        status, history = self.snapshot()
        counts = {key: len(values) for key, values in history.items()}
        return Cursor(status.branch, counts, len(status.edits), len(status.notes))

    @property
    def status(self) -> Status:
        return self._published[0]

    def snapshot(self) -> tuple[Status, History]:
        status, log = self._published
        return status, log.until(status.steps_done)

    def hear(self, news: News) -> None:
        """Answers may overlap, and overtake one another."""
        if news.serial <= self.serial:
            return
        since, status = news.since, news.status
        if since.branch is None:
            log = Log(news.history)
        else:
            known, log = self._published
            have = self.cursor().counts
            log.extend(
                news.history._without({k: n - since.counts.get(k, 0) for k, n in have.items()})
            )
            status = status._replace(
                edits=known.edits + status.edits[len(known.edits) - since.edits :],
                notes=known.notes[: since.notes] + status.notes,
            )
        self._published: tuple[Status, Log] = status, log
        self.serial, self.progress, self.ring = news.serial, news.progress, news.ring

    def change(self, **fields: object) -> None:
        status, log = self._published
        self._published = status._replace(**fields), log  # type: ignore[arg-type]

    def drop_uncalled(self) -> None:
        """If the present step's callbacks will be called again, forgets what they have logged."""
        status, history = self.snapshot()
        if status.state == "running" and status.called_at < status.steps_done:
            self._published = status, Log(history._before(status.steps_done))

    def keep(self, handover: LoopState) -> None:
        """Takes one without a history, and with only the branches that are new."""
        status, record, branches = handover
        if status.branch != self.status.branch:
            return
        # Edits are told apart by the identity of their schedules, so they must be the mirror's own.
        ours = self.status.edits
        usable = (s for s in record.snapshots if s.leads_to(record.edits, record.step))
        snapshots = tuple(replace(shot, edits=ours[: len(shot.edits)]) for shot in usable)
        branches = self.kept.branches[: status.abandoned - len(branches)] + branches
        self.kept = LoopState(status, replace(record, snapshots=snapshots), branches)

    @property
    def is_kept(self) -> bool:
        """Whether the kept state is the present one."""
        now, then = self.status, self.kept.status
        return position(now) == position(then)

    def handover(self) -> LoopState:
        """The run as last heard of. A loop gets there by computing on from the kept state."""
        status, history = self.snapshot()
        step, kept = status.steps_done, self.kept.record
        same_branch = self.kept.status.branch == status.branch
        is_best = same_branch and kept.best and kept.best.step == history._best_step()
        record = replace(
            kept,
            step=step,
            edits=status.edits,
            history=history,
            snapshots=kept.snapshots if same_branch else (),
            keyframes=kept.keyframes if same_branch else {},
            best=kept.best if is_best else None,
            goal=status.goal,
            called_at=status.called_at,
            arithmetics=status.arithmetics,
        )
        branches = self.kept.branches
        return LoopState(status._replace(abandoned=len(branches)), record, branches)
