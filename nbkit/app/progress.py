"""How far one of the page's runs is, in words."""

from __future__ import annotations

from typing import NamedTuple

from nbkit.app.words import duration
from nbkit.run.state.status import Status


class Progress(NamedTuple):
    state: str
    """One of "waiting", "training", "paused", "finished" and "failed"."""
    text: str
    share: float


def of(status: Status, planned: int | None, is_saved: bool) -> Progress:
    """Describe a run that was `planned` to take so many steps, or else learns only from strokes."""
    done, first, last = status.steps_done, 0, status.end or planned or 0
    follows_strokes = planned is None or (
        status.is_painted and status.rest_at > (status.goal or planned)
    )
    if status.is_painted:
        last = max(last, status.rest_at)
        first = (status.labelled_at or 0) * follows_strokes
    share = min((done - first) / max(last - first, 1), 1)
    if status.state == "diverged":
        advice = "and keep your strokes" if status.is_painted else "with more images"
        text = f"Training went wrong, and has stopped. Start again, {advice}."
        return Progress("failed", text, share)
    is_held = status.is_held and status.is_painted
    if not (status.has_labels or is_held):
        return Progress("waiting", "Waiting for your first stroke.", 1)
    if status.state == "running":
        text = f"Training: {share:.0%} done."
        if follows_strokes:
            text = f"Learning your latest strokes: {share:.0%} done. You need not wait for it."
        elif status.speed and status.end:
            text += f" About {duration((last - done) / status.speed)} left."
        return Progress("training", text, share)
    if done < last or is_held:
        return Progress("paused", f"Paused, with {share:.0%} done.", share)
    what = "The model has learnt your strokes" if follows_strokes else "Training has finished"
    return Progress("finished", f"{what}{', but is not saved' * (not is_saved)}.", share)
