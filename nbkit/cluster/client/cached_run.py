"""What a client knows of a run that trains on a worker."""

from __future__ import annotations

from dataclasses import replace

from nbkit.cluster.protocol.updates import Cursor, RunUpdate
from nbkit.run.control.loop import LoopState
from nbkit.run.state.history import History, Log, before, best_step, images_in, tail
from nbkit.run.state.logged_images import LoggedImage
from nbkit.run.state.status import Status


def position(status: Status) -> tuple[int, int, int]:
    """Return a value that changes whenever the weights or the optimizers do."""
    return status.branch, len(status.edits), status.steps_done


class CachedRun:
    """The latest status and history, and a recent state to go on from. The caller holds a lock."""

    def __init__(self, update: RunUpdate, kept: LoopState) -> None:
        self.serial, self.kept = -1, kept
        self.apply(update)
        self.keep(kept)

    def cursor(self) -> Cursor:
        status, history = self.snapshot()
        counts = {key: len(values) for key, values in history.items()}
        images = frozenset(image[:2] for image in images_in(history))
        return Cursor(status.branch, counts, len(status.edits), len(status.notes), images)

    @property
    def status(self) -> Status:
        return self._published[0]

    def snapshot(self) -> tuple[Status, History]:
        status, log = self._published
        return status, log.until(status.steps_done)

    def apply(self, update: RunUpdate) -> None:
        """Add an update, unless a later one has come first. Updates may overlap."""
        if update.serial <= self.serial:
            return
        since, status = update.since, update.status
        if since.branch is None:
            log = Log(update.history)
        else:
            known, log = self._published
            have = self.cursor().counts
            log.extend(
                tail(update.history, {k: n - since.counts.get(k, 0) for k, n in have.items()})
            )
            status = status._replace(
                edits=known.edits + status.edits[len(known.edits) - since.edits :],
                notes=known.notes[: since.notes] + status.notes,
            )
        had = {image[:2]: image for image in log.images}
        log.images = tuple(
            had[key] if pixels is None else LoggedImage(*key, pixels)
            for key, pixels in update.images.items()
        )
        self._published: tuple[Status, Log] = status, log
        self.serial, self.progress, self.loader = update.serial, update.progress, update.loader

    def change(self, **fields: object) -> None:
        status, log = self._published
        self._published = status._replace(**fields), log  # type: ignore[arg-type]

    def drop_uncalled(self) -> None:
        """If the present step's callbacks will be called again, forget what they have logged."""
        status, history = self.snapshot()
        if status.state == "running" and status.called_at < status.steps_done:
            self._published = status, Log(before(history, status.steps_done))

    def keep(self, state: LoopState) -> None:
        """Keep a state that comes without its history, and with only the branches that are new."""
        status, record, branches = state
        if status.branch != self.status.branch:
            return
        # Edits differ by the identity of their schedules, so use this cache's own.
        ours = self.status.edits
        usable = (s for s in record.snapshots if s.leads_to(record.edits, record.step))
        snapshots = tuple(replace(shot, edits=ours[: len(shot.edits)]) for shot in usable)
        branches = self.kept.branches[: len(status.abandoned) - len(branches)] + branches
        self.kept = LoopState(status, replace(record, snapshots=snapshots), branches)

    @property
    def is_kept(self) -> bool:
        """Whether the kept state is the present one."""
        now, then = self.status, self.kept.status
        return position(now) == position(then)

    def to_state(self) -> LoopState:
        """Return the run as last reported. A loop computes on to there from the kept state."""
        status, history = self.snapshot()
        step, kept = status.steps_done, self.kept.record
        same_branch = self.kept.status.branch == status.branch
        best = best_step(history, kept.recipe.monitor)
        is_best = same_branch and kept.best and kept.best.step == best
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
        names = tuple(branch.name for branch in branches)
        return LoopState(status._replace(abandoned=names), record, branches)
