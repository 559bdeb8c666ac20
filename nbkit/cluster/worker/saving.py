"""Where a worker saves a run whose notebook cannot."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from nbkit.cluster.folders import state_folder
from nbkit.cluster.messages import Booking
from nbkit.run.io import checkpoint
from nbkit.run.io.autosave import LOCK, Autosave, saved_in
from nbkit.run.state.record import Record


def _folder(session: str) -> Path:
    return state_folder("saved") / f"session-{quote(session, safe='')}"


def saved_for(session: str) -> tuple[Path, ...]:
    """Oldest first."""
    with suppress(OSError):
        return tuple(sorted(_folder(session).glob("*.nbkit")))
    return ()


def untold(session: str) -> Path | None:
    """The newest, the first time that it is asked for."""
    with suppress(OSError):
        for path in saved_for(session)[-1:]:
            told = path.with_name(".told")
            if not told.exists() or told.read_text() != path.name:
                told.write_text(path.name)
                return path
    return None


def file_name(booking: Booking) -> str:
    name = quote(booking.name or "run", safe="")[:100]
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{booking.key[:6]}.nbkit"


def save(record: Record, booking: Booking, session: str, name: str) -> Path:
    """To the run's own directory if that is safe, and else to the worker's, as `name`."""
    if booking.directory is not None and (booking.directory / LOCK).exists():
        with suppress(OSError, RuntimeError, ValueError):  # It is taken, or holds another run.
            autosave = Autosave(booking.directory, booking.name)
            try:
                if _extends(record, saved_in(booking.directory, record.recipe)):
                    checkpoint.save(autosave.path, record, booking.name)
                    return autosave.path
            finally:
                autosave.release()
    path = _folder(session) / name
    checkpoint.save(path, record, booking.name)
    return path


def _extends(record: Record, saved: Record | None) -> bool:
    """Another notebook may have gone on from that directory meanwhile."""
    if saved is None:
        return False
    ours, theirs = ([(edit.step, str(edit)) for edit in each.edits] for each in (record, saved))
    later = ours[len(theirs) :]
    passed = all(step >= saved.step for step, _ in later)
    return saved.step <= record.step and ours[: len(theirs)] == theirs and passed
